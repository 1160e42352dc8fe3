"""Isolate the galaxy in an image that shows just one."""

import numpy as np
from scipy import ndimage

from simlens.sources.denoise import fill_gaps, fine_noise
from simlens.sources.segmentation import EDGE_SIGMA, is_blend, scatter, segments, smoothed
from simlens.sources.stamp import Cutout

SMALLEST_SIDE = 8
# Where the noise is lower still, as in a simulated galaxy, the edge lies at this fraction of the peak.
FAINTEST_EDGE = 1e-3


def stamp_cutout(name: str, image: np.ndarray) -> Cutout | None:
    """The galaxy in `image` [H, W], or None if there is none. Zeros and non-finite pixels hold no data."""
    covered = np.isfinite(image) & (image != 0)
    if min(image.shape) < SMALLEST_SIDE or not covered.any():
        return None
    image = np.where(covered, image, 0.0)
    frame = np.ones_like(covered)
    frame[1:-1, 1:-1] = False
    if covered[frame].mean() < 0.75 and (image[covered] < 0).mean() < 0.1:
        cutout = _cut_at_isophote(name, image, covered)
    else:
        cutout = _on_sky(name, image, covered)
    return None if cutout is None or _has_cosmic_ray(cutout) else cutout


def _has_cosmic_ray(cutout: Cutout) -> bool:
    """Whether a bright pixel rises further above its neighbours than any well-sampled PSF allows."""
    spike = cutout.image - 3 * ndimage.median_filter(cutout.image, 3)
    interior = ndimage.binary_erosion(cutout.footprint)
    return bool(spike[interior].max(initial=0) > 0.4 * cutout.image[cutout.footprint].max() + 5 * cutout.noise)


def _cut_at_isophote(name: str, image: np.ndarray, covered: np.ndarray) -> Cutout | None:
    """No sky is left, so the noise comes from the fainter half of the galaxy."""
    whole = covered | ndimage.binary_fill_holes(ndimage.binary_closing(covered))
    body = ndimage.binary_erosion(whole)
    if not body.any():
        return None
    # A pixel that fell below the isophote would be a pit: raise it to the isophote.
    image = np.where(whole & ~covered, np.percentile(image[covered], 2), image)
    smooth = smoothed(image)
    return Cutout(name, image, whole, fine_noise(image, body & (smooth <= np.median(smooth[body]))))


def _on_sky(name: str, image: np.ndarray, covered: np.ndarray) -> Cutout | None:
    """Measure the sky in the outskirts, and keep the object that comes closest to the centre."""
    depth = ndimage.distance_transform_cdt(np.pad(ndimage.binary_fill_holes(covered), 1))[1:-1, 1:-1]
    outskirts = covered & (depth <= max(2, min(image.shape) // 10))
    image = fill_gaps(image - np.median(image[outskirts]), covered)
    smooth = smoothed(image)
    threshold = max(EDGE_SIGMA * scatter(smooth[outskirts]), FAINTEST_EDGE * smooth.max())
    rows, columns = np.indices(image.shape)
    distance = np.hypot(rows - (image.shape[0] - 1) / 2, columns - (image.shape[1] - 1) / 2)
    central = min(segments(smooth, threshold), key=lambda found: distance[found[0]][found[1]].min(), default=None)
    if central is None:
        return None
    box, footprint = central
    if is_blend(smooth[box], footprint):
        return None
    return Cutout(name, image[box], footprint, fine_noise(image, outskirts))
