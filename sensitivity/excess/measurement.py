"""The excess of detections over what the maps predict, with its controls, and `excess.csv`."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.optimize import brentq

from sensitivity.excess.trials import Experiment, Trials
from sensitivity.maps.map import Exposure
from simlens.dark_matter.mass_function import MassFunction, describe_shape
from simlens.runtime.errors import InputError
from simlens.runtime.settings import fields_of
from simlens.runtime.tables import read_table, write_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from simlens.runtime.results import Figure

KIND, FORMAT_VERSION = "simlens excess table", 2
_CLUSTERING = 0.05
"""The shape of the gamma prior on a lens's false-positive rate: a few lenses give nearly all of them."""


@dataclass(frozen=True)
class ExcessRow:
    """One experiment. Counts are for one image of each lens. A ratio is NaN where it has no denominator."""

    experiment: str
    log_m_hm: float | None
    log_m_cutoff: float | None
    expected: float
    """Σ p_det from the maps; Σ μ_sub for the single-halo control, and 0 for the smooth one."""
    detected: float
    excess: float
    excess_error: float
    """Of trials and maps together."""
    collective_excess: float
    """`excess` over the single-halo control's, reweighted to this mass function."""
    collective_excess_error: float
    detected_error: float
    false_positives: float
    """The part of `detected` that lenses without subhaloes give too."""
    scatter_part: float
    """Of `excess` − 1, from noise that moves lone haloes across the threshold."""
    false_positive_part: float
    collective_part: float
    """The rest."""
    rate_factor: float
    """E, such that Σ 1 − exp(−E μ_sub) = detected − false_positives."""
    f_sub: float
    trials: int


@dataclass(frozen=True)
class Excess:
    """The rows of every experiment of a run."""

    rows: list[ExcessRow]
    fingerprint: str
    mass_function: str = describe_shape("lovell2020")
    """The shape that the populations were drawn from."""
    dark_matter: str = "paper"
    """The label of their model."""

    @classmethod
    def of(cls, results: Sequence[Trials], exposure: Exposure, fingerprint: str) -> Self:
        """From each experiment's verdicts. A single-halo and a no-subhalo experiment must be among them."""
        by_kind = {trials.experiment.kind: trials for trials in results}
        null = by_kind["no_subhaloes"].detected
        control = _Control(by_kind["single_halo_control"], float(null.mean()), math.sqrt(null.sum()) / len(null))
        kept = [trials for trials in results if trials.experiment.kind != "no_subhaloes"]
        return cls(
            [_row(trials, exposure, control) for trials in kept],
            fingerprint,
            describe_shape(kept[0].experiment.mass_function.shape),
            exposure.dark_matter,
        )

    @classmethod
    def unmeasured(cls, experiments: Sequence[Experiment], exposure: Exposure, fingerprint: str) -> Self:
        """For experiments that were skipped: only what the maps expect."""
        rows, empty = [], dict[str, Any]({column.name: math.nan for column in fields(ExcessRow)})
        for one in experiments:
            if one.kind != "no_subhaloes":
                function = one.mass_function
                known: dict[str, Any] = {
                    "experiment": one.kind,
                    "expected": _expected(one.kind, exposure.expected([function])[0]),
                }
                rows.append(ExcessRow(**{**empty, **fields_of(function, ExcessRow), **known, "trials": 0}))
        return cls(rows, fingerprint, describe_shape(experiments[0].mass_function.shape), exposure.dark_matter)

    def of_kind(self, experiment: str) -> list[ExcessRow]:
        return [row for row in self.rows if row.experiment == experiment]

    @property
    def cold(self) -> ExcessRow:
        """The CDM experiment at the run's own f_sub."""
        return next(row for row in self.of_kind("mass_function") if row.log_m_hm is None)

    @property
    def by_half_mode_mass(self) -> list[ExcessRow]:
        """CDM and the warm experiments, at the run's own f_sub."""
        return [row for row in self.of_kind("mass_function") if row.f_sub == self.cold.f_sub]

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """An `excess.csv` that simlens wrote."""
        names, rows = [column.name for column in fields(ExcessRow)], []
        if not (table := read_table(path, names)):
            raise InputError(f"{path} has a header but no experiments.")
        for row in table:
            row.check_format(KIND, FORMAT_VERSION)
            values: dict[str, Any] = {n: row.number(n, None if n.startswith("log_m") else math.nan) for n in names[1:]}
            rows.append(ExcessRow(row.text("experiment"), **values | {"trials": int(values["trials"])}))
        stated = (table[0].text(column, getattr(cls, column)) for column in ("mass_function", "dark_matter"))
        return cls(rows, table[0].text("fingerprint"), *stated)

    def save(self, path: str | Path) -> None:
        constants = {
            "fingerprint": self.fingerprint,
            "mass_function": self.mass_function,
            "dark_matter": self.dark_matter,
            "format_version": FORMAT_VERSION,
        }
        columns = [*(column.name for column in fields(ExcessRow)), *constants]
        write_table(path, columns, (asdict(row) | constants for row in self.rows))

    def summary(self) -> dict[str, Any]:
        """The CDM experiment and the two controls, with None for NaN."""
        rows = self.cold, *self.of_kind("single_halo_control"), *self.of_kind("smooth_control")
        return {
            name: {key: None if value != value else value for key, value in asdict(row).items()}
            for name, row in zip(("cdm", "single_halo_control", "smooth_control"), rows, strict=True)
        }

    def plot(self) -> "Figure":
        """The excess against half-mode mass, and the counts against the cutoff."""
        from simlens.runtime.results import Figure

        figure = Figure(figsize=(10, 3.8), layout="constrained")
        left, right = figure.subplots(1, 2)
        self.draw(left)
        rows = [self.cold, *self.of_kind("cutoff")]
        cutoffs = [row.log_m_cutoff or 6 for row in rows]
        right.plot(cutoffs, [row.expected for row in rows], "k.--", label="Expected from the maps")
        right.errorbar(
            cutoffs,
            [row.detected for row in rows],
            [row.detected_error for row in rows],
            fmt="o",
            capsize=3,
            label="Detected",
        )
        right.set(
            xlabel="log$_{10}$ of the lightest halo kept (M$_\\odot$), CDM",
            ylabel="Detections in the sample",
            ylim=(0, None),
        )
        right.legend()
        return figure

    def draw(self, axes: "Axes") -> None:
        rows, (control,) = self.by_half_mode_mass, self.of_kind("single_halo_control")
        places = [5.5 if row.log_m_hm is None else row.log_m_hm for row in rows]
        low, high = control.excess - control.excess_error, control.excess + control.excess_error
        if math.isfinite(control.excess):
            axes.axhspan(low, high, color="C1", alpha=0.25, lw=0, label="Single haloes (CDM), ±1σ")
        axes.axhline(1, color="k", ls="--", lw=1)
        axes.errorbar(
            places,
            [row.excess for row in rows],
            [row.excess_error for row in rows],
            fmt="o",
            capsize=3,
            label="Populations, ±1σ",
        )
        axes.set_xticks([5.5, 7, 8, 9, 10, 11], ["CDM", "7", "8", "9", "10", "11"])
        axes.set(xlabel="log$_{10}$ M$_\\mathrm{hm}$/M$_\\odot$", ylabel="Detected / expected", xlim=(5, 11.3))
        axes.legend()


