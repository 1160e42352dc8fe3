"""The posterior on the subhalo mass fraction f and the slope α of dn/dm ∝ m^−α (Vegetti et al., §6.2–6.4).

Detections are a marked Poisson process: ln L = −μ + Σ ln λ_k, where λ_k is the density of detections, per M☉ and
arcsec², at the measured mass and place of subhalo k. (The paper's Eq. 19 is not a density.)
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.special import exprel, logsumexp

from detector.detection_table import Verdict
from detector.imaging.mass import deprojected
from inference.inputs import check_detector, match
from sensitivity.maps.map import SensitivityMap
from simlens.profiles.haloes import PseudoJaffe
from simlens.runtime.errors import InputError
from simlens.runtime.results import Figure, Result
from simlens.runtime.tables import read_table, write_columns

if TYPE_CHECKING:
    from astropy.table import Table

KIND, FORMAT_VERSION = "simlens power-law posterior", 2
_STORED = "log_likelihood", "expected", "lenses", "detections"
MASS_RANGE = (4e6, 4e9)
"""f is the share of the dark mass in subhaloes between these masses."""
SLOPES, LOG_F = np.linspace(0, 3, 151), np.linspace(-8, 0, 321)
SLOPE_PRIORS = {
    "uniform": np.full(len(SLOPES), -math.log(3)),
    "gaussian": -(((SLOPES - 1.9) / 0.1) ** 2) / 2 - math.log(0.1 * math.sqrt(math.tau)),
}
"""ln of the density."""
_JEFFREYS = LOG_F * math.log(10) / 2 + math.log(math.log(10) / 2)
"""ln of the density per dex of P(f) = 1 / 2√f."""
_THRESHOLDS = np.linspace(6, 11, 501)
_DEPTHS, _ERRORS = (np.arange(200) + 0.5) / 200, np.linspace(-5, 5, 101)


def abundance(low: np.ndarray | float, high: float) -> np.ndarray:
    """[slopes, ...]: subhaloes between the masses `low` and `high`, per M☉ of dark matter and unit f."""
    slopes = SLOPES.reshape(-1, *[1] * np.ndim(low))
    return _moment(1 - slopes, np.minimum(low, high), high) / _moment(2 - slopes, *MASS_RANGE)


def _moment(power: np.ndarray, low: np.ndarray | float, high: float) -> np.ndarray:
    """∫ m^(power − 1) dm, also where `power` is 0."""
    span = np.log(high / low)
    return low**power * span * exprel(power * span)


@dataclass(frozen=True)
class Subhalo:
    """One detection."""

    mass: float
    error: float
    distance: float
    """Arcsec from the lens."""
    lightest: float
    """That could be detected there."""
    dark_density: float
    """M☉ per arcsec²."""

    @classmethod
    def of(cls, verdict: Verdict, where: SensitivityMap) -> Self:
        """From the columns of `imaging.csv`."""
        if (halo := verdict.halo) is None or math.isnan(verdict.x_pixel + verdict.y_pixel):
            raise InputError(
                f"The detection in {verdict.name} needs log_subhalo_mass with its _error, x_pixel, y_pixel, "
                "lens_x_pixel and lens_y_pixel, as `simlens imaging` gives them."
            )
        log_mass, error = halo.log_mass, halo.log_mass_error
        if not (6 < log_mass < 12 and 0 < error < 1):
            raise InputError(f"{verdict.name}: log_subhalo_mass must lie in 6–12, and its error in 0–1 dex.")
        offset = np.array([verdict.y_pixel - halo.lens_y_pixel, verdict.x_pixel - halo.lens_x_pixel])
        size = np.array(where.log_mass.shape)
        lightest = np.fmin(where.log_mass[*(offset + size / 2).astype(int).clip(0, size - 1)], log_mass)
        mass, distance = 10**log_mass, float(np.hypot(*offset)) * where.pixel_scale
        return cls(mass, mass * error * math.log(10), distance, 10**lightest, _dark_density(where))

    def rate(self, heaviest: float) -> np.ndarray:
        """[slopes] λ per unit f, over the measurement's error and the place along the line of sight."""
        factor = deprojected(self.distance, _DEPTHS)[:, None]
        fitted = self.mass + self.error * _ERRORS
        true = factor * fitted
        weight = factor * np.exp(-(_ERRORS**2) / 2) * (_ERRORS[1] - _ERRORS[0]) / math.sqrt(math.tau) / len(_DEPTHS)
        allowed = (fitted >= self.lightest) & (true <= heaviest)
        return (
            self.dark_density * true[allowed] ** -SLOPES[:, None] @ weight[allowed] / _moment(2 - SLOPES, *MASS_RANGE)
        )


