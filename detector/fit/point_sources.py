"""Lensed quasars. Microlensing and variability give their images fluxes that no smooth lens and no source can."""

import numpy as np
from scipy import ndimage

from detector.fit.foreign import Sorting

_BRIGHT, _DOMINANT = 25.0, 0.75
"""The least significance of an image, and the least share of the lensed light's squared significance that they hold."""
_UNRESOLVED, _BLURRED = 0.07, 0.4
"""The most that an image may be longer than wide, and wider than the PSF. Both are variances, over that of its core."""
_SAMPLING, _HALF = 0.25, 4
"""Pixels² that a point between pixels adds to those, and the half-width of the patch that is fitted."""


def is_quasar(sorting: Sorting) -> bool:
    """Whether most of the lensed light is in two or more points. A lens would stretch anything larger."""
    peaks, band = sorting.peaks, sorting.blind.band
    power = peaks.power * ~sorting.foreign
    kernel, middle = np.pad(band.psf, _HALF + 2), len(band.psf) // 2 + _HALF + 2
    orders = (0, 0), (0, 1), (1, 0), (0, 2), (2, 0), (1, 1)
    stencils = [1], [-0.5, 0, 0.5], [1, -2, 1]
    shapes = [ndimage.correlate(kernel, np.outer(stencils[up], stencils[across])) for up, across in orders]
    window = (slice(middle - _HALF, middle + _HALF + 1),) * 2
    design = np.array([shape[window].ravel() for shape in shapes] + [np.ones((2 * _HALF + 1) ** 2)]).T
    residual, core, points = np.pad(band.residual, _HALF), 1 / (2 * np.pi * band.psf.max()), []
    for index in np.flatnonzero((peaks.significance > _BRIGHT) & (power > 0.05 * power.sum())):
        patch = residual[*(slice(axis[index], axis[index] + 2 * _HALF + 1) for axis in peaks.pixels)]
        flux, *moments, _ = np.linalg.lstsq(design, patch.ravel())[0]
        x, y, xx, yy, xy = np.array(moments) / flux
        narrow, wide = np.linalg.eigvalsh([[2 * xx - x * x, xy - x * y], [xy - x * y, 2 * yy - y * y]])
        if wide - narrow < _UNRESOLVED * core + _SAMPLING and wide < _BLURRED * core + _SAMPLING:
            points.append(index)
    return len(points) >= 2 and bool(power[points].sum() > _DOMINANT * power.sum())
