"""Find galaxies that are copies of one picture, however each was turned, flipped or rescaled."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from simlens.sources.library import STAMP_SIZE
from simlens.sources.polar import correlate, harmonics, normalised
from simlens.sources.stamp import CENTRE, Galaxy

COPY_CORRELATION = 0.9
# Copies differ by less than this in the logarithm of their axis ratio.
SHAPE_TOLERANCE = 0.1

# In units of the galaxy's second moments.
_PIXEL = 0.125
_GRID = _PIXEL * (np.indices((57, 57)) - 28.0)
_RADII = np.arange(0.4, 2.7, 0.2) / _PIXEL
_OFFSETS = np.indices((STAMP_SIZE, STAMP_SIZE)).reshape(2, -1) - CENTRE


def copies(galaxies: Sequence[Galaxy]) -> Iterator[tuple[int, int]]:
    """Pairs of indices whose departures from a smooth ellipse correlate at some rotation and flip."""
    elongation, departures = map(np.array, zip(*map(_departure, galaxies), strict=True))
    for i in range(1, len(galaxies)):
        alike = np.flatnonzero(np.abs(elongation[:i] - elongation[i]) < SHAPE_TOLERANCE)
        correlation = correlate(departures[i : i + 1], departures[alike]).max(axis=(0, 2, 3))
        yield from ((int(j), i) for j in alike[correlation > COPY_CORRELATION])


def _departure(galaxy: Galaxy) -> tuple[float, np.ndarray]:
    """The log of the axis ratio, and the harmonics of the galaxy once it is made round and of unit size."""
    variances, axes = np.linalg.eigh(_OFFSETS * galaxy.stamp.ravel() @ _OFFSETS.T)
    points = CENTRE + np.tensordot(axes * np.sqrt(variances), _GRID, axes=1)
    view = np.sqrt(ndimage.gaussian_filter(ndimage.map_coordinates(galaxy.stamp, points, order=1), 1.0))
    coefficients = harmonics(view, _RADII, np.zeros((1, 2)))[0]
    # Low harmonics hold most of the power and little of the identity.
    emphasis = np.minimum(np.arange(len(coefficients), dtype=np.float32), 6)[:, None]
    return float(np.log(variances[1] / variances[0]) / 2), normalised(coefficients * emphasis)
