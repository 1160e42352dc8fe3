"""A PSF from a FITS file, brought to an image's pixels and centred on the middle one."""

import math

import numpy as np
from astropy.io import fits
from scipy.interpolate import make_interp_spline
from torch import Tensor

from simlens.observing.psf import MAX_PSF_SIZE, checked_psf
from simlens.runtime.errors import InputError

SCALE_KEYWORDS = ("PIXELSCL", "PIXSCALE", "PIXSCAL", "PIX_SCAL")
"""The side of the PSF's pixels, in arcsec."""
FACTOR_KEYWORDS = ("DET_SAMP", "OVERSAMP")
"""The PSF's pixels per pixel of the image. Where STPSF gives both, the first is that of its output."""
_FACTORS = 0.75, 100
_SAME_SCALE = 0.02
_CENTRED = 0.15
"""Pixels. The cores of Hubble's, JWST's and Euclid's model PSFs lie up to 0.07 from where they are meant to."""


def oversampling(header: fits.Header, pixel_scale: float, origin: str) -> float | None:
    """How many of a PSF's pixels span `pixel_scale` arcsec, if its header says. Errors name `origin`.

    A stated scale outranks a stated factor, which refers to the detector's pixels and not to a drizzled image's.
    """
    keyword = next((keyword for keyword in SCALE_KEYWORDS + FACTOR_KEYWORDS if keyword in header), None)
    if keyword is None:
        return None
    try:
        value = float(header[keyword])
        factor = value if keyword in FACTOR_KEYWORDS else pixel_scale / value
    except (ValueError, TypeError, ZeroDivisionError, fits.VerifyError):
        raise InputError(f"{origin}: its {keyword} must be a positive number.") from None
    if not _FACTORS[0] <= factor <= _FACTORS[1]:
        raise InputError(
            f"{origin}: its {keyword} of {value:g} does not suit an image with pixels of {pixel_scale:.4g}″. "
            "Correct the keyword, or give a PSF whose pixels are as fine as the image's."
        )
    # STPSF defines PIXELSCL as the scale after oversampling. The other keywords may hold the detector's.
    if keyword in SCALE_KEYWORDS[1:] and abs(factor - 1) <= _SAME_SCALE and header.get("OVERSAMP", 1) != 1:
        raise InputError(f"{origin}: its OVERSAMP says that it is oversampled and its {keyword} that it is not.")
    return factor


def resampled_psf(kernel: np.ndarray, factor: float, origin: str) -> Tensor:
    """`kernel`, with `factor` pixels to each of an image's, as a centred PSF for that image. Errors name `origin`.

    Each new pixel gets the flux between its edges, from a spline through the cumulative flux. That is exact
    wherever edges coincide, as for a shift by whole pixels or for binning 3×3 pixels into one.
    """
    if not np.isfinite(kernel).all() or kernel.sum() <= 0:
        return checked_psf(kernel, origin)
    factor = 1 if abs(factor - 1) <= _SAME_SCALE else factor
    centre = _centre(kernel, origin)
    if factor == 1 and np.array_equal(centre, np.array(kernel.shape) // 2) and all(side % 2 for side in kernel.shape):
        return checked_psf(kernel, origin)
    for middle in centre:
        side = len(kernel)
        half = math.ceil((max(middle, side - 1 - middle) + 0.5) / factor - 0.501)
        half = min(half, MAX_PSF_SIZE // 2)
        edges = (middle + 0.5 + factor * (np.arange(-half, half + 2) - 0.5)).clip(0, side)
        cumulative = np.pad(kernel.cumsum(0), [(1, 0), (0, 0)])
        kernel = np.diff(make_interp_spline(np.arange(side + 1), cumulative, min(5, side))(edges), axis=0).T
    lit = np.argwhere(np.abs(kernel) > 1e-12 * kernel.max())
    up, across = np.minimum(lit.min(0), np.array(kernel.shape) - 1 - lit.max(0))
    return checked_psf(kernel[up : -up or None, across : -across or None], origin)


def _centre(kernel: np.ndarray, origin: str) -> np.ndarray:
    """The (row, column) of the core: its centroid in a Gaussian window, which lopsided wings do not pull."""
    width = max(1.0, math.sqrt((kernel > kernel.max() / 2).sum() / math.pi) / 1.177)
    shape, light = np.array(kernel.shape), kernel.clip(min=0)
    rows, columns = map(np.arange, kernel.shape)
    centre = np.array(np.unravel_index(kernel.argmax(), kernel.shape), float)
    for _ in range(50):
        down, along = (
            np.exp(-0.5 * ((axis - at) / width) ** 2) for axis, at in zip((rows, columns), centre, strict=True)
        )
        centre = np.array([(down * rows) @ light @ along, down @ light @ (along * columns)]) / (down @ light @ along)
    middle = (shape - 1) / 2
    if ((np.abs(centre - middle) > 1) & (np.minimum(centre, shape - 1 - centre) < 2 * width)).any():
        raise InputError(f"{origin}: the PSF peaks at its edge. Give one that shows the whole core, near its middle.")
    for intended in (middle, centre.round()):
        centre = np.where(np.abs(centre - intended) < _CENTRED, intended, centre)
    return centre