@dataclass(frozen=True, repr=False)
class PowerLawPosterior(Result):
    """The posterior on the subhalo mass fraction f and the slope α, on the grid of `SLOPES` and `LOG_F`."""

    log_likelihood: np.ndarray
    """[slopes, f]."""
    expected: np.ndarray
    """[slopes] detections in the whole sample, per unit f. A file of format 1 has neither this nor the counts."""
    lenses: int | None = None
    detections: int | None = None
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why each lens that was not counted was left out."""

    @classmethod
    def from_rates(cls, expected: np.ndarray, rates: np.ndarray, lenses: int) -> Self:
        """`rates` [detections, slopes] is λ per unit f."""
        marks = np.log(rates).sum(0)[:, None] + len(rates) * LOG_F * math.log(10)
        return cls(marks - np.outer(expected, 10**LOG_F), expected, lenses, len(rates))

    @classmethod
    def of(cls, maps: Sequence[SensitivityMap], verdicts: Sequence[Verdict], heaviest: float = 4e10) -> Self:
        """With the power law running on to the mass `heaviest`."""
        used, left_out = match([one.name for one in maps], [one.header for one in maps], verdicts)
        check_detector((one.header for one in maps), (verdict.fingerprint for verdict in verdicts), "detections")
        if others := {one.header.get("MASSDEF") for one in maps} - {None, PseudoJaffe.mass_definition}:
            raise InputError(
                f"The power law counts pseudo-Jaffe haloes by total mass, but the maps give: {min(map(str, others))}. "
                "`simlens imaging` makes maps that suit it."
            )
        if lacking := [maps[lens].name for lens in used if "MASSDARK" not in maps[lens].header]:
            left_out |= dict.fromkeys(
                lacking, "no dark mass: its map needs MASSDARK, from log_stellar_mass and r_eff_kpc"
            )
            if len(lacking) == len(used):
                raise InputError(f"{lacking[0]} has {left_out[lacking[0]]}.")
        pairs = [(verdict, maps[lens]) for lens, verdict in used.items() if maps[lens].name not in left_out]
        found = {verdict.name: Subhalo.of(verdict, one).rate(heaviest) for verdict, one in pairs if verdict.detected}
        for name, rate in found.items():
            if not rate.all():
                raise InputError(f"The subhalo of {name} is heavier than heaviest={heaviest:g}.")
        expected = abundance(10**_THRESHOLDS, heaviest) @ _dark_mass_by_threshold(one for _, one in pairs)
        rates = np.reshape(list(found.values()), (-1, len(SLOPES)))
        return replace(cls.from_rates(expected, rates, len(pairs)), left_out=left_out)

    def log_evidence(self, prior: str) -> float:
        """Under one of `SLOPE_PRIORS`. It has the units of the λ_k, so only differences mean anything."""
        cells = np.outer(*(np.gradient(axis) * np.r_[0.5, np.ones(len(axis) - 2), 0.5] for axis in (SLOPES, LOG_F)))
        return float(logsumexp(self._log_joint(prior), b=cells))

    def density(self, prior: str) -> np.ndarray:
        """[slopes, f] per unit α and dex of f."""
        return np.exp(self._log_joint(prior) - self.log_evidence(prior))

    def _log_joint(self, prior: str) -> np.ndarray:
        return self.log_likelihood + SLOPE_PRIORS[prior][:, None] + _JEFFREYS

    def percentiles(self, prior: str = "gaussian") -> tuple[np.ndarray, np.ndarray]:
        """The 16th, 50th, 84th and 95th of f, and those of α."""
        log_f, slope = (
            np.interp([0.16, 0.5, 0.84, 0.95], cumulative_trapezoid(marginal, axis, initial=0), axis)
            for axis, marginal in (
                (LOG_F, np.trapezoid(self.density(prior), SLOPES, axis=0)),
                (SLOPES, np.trapezoid(self.density(prior), LOG_F)),
            )
        )
        return 10**log_f, slope

    def __str__(self) -> str:
        if not self.expected.any():
            return "Nothing was detectable: this is the prior."
        low, median, high, limit = self.percentiles()[0]
        found = f"f < {limit:.2g} at 95%" if self.detections == 0 else f"f = {median:.2g} ({low:.2g}–{high:.2g} at 68%)"
        return f"{found}, for α = 1.9 ± 0.1."

    def summary(self) -> dict[str, Any]:
        """What `summary.json` says."""
        results = {
            prior: {"f": f.tolist(), "alpha": slope.tolist(), "log_evidence": self.log_evidence(prior)}
            for prior in SLOPE_PRIORS
            for f, slope in [self.percentiles(prior)]
        }
        return results | {
            "lenses": self.lenses,
            "detections": self.detections,
            "expected_per_unit_f_at_1.9": float(np.interp(1.9, SLOPES, self.expected)),
            "mass_definition": PseudoJaffe.mass_definition,
            "message": str(self),
            "left_out": dict(self.left_out),
        }

    def table(self) -> "Table":
        """The percentiles of f and α under each prior on α."""
        from astropy.table import Table

        rows = [
            (prior, name, *values)
            for prior in SLOPE_PRIORS
            for name, values in zip(("f", "alpha"), self.percentiles(prior), strict=True)
        ]
        return Table(rows=rows, names=["prior", "parameter", "16%", "50%", "84%", "95%"])

    def save(self, path: str | Path) -> None:
        """Write `posterior.csv`."""
        alpha, log_f = np.meshgrid(SLOPES.round(2), LOG_F.round(3), indexing="ij")
        densities = {f"density_{prior}": self.density(prior).round(9) for prior in SLOPE_PRIORS}
        values = self.log_likelihood.round(6), self.expected[:, None], self.lenses, self.detections
        rest = {name: np.broadcast_to(np.asarray(one), alpha.shape) for name, one in zip(_STORED, values, strict=True)}
        write_columns(path, {"alpha": alpha, "log_f": log_f, **densities, **rest}, FORMAT_VERSION)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        rows, shape = read_table(path, ["alpha", "log_f", "density_uniform"]), (len(SLOPES), len(LOG_F))
        if len(rows) != math.prod(shape):
            raise InputError(f"{path} is not a whole {KIND}.")
        rows[0].check_format(KIND, FORMAT_VERSION)

        def grid(column: str) -> np.ndarray:
            return np.reshape([row.number(column, math.nan) for row in rows], shape)

        if rows[0].label("log_likelihood"):
            counts = (rows[0].number(column, None) for column in _STORED[2:])
            lenses, detections = (None if count is None else int(count) for count in counts)
            return cls(grid("log_likelihood"), grid("expected")[:, 0], lenses, detections)
        return cls(np.log(np.maximum(grid("density_uniform"), 1e-300)) - _JEFFREYS, np.full(len(SLOPES), np.nan))

    def plot(self) -> "Figure":
        """The paper's Fig. 2: contours 1, 4 and 9 below the peak in ln density, and both marginals."""
        figure = Figure(figsize=(12, 3.8), layout="constrained")
        joint, fraction, slope = figure.subplots(1, 3)
        for prior, colour in zip(SLOPE_PRIORS, ("C0", "k"), strict=True):
            density = self.density(prior)
            joint.contour(10**LOG_F, SLOPES, density, density.max() * np.exp([-9, -4, -1]), colors=colour)
            fraction.plot(10**LOG_F, np.trapezoid(density, SLOPES, axis=0), colour, label=f"{prior.title()} prior on α")
            slope.plot(SLOPES, np.trapezoid(density, LOG_F), colour)
        joint.set(xlabel="f", ylabel="α", xscale="log", xlim=(1e-5, 1))
        fraction.set(xlabel="f", ylabel="Density per dex", xscale="log", xlim=(1e-5, 1))
        slope.set(xlabel="α", ylabel="Density")
        fraction.legend(fontsize=9)
        return figure


