"""Cosmic rays and hot pixels, as a single exposure by Hubble holds them. No PSF blurs them."""

import numpy as np

_TRACKS, _HOT_PIXELS = 4e-3, 5e-4
"""Per pixel."""
_TRACK_WIDTH = 0.45
"""σ in pixels."""
_STEPS = 32


def struck_pixels(seed: int, height: int, width: int) -> np.ndarray:
    """[H, W] electrons. A track is about 2 pixels long, rarely 15, and leaves about 600 electrons per pixel crossed."""
    random, charge = np.random.default_rng(seed), np.zeros((height, width), np.float32)
    count = random.poisson(_TRACKS * charge.size)
    middle = width * random.random(count) + 1j * height * random.random(count)
    length = random.lognormal(np.log(2), 0.8, count).clip(max=_STEPS)
    track = length * np.exp(1j * np.pi * random.random(count))
    points = middle[:, None] + track[:, None] * np.linspace(-0.5, 0.5, _STEPS)
    points += _TRACK_WIDTH * (random.standard_normal(points.shape) + 1j * random.standard_normal(points.shape))
    electrons = (random.lognormal(np.log(600), 0.5, count) * np.hypot(1, length) / _STEPS).repeat(_STEPS)
    edges = np.arange(height + 1), np.arange(width + 1)
    charge += np.histogram2d(points.imag.ravel(), points.real.ravel(), edges, weights=electrons)[0]
    hot = random.integers(charge.size, size=random.poisson(_HOT_PIXELS * charge.size))
    charge.flat[hot] += 50 * 100 ** random.random(len(hot))
    return charge
