"""The likelihood of a survey: of its yes-or-no verdicts, or of its scores.

A lens expects μ = μ_sub · E + its false-positive rate, and contributes e^−μ without a detection and 1 − e^−μ
with one. (O'Riordan's Eq. 9 prints e^+μ for the latter, which is not a probability.)
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logsumexp

from inference.likelihoods.models import MODELS, f_sub_nodes
from inference.likelihoods.rate_factor import RateFactor
from sensitivity.excess.scores import ScoreModel
from sensitivity.maps.map import Exposure
from sensitivity.pseudo_mass import PseudoMassFunction, population_counts

Term = RateFactor | PseudoMassFunction | ScoreModel
"""What the trials add to the maps."""
_PSEUDO_SAMPLES, _CHUNK = 64, 64


@dataclass(frozen=True)
class Survey:
    """Lenses, and what the detector said of each."""

    exposure: Exposure
    detected: np.ndarray
    score: np.ndarray | None = None
    copies: np.ndarray | None = None
    """How many lenses each row stands for; by default one."""

    def log_likelihood(self, f_sub: float | None = None, term: Term | None = None) -> np.ndarray:
        """ln L, [`MODELS`, bins of f_sub], with the error of `term` marginalised. A given `f_sub` is one bin."""
        if isinstance(term, ScoreModel):
            return self._of_scores(f_sub, term)
        if isinstance(term, PseudoMassFunction):
            return self._with_pseudo_masses(f_sub, term)
        return self._with_factor(f_sub, term or RateFactor.one())

    def contributions(self, f_sub: float, term: Term | None, models: list[int]) -> np.ndarray:
        """[`models`, lenses]: each lens's own ln L at `f_sub`, for the mean of `term`."""
        if isinstance(term, ScoreModel):
            level = self._levels(term)
            own, higher = (
                np.tensordot(f_sub ** np.arange(3), rates.mean(1), 1)
                for rates in term.rates(self.exposure, [MODELS[i] for i in models], level)
            )
            return np.where(level > 0, _log_chance(own), 0) - higher
        if isinstance(term, PseudoMassFunction):
            counts = self._boosted(population_counts(term.samples, MODELS).mean(0))
        else:
            counts = self._counts * (term or RateFactor.one()).at(np.array([f_sub]))
        mu = f_sub * counts[models] + self._false_rate
        return np.where(self.detected, _log_chance(mu), -mu)

    @cached_property
    def _copies(self) -> np.ndarray:
        return np.ones(len(self.detected)) if self.copies is None else self.copies

    @property
    def detections(self) -> int:
        return int(self._copies @ self.detected)

    @cached_property
    def _counts(self) -> np.ndarray:
        return self.exposure.expected(MODELS)

    @cached_property
    def _false_rate(self) -> np.ndarray:
        return -np.log1p(-self.exposure.column("FPRATE"))

    def _boosted(self, extra: np.ndarray) -> np.ndarray:
        return np.maximum(self._counts + np.outer(extra, self.exposure.host_mass), 0)

    def _levels(self, model: ScoreModel) -> np.ndarray:
        assert self.score is not None
        return model.level(self.score)

    def _of_verdicts(self, counts: np.ndarray, amplitudes: np.ndarray) -> np.ndarray:
        """[models, nodes] if the lenses expect `counts` [models, lenses] times `amplitudes` [models or 1, nodes]."""
        missed, found = self._copies * ~self.detected, np.flatnonzero(self.detected)
        total = -amplitudes * (counts @ missed)[:, None] - self._false_rate @ missed
        for start in range(0, len(found), _CHUNK):
            some = found[start : start + _CHUNK]
            mu = amplitudes[..., None] * counts[:, None, some] + self._false_rate[some]
            total += _log_chance(mu) @ self._copies[some]
        return total

    def _with_factor(self, f_sub: float | None, factor: RateFactor) -> np.ndarray:
        amplitudes, weight = factor.quadrature(f_sub, math.ceil(math.sqrt(self.detections)))
        each = self._of_verdicts(self._counts, amplitudes)
        peak = np.maximum(each.max(1, keepdims=True), -1e300)
        with np.errstate(divide="ignore"):
            return peak + np.log((weight @ np.exp(each - peak)[..., None])[..., 0])

    def _with_pseudo_masses(self, f_sub: float | None, term: PseudoMassFunction) -> np.ndarray:
        nodes = f_sub_nodes(f_sub, self.detections)
        extras = population_counts(term.samples[:: max(1, len(term.samples) // _PSEUDO_SAMPLES)], MODELS)
        return _binned(np.stack([self._of_verdicts(self._boosted(one), nodes.reshape(1, -1)) for one in extras]), nodes)

    def _of_scores(self, f_sub: float | None, model: ScoreModel) -> np.ndarray:
        level = self._levels(model)
        nodes = f_sub_nodes(f_sub, self.detections)
        powers, total = nodes.ravel() ** np.arange(3)[:, None], np.zeros((len(model.weights), len(MODELS), nodes.size))
        for some in np.array_split(np.arange(len(level)), math.ceil(len(level) / (8 * _CHUNK))):
            own, higher = model.rates(self.exposure.select(some), MODELS, level[some])
            total -= np.tensordot(higher @ self._copies[some], powers, (0, 0))
            raised = level[some] > 0
            for refit, rates in enumerate(own[..., raised].swapaxes(0, 1)):
                total[refit] += self._copies[some][raised] @ _log_chance(np.tensordot(rates, powers, (0, 0)))
        return _binned(total, nodes)


def _log_chance(mu: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(-np.expm1(-mu))


def _binned(log_likelihood: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """The mean likelihood over samples and each bin's nodes, from [samples, models, bins × nodes]."""
    shaped = log_likelihood.reshape(*log_likelihood.shape[:2], *nodes.shape)
    return logsumexp(shaped, (0, 3)) - math.log(len(shaped) * nodes.shape[1])
