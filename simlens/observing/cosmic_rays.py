"""Cosmic rays and hot pixels, as a single exposure by Hubble holds them. No PSF blurs them."""

import numpy as np
from scipy import ndimage

_TRACKS, _HOT_PIXELS = 1.5e-3, 3e-4
"""Per pixel."""
_TRACK_WIDTH = 0.5
"""σ in pixels, from charge diffusion and resampling."""
_STEPS = 32


def struck_pixels(seed: int, height: int, width: int) -> np.ndarray:
    """[H, W] electrons. Most tracks are 1–2 pixels long, and leave about 1,200 electrons in each pixel crossed."""
    random, edges = np.random.default_rng(seed), (np.arange(height + 1), np.arange(width + 1))
    count = random.poisson(_TRACKS * height * width)
    middle = width * random.random(count) + 1j * height * random.random(count)
    length = random.lognormal(0, 0.9, count).clip(max=_STEPS)
    track = length * np.exp(1j * np.pi * random.random(count))
    points = (middle[:, None] + track[:, None] * np.linspace(-0.5, 0.5, _STEPS)).ravel()
    electrons = (random.lognormal(np.log(1200), 0.6, count) * np.hypot(1, length) / _STEPS).repeat(_STEPS)
    tracks = np.histogram2d(points.imag, points.real, edges, weights=electrons)[0]
    charge = ndimage.gaussian_filter(tracks, _TRACK_WIDTH, output=np.float32)
    hot = random.integers(charge.size, size=random.poisson(_HOT_PIXELS * charge.size))
    charge.flat[hot] += 50 * 100 ** random.random(len(hot))
    return charge
