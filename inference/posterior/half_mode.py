"""The posterior on the half-mode mass."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.special import logsumexp, xlogy

from inference.likelihoods.models import LOG_M_HM, f_sub_edges
from simlens.dark_matter.mass_function import thermal_relic_mass
from simlens.runtime.tables import write_columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from simlens.runtime.results import Figure

FORMAT_VERSION = 1
AXIS_LABEL = "log$_{10}$ M$_\\mathrm{hm}$/M$_\\odot$"
LEAST_INFORMATION = 0.1
"""nat. Below this a limit would only restate the prior."""
PRIOR_DENSITY = 1 / (LOG_M_HM[-1] - LOG_M_HM[0])
OTHER_PRIORS = {
    "uniform in log M_hm on 7-10": 1.0 * (np.abs(LOG_M_HM - 8.5) < 1.51),
    "uniform in 1 / relic mass": 1 / thermal_relic_mass(LOG_M_HM),
    "uniform in relic mass": thermal_relic_mass(LOG_M_HM),
}
"""Per dex, to show how far a limit rests on the prior."""


@dataclass(frozen=True)
class Posterior:
    """On the grid `LOG_M_HM`, under a uniform prior."""

    joint: np.ndarray
    """ln L, [models, bins of f_sub], as `Survey.log_likelihood` gives it."""

    @cached_property
    def log_likelihood(self) -> np.ndarray:
        """Of CDM, then of each half-mode mass."""
        return logsumexp(self.joint, 1) - np.log(self.joint.shape[1])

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

    @property
    def joint_density(self) -> np.ndarray:
        """[half-mode masses, bins of f_sub] per dex², where f_sub is free."""
        relative = np.exp(self.joint[1:] - self.joint[1:].max())
        return relative / np.trapezoid(relative @ np.diff(np.log10(f_sub_edges(None))), LOG_M_HM)

    def quantile(self, share: float, prior: np.ndarray | float = 1.0) -> float:
        """The log M_hm below which `share` of the posterior lies, under a `prior` per dex."""
        below = cumulative_trapezoid(self.density * prior, LOG_M_HM, initial=0)
        return float(np.interp(share * below[-1], below, LOG_M_HM))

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
                "log_m_hm_90_by_prior": None,
                "message": message,
            }
        low, high = self.quantile(0.05), self.quantile(0.95)
        return {
            "information_nat": self.information,
            "log_m_hm_90": [low, high],
            "thermal_relic_kev_90": thermal_relic_mass([high, low]).tolist(),
            "log_m_hm_90_by_prior": {
                name: [self.quantile(0.05, prior), self.quantile(0.95, prior)] for name, prior in OTHER_PRIORS.items()
            },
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
        }
        write_columns(path, columns, FORMAT_VERSION)

    def save_joint(self, path: str | Path) -> None:
        """Write `joint_posterior.csv`."""
        edges = f_sub_edges(None)
        log_m_hm, f_sub = np.meshgrid(LOG_M_HM.round(2), np.sqrt(edges[1:] * edges[:-1]), indexing="ij")
        write_columns(path, {"log_m_hm": log_m_hm, "f_sub": f_sub, "density": self.joint_density}, FORMAT_VERSION)


def draw_posteriors(axes: "Axes", posteriors: Mapping[str, Posterior], truth: float | None = None) -> None:
    """Densities by label, over the prior."""
    for (label, posterior), style in zip(posteriors.items(), ("-", "--", "-."), strict=False):
        axes.plot(LOG_M_HM, posterior.density, style, label=label)
    axes.axhline(PRIOR_DENSITY, color="0.5", ls=":", label="Prior")
    if truth is not None:
        axes.axvline(truth, color="k", lw=1, label="Truth")
    axes.set(
        xlabel=AXIS_LABEL,
        ylabel="Posterior density per dex",
        xlim=LOG_M_HM[[0, -1]],
    )
    axes.set_ylim(0, max(2 * PRIOR_DENSITY, 1.1 * axes.get_ylim()[1]))


def plot_posteriors(posteriors: Mapping[str, Posterior], truth: float | None = None) -> "Figure":
    """Densities, odds against CDM and, where f_sub is free, the first posterior jointly with it."""
    from simlens.runtime.results import Figure

    first = next(iter(posteriors.values()))
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    left, right, *others = figure.subplots(1, 2 if first.joint.shape[1] == 1 else 3, sharex=True)
    for axes in others:
        edges = f_sub_edges(None)
        shading = axes.contourf(LOG_M_HM, np.sqrt(edges[1:] * edges[:-1]), first.joint_density.T, cmap="Blues")
        axes.set(xlabel=AXIS_LABEL, ylabel="f$_\\mathrm{sub}$", yscale="log")
        figure.colorbar(shading, label="Density per dex²")
    draw_posteriors(left, posteriors, truth)
    left.legend(fontsize=9)
    for posterior, style in zip(posteriors.values(), ("-", "--", "-."), strict=False):
        right.plot(LOG_M_HM, posterior.log_odds_vs_cdm, style)
    right.axhline(0, color="0.5", ls=":")
    right.set(xlabel=AXIS_LABEL, ylabel="ln odds against CDM")
    return figure
