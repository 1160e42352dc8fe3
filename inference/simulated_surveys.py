"""What a larger survey of lenses like these would give."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from inference.likelihoods.models import LOG_M_HM
from inference.likelihoods.rate_factor import RateFactor
from inference.likelihoods.survey import Survey
from inference.posterior.half_mode import LEAST_INFORMATION, Posterior, draw_posteriors
from sensitivity.maps.map import Exposure
from simlens.dark_matter.mass_function import MassFunction, thermal_relic_mass

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SURVEYS = 30


@dataclass(frozen=True)
class ForecastRow:
    """What a survey of one size gives. Limits are the median survey's, at 95%, and None if they restate the prior."""

    lenses: int
    detections: float
    information_nat: float
    log_m_hm_above: float | None
    log_m_hm_below: float | None
    relic_kev_above: float | None
    information_nat_f_sub_known: float
    log_m_hm_above_f_sub_known: float | None
    log_m_hm_below_f_sub_known: float | None
    relic_kev_above_f_sub_known: float | None


@dataclass(frozen=True)
class SimulatedSurveys:
    """Posteriors from simulated surveys of `lenses` lenses, each drawn at random from a smaller sample."""

    lenses: int
    detections: float
    """Expected per survey."""
    marginalised: list[Posterior]
    known: list[Posterior]
    """With f_sub fixed at its true value."""

    @classmethod
    def simulate(
        cls,
        exposure: Exposure,
        lenses: int,
        truth: MassFunction,
        factor: RateFactor,
        random: np.random.Generator,
    ) -> Self:
        """Verdicts are drawn from the likelihood itself, with the measured `factor`, so no detector runs."""
        cold, *warm = factor.at(np.array([truth.f_sub]))[:, 0]
        true_factor = cold if truth.log_m_hm is None else np.interp(truth.log_m_hm, LOG_M_HM, warm)
        missed = np.exp(-true_factor * exposure.expected([truth])[0]) * (1 - exposure.column("FPRATE"))
        surveys = []
        for copies in random.multinomial(lenses, np.append(missed, 1 - missed) / len(missed), SURVEYS):
            found, lens = np.divmod(copies.nonzero()[0], len(missed))
            surveys.append(Survey(exposure.select(lens), found > 0, copies=copies[copies > 0], shape=truth.shape))
        marginalised, known = (
            [Posterior(survey.log_likelihood(f_sub, factor), factor.population_term) for survey in surveys]
            for f_sub in (None, truth.f_sub)
        )
        return cls(lenses, float(lenses * np.mean(1 - missed)), marginalised, known)

    @property
    def row(self) -> ForecastRow:
        values: list[Any] = [self.lenses, self.detections]
        for group in (self.marginalised, self.known):
            information = float(np.mean([posterior.information for posterior in group]))
            low, high = np.median([(posterior.quantile(0.05), posterior.quantile(0.95)) for posterior in group], 0)
            is_quoted = information >= LEAST_INFORMATION and group[0].population_term is not None
            values += [information, *(float(v) if is_quoted else None for v in (low, high, thermal_relic_mass(high)))]
        return ForecastRow(*values)

    def draw(self, axes: "Axes", truth: float | None) -> None:
        """The posterior of the mean log-likelihood, and the range of 68% of the surveys."""
        groups = {"f$_\\mathrm{sub}$ marginalised": self.marginalised, "f$_\\mathrm{sub}$ known": self.known}
        for colour, group in zip(("C0", "C1"), groups.values(), strict=True):
            low, high = np.percentile([posterior.density for posterior in group], [16, 84], 0)
            axes.fill_between(LOG_M_HM, low, high, color=colour, alpha=0.2, lw=0)
        axes.set_prop_cycle(None)
        typical = {
            label: Posterior(np.mean([p.log_likelihood for p in group], 0)[:, None]) for label, group in groups.items()
        }
        draw_posteriors(axes, typical, truth)
        axes.set_title(f"{self.lenses:,} such lenses")
