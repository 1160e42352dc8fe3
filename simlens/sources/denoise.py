"""Remove pixel noise from a galaxy while keeping its clumps and arms."""

import numpy as np
from scipy import ndimage

# Widths, in pixels, of the Gaussians whose differences divide an image into bands of detail.
BAND_WIDTHS = (0.8, 1.6, 3.2)
# Each band's noise over the finest band's, when neighbouring pixels correlate at 0.3, as after drizzling.
BAND_NOISE = (1.0, 0.45, 0.27)
# Detail survives where its local power exceeds this many times that of the noise.
POWER_THRESHOLD = 3.0
MAD_TO_SIGMA = 1.4826


def fine_noise(image: np.ndarray, quiet: np.ndarray) -> float:
    """The noise in the finest band, in the image's units, measured where the mask `quiet` is set."""
    detail = image - ndimage.gaussian_filter(image, BAND_WIDTHS[0])
    return float(MAD_TO_SIGMA * np.median(np.abs(detail[quiet] - np.median(detail[quiet]))))


def denoise(image: np.ndarray, noise: float) -> np.ndarray:
    """Apply a local Wiener gain to each band of detail. `noise` is as `fine_noise` measures it.

    The gain varies smoothly, so unlike a threshold on single pixels it leaves no isolated specks.
    """
    if noise == 0:
        return image
    kept = np.zeros_like(image)
    finer = image
    for width, relative_noise in zip(BAND_WIDTHS, BAND_NOISE, strict=True):
        coarser = ndimage.gaussian_filter(image, width)
        detail = finer - coarser
        power = ndimage.gaussian_filter(detail**2, 1.5 * width)
        floor = POWER_THRESHOLD * (relative_noise * noise) ** 2
        kept += detail * (1 - floor / np.maximum(power, floor))
        finer = coarser
    return kept + finer


def fill_gaps(image: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """Give each pixel without data the mean of its covered neighbours, or 0 if it has none."""
    image = np.where(covered, image, 0)
    if covered.all():
        return image
    weight = ndimage.uniform_filter(covered.astype(image.dtype), 3)
    mean = ndimage.uniform_filter(image, 3) / np.maximum(weight, 1 / 9)
    return np.where(covered, image, mean)
