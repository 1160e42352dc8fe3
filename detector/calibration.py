"""What a score means: how often smooth lenses exceed it."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from scipy.special import log_ndtr

from simlens.runtime.errors import InputError

if TYPE_CHECKING:
    from simlens.runtime.results import Figure

Conditions = Literal["ideal", "real"]
"""`ideal` is an exact PSF, uncorrelated noise and no lens galaxy; `real` has the systematics of the model's config."""
HIGHEST_RATE = 0.05
_TAIL_SHARE, _SHORTEST_TAIL, _FEWEST = 0.002, 30, 10


@dataclass(frozen=True)
class Calibration:
    """The highest scores among `lenses` smooth ones. An exponential tail stands for the top 0.2%, or the top 30."""

    lenses: int
    top_scores: tuple[float, ...]
    """Descending."""

    @classmethod
    def of(cls, scores: np.ndarray) -> Self:
        """From all scores, with NaN for a lens that got a status and so cannot be a false positive."""
        scored = np.sort(scores[np.isfinite(scores)])[::-1]
        if len(scored) <= _FEWEST:
            raise InputError(f"Only {len(scored)} calibration lenses got a score: train for longer, on more images.")
        return cls(len(scores), tuple(scored[: max(_FEWEST, math.ceil(HIGHEST_RATE * len(scores))) + 1].tolist()))

    def threshold(self, rate: float) -> float:
        """The score that a share `rate` of smooth lenses exceed."""
        count, start, scale = self._tail
        if rate * self.lenses > count:
            return float(np.interp(rate * self.lenses, np.arange(len(self.top_scores)), self.top_scores))
        return start + scale * math.log(count / (rate * self.lenses))

    def rate(self, threshold: float) -> float:
        """The share of smooth lenses above `threshold`: the inverse of `threshold`."""
        count, start, scale = self._tail
        if threshold < self.top_scores[-1]:
            raise InputError(f"Over {HIGHEST_RATE:.0%} of smooth lenses pass a threshold of {threshold:.3g}: raise it.")
        if threshold < start:
            return (
                float(np.interp(-threshold, np.negative(self.top_scores), np.arange(len(self.top_scores))))
                / self.lenses
            )
        return count / self.lenses * math.exp((start - threshold) / scale)

    @property
    def _tail(self) -> tuple[int, float, float]:
        count = min(max(_SHORTEST_TAIL, round(_TAIL_SHARE * self.lenses)), len(self.top_scores) - 1)
        start = self.top_scores[count]
        return count, start, max(float(np.mean(self.top_scores[:count])) - start, 1e-9)


def threshold_error(scores: np.ndarray, galaxy: np.ndarray, rate: float) -> float:
    """The standard error of the threshold. Whole galaxies are resampled, since poor fits cluster by galaxy."""
    groups, random = [scores[galaxy == name] for name in np.unique(galaxy)], np.random.default_rng(0)
    samples = (np.concatenate([groups[i] for i in random.integers(len(groups), size=len(groups))]) for _ in range(200))
    usable = (sample for sample in samples if np.isfinite(sample).sum() > _FEWEST)
    return float(np.std([Calibration.of(sample).threshold(rate) for sample in usable]))


def nominal_logit(sigma: float) -> float:
    """The logit at which the classifier's own probability reads as a two-sided `sigma`."""
    log_tail = math.log(2) + float(log_ndtr(-sigma))
    return math.log1p(-math.exp(log_tail)) - log_tail


def plot_calibrations(calibrations: dict[Conditions, Calibration]) -> "Figure":
    from simlens.runtime.results import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes, rates = figure.subplots(), np.geomspace(1e-5, _TAIL_SHARE, 50)
    for (conditions, calibration), colour in zip(calibrations.items(), ("C0", "C1"), strict=True):
        shares = np.arange(1, len(calibration.top_scores) + 1) / calibration.lenses
        axes.step(calibration.top_scores, shares, color=colour, label=f"{conditions}: {calibration.lenses:,} lenses")
        axes.plot([calibration.threshold(rate) for rate in rates], rates, "--", color=colour)
    axes.set(yscale="log", xlabel="Threshold", ylabel="False-positive rate", title="Smooth lenses, and the tail fit")
    axes.legend()
    return figure