def _dark_density(one: SensitivityMap) -> float:
    """Another code's map need give no AREA: its dark mass then fills all of its pixels."""
    return one.header["MASSDARK"] / one.header.get("AREA", np.sum(~np.isnan(one.log_mass)) * one.pixel_scale**2)


def _dark_mass_by_threshold(maps: Iterable[SensitivityMap]) -> np.ndarray:
    """By the lightest true mass that is detectable.

    A map gives the lightest fitted mass. A halo that lies off the lens's plane must be heavier to show as that, by
    the same factor that `Subhalo.rate` allows for.
    """
    total, (first, second) = np.zeros(len(_THRESHOLDS)), _THRESHOLDS[:2]
    for one in maps:
        pixels = np.argwhere(np.isfinite(one.log_mass))
        distance = np.hypot(*(pixels - (np.array(one.log_mass.shape) - 1) / 2).T).clip(min=0.5) * one.pixel_scale
        true = one.log_mass[*pixels.T] + np.log10(deprojected(distance, _DEPTHS[:, None]))
        nodes = ((true - first) / (second - first)).round().astype(int).clip(0, len(total) - 1)
        total += (
            np.bincount(nodes.ravel(), minlength=len(total)) * one.pixel_scale**2 * _dark_density(one) / len(_DEPTHS)
        )
    return total


def infer_power_law(
    verdicts: Sequence[Verdict], maps: Iterable[SensitivityMap], heaviest: float = 4e10
) -> PowerLawPosterior:
    """Vegetti et al.'s posterior on the subhalo mass fraction f and the slope α of a power-law mass function.

    `verdicts` are those of `gravitational_imaging`, and `maps` its maps for pseudo-Jaffe haloes. The power law ends
    at `heaviest`, in M☉.
    """
    if not MASS_RANGE[1] <= heaviest <= 10 ** _THRESHOLDS[-1]:
        raise InputError("heaviest must lie between 4e9 and 1e11.")
    return PowerLawPosterior.of(list(maps), verdicts, heaviest)
