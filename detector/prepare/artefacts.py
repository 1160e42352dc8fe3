"""Pixels that no light through the telescope could have made: blank edges, cosmic rays, and hot or cold pixels."""

import numpy as np
from scipy import ndimage

_MANY = 3
"""With so many certain cosmic rays an image is a single exposure, and its doubtful ones are masked too."""
_OFFSETS = np.indices((9, 9)).reshape(2, -1) - 4
_DISTANCE = np.hypot(*_OFFSETS)
_WING, _AROUND = (_DISTANCE >= 2) & (_DISTANCE < 2.9), _DISTANCE >= 3.6


def blank(image: np.ndarray) -> np.ndarray:
    """True in areas that a pipeline has filled with one value. In a model without noise, there are none."""
    flat = ndimage.maximum_filter(image, 3) == ndimage.minimum_filter(image, 3)
    rough = np.sign(np.diff(image, 2)[:, 1:] * np.diff(image, 2)[:, :-1])
    return ndimage.binary_dilation(flat, np.ones((5, 5))) & ((rough < 0).sum() > (rough > 0).sum())


def spikes(residual: np.ndarray, sigma: np.ndarray, psf: np.ndarray) -> tuple[np.ndarray, bool]:
    """A mask of pits and of peaks that lack the wings of the `psf`, and whether there are many such peaks.

    Even a lensed point has those wings, and light about it only adds to them, so compact knots are kept.
    `sigma` is infinite where a pixel is masked.
    """
    height = (residual - ndimage.median_filter(residual, 5)) / sigma
    peaks = np.argwhere((height > 4) & (residual == ndimage.maximum_filter(residual, 3)))
    patches, sigmas = (
        np.pad(plane, 4, "reflect")[*(peaks.T[..., None] + _OFFSETS[:, None] + 4)] for plane in (residual, sigma)
    )
    (peak, core, wing), noise = _shape(patches), np.median(sigmas[:, _WING], axis=1)
    own_peak, own_core, own_wing = _shape(np.pad(psf, 4)[*(_OFFSETS + len(psf) // 2 + 4)])
    expected = core * own_wing / own_core
    is_single = peak * own_core / own_peak > 1.5 * (core + 9 * noise)
    certain = (0.7 * expected - wing > 1.4 * noise) | is_single
    doubtful = (wing < 1.1 * expected + 0.6 * noise) & (certain.sum() >= _MANY)
    seeds = np.zeros(residual.shape, bool)
    seeds[*peaks[certain | doubtful].T] = True
    tracks = ndimage.binary_dilation(seeds, np.ones((3, 3)), 3, mask=height > 2.5)
    return ndimage.binary_dilation(tracks) | ((height < -6) & (residual < -5 * sigma)), bool(certain.sum() >= _MANY)


def _shape(patches: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The peak, the sum of the middle 3² pixels and the wings' median, all over the surroundings."""
    above = patches - np.median(patches[..., _AROUND], axis=-1, keepdims=True)
    return above[..., _DISTANCE.argmin()], above[..., _DISTANCE < 1.5].sum(-1), np.median(above[..., _WING], axis=-1)
