"""Which lenses a stage's arguments, or a command's keys, ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from detector.choice import DetectorSettings, ImageKind
from detector.detections import Detector
from detector.image_sets import TableImages
from detector.imaging.detector import ImagingDetector
from detector.imaging.survey import ImagingResult, gravitational_imaging
from sensitivity.samples.fitted import FittedSample
from sensitivity.samples.sample import MOST_LENSES, LensSample
from simlens.dark_matter.model import DarkMatter, ModelName
from simlens.dark_matter.subhaloes import HaloSettings
from simlens.lens_table import LensRow, read_lens_table
from simlens.mocks.catalogue import Catalogue, is_catalogue
from simlens.mocks.result import Mocks
from simlens.mocks.settings import SkySettings
from simlens.observing.instrument import nearest_preset
from simlens.runtime.errors import InputError
from simlens.runtime.runs import SharedRunSettings
from simlens.runtime.settings import PathText, fields_of, parse, settings
from simlens.runtime.shards import Shards

Sampled = Mocks | Catalogue | ImagingResult | LensSample
"""Mocks, whose true models are known, or real lenses that gravitational imaging has modelled."""
_DEFAULT_LENSES = 8
_DARK_MATTER = "dark_matter", "haloes", "field_amplitude", "collapsed_fraction"


def as_sample(
    lenses: Sampled, dark_matter: DarkMatter | ModelName | None, haloes: HaloSettings | Mapping[str, Any] | None
) -> LensSample:
    """For a stage's arguments. By default the dark matter is what mocks were drawn with, or else `standard`."""
    if isinstance(lenses, Mocks):
        lenses = LensSample.of([lenses])
    elif isinstance(lenses, Catalogue):
        lenses = LensSample.stored(lenses, None)
    elif isinstance(lenses, ImagingResult):
        lenses = FittedSample.modelled(lenses)
    elif not isinstance(lenses, LensSample):
        raise InputError("Give mocks, a catalogue, or real lenses as gravitational_imaging() has modelled them.")
    given = parse(HaloSettings, haloes) if isinstance(haloes, Mapping) else haloes
    if isinstance(dark_matter, DarkMatter):
        return replace(lenses, dark_matter=dark_matter.changed(haloes=given))
    return replace(lenses, dark_matter=lenses.dark_matter.changed(dark_matter, given))


@settings
class SampleSettings(SkySettings, DetectorSettings, SharedRunSettings):
    """Which lenses, and which detector."""

    lenses: Annotated[int, Field(ge=1, le=MOST_LENSES)] | None = None
    """The first so many; by default 8 drawn ones, or the whole of `input`."""
    input: PathText | None = None
    """A catalogue or a lens table, which then decides the lenses and how they are observed."""

    def select(self) -> "Selection":
        """Reads and checks the inputs, and does no long work."""
        if self.input is None:
            # Sources rescaled to the instrument itself would hide any gain in depth.
            sky = replace(self, reference_instrument=self.reference_instrument or nearest_preset(self.camera()))
            return Selection(self, LensSample.drawn(sky, self.lenses or _DEFAULT_LENSES, self.device))
        if is_catalogue(self.input):
            catalogue = Catalogue(self.input)
            catalogue.sky(self, SkySettings(), free=("seed", *_DARK_MATTER))
            stored = replace(catalogue.dark_matter, haloes=catalogue.dark_matter.haloes.with_parts_of(self.haloes))
            amounts = {"field_amplitude": self.field_amplitude, "collapsed_fraction": self.collapsed_fraction}
            model = stored.changed(self.dark_matter, self.haloes, **amounts)
            sample = LensSample.stored(catalogue, self.lenses, self.device, dark_matter=model, seed=self.seed)
            return Selection(self, sample)
        ours, usual = fields_of(self, SkySettings), fields_of(SkySettings(), SkySettings)
        if fixed := [
            key for key in ours if ours[key] != usual[key] and key not in ("seed", "cosmology", *_DARK_MATTER)
        ]:
            raise InputError(f"{fixed[0]} cannot be set: the images of input={self.input} decide it.")
        self.halo_model()  # Refuses keys that do not go together.
        rows = read_lens_table(self.input)
        names = set(list(dict.fromkeys(row.name for row in rows))[: self.lenses])
        if len(names) > MOST_LENSES:
            raise InputError(f"{self.input} holds {len(names):,} lenses: set lenses= to at most {MOST_LENSES:,}.")
        return Selection(self, [row for row in rows if row.name in names])


@dataclass(frozen=True)
class Selection:
    """Mock lenses, or the rows of a table, which must be modelled first."""

    config: SampleSettings
    lenses: LensSample | Sequence[LensRow]

    @cached_property
    def kind(self) -> ImageKind:
        return self.lenses.kind if isinstance(self.lenses, LensSample) else TableImages(self.lenses).kind

    @cached_property
    def detector(self) -> Detector:
        detector = self.config.detector(self.kind, self.config.device, self.config.cosmology)
        if not detector.takes_injections and self.config.dark_matter not in (None, "paper"):
            raise InputError(f"model={detector.name} maps subhaloes alone, so it takes only dark_matter=paper.")
        if isinstance(self.lenses, LensSample):
            self.lenses.ready_for(detector)  # So that one that does not suit is refused before a folder is made.
        return detector

    @property
    def inputs(self) -> list[Path]:
        """The files that decide a run's result."""
        config, images = self.config, [] if isinstance(self.lenses, LensSample) else TableImages(self.lenses).files
        return [
            *config.input_files(),
            *map(Path, filter(None, [config.input])),
            *images,
            *config.model_files(self.kind),
        ]

    def modelled(self, shards: Shards, search_subhaloes: bool = True) -> ImagingResult:
        """Gravitational imaging of the table's rows."""
        assert not isinstance(self.lenses, LensSample)
        imaging = ImagingDetector(device=self.config.device, seed=self.config.seed, cosmology=self.config.cosmology)
        return gravitational_imaging(self.lenses, imaging, search_subhaloes=search_subhaloes, shards=shards)

    def fitted(self, result: ImagingResult) -> FittedSample:
        return FittedSample.modelled(result, self.config.halo_model(), self.config.seed, self.config.device)

    def sample(self, shards: Shards) -> LensSample:
        """Before haloes are injected into a real image, any that it holds must be found and taken out."""
        if isinstance(self.lenses, LensSample):
            return self.lenses
        return self.fitted(self.modelled(shards, search_subhaloes=self.detector.takes_injections))
