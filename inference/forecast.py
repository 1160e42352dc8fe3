"""What surveys of any size would give, from finished trials and without a detector; and the `forecast` command."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from inference.inputs import check_dark_matter, check_shape, read_rate_factor
from inference.likelihoods.rate_factor import RateFactor
from inference.simulated_surveys import ForecastRow, SimulatedSurveys
from sensitivity.excess.experiments import Fraction
from sensitivity.maps import Exposure, read_maps
from sensitivity.trials import PopulationTrials, maps_file
from simlens.dark_matter.mass_function import MassFunction, Shape, describe_shape
from simlens.dark_matter.model import ModelName
from simlens.runtime.errors import InputError
from simlens.runtime.results import Figure, Result
from simlens.runtime.runs import RunSettings, open_run
from simlens.runtime.seeds import Seed
from simlens.runtime.settings import LogMass, PathText, parse, settings
from simlens.runtime.tables import read_table, write_table

if TYPE_CHECKING:
    from astropy.table import Table

KIND, FORMAT_VERSION = "simlens forecast", 2
_REFERENCE = Path(__file__).parent / "reference"
_REAL_MAPS = _REFERENCE / "slacs" / "sensitivity.fits.gz"
"""Of `m2` on real lenses, from `benchmarks/slacs.py run`."""
_SHIPPED_IMAGES = "ideal mocks"


@dataclass(frozen=True)
class Results:
    """The files of a finished `simlens excess`."""

    folder: Path

    @classmethod
    def shipped(cls, model: str) -> "Results":
        """Of a shipped model on the benchmark sample, which is 100 ideal mocks."""
        if not (_REFERENCE / model / "excess.csv").is_file():
            raise InputError(
                f"No results are shipped for {model}: run `simlens excess`, and give its folder as results=."
            )
        return cls(_REFERENCE / model)

    @property
    def sensitivity(self) -> Path:
        return maps_file(self.folder)

    @property
    def excess(self) -> Path:
        return self.folder / "excess.csv"


@dataclass(frozen=True, repr=False)
class Forecast(Result):
    """What surveys of several sizes would give."""

    rows: Sequence[ForecastRow]
    images: str = "unstated"
    """What the sensitivity was measured on: ideal mocks, mocks with systematics, or observed images."""
    real_detections_per_lens: float = math.nan
    """For comparison: what the maps of real SLACS lenses expect under the same truth."""
    log_m_hm: float | None = None
    """The truth; None is CDM."""
    dark_matter: str = "paper"
    """The label of the model that the trials were made under."""

    def __str__(self) -> str:
        last = self.rows[-1]
        return (
            f"{last.lenses:,} lenses would give {last.detections:.3g} detections and {last.information_nat:.2f} nat on "
            f"the half-mode mass. {self._caveat}"
        )

    @property
    def _caveat(self) -> str:
        each, real = self.rows[-1].detections / self.rows[-1].lenses, self.real_detections_per_lens
        beside = "" if math.isnan(real) else f", where real SLACS lenses in Hubble images expect {real:.1g}"
        images = self.images.replace("unstated", "unstated conditions")
        return f"That is for {images} and dark_matter={self.dark_matter}: {each:.2g} detections a lens{beside}."

    def table(self) -> "Table":
        """A row for each size of survey. A limit that would restate the prior is NaN."""
        from astropy.table import Table

        return Table(
            [{key: math.nan if cell is None else cell for key, cell in asdict(row).items()} for row in self.rows]
        )

    def plot(self) -> Figure:
        """Detections, information and limits against the number of lenses."""
        column, figure = self.table(), Figure(figsize=(12, 4), layout="constrained")
        (counts, gained, limits), lenses = figure.subplots(1, 3, sharex=True), column["lenses"]
        counts.loglog(lenses, column["detections"], "ko-", label=self.images.capitalize())
        counts.loglog(lenses, lenses * self.real_detections_per_lens, "--", color="0.5", label="Real SLACS lenses")
        for suffix, label, colour in (("", "marginalised", "C0"), ("_f_sub_known", "known", "C1")):
            gained.plot(lenses, column[f"information_nat{suffix}"], "o-", label=f"f$_\\mathrm{{sub}}$ {label}")
            low, high = column[f"log_m_hm_above{suffix}"], column[f"log_m_hm_below{suffix}"]
            limits.fill_between(lenses, low, high, color=colour, alpha=0.25, lw=0)
            limits.plot(lenses, high, "o-", color=colour)
        if self.log_m_hm is not None:
            limits.axhline(self.log_m_hm, color="k", lw=1)
        counts.set(xlabel="Lenses", ylabel="Expected detections")
        gained.set(xlabel="Lenses", ylabel="Information on M$_\\mathrm{hm}$ (nat)")
        limits.set(xlabel="Lenses", ylabel="Median 90% interval of log$_{10}$ M$_\\mathrm{hm}$", ylim=(6, 11))
        counts.legend()
        gained.legend()
        figure.suptitle(self._caveat.replace("That is", "A forecast"), fontsize=10, parse_math=False)
        return figure

    def save(self, path: str | Path) -> None:
        """Write `forecast.csv`."""
        rows = [asdict(row) | self.labels | {"format_version": FORMAT_VERSION} for row in self.rows]
        write_table(path, list(rows[0]), rows)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        names = [column.name for column in fields(ForecastRow)]
        if not (table := read_table(path, names)):
            raise InputError(f"{path} has a header but no surveys.")
        first, rows = table[0], []
        first.check_format(KIND, FORMAT_VERSION)
        for row in table:
            numbers: list[Any] = [row.number(name, None) for name in names[1:]]
            rows.append(ForecastRow(int(row.number("lenses")), *numbers))
        real = first.number("real_detections_per_lens", math.nan)
        truth = first.number("log_m_hm", None), first.text("dark_matter", cls.dark_matter)
        return cls(rows, first.text("images", cls.images), real, *truth)

    @property
    def labels(self) -> dict[str, Any]:
        """The fields that are the same for every row."""
        return {key: value for key, value in vars(self).items() if key != "rows"}


@settings
class SurveySettings:
    """The surveys of a forecast, and the dark matter in them."""

    lenses: Annotated[int, Field(ge=1, le=10**7)] = 10_000
    """The largest survey."""
    log_m_hm: LogMass | None = None
    """The truth; None is CDM."""
    f_sub: Fraction = 0.01
    mass_function: Shape | None = None
    """By default that of the trials."""
    seed: Seed = 0


@settings
class ForecastSettings(SurveySettings, RunSettings):
    """Keys of `simlens forecast`."""

    instrument: Literal["hst_acs", "euclid_vis"] = "hst_acs"
    model: Literal["m1", "m2", "m3"] = "m2"
    results: PathText | None = None
    """The folder of a `simlens excess`, in place of the shipped results for `instrument` and `model`."""
    dark_matter: ModelName | None = None
    """That of the results, and the shipped ones are of `paper`. If it is given, results of another are refused."""


def shipped_trials(model: str = "m2") -> PopulationTrials:
    """The maps and trials of `m1`, `m2`, `m3` or `euclid_m2` on 100 ideal mock lenses."""
    trials = PopulationTrials.load(Results.shipped(model).folder)
    maps = [replace(one, header={**one.header, "IMAGES": _SHIPPED_IMAGES}) for one in trials.maps]
    return replace(trials, maps=replace(trials.maps, maps=maps))


def forecast_surveys(trials: PopulationTrials, **keys: Any) -> Forecast:
    """What larger surveys of lenses like those of `trials` would say of the half-mode mass.

    `trials` is the result of `run_trials` or `shipped_trials`. Keywords, such as `lenses` and `log_m_hm`, are the
    fields of `SurveySettings`.
    """
    config = parse(SurveySettings, keys)
    shape = config.mass_function or trials.shape
    check_shape(trials.excess.mass_function, shape)
    check_dark_matter(exposure := Exposure.of(trials.maps), [trials.excess.dark_matter], "trials")
    return _simulated(config, exposure, RateFactor.of(trials.excess, shape), "unstated")


def forecast(**keys: Any) -> Path:
    """Forecast surveys of up to `lenses` lenses and give the path of `forecast.csv`. Keywords: `ForecastSettings`."""
    config = parse(ForecastSettings, keys)
    model = config.model if config.instrument == "hst_acs" else f"euclid_{config.model}"
    results = Results.shipped(model) if config.results is None else Results(Path(config.results))
    exposure = Exposure.of(read_maps(results.sensitivity))
    if config.dark_matter not in (None, exposure.dark_matter.split()[0]):
        raise InputError(
            f"These results are of dark_matter={exposure.dark_matter}: run `simlens excess "
            f"dark_matter={config.dark_matter}`, and give its folder as results=."
        )
    factor = read_rate_factor(results.excess, exposure, config.mass_function or "lovell2020")
    with open_run("forecast", config, [results.sensitivity, results.excess]) as run:
        if not run.finished("forecast.csv"):
            result = _simulated(config, exposure, factor, "unstated" if config.results else _SHIPPED_IMAGES)
            result.save(run.path / "forecast.csv")
            run.save_figure("forecast", result.plot())
            about = {"mass_function": describe_shape(factor.shape), "message": str(result)}
            run.save_summary(asdict(result.rows[-1]) | result.labels | about)
    return run.path / "forecast.csv"


def _simulated(config: SurveySettings, exposure: Exposure, factor: RateFactor, images: str) -> Forecast:
    """`images` stands for maps that do not say what they were measured on."""
    truth, random = MassFunction(config.f_sub, config.log_m_hm, shape=factor.shape), np.random.default_rng(config.seed)
    sizes = [size for power in range(1, 7) for size in (10**power, 3 * 10**power) if size < config.lenses]
    rows = [SimulatedSurveys.simulate(exposure, n, truth, factor, random).row for n in [*sizes, config.lenses]]
    kinds = " and ".join(sorted({header.get("IMAGES", images) for header in exposure.headers}))
    real = Exposure.of(read_maps(_REAL_MAPS))
    chance = -np.expm1(-real.expected([truth])).mean() if real.dark_matter == exposure.dark_matter else math.nan
    return Forecast(rows, kinds, float(chance), config.log_m_hm, exposure.dark_matter)
