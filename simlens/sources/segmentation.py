"""Find and deblend the galaxies in a sky-subtracted image, with photutils."""

from collections.abc import Iterator

import numpy as np
from photutils.segmentation import deblend_sources, detect_sources
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet

from simlens.sources.denoise import MAD_TO_SIGMA

SMOOTHING = 1.5
# A galaxy ends where the smoothed image falls to this many times its noise.
EDGE_SIGMA = 2.5
MINIMUM_AREA = 20
# A peak is a separate galaxy when it holds this fraction of the blend's flux; fainter ones are clumps.
DEBLEND_CONTRAST = 0.05
# A galaxy is a blend when a neighbour touches it at this fraction of its peak or more.
BLEND_CONTRAST = 0.25
MARGIN = 2

Box = tuple[slice, ...]


def scatter(values: np.ndarray) -> float:
    """A standard deviation that ignores outliers."""
    return float(MAD_TO_SIGMA * np.median(np.abs(values - np.median(values))))


def smoothed(image: np.ndarray) -> np.ndarray:
    """The image on which galaxies are detected."""
    return ndimage.gaussian_filter(image, SMOOTHING)


def segments(smooth: np.ndarray, threshold: float | np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
    """Each object's box, with a margin where the image allows one, and its footprint within that box."""
    parts, _ = ndimage.label(smooth > threshold)
    if np.bincount(parts.ravel())[1:].max(initial=0) < MINIMUM_AREA:
        return
    found = detect_sources(smooth, threshold, MINIMUM_AREA)
    labels = deblend_sources(smooth, found, MINIMUM_AREA, contrast=DEBLEND_CONTRAST, contrast_method="basin").data
    labels = _rejoin_clumps(smooth, labels)
    for label, tight in enumerate(ndimage.find_objects(labels), start=1):
        box = tuple(slice(max(side.start - MARGIN, 0), side.stop + MARGIN) for side in tight)
        yield box, labels[box] == label


def is_blend(smooth: np.ndarray, footprint: np.ndarray) -> bool:
    """Whether the footprint ends while the light is still bright, as it does against a close neighbour."""
    border = ndimage.binary_dilation(footprint) & ~footprint
    return bool(smooth[border].max(initial=0) > BLEND_CONTRAST * smooth[footprint].max())


def _rejoin_clumps(smooth: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Merge touching segments that are blends of each other: they are the clumps of one galaxy."""
    peaks = np.zeros(labels.max() + 1)
    np.maximum.at(peaks, labels[labels > 0], smooth[labels > 0])
    galaxies = DisjointSet(range(len(peaks)))
    for light, label in ((smooth, labels), (smooth.T, labels.T)):
        touching = (label[1:] != label[:-1]) & (label[1:] > 0) & (label[:-1] > 0)
        first, second = label[1:][touching], label[:-1][touching]
        joined = light[1:][touching] > BLEND_CONTRAST * np.maximum(peaks[first], peaks[second])
        for pair in zip(first[joined].tolist(), second[joined].tolist(), strict=True):
            galaxies.merge(*pair)
    return np.unique([galaxies[label] for label in range(len(peaks))], return_inverse=True)[1][labels]
