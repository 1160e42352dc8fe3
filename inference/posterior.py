"""The posterior on the half-mode mass."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.special import xlogy

from inference.likelihood import LOG_M_HM
from simlens.mass_function import thermal_relic_mass
from simlens.tables import write_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
LEAST_INFORMATION = 0.1
"""nat. Below this a limit would only restate the prior."""
PRIOR_DENSITY = 1 / (LOG_M_HM[-1] - LOG_M_HM[0])


@dataclass(frozen=True)
class Posterior:
    """On the grid `LOG_M_HM`, under a uniform prior."""

    log_likelihood: np.ndarray
    """Of CDM, then of each half-mode mass."""

    @property
    def log_odds_vs_cdm(self) -> np.ndarray:
        return self.log_likelihood[1:] - self.log_likelihood[0]

    @property
    def density(self) -> np.ndarray:
        """Per dex."""
        relative = np.exp(self.log_odds_vs_cdm - self.log_odds_vs_cdm.max())
        return relative / np.trapezoid(relative, LOG_M_HM)

    @property
    def information(self) -> float:
        """Gained over the prior, in nat."""
        return max(0.0, float(np.trapezoid(xlogy(self.density, self.density / PRIOR_DENSITY), LOG_M_HM)))

    def quantile(self, share: float) -> float:
        """The log M_hm below which `share` of the posterior lies."""
        return float(np.interp(share, cumulative_trapezoid(self.density, LOG_M_HM, initial=0), LOG_M_HM))

    def summary(self) -> dict[str, Any]:
        """The information gained, and limits only if there is enough of it."""
        if self.information < LEAST_INFORMATION:
            message = (
                f"The data add {self.information:.3f} nat to the prior, which is under {LEAST_INFORMATION}: "
                "the posterior is essentially the prior, and no limit is quoted."
            )
            return {
                "information_nat": self.information,
                "log_m_hm_90": None,
                "thermal_relic_kev_90": None,
                "message": message,
            }
        low, high = self.quantile(0.05), self.quantile(0.95)
        return {
            "information_nat": self.information,
            "log_m_hm_90": [low, high],
            "thermal_relic_kev_90": thermal_relic_mass([high, low]).tolist(),
            "message": f"90% of the posterior lies in log10 M_hm = {low:.1f}–{high:.1f}, for a prior uniform on 6–11. "
            f"The data add {self.information:.2f} nat.",
        }

    def save(self, path: str | Path, without_population: "Posterior") -> None:
        """Write `posterior.csv`, with the posterior that lacks the population term beside this one."""
        columns = {
            "log_m_hm": LOG_M_HM.round(2),
            "log_odds_vs_cdm": self.log_odds_vs_cdm,
            "density": self.density,
            "log_odds_vs_cdm_without_population": without_population.log_odds_vs_cdm,
            "density_without_population": without_population.density,
            "format_version": np.full(len(LOG_M_HM), FORMAT_VERSION),
        }
        write_table(
            path,
            list(columns),
            (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)),
        )


def draw_posteriors(axes: "Axes", posteriors: Mapping[str, Posterior], truth: float | None = None) -> None:
    """Densities by label, over the prior."""
    for (label, posterior), style in zip(posteriors.items(), ("-", "--", "-."), strict=False):
        axes.plot(LOG_M_HM, posterior.density, style, label=label)
    axes.axhline(PRIOR_DENSITY, color="0.5", ls=":", label="Prior")
    if truth is not None:
        axes.axvline(truth, color="k", lw=1, label="Truth")
    axes.set(
        xlabel="log$_{10}$ M$_\\mathrm{hm}$/M$_\\odot$",
        ylabel="Posterior density per dex",
        xlim=LOG_M_HM[[0, -1]],
    )
    axes.set_ylim(0, max(2 * PRIOR_DENSITY, 1.1 * axes.get_ylim()[1]))


def plot_posteriors(posteriors: Mapping[str, Posterior], truth: float | None = None) -> "Figure":
    """Densities, and odds against CDM."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    draw_posteriors(left, posteriors, truth)
    left.legend(fontsize=9)
    for posterior, style in zip(posteriors.values(), ("-", "--", "-."), strict=False):
        right.plot(LOG_M_HM, posterior.log_odds_vs_cdm, style)
    right.axhline(0, color="0.5", ls=":")
    right.set(xlabel=left.get_xlabel(), ylabel="ln odds against CDM")
    return figure
