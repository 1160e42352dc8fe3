"""The `forecast` command: what surveys of any size would give, from finished trials and without a detector."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from inference.inputs import read_rate_factor
from inference.simulated_surveys import SimulatedSurveys
from sensitivity.excess.experiments import Fraction
from sensitivity.maps.map import Exposure, read_maps
from simlens.dark_matter.mass_function import MassFunction, describe_shape
from simlens.runtime.errors import InputError
from simlens.runtime.runs import RunSettings, open_run
from simlens.runtime.seeds import Seed
from simlens.runtime.settings import LogMass, PathText, parse, settings
from simlens.runtime.tables import write_table

if TYPE_CHECKING:
    from simlens.runtime.results import Figure

FORMAT_VERSION = 1
_REFERENCE = Path(__file__).parent / "reference"


@dataclass(frozen=True)
class Results:
    """The files of a finished `simlens excess`."""

    folder: Path

    @classmethod
    def shipped(cls, model: str) -> "Results":
        """Of a shipped model on the benchmark sample."""
        if not (_REFERENCE / model).is_dir():
            raise InputError(
                f"No results are shipped for {model}: run `simlens excess`, and give its folder as results=."
            )
        return cls(_REFERENCE / model)

    @property
    def sensitivity(self) -> Path:
        return next(self.folder.glob("sensitivity.fits.gz"), self.folder / "sensitivity.fits")

    @property
    def excess(self) -> Path:
        return self.folder / "excess.csv"


@settings
class ForecastSettings(RunSettings):
    """Keys of `simlens forecast`."""

    instrument: Literal["hst_acs", "euclid_vis"] = "hst_acs"
    model: Literal["m1", "m2", "m3"] = "m2"
    results: PathText | None = None
    """The folder of a `simlens excess`, in place of the shipped results for `instrument` and `model`."""
    lenses: Annotated[int, Field(ge=1, le=10**7)] = 10_000
    """The largest survey."""
    log_m_hm: LogMass | None = None
    """The truth; None is CDM."""
    f_sub: Fraction = 0.01
    seed: Seed = 0


def forecast(**keys: Any) -> Path:
    """Forecast surveys of up to `lenses` lenses and give the path of `forecast.csv`. Keywords: `ForecastSettings`."""
    config = parse(ForecastSettings, keys)
    model = config.model if config.instrument == "hst_acs" else f"euclid_{config.model}"
    results = Results.shipped(model) if config.results is None else Results(Path(config.results))
    exposure, truth = Exposure.of(read_maps(results.sensitivity)), MassFunction(config.f_sub, config.log_m_hm)
    factor, random = read_rate_factor(results.excess, exposure), np.random.default_rng(config.seed)
    with open_run("forecast", config, [results.sensitivity, results.excess]) as run:
        if not run.finished("forecast.csv"):
            sizes = [size for power in range(1, 7) for size in (10**power, 3 * 10**power) if size < config.lenses]
            rows = [
                SimulatedSurveys.simulate(exposure, n, truth, factor, random).summary() for n in [*sizes, config.lenses]
            ]
            labelled = [row | {"format_version": FORMAT_VERSION} for row in rows]
            write_table(run.path / "forecast.csv", list(labelled[0]), labelled)
            run.save_figure("forecast", _plot(rows, truth))
            run.save_summary(rows[-1] | {"mass_function": describe_shape("lovell2020")})
    return run.path / "forecast.csv"


def _plot(rows: list[dict[str, Any]], truth: MassFunction) -> "Figure":
    from simlens.runtime.results import Figure

    column = {key: np.array([row[key] for row in rows], float) for key in rows[0]}
    figure, lenses = Figure(figsize=(12, 3.8), layout="constrained"), column["lenses"]
    counts, gained, limits = figure.subplots(1, 3, sharex=True)
    counts.loglog(lenses, column["detections"], "ko-")
    for suffix, label, colour in (("", "marginalised", "C0"), ("_f_sub_known", "known", "C1")):
        gained.plot(lenses, column[f"information_nat{suffix}"], "o-", label=f"f$_\\mathrm{{sub}}$ {label}")
        low, high = column[f"log_m_hm_above{suffix}"], column[f"log_m_hm_below{suffix}"]
        limits.fill_between(lenses, low, high, color=colour, alpha=0.25, lw=0)
        limits.plot(lenses, high, "o-", color=colour)
    if truth.log_m_hm is not None:
        limits.axhline(truth.log_m_hm, color="k", lw=1)
    counts.set(xlabel="Lenses", ylabel="Expected detections")
    gained.set(xlabel="Lenses", ylabel="Information on M$_\\mathrm{hm}$ (nat)")
    limits.set(xlabel="Lenses", ylabel="Median 90% interval of log$_{10}$ M$_\\mathrm{hm}$", ylim=(6, 11))
    gained.legend()
    return figure
