"""A survey, and what every kind of likelihood must say of one.

A lens expects μ = μ_sub · E + its false-positive rate, where μ_sub includes any field haloes. It contributes e^−μ
without a detection and 1 − e^−μ with one. (O'Riordan's Eq. 9 prints e^+μ for the latter, which is not a probability.)
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.special import logsumexp

from inference.likelihoods.models import models
from sensitivity.maps.map import Exposure
from simlens.dark_matter.mass_function import MassFunction, Shape

CHUNK = 64


class Likelihood(Protocol):
    """How probable a survey's verdicts or scores are under each dark-matter model."""

    @property
    def population_term(self) -> str | None:
        """What it knows of the joint effect of undetectable haloes. Without any, no limit can be trusted."""

    def of_survey(self, survey: "Survey", f_sub: float | None) -> np.ndarray:
        """ln L, [models, bins of f_sub], with its own error marginalised. A given `f_sub` is one bin."""

    def of_each_lens(self, survey: "Survey", f_sub: float, chosen: list[int]) -> np.ndarray:
        """[`chosen` models, lenses]: each lens's own ln L at `f_sub`."""


@dataclass(frozen=True)
class Survey:
    """Lenses, and what the detector said of each."""

    exposure: Exposure
    detected: np.ndarray
    score: np.ndarray | None = None
    copies: np.ndarray | None = None
    """How many lenses each row stands for; by default one."""
    shape: Shape = "lovell2020"

    def log_likelihood(self, f_sub: float | None = None, likelihood: Likelihood | None = None) -> np.ndarray:
        """`Likelihood.of_survey`; by default from the maps alone."""
        return (likelihood or MapsAlone()).of_survey(self, f_sub)

    @property
    def models(self) -> list[MassFunction]:
        return models(self.shape)

    @cached_property
    def weights(self) -> np.ndarray:
        return np.ones(len(self.detected)) if self.copies is None else self.copies

    @property
    def detections(self) -> int:
        return int(self.weights @ self.detected)

    @cached_property
    def _parts(self) -> np.ndarray:
        return self.exposure.above(self.models, np.zeros(1))[..., 0]

    @property
    def counts(self) -> np.ndarray:
        """[models, lenses] detectable subhaloes per unit f_sub."""
        return self._parts[0]

    @property
    def field_counts(self) -> np.ndarray:
        """[models, lenses] detectable field haloes."""
        return self._parts[1]

    def of_verdicts(self, counts: np.ndarray, amplitudes: np.ndarray, of_field: np.ndarray | float = 1.0) -> np.ndarray:
        """ln L [models, nodes] for `counts` [models, lenses] times `amplitudes` [models or 1, nodes], and the field
        haloes times `of_field`, which is like `amplitudes`."""
        missed, found = self.weights * ~self.detected, np.flatnonzero(self.detected)
        total = -amplitudes * (counts @ missed)[:, None] - self._false_rate @ missed
        total -= of_field * (self.field_counts @ missed)[:, None]
        step = max(1, min(CHUNK, 2**22 // total.size))
        for start in range(0, len(found), step):
            some = found[start : start + step]
            mu = amplitudes[..., None] * counts[:, None, some] + self._false_rate[some]
            if self.exposure.layers is not None:
                mu += np.asarray(of_field)[..., None] * self.field_counts[:, None, some]
            total += log_chance(mu) @ self.weights[some]
        return total

    def of_each_verdict(self, counts: np.ndarray) -> np.ndarray:
        """ln L of each lens, if they expect `counts` [..., lenses]."""
        mu = counts + self._false_rate
        return np.where(self.detected, log_chance(mu), -mu)

    @cached_property
    def _false_rate(self) -> np.ndarray:
        return -np.log1p(-self.exposure.column("FPRATE"))


class MapsAlone:
    """Only haloes that the maps can detect one at a time count."""

    population_term = None

    def of_survey(self, survey: Survey, f_sub: float | None) -> np.ndarray:
        from inference.likelihoods.rate_factor import RateFactor  # That module builds on this one.

        return RateFactor.through([], survey.shape).of_survey(survey, f_sub)

    def of_each_lens(self, survey: Survey, f_sub: float, chosen: list[int]) -> np.ndarray:
        return survey.of_each_verdict((f_sub * survey.counts + survey.field_counts)[chosen])


def log_chance(mu: np.ndarray) -> np.ndarray:
    """ln of the chance of at least one event, where `mu` are expected."""
    with np.errstate(divide="ignore"):
        return np.log(-np.expm1(-mu))


def binned(log_likelihood: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """The mean likelihood over samples and each bin's nodes, from [samples, models, bins × nodes]."""
    shaped = log_likelihood.reshape(*log_likelihood.shape[:2], *nodes.shape)
    return logsumexp(shaped, (0, 3)) - math.log(len(shaped) * nodes.shape[1])
