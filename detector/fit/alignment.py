"""How one band's axes lie against another's."""

import numpy as np
from scipy import ndimage

from detector.fit.pairing import without_glow
from detector.prepare.band import Band
from detector.prepare.cutouts import Hints

_RADII, _ANGLES = np.arange(0.3, 3.5, 0.06), np.arange(180) * np.pi / 90
"""Arcsec, and radians."""
_ALIKE, _BETTER = 0.3, 0.9
"""Bands count as turned if they then correlate by the first, and as they lie by under the second times that."""
_STATED, _GUESSED = np.radians([0.2, 3.0])
"""How well a turn is known."""


def turn_between(band: Band, hints: Hints, first: Band, its_hints: Hints) -> tuple[np.ndarray, float]:
    """[2, 2] from the axes of `band` to those of the `first`, and its error in radians.

    Without sky coordinates in both, it is the turn or mirroring under which their light matches best.
    """
    if band is first:
        return np.eye(2), 0.0
    if hints.sky_axes is not None and its_hints.sky_axes is not None:
        return np.linalg.solve(its_hints.sky_axes, hints.sky_axes), _STATED
    ours, theirs = (np.fft.rfft(_polar(one)) for one in (band, first))
    match = np.fft.irfft(np.stack([ours.conj(), ours]) * theirs).sum(1)
    if match.max() < _ALIKE or match[0, 0] > _BETTER * match.max():
        return np.eye(2), _GUESSED
    mirrored, step = np.unravel_index(match.argmax(), match.shape)
    cos, sin = np.cos(_ANGLES[step]), np.sin(_ANGLES[step])
    return np.array([[cos, -sin], [sin, cos]]) * [1, 1 - 2 * mirrored], _GUESSED


def _polar(band: Band) -> np.ndarray:
    """[radii, angles] what is not round in the light about the lens, with a norm of 1."""
    centre = complex(*band.foreground.centre) + complex(band.image.shape[1] - 1, len(band.image) - 1) / 2
    places = centre + _RADII[:, None] / band.pixel_scale * np.exp(1j * _ANGLES)
    significance = without_glow(band.seen[0], band.pixel_scale) / band.seen[1]
    light = ndimage.map_coordinates(np.arcsinh((significance - 1.5).clip(min=0)), [places.imag, places.real], order=1)
    light = ndimage.gaussian_filter(light, 1, mode=("nearest", "wrap")) * np.sqrt(_RADII[:, None])
    light -= light.mean(1, keepdims=True)
    return light / (np.linalg.norm(light) + 1e-9)
