"""The default likelihood of verdicts: the measured excess is a factor E(M_hm, f_sub) on the expected detections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import log_softmax, logsumexp, ndtr

from inference.likelihoods.models import LOG_M_HM, f_sub_edges, f_sub_nodes, models
from inference.likelihoods.survey import Survey, binned
from sensitivity.excess.measurement import Excess
from simlens.dark_matter.mass_function import Shape

_COLD = 5.0
"""Where CDM sits on the axis of log M_hm: no halo above 1e6 M☉ can tell the two apart."""
_LIGHT = np.linspace(6, 9.5, 36)


class Measured(NamedTuple):
    """One experiment's factor."""

    log_m_hm: float | None
    f_sub: float
    value: float
    error: float


@dataclass(frozen=True)
class RateFactor:
    """E for each model at one f_sub, with its standard error, and how CDM's changes at others."""

    mean: np.ndarray
    error: np.ndarray
    f_subs: tuple[float, ...] = (0.01,)
    shifts: tuple[float, ...] = (0.0,)
    shape: Shape = "lovell2020"
    population_term: str | None = "excess"
    _quadratures: dict[tuple[float | None, int], tuple[np.ndarray, np.ndarray]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @classmethod
    def of(cls, excess: Excess, shape: Shape = "lovell2020") -> Self:
        rows = [row for row in excess.of_kind("mass_function") if math.isfinite(row.rate_factor)]
        points = [Measured(row.log_m_hm, row.f_sub, row.rate_factor, row.excess_error) for row in rows]
        return cls.through(points, shape)

    @classmethod
    def through(cls, points: Sequence[Measured], shape: Shape = "lovell2020") -> Self:
        """Smooth curves through measured factors. The first point's f_sub is the one at which M_hm varies.

        Without any points E is 1, and there is no population term.
        """
        if not points:
            return cls(np.ones(1 + len(LOG_M_HM)), np.zeros(1 + len(LOG_M_HM)), shape=shape, population_term=None)
        base = points[0].f_sub
        curve, shifts = cls(*_regression([point for point in points if point.f_sub == base])), {base: 0.0}
        for point in points:
            if point.f_sub != base and point.log_m_hm is None:
                # A shift is believed as far as it stands out from its error, given that 0.5 is a usual size.
                shifts[point.f_sub] = (point.value - curve.mean[0]) / (1 + (point.error / 0.5) ** 2)
        f_subs, values = zip(*sorted(shifts.items()), strict=True)
        return replace(curve, f_subs=f_subs, shifts=values, shape=shape)

    def at(self, f_sub: np.ndarray) -> np.ndarray:
        """[models, len(f_sub)]. It is constant beyond the f_sub that were measured."""
        shift = np.interp(np.log(f_sub), np.log(self.f_subs), self.shifts)
        # The light haloes' joint effect is in proportion to their Σ m².
        power = np.array([model.per_dex(_LIGHT) @ 100**_LIGHT for model in models(self.shape)])
        return np.maximum(self.mean[:, None] + np.outer(power / power[0], shift), 0.05)

    def of_survey(self, survey: Survey, f_sub: float | None) -> np.ndarray:
        if survey.exposure.layers is not None:
            return self._with_field_haloes(survey, f_sub)
        amplitudes, weight = self.quadrature(f_sub, math.ceil(math.sqrt(survey.detections)))
        each = survey.of_verdicts(survey.counts, amplitudes)
        peak = np.maximum(each.max(1, keepdims=True), -1e300)
        with np.errstate(divide="ignore"):
            return peak + np.log((weight @ np.exp(each - peak)[..., None])[..., 0])

    def of_each_lens(self, survey: Survey, f_sub: float, chosen: list[int]) -> np.ndarray:
        counts = f_sub * survey.counts + survey.field_counts
        return survey.of_each_verdict((counts * self.at(np.array([f_sub])))[chosen])

    def _with_field_haloes(self, survey: Survey, f_sub: float | None) -> np.ndarray:
        """They do not scale with f_sub, so f_sub and E each need nodes of their own."""
        nodes, width = f_sub_nodes(f_sub, survey.detections), self._log_width
        count = math.ceil(4 * math.hypot(1, width.max() * math.sqrt(survey.detections))) if self.error.any() else 0
        steps = np.linspace(-5, 5, 2 * count + 1) * bool(count)
        factor = self.at(nodes.ravel())[..., None] * np.exp(width * steps - width**2 / 2)[:, None]
        amplitudes = (factor * nodes.reshape(-1, 1)).reshape(len(factor), -1)
        each = survey.of_verdicts(survey.counts, amplitudes, factor.reshape(len(factor), -1)).reshape(factor.shape)
        return binned(logsumexp(each + log_softmax(-(steps**2) / 2), 2)[None], nodes)

    @property
    def _log_width(self) -> np.ndarray:
        """[models, 1] the standard deviation of ln E."""
        return np.sqrt(np.log1p((self.error / self.mean) ** 2))[:, None] + 1e-9

    def quadrature(self, f_sub: float | None, sharpness: int) -> tuple[np.ndarray, np.ndarray]:
        """Nodes of f_sub × E, [models, n], and their weights in each bin of f_sub, [models, bins, n].

        E is log-normal. The likelihood sees only the product, so one row of nodes serves all bins. They lie close
        enough for a peak whose width in the logarithm is 1 / `sharpness`.
        """
        key = f_sub, 8 * math.ceil(sharpness / 8)
        if key not in self._quadratures:
            self._quadratures[key] = self._quadrature(*key)
        return self._quadratures[key]

    def _quadrature(self, f_sub: float | None, sharpness: int) -> tuple[np.ndarray, np.ndarray]:
        edges, width = f_sub_edges(f_sub), self._log_width
        bounds = np.log(edges * self.at(edges)) - width**2 / 2
        low, high = bounds.min(1) - 6 * width[:, 0], bounds.max(1) + 6 * width[:, 0]
        cuts = np.linspace(low, high, (41 if f_sub else 201) + math.ceil((high - low).max() * sharpness), axis=1)
        nodes = (cuts[:, 1:] + cuts[:, :-1]) / 2
        if f_sub is None:
            # Averaging a bin's edge over a cell keeps the weights exact where E has no error.
            blur = np.hypot(width, np.diff(cuts[:, :2]) / math.sqrt(12))[..., None]
            weight = np.abs(np.diff(ndtr((nodes[:, None] - bounds[..., None]) / blur), axis=1)) + 1e-300
        else:
            weight = np.exp(-(((nodes - bounds[:, :1]) / width) ** 2) / 2)[:, None]
        return np.exp(nodes), weight / weight.sum(2, keepdims=True)


def _regression(points: Sequence[Measured]) -> tuple[np.ndarray, np.ndarray]:
    """Mean and error of a Gaussian process over log M_hm.

    Joining noisy points directly would put their scatter into the posterior as structure. The prior is any
    constant, plus variations over 2.5 dex as large as the mean excess over 1, and at least 0.2. Precise
    points are followed exactly.
    """
    measured = np.array([max(point.log_m_hm or _COLD, _COLD) for point in points])
    values, errors = np.array([point[2:] for point in points]).T
    wanted = np.append(_COLD, LOG_M_HM)
    variation = max(0.2, abs(float(np.average(values, weights=1 / (errors**2 + 1e-4))) - 1))

    def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        distance = math.sqrt(5) * np.abs(a[:, None] - b) / 2.5
        return 100 + variation**2 * (1 + distance + distance**2 / 3) * np.exp(-distance)

    cross = covariance(measured, wanted)
    gain = np.linalg.solve(covariance(measured, measured) + np.diag(errors**2 + 1e-10), cross)
    variance = covariance(wanted, wanted).diagonal() - (gain * cross).sum(0)
    return np.maximum(1 + (values - 1) @ gain, 0.05), np.sqrt(variance.clip(min=0))
