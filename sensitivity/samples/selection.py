"""Which lenses and which detector a command's keys ask for."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from detector.detect import suited_to_table
from detector.detections import OK
from detector.imaging.detector import ImagingDetector
from detector.neural.detector import NeuralDetector, ThresholdSettings, suited_model
from sensitivity.samples.fitted import FittedSample
from sensitivity.samples.sample import MOST_LENSES, LensSample
from simlens.lens_table.rows import LensRow, files_of, read_lens_table
from simlens.lensing.cosmology import distances
from simlens.mocks.catalogue import is_catalogue
from simlens.mocks.generator import SkySettings
from simlens.runtime.errors import InputError
from simlens.runtime.runs import Run, SharedRunSettings
from simlens.runtime.settings import PathText, fields_of, settings
from simlens.runtime.shards import Arrays

IMAGING = "imaging"
"""The `model` that stands for gravitational imaging."""
_DEFAULT_LENSES = 8


@settings
class SampleSettings(SkySettings, ThresholdSettings, SharedRunSettings):
    """Which lenses, and which detector."""

    lenses: Annotated[int, Field(ge=1, le=MOST_LENSES)] | None = None
    """The first so many; by default 8 drawn ones, or the whole of `input`."""
    input: PathText | None = None
    """A catalogue or a lens table, which then decides the lenses and how they are observed."""

    def input_files(self) -> list[Path]:
        return super().input_files() + ([] if self.input is None else [Path(self.input)])

    def select(self) -> "Mocks | Table":
        """Reads and checks the inputs, and does no long work."""
        if self.input is None:
            return Mocks(self, LensSample.drawn(self, self.lenses or _DEFAULT_LENSES, self.device))
        if is_catalogue(self.input):
            return Mocks(self, LensSample.stored(self, self.input, self.lenses, self.device))
        ours, usual = fields_of(self, SkySettings), fields_of(SkySettings(), SkySettings)
        if fixed := [key for key in ours if ours[key] != usual[key] and key not in ("seed", "haloes", "cosmology")]:
            raise InputError(f"{fixed[0]} cannot be set: the images of input={self.input} decide it.")
        rows = read_lens_table(self.input)
        names = set(list(dict.fromkeys(row.name for row in rows))[: self.lenses])
        if len(names) > MOST_LENSES:
            raise InputError(f"{self.input} holds {len(names):,} lenses: set lenses= to at most {MOST_LENSES:,}.")
        return Table(self, [row for row in rows if row.name in names])

    def imaging(self) -> ImagingDetector:
        return ImagingDetector(device=self.device, seed=self.seed, cosmology=self.cosmology)


@dataclass(frozen=True)
class Mocks:
    """Lenses whose true models are known."""

    config: SampleSettings
    lenses: LensSample

    @property
    def inputs(self) -> list[Path]:
        """The files that decide a run's result."""
        return self.config.input_files() + ([] if self.config.model == IMAGING else [self.detector.path])

    @cached_property
    def detector(self) -> NeuralDetector:
        sample, multipoles = self.lenses, float(self.lenses.scene.lens.multipole_amplitude.max())
        suited = suited_model(sample.pixel_scale(0), multipoles)
        detector = NeuralDetector.of(self.config, self.config.device, sample.renderers[0].ideal, suited)
        if multipoles > (allowed := detector.model.fit.multipoles):
            raise InputError(
                f"model={detector.name} allows multipoles up to {allowed:g}, and would take these lenses' for "
                "subhaloes: m2 allows 0.01, m3 0.03, and `simlens train multipoles=…` makes others."
            )
        status = sample.judge(detector, sample.scene[:_DEFAULT_LENSES], np.random.default_rng(sample.seed)).status
        if OK not in status:
            raise InputError(
                f"model={detector.name} cannot judge these lenses ({status[0]}): `simlens train` makes one that can."
            )
        return detector

    def sample(self, run: Run) -> LensSample:
        return self.lenses


@dataclass(frozen=True)
class Table:
    """Lenses that must be modelled first."""

    config: SampleSettings
    rows: list[LensRow]

    @property
    def inputs(self) -> list[Path]:
        files = self.config.input_files() + files_of(self.rows)
        return files + ([] if self.config.model == IMAGING else [self.detector.path])

    @cached_property
    def detector(self) -> NeuralDetector:
        return NeuralDetector.of(self.config, self.config.device, False, suited_to_table(self.rows))

    @property
    def first_rows(self) -> list[int]:
        """The one that speaks for each lens."""
        return sorted({row.name: i for i, row in reversed(list(enumerate(self.rows)))}.values())

    def sample(self, run: Run) -> LensSample:
        rows = [self.rows[i] for i in self.first_rows]
        fits = self.config.imaging().analyse_table(run, rows, until="model")
        return self.fitted({row.name: fit for row, fit in zip(rows, fits, strict=True)})

    def fitted(self, fits: dict[str, Arrays]) -> FittedSample:
        """Those of `fits` that succeeded."""
        config, usable = self.config, usable_fits(fits)
        return FittedSample.of(usable, distances(config.cosmology), config.haloes, config.seed, config.device)


def usable_fits(fits: dict[str, Arrays]) -> dict[str, Arrays]:
    """Those with the status "ok", of which there must be one."""
    usable = {name: fit for name, fit in fits.items() if fit["status"] == OK}
    if not usable:
        name, fit = next(iter(fits.items()))
        raise InputError(f"No lens can be used ({name}: {fit['status']}). `simlens imaging` draws each one.")
    return usable
