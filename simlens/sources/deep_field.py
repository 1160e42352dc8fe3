"""Cut galaxies from the picture of the Hubble eXtreme Deep Field that ships in scikit-image."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage
from skimage.data import hubble_deep_field
from skimage.segmentation import watershed

from simlens.sources.denoise import fine_noise
from simlens.sources.stamp import Cutout

# The picture does not record its stretch. We take flux ∝ sinh(STRETCH × level), with levels from 0 to 1.
STRETCH = 4.0
# A blur, in pixels, that removes the ringing left by the picture's sharpening and JPEG compression.
SOFTENING = 0.6
# Isophotes, in levels above the sky: where a galaxy ends, and what its core must reach.
EDGE_LEVEL = 0.035
CORE_LEVEL = 0.16
MINIMUM_AREA = 52
# A galaxy is a blend when a neighbour touches it at this fraction of its peak level or more.
BLEND_CONTRAST = 0.45
# (row, column) of the two stars with diffraction spikes, which their halos make look extended.
STARS = ((166, 254), (578, 754))
STAR_RADIUS = 30
POINT_LIKE_RADIUS = 1.65
MARGIN = 2


def deep_field_cutouts() -> Iterator[Cutout]:
    """Every galaxy that is clear of stars, neighbours and the frame, named "xdf/ROW-COLUMN" by its peak."""
    level = hubble_deep_field().mean(axis=2) / 255
    level -= np.median(level)
    flux = np.sinh(STRETCH * ndimage.gaussian_filter(level, SOFTENING))
    smooth = ndimage.gaussian_filter(level, 1.0)
    noise = fine_noise(flux, smooth < EDGE_LEVEL)
    segments = _segments(smooth)

    for label, box in enumerate(ndimage.find_objects(segments), start=1):
        if any(s.start < MARGIN or s.stop > size - MARGIN for s, size in zip(box, level.shape, strict=True)):
            continue
        box = tuple(slice(s.start - MARGIN, s.stop + MARGIN) for s in box)
        footprint = segments[box] == label
        if footprint.sum() < MINIMUM_AREA:
            continue
        own = smooth[box] * footprint
        row, column = np.add(np.unravel_index(own.argmax(), own.shape), (box[0].start, box[1].start))
        if any(np.hypot(row - star[0], column - star[1]) < STAR_RADIUS for star in STARS):
            continue
        border = ndimage.binary_dilation(footprint) & ~footprint
        if smooth[box][border].max() > BLEND_CONTRAST * own.max():
            continue
        yield Cutout(f"xdf/{row:04d}-{column:04d}", flux[box], footprint, noise, POINT_LIKE_RADIUS, (row, column))


def _segments(smooth: np.ndarray) -> np.ndarray:
    """Label each galaxy out to the edge isophote. Peaks are separate galaxies if a deep valley parts them."""
    local_peak = ndimage.maximum_filter(smooth, 9)
    cores, _ = ndimage.label((smooth > CORE_LEVEL) & (smooth > 0.6 * local_peak))
    return watershed(-smooth, cores, mask=smooth > EDGE_LEVEL)
