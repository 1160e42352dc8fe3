"""The posterior on the half-mode mass."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.special import logsumexp, xlogy

from inference.likelihoods.models import F_SUB_BINS, F_SUB_PRIOR, LOG_M_HM, f_sub_edges
from simlens.dark_matter.mass_function import thermal_relic_mass
from simlens.runtime.errors import InputError
from simlens.runtime.results import Figure, Result
from simlens.runtime.storage import read_json, write_json
from simlens.runtime.tables import read_table, write_columns

if TYPE_CHECKING:
    from astropy.table import Table
    from matplotlib.axes import Axes


KIND, FORMAT_VERSION = "simlens posterior", 1
COMPARED = (8, 9, 10)
"""The log M_hm at which odds against CDM are quoted."""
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
class Contributions:
    """What each lens adds to a posterior."""

    names: list[str]
    detected: np.ndarray
    log_odds: np.ndarray
    """[`COMPARED`, lenses] against CDM."""

    def table(self) -> "Table":
        from astropy.table import Table

        return Table(self.columns)

    @property
    def columns(self) -> dict[str, Any]:
        odds = {f"log_odds_1e{mass}_vs_cdm": each for mass, each in zip(COMPARED, self.log_odds, strict=True)}
        return {"name": self.names, "detected": self.detected} | odds


@dataclass(frozen=True, repr=False)
class Posterior(Result):
    """The posterior on log10 of the half-mode mass in M☉, under a prior that is uniform from 6 to 11."""

    joint: np.ndarray
    """ln L, [models, bins of f_sub], as `Survey.log_likelihood` gives it."""
    population_term: str | None = "unstated"
    """See `Likelihood.population_term`. With None, no limit is quoted."""
    without_population: "Posterior | None" = None
    """The same from the maps alone."""
    contributions: Contributions | None = None
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why each lens that was not counted was left out."""
    dark_matter: str = "paper"
    """The label of the model whose half-mode mass it is."""

    @property
    def log_m_hm(self) -> np.ndarray:
        """The grid that `density` and `log_odds_vs_cdm` lie on."""
        return LOG_M_HM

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

    @property
    def interval(self) -> tuple[float, float] | None:
        """The central 90% of log M_hm, or None where no limit should be quoted. Printing the posterior says why."""
        if self.information < LEAST_INFORMATION or self.population_term is None:
            return None
        return self.quantile(0.05), self.quantile(0.95)

    def __str__(self) -> str:
        if self.interval is not None:
            return (
                f"90% of the posterior lies in log10 M_hm = {self.interval[0]:.1f}–{self.interval[1]:.1f}, for a prior "
                f"uniform on 6–11. The data add {self.information:.2f} nat."
            )
        if self.information < LEAST_INFORMATION:
            return (
                f"The data add {self.information:.3f} nat to the prior, which is under {LEAST_INFORMATION}: "
                "the posterior is essentially the prior, and no limit is quoted."
            )
        return (
            "No limit is quoted, because maps alone expect too few detections and would make dark matter look too "
            "cold. Run `simlens excess` on these lenses, and give its excess.csv as excess=; "
            "in Python, use run_trials()."
        )

    def summary(self) -> dict[str, Any]:
        """What `summary.json` says: the information gained, and the limits if any should be quoted."""
        interval = self.interval
        by_prior = {
            name: [self.quantile(0.05, prior), self.quantile(0.95, prior)] for name, prior in OTHER_PRIORS.items()
        }
        return {
            "dark_matter": self.dark_matter,
            "information_nat": self.information,
            "log_m_hm_90": interval and list(interval),
            "thermal_relic_kev_90": interval and thermal_relic_mass(interval[::-1]).tolist(),
            "log_m_hm_90_by_prior": interval and by_prior,
            "message": str(self),
        }

    def table(self) -> "Table":
        """The density and the odds at each half-mode mass, as in `posterior.csv`."""
        from astropy.table import Table

        return Table(self._columns)

    def plot(self, truth: float | None = None) -> Figure:
        """The density, the odds against CDM and, where f_sub is free, the joint posterior. `truth` is a log M_hm."""
        curves = {"Without the population term": self.without_population or self}
        return plot_posteriors(({"With the population term": self} if self.population_term else {}) | curves, truth)

    def save(self, path: str | Path) -> None:
        """Write `posterior.csv`, with `model_posterior.json` beside it and, if f_sub is free, `joint_posterior.csv`."""
        write_columns(path, self._columns, FORMAT_VERSION)
        write_json(_model_path(path), KIND, FORMAT_VERSION, {"dark_matter": self.dark_matter})
        if self.joint.shape[1] > 1:
            edges = f_sub_edges(None)
            log_m_hm, f_sub = np.meshgrid(LOG_M_HM.round(2), np.sqrt(edges[1:] * edges[:-1]), indexing="ij")
            columns = {"log_m_hm": log_m_hm, "f_sub": f_sub, "density": self.joint_density}
            write_columns(_joint_path(path), columns, FORMAT_VERSION)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        odds, plain = read_grid(path, KIND, ["log_odds_vs_cdm", "log_odds_vs_cdm_without_population"], len(LOG_M_HM))
        alone = cls(np.append(0, plain)[:, None], None)
        loaded = cls(np.append(0, odds)[:, None], None if np.array_equal(odds, plain) else "unstated", alone)
        if _model_path(path).exists():
            loaded = replace(loaded, dark_matter=read_json(_model_path(path), KIND, FORMAT_VERSION)["dark_matter"])
        if _joint_path(path).exists():
            joint = read_grid(_joint_path(path), KIND, ["density"], len(LOG_M_HM) * F_SUB_BINS).reshape(-1, F_SUB_BINS)
            marginal = joint.mean(1, keepdims=True)
            if np.allclose(marginal[:, 0] * np.ptp(np.log10(F_SUB_PRIOR)), loaded.density):  # Else it is another's.
                shares = np.log(np.maximum(joint, 1e-300) / np.maximum(marginal, 1e-300))
                return replace(loaded, joint=loaded.joint + np.pad(shares, [(1, 0), (0, 0)]))
        return loaded

    @property
    def _columns(self) -> dict[str, np.ndarray]:
        plain = self.without_population or self
        return {
            "log_m_hm": LOG_M_HM.round(2),
            "log_odds_vs_cdm": self.log_odds_vs_cdm,
            "density": self.density,
            "log_odds_vs_cdm_without_population": plain.log_odds_vs_cdm,
            "density_without_population": plain.density,
        }


def read_grid(
    path: str | Path, kind: str, columns: list[str], length: int, version: int = FORMAT_VERSION
) -> np.ndarray:
    """[`columns`, `length`] from a stored posterior."""
    if len(rows := read_table(path, columns)) != length:
        raise InputError(f"{path} is not a whole {kind}: it has {len(rows):,} rows, and should have {length:,}.")
    rows[0].check_format(kind, version)
    return np.array([[row.number(column) for row in rows] for column in columns])


def _model_path(path: str | Path) -> Path:
    """The tables hold only numbers, so the name of the model lies beside them."""
    return Path(path).with_name(f"model_{Path(path).stem}.json")


def _joint_path(path: str | Path) -> Path:
    return Path(path).with_name(f"joint_{Path(path).name}")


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
