"""What a larger survey of lenses like these would give."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from inference.likelihood import LOG_M_HM, RateFactor, Survey
from inference.posterior import Posterior, draw_posteriors
from sensitivity.maps import Exposure
from simlens.mass_function import MassFunction

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SURVEYS = 30


@dataclass(frozen=True)
class Outlook:
    """Posteriors from simulated surveys of `lenses` lenses, each drawn at random from a smaller sample."""

    lenses: int
    detections: float
    """Mean per survey."""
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
        true_factor = factor.mean[0] if truth.log_m_hm is None else np.interp(truth.log_m_hm, LOG_M_HM, factor.mean[1:])
        missed = np.exp(-true_factor * exposure.expected([truth])[0]) * (1 - exposure.column("FPRATE"))
        surveys = [
            Survey(exposure.select(chosen), random.random(lenses) > missed[chosen])
            for chosen in random.integers(len(missed), size=(SURVEYS, lenses))
        ]
        marginalised, known = (
            [Posterior(survey.log_likelihood(f_sub, factor)) for survey in surveys] for f_sub in (None, truth.f_sub)
        )
        return cls(lenses, float(np.mean([survey.detected.sum() for survey in surveys])), marginalised, known)

    def summary(self) -> dict[str, Any]:
        """Means over the surveys."""
        return {
            "lenses": self.lenses,
            "detections": self.detections,
            "information_nat": float(np.mean([posterior.information for posterior in self.marginalised])),
            "information_nat_f_sub_known": float(np.mean([posterior.information for posterior in self.known])),
        }

    def draw(self, axes: "Axes", truth: float | None) -> None:
        """The posterior of the mean log-likelihood, and the range of 68% of the surveys."""
        groups = {"f$_\\mathrm{sub}$ marginalised": self.marginalised, "f$_\\mathrm{sub}$ known": self.known}
        for colour, group in zip(("C0", "C1"), groups.values(), strict=True):
            low, high = np.percentile([posterior.density for posterior in group], [16, 84], 0)
            axes.fill_between(LOG_M_HM, low, high, color=colour, alpha=0.2, lw=0)
        axes.set_prop_cycle(None)
        typical = {label: Posterior(np.mean([p.log_likelihood for p in group], 0)) for label, group in groups.items()}
        draw_posteriors(axes, typical, truth)
        axes.set_title(f"{self.lenses:,} such lenses")
