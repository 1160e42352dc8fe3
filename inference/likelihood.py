"""The likelihood of yes-or-no detections.

A lens expects μ = μ_sub · E + its false-positive rate, and contributes e^−μ without a detection and 1 − e^−μ
with one. (O'Riordan's Eq. 9 prints e^+μ for the latter, which is not a probability.)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logsumexp, ndtr

from sensitivity.maps import Exposure
from sensitivity.pseudo_mass import PseudoMassFunction, population_counts
from simlens.mass_function import MassFunction

LOG_M_HM = np.linspace(6, 11, 101)
"""The prior is uniform over this grid."""
F_SUB_PRIOR = (1e-3, 1e-1)
"""Log-uniform."""
MODELS = [MassFunction(1.0), *(MassFunction(1.0, float(log_m_hm)) for log_m_hm in LOG_M_HM)]
"""CDM, then each half-mode mass, per unit f_sub."""
_COLD = 5.0
"""Where CDM sits on the axis of log M_hm: no halo above 1e6 M☉ can tell the two apart."""
_PSEUDO_SAMPLES = 100


@dataclass(frozen=True)
class RateFactor:
    """E for each of `MODELS`, with its standard error."""

    mean: np.ndarray
    error: np.ndarray

    @classmethod
    def one(cls) -> Self:
        """No population term."""
        return cls(np.ones(len(MODELS)), np.zeros(len(MODELS)))

    @classmethod
    def through(cls, log_m_hm: Sequence[float | None], values: Sequence[float], errors: Sequence[float]) -> Self:
        """A smooth curve through measured factors, by Gaussian-process regression.

        Joining noisy points directly would put their scatter into the posterior as structure. The prior is any
        constant, plus variations over 1.5 dex as large as the mean excess over 1, and at least 0.2. Precise
        points are followed exactly.
        """
        measured = np.array([_COLD if value is None else max(value, _COLD) for value in log_m_hm])
        wanted = np.append(_COLD, LOG_M_HM)
        variation = max(0.2, abs(float(np.average(values, weights=1 / (np.square(errors) + 1e-4))) - 1))

        def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            distance = math.sqrt(5) * np.abs(a[:, None] - b) / 1.5
            return 100 + variation**2 * (1 + distance + distance**2 / 3) * np.exp(-distance)

        cross = covariance(measured, wanted)
        gain = np.linalg.solve(covariance(measured, measured) + np.diag(np.square(errors) + 1e-10), cross)
        variance = covariance(wanted, wanted).diagonal() - (gain * cross).sum(0)
        return cls(np.maximum(1 + (np.array(values) - 1) @ gain, 0.05), np.sqrt(variance.clip(min=0)))


@dataclass(frozen=True)
class Survey:
    """Lenses, and whether each gave a detection."""

    exposure: Exposure
    detected: np.ndarray

    def log_likelihood(
        self, f_sub: float | None = None, term: RateFactor | PseudoMassFunction | None = None
    ) -> np.ndarray:
        """ln L for each of `MODELS`, with f_sub (unless it is given) and the population `term` marginalised."""
        counts = self.exposure.expected(MODELS)
        if not isinstance(term, PseudoMassFunction):
            return self._marginal(counts, f_sub, term or RateFactor.one())
        samples = term.samples[:: max(1, len(term.samples) // _PSEUDO_SAMPLES)]
        each = [
            self._marginal(np.maximum(counts + np.outer(extra, self.exposure.host_mass), 0), f_sub, RateFactor.one())
            for extra in population_counts(samples, MODELS)
        ]
        return logsumexp(each, 0) - math.log(len(each))

    def _marginal(self, counts: np.ndarray, f_sub: float | None, factor: RateFactor) -> np.ndarray:
        """f_sub and E enter only as their product, so one integral covers both."""
        false_rate = -np.log1p(-self.exposure.column("FPRATE"))
        missed, result = ~self.detected, []
        for mu, mean, error in zip(counts, factor.mean, factor.error, strict=True):
            amplitude, weight = _amplitudes(f_sub, mean, error, int(self.detected.sum()))
            with np.errstate(divide="ignore"):
                found = np.log(-np.expm1(-np.outer(amplitude, mu[self.detected]) - false_rate[self.detected])).sum(1)
            result.append(logsumexp(found - amplitude * mu[missed].sum() - false_rate[missed].sum(), b=weight))
        return np.array(result)


def _amplitudes(f_sub: float | None, mean: float, error: float, detections: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights of the prior on f_sub · E, for a log-normal E, finer than the likelihood's peak."""
    width = math.sqrt(math.log1p((error / mean) ** 2))
    low, high = np.log(F_SUB_PRIOR if f_sub is None else (f_sub, f_sub)) + math.log(mean) - width**2 / 2
    width = max(width, 1e-9)
    start, stop = low - 6 * width, high + 6 * width
    edges = np.linspace(start, stop, 200 + math.ceil((stop - start) * math.sqrt(detections)))
    middle = (edges[1:] + edges[:-1]) / 2
    if f_sub is None:
        weight = ndtr((middle - low) / width) - ndtr((middle - high) / width)
    else:
        weight = np.diff(ndtr((edges - low) / width))
    return np.exp(middle), weight / weight.sum()