def own_false_rates(null: Trials, lenses: int, nominal: float) -> np.ndarray:
    """Each lens's false-positive rate, from its trials without subhaloes and a prior about the `nominal` rate."""
    found, tried = np.bincount(null.lens, null.detected, lenses), np.bincount(null.lens, minlength=lenses)
    return nominal * (found + _CLUSTERING) / (nominal * tried + _CLUSTERING)


@dataclass(frozen=True)
class _Control:
    trials: Trials
    false_rate: float
    false_rate_error: float

    def count(self, mass_function: MassFunction, exposure: Exposure) -> tuple[float, float]:
        """The expected number of haloes that would each be detected alone, and its error."""
        log_mass, drawn = self.trials.log_mass, self.trials.experiment.mass_function
        if exposure.layers is None:
            ratio = (log_mass >= mass_function.lowest) * mass_function.per_dex(log_mass) / drawn.per_dex(log_mass)
        else:  # No weight makes a cold halo less concentrated, so the maps must scale it.
            ratio = np.full(len(log_mass), _ratio(*exposure.expected([mass_function, drawn]).sum(1)))
        (found, error), haloes = self.trials.count(ratio), float(np.mean(self.trials.weight * ratio))
        return found - haloes * self.false_rate, math.hypot(error, haloes * self.false_rate_error)


def _row(trials: Trials, exposure: Exposure, control: _Control) -> ExcessRow:
    kind, mass_function = trials.experiment.kind, trials.experiment.mass_function
    (mu,) = exposure.expected([mass_function])
    expected, false_positives = _expected(kind, mu), control.false_rate * len(mu)
    (detected, error), (alone, alone_error) = trials.among_kept(), control.count(mass_function, exposure)
    if kind == "single_halo_control":
        detected, error, false_positives = alone, alone_error, 0.0

    excess = _ratio(detected, expected)
    excess_error = _ratio(math.hypot(error, excess * float(np.linalg.norm(mu * exposure.column("MUERROR")))), expected)
    collective = collective_error = rate_factor = scatter_part = false_part = math.nan
    if kind in ("mass_function", "cutoff") and expected > 0:
        # The maps' errors cancel here, since both excesses are relative to the same maps.
        collective = _ratio(excess * mu.sum(), alone)
        collective_error = _ratio(math.hypot(error / expected * mu.sum(), collective * alone_error), alone)
        rate_factor = _rate_factor(mu, detected - false_positives)
        scatter_part = float(-np.expm1(-mu * alone / mu.sum()).sum()) / expected - 1
        false_part = false_positives / expected
    return ExcessRow(
        experiment=kind,
        log_m_hm=mass_function.log_m_hm,
        log_m_cutoff=mass_function.log_m_cutoff,
        expected=expected,
        detected=detected,
        excess=excess,
        excess_error=excess_error,
        collective_excess=collective,
        collective_excess_error=collective_error,
        detected_error=error,
        false_positives=false_positives,
        scatter_part=scatter_part,
        false_positive_part=false_part,
        collective_part=excess - 1 - scatter_part - false_part,
        rate_factor=rate_factor,
        f_sub=mass_function.f_sub,
        trials=len(trials.detected),
    )


def _expected(kind: str, mu: np.ndarray) -> float:
    return float({"single_halo_control": mu.sum(), "smooth_control": 0}.get(kind, -np.expm1(-mu).sum()))


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator > 0 else math.nan


def _rate_factor(mu: np.ndarray, detected: float) -> float:
    def shortfall(factor: float) -> float:
        return float(-np.expm1(-factor * mu).sum()) - max(detected, 0)

    return float(brentq(shortfall, 0, 1e6)) if shortfall(1e6) > 0 else math.nan
