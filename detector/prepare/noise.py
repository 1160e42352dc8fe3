"""The noise as it really is: its level against the noise map's, and the filter that makes it independent."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage, signal

from detector.prepare.gaussians import smoothed

_LAGS, _PERIOD = 3, 32
"""Pixels that are the first apart, or further, are taken to be independent."""
_NOISELESS = 0.01
"""An image with less than this share of its stated variance is a model, and keeps its noise map."""
_DEEPEST = 0.08
"""The least power that any scale is believed to have, over that of the largest. Resampling leaves some with none."""


@dataclass(frozen=True)
class Noise:
    """Drizzling shares noise between pixels. One small filter undoes that, for the data and for the PSF alike."""

    covariance: np.ndarray
    """[7, 7] by the offset between two pixels, in units of the stated variance."""

    @classmethod
    def of(cls, residual: np.ndarray, weight: np.ndarray) -> Self:
        """From the blank parts of an image whose galaxy is subtracted. `weight` is 0 where it is of no use."""
        whitened, usable = residual * np.sqrt(weight), weight > 0
        single = abs(whitened - ndimage.uniform_filter(whitened, 5))
        wide = abs(smoothed(whitened, usable.astype(np.float32), 1.5)[0])
        if not (usable.sum() > 100 and np.median(single[usable]) > 1e-3):
            return cls(np.pad([[1.0]], _LAGS))
        lit = (single > 7 * np.median(single[usable])) | (wide > 2 * np.percentile(wide[usable], 10) / 0.063)
        blank = usable & ~ndimage.binary_dilation(lit, iterations=2)
        blank = blank if blank.sum() > 300 else usable
        values, seen, reach = np.where(blank, whitened, 0.0), blank.astype(float), _LAGS + 2

        def lagged(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            return signal.correlate(np.pad(first, reach), second, "valid", "fft")

        # Differences between pixels hardly see what light is left, as products would.
        squares, pairs = lagged(values**2, seen), lagged(seen, seen).clip(min=1)
        differences = ((squares + squares[::-1, ::-1]) / 2 - lagged(values, values)) / pairs
        offsets = abs(np.indices(differences.shape) - reach)
        squared, far = (offsets**2).sum(0), offsets.max(0) >= _LAGS
        growth, variance = np.polyfit(squared[far], differences[far], 1)
        if not variance > _NOISELESS:
            return cls(np.pad([[1.0]], _LAGS))
        correlation = np.where(far, 0, 1 - (differences - growth * squared) / variance)[2:-2, 2:-2]
        error = 1.5 / np.sqrt(blank.sum())
        correlation *= (abs(correlation) / error - 2).clip(0, 1) * (abs(correlation) > 0.015)
        return cls(correlation * (variance if abs(variance - 1) > 3 * error else 1))

    @property
    def scatter(self) -> float:
        """Of one pixel, over the stated σ."""
        return float(np.sqrt(self.covariance[_LAGS, _LAGS]))

    @property
    def correlation(self) -> float:
        """Between adjacent pixels."""
        return float(self.covariance[_LAGS, _LAGS + 1] + self.covariance[_LAGS + 1, _LAGS]) / 2 / self.scatter**2

    @property
    def variance(self) -> float:
        """Of a pixel after `whitened`, over the stated one. It is also what sums over many pixels see."""
        return float(max(self.covariance.sum(), self.scatter**2 / 2))

    def whitened(self, picture: np.ndarray) -> np.ndarray:
        """With independent noise, and the same flux."""
        if np.count_nonzero(self.covariance) == 1:
            return picture
        power = np.fft.rfft2(np.roll(np.pad(self.covariance, (0, _PERIOD - 2 * _LAGS - 1)), -_LAGS, (0, 1))).real
        kernel = np.fft.irfft2((power / self.variance).clip(min=_DEEPEST) ** -0.5)
        kernel = np.roll(kernel, _LAGS, (0, 1))[: 2 * _LAGS + 1, : 2 * _LAGS + 1]
        return ndimage.correlate(picture, kernel + (1 - kernel.sum()) / kernel.size, mode="nearest")


def rebalanced(residual: np.ndarray, weight: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """`weight`, with the photon noise of bright pixels in the proportion to the sky's that the `residual` shows.

    Many a noise map adds true photon counts to the sky's measured scatter, which resampling has lowered.
    """
    usable = ndimage.binary_erosion(usable & (weight > 0), np.ones((3, 3)))
    if not usable.any():
        return weight
    share = (1 - weight / np.percentile(weight[usable], 90)).clip(0, 1)
    # Smooth light all but cancels in second differences along both axes.
    rough = abs(ndimage.correlate(residual, np.outer([1, -2, 1], [1, -2, 1]))) * np.sqrt(weight)
    smooth_share = ndimage.uniform_filter(share, 3)
    faint, bright = usable & (smooth_share < 0.25), usable & (smooth_share > 0.4)
    if min(faint.sum(), bright.sum()) < 100 or not np.median(rough[faint]) > 0:
        return weight
    ratio, error = (
        (np.median(rough[bright]) / np.median(rough[faint])) ** 2,
        3.3 * np.sqrt(1 / bright.sum() + 1 / faint.sum()),
    )
    low, high = share[faint].mean(), share[bright].mean()
    # What is left of the arcs and the galaxy can only raise the ratio, so only a low one is believed.
    factor = max(1 + (ratio - 1) / (high - ratio * low), 0.3) if ratio < 1 - 2 * error else 1
    return (weight / (1 + (factor - 1) * share)).astype(np.float32)
