"""Population trials on a set of lenses: how they are asked for, and the result."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from detector.choice import chosen
from sensitivity.excess.experiments import TrialSettings, collect
from sensitivity.excess.measurement import Excess, own_false_rates
from sensitivity.excess.scores import ScoreModel
from sensitivity.excess.trials import Design
from sensitivity.maps.labels import MeasuredMap, labelled
from sensitivity.maps.map import Exposure, SensitivityMap
from sensitivity.maps.survey import SensitivityMaps
from sensitivity.pseudo_mass import PseudoMassFunction
from sensitivity.samples.sample import LensSample
from sensitivity.samples.selection import Sampled, as_sample
from simlens.dark_matter.mass_function import MassFunction, Shape
from simlens.dark_matter.model import DarkMatter, ModelName, check_same_model
from simlens.dark_matter.subhaloes import HaloSettings
from simlens.runtime.errors import InputError
from simlens.runtime.results import Figure, Result
from simlens.runtime.seeds import Stream
from simlens.runtime.settings import parse
from simlens.runtime.shards import IN_MEMORY, Shards

if TYPE_CHECKING:
    from astropy.table import Table

    from detector.detections import Detector

NEARLY_BLIND = 0.002
"""Detectable subhaloes for each lens, in CDM at f_sub = 0.01."""
_WORST_ERROR = 0.5
"""Of the excess, for trials on nearly blind lenses to be worth running."""


@dataclass(frozen=True, repr=False)
class PopulationTrials(Result):
    """What a detector makes of whole subhalo populations, compared with what its maps expect of lone haloes."""

    maps: SensitivityMaps
    """With each lens's own false-positive rate."""
    excess: Excess
    pseudo_mass_function: PseudoMassFunction | None = None
    score_model: ScoreModel | None = None
    shape: Shape = "lovell2020"
    """The mass function. A file only describes a user's own, so it must be given again after `load`."""

    @property
    def skipped(self) -> str | None:
        """Why no trial was run, if none was."""
        if self.excess.cold.trials:
            return None
        expected = self.excess.cold.expected
        return (
            f"The population trials were skipped. These lenses expect only {expected:.2g} detections in all, which is "
            "too few to measure an excess" + (" without many more trials." if expected else ".")
        )

    @property
    def is_measured(self) -> bool:
        """Whether the excess in CDM has an error small enough to mean anything."""
        return self.excess.cold.excess_error < 1

    def __str__(self) -> str:
        cold = self.excess.cold
        if not self.is_measured:
            return self.skipped or "The trials were too few to measure an excess: raise trials=."
        return (
            f"Whole CDM populations give {cold.excess:.2f} ± {cold.excess_error:.2f} times the {cold.expected:.2g} "
            "detections that the maps expect."
        )

    def table(self) -> "Table":
        """A row for each experiment, as in `excess.csv`."""
        from astropy.table import Table

        rows = [{key: value for key, value in asdict(row).items() if value is not None} for row in self.excess.rows]
        table = Table(rows)
        return table[[column for column in asdict(self.excess.cold) if column in table.colnames]]

    def plot(self) -> Figure:
        """The excess against the half-mode mass, and the detections against the lightest halo kept."""
        return self.excess.plot()

    def save(self, path: str | Path) -> None:
        """Write the files of `simlens excess` into the folder `path`."""
        self.maps.save(Path(path, "sensitivity.fits"))
        self.excess.save(Path(path, "excess.csv"))
        if self.pseudo_mass_function is not None and self.score_model is not None:
            self.pseudo_mass_function.save(Path(path, "pseudo_mass_function.json"))
            self.score_model.save(Path(path, "score_model.json"))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a folder that `save`, `simlens excess` or `simlens run` wrote."""
        folder = Path(path)
        trials = cls(SensitivityMaps.load(maps_file(folder)), Excess.load(folder / "excess.csv"))
        if trials.skipped:
            return trials
        pseudo = PseudoMassFunction.load(folder / "pseudo_mass_function.json")
        return replace(trials, pseudo_mass_function=pseudo, score_model=ScoreModel.load(folder / "score_model.json"))

    def summary(self) -> dict[str, Any]:
        """What `summary.json` says."""
        pseudo = self.pseudo_mass_function and self.pseudo_mass_function.summary()
        results = {"excess": self.excess.summary(), "pseudo_mass_function": pseudo, "skipped": self.skipped}
        return results | self.maps.summary(MassFunction(self.excess.cold.f_sub, shape=self.shape))


def maps_file(folder: Path) -> Path:
    """In the folder of a set of trials. The shipped ones are compressed."""
    return next(folder.glob("sensitivity.fits.gz"), folder / "sensitivity.fits")


def run_trials(
    lenses: Sampled,
    maps: SensitivityMaps,
    detector: Any = None,
    *,
    dark_matter: DarkMatter | ModelName | None = None,
    haloes: HaloSettings | Mapping[str, Any] | None = None,
    shards: Shards = IN_MEMORY,
    **keys: Any,
) -> PopulationTrials:
    """Show `detector` the same lenses again and again with whole subhalo populations, and count its detections.

    Haloes too light to detect still act together, so there are more detections than the maps expect. A limit on the
    half-mode mass needs this excess. `lenses`, `detector`, `dark_matter` and `haloes` must be those that `maps` were
    made with. Further keywords, such as `trials` and `f_sub`, are the fields of `TrialSettings`.
    """
    keys = {"f_sub": dark_matter.f_sub} | keys if isinstance(dark_matter, DarkMatter) else keys
    config, sample = parse(TrialSettings, keys), as_sample(lenses, dark_matter, haloes)
    judge = chosen(detector, sample.kind)
    require_injections(judge)
    sample, shape = _mapped(sample.ready_for(judge), maps, judge), sample.haloes.mass_function
    experiments, exposure = config.experiments(shape), Exposure.of(maps)
    unmeasured = Excess.unmeasured(experiments, exposure, judge.fingerprint)
    foreseen_error = Design(experiments[0], sample, maps).foreseen_error
    if maps.expected().mean() < NEARLY_BLIND and foreseen_error > _WORST_ERROR * unmeasured.cold.expected:
        return PopulationTrials(maps, unmeasured, shape=shape)

    results = collect(shards, experiments, sample, judge, maps)
    rates = own_false_rates(results[-1], len(maps), judge.false_positive_rate).tolist()
    rated = [replace(one, header={**one.header, "FPRATE": rate}) for one, rate in zip(maps, rates, strict=True)]
    excess = Excess.of(results, exposure, judge.fingerprint)
    rows = [excess.cold, *excess.of_kind("cutoff")]
    pseudo = PseudoMassFunction.fit(rows, exposure, judge.fingerprint, sample.key(Stream.CHAIN), shape)
    scores = ScoreModel.learn(results, exposure, judge.fingerprint)
    return PopulationTrials(replace(maps, maps=rated), excess, pseudo, scores, shape)


def require_injections(detector: "Detector") -> None:
    if not detector.takes_injections:
        raise InputError(f"Population trials need thousands of verdicts, which model={detector.name} is too slow for.")


def _mapped(sample: LensSample, maps: Sequence[SensitivityMap], detector: "Detector") -> LensSample:
    """The lens of each of `maps`, which must have been made of it, with this detector and these haloes."""
    index = {(one.name, one.band): lens for lens, one in enumerate(sample.lenses)}
    lenses = [index.get((one.name, one.header.get("BAND", ""))) for one in maps]
    for lens, one in zip(lenses, maps, strict=True):
        if lens is None:
            raise InputError(f"There is a map of {one.name}, but no such lens.")
        ours = labelled(sample, lens, detector, MeasuredMap(one.log_mass)).header
        for keyword, what in ("IDENTITY", "lens"), ("DETECTOR", "detector"), ("MASSDEF", "halo"), ("CONCREL", "halo"):
            if one.header.get(keyword, ours[keyword]) != ours[keyword]:
                raise InputError(f"The map of {one.name} was made with another {what}: give the same one here.")
        if bool(one.layers) != sample.dark_matter.has_planes or "DARKMAT" in one.header:
            check_same_model([one.dark_matter, sample.dark_matter.label], "The maps and the trials")
    return sample.select([lens for lens in lenses if lens is not None])
