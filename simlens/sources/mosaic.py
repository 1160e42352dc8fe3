"""Cut galaxies from a mosaic, a tile at a time."""

from collections.abc import Iterator

import numpy as np
from astropy.io import fits
from photutils.background import Background2D
from scipy import ndimage
from tqdm import tqdm

from simlens.sources.denoise import fill_gaps, fine_noise
from simlens.sources.segmentation import EDGE_SIGMA, is_blend, segments, smoothed
from simlens.sources.stamp import Cutout

TILE = 2048
# Tiles overlap by this many pixels, so any galaxy that reaches no further from its peak is seen whole.
OVERLAP = 256
SKY_BOX = 128
MINIMUM_AREA = 100
MINIMUM_SIGNAL_TO_NOISE = 30.0
# Mosaics hold stars. This half-light radius removes them where the PSF's FWHM is up to about 4 pixels.
POINT_LIKE_RADIUS = 3.0


def mosaic_cutouts(prefix: str, pixels: np.ndarray | fits.Section, tile: int = TILE) -> Iterator[Cutout]:
    """Every clean galaxy in `pixels` [H, W], named by `prefix` and the "ROW-COLUMN" of its peak.

    Only one band of rows is in memory at a time. Zeros and non-finite pixels hold no data.
    """
    height, width = pixels.shape
    for top in tqdm(range(0, height, tile), desc=f"Cutting {prefix}", unit="band", leave=False, disable=None):
        first_row = max(top - OVERLAP, 0)
        band = pixels[first_row : min(top + tile + OVERLAP, height)]
        for left in range(0, width, tile):
            first_column = max(left - OVERLAP, 0)
            image = band[:, first_column : left + tile + OVERLAP].astype(float)
            for peak, cut, footprint, noise in _galaxies(image):
                row, column = peak + np.array([first_row, first_column])
                if top <= row < top + tile and left <= column < left + tile:
                    name = f"{prefix}{row:05d}-{column:05d}"
                    yield Cutout(name, cut, footprint, noise, POINT_LIKE_RADIUS, (row, column))


def _galaxies(image: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, float]]:
    """The peak (row, column), pixels, footprint and noise of each clean galaxy in one tile."""
    covered = np.isfinite(image) & (image != 0)
    if not _has_sky(covered):
        return
    # Lone bad pixels are filled in. Larger gaps, like the frame, spoil any galaxy that they touch.
    gaps = ndimage.binary_opening(~covered, np.ones((2, 2)))
    gaps[[0, -1], :] = gaps[:, [0, -1]] = True
    image = np.where(covered, image, 0)
    image = fill_gaps(image - _sky(image, covered).background, covered)
    smooth = smoothed(image)
    smooth_noise = _sky(smooth, covered).background_rms
    threshold = EDGE_SIGMA * smooth_noise
    quiet = covered & (smooth < threshold)
    if not (quiet.any() and smooth_noise[quiet].any()):
        return
    # The depth of a mosaic varies, but the ratio of two measures of its noise does not.
    fine_per_smooth = fine_noise(image, quiet) / np.median(smooth_noise[quiet])

    for box, footprint in segments(smooth, threshold):
        area = footprint.sum()
        if area < MINIMUM_AREA or (gaps[box] & ndimage.binary_dilation(footprint, iterations=2)).any():
            continue
        noise = float(fine_per_smooth * smooth_noise[box].mean())
        faint = image[box][footprint].sum() < MINIMUM_SIGNAL_TO_NOISE * noise * np.sqrt(area)
        if faint or is_blend(smooth[box], footprint):
            continue
        peak = np.unravel_index((smooth[box] * footprint).argmax(), footprint.shape)
        yield np.add(peak, (box[0].start, box[1].start)), image[box].copy(), footprint, noise


def _sky_box(shape: tuple[int, ...]) -> tuple[int, int]:
    return min(SKY_BOX, shape[0]), min(SKY_BOX, shape[1])


def _has_sky(covered: np.ndarray) -> bool:
    """Whether any box is at least half covered, so that the sky can be measured."""
    counts = covered
    for axis, side in enumerate(_sky_box(covered.shape)):
        counts = np.add.reduceat(counts, range(0, covered.shape[axis], side), axis=axis, dtype=np.int32)
    return bool(counts.max() >= np.prod(_sky_box(covered.shape)) / 2)


def _sky(image: np.ndarray, covered: np.ndarray) -> Background2D:
    return Background2D(image, _sky_box(image.shape), mask=~covered, exclude_percentile=75)
