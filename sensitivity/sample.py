"""The lenses that maps and trials are made for, with the means to observe them again and again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from detector.detections import OK, Detections, Detector
from detector.neural.detector import NeuralDetector, ThresholdSettings, suited_model
from simlens.catalogue import Catalogue, is_catalogue
from simlens.errors import InputError
from simlens.generator import MockGenerator, SkySettings, Stream, fields_of, mock_name
from simlens.mass_function import MassFunction
from simlens.render import Renderer
from simlens.runs import SharedRunSettings
from simlens.scene import Scene
from simlens.settings import PathText, settings
from simlens.subhaloes import HaloSettings, Host, assemble

_DEFAULT_LENSES = 8


@settings
class SampleSettings(SkySettings, ThresholdSettings, SharedRunSettings):
    """Which lenses, and which detector."""

    lenses: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """The first so many; by default 8 drawn ones, or the whole of `input`."""
    input: PathText | None = None
    """A catalogue, which then decides the lenses and how they are observed."""

    def input_files(self) -> list[Path]:
        return [*super().input_files(), *([] if self.input is None else [Path(self.input)])]

    def prepare(self) -> tuple["LensSample", NeuralDetector]:
        sample = LensSample.drawn(self) if self.input is None else LensSample.stored(self, self.input)
        multipoles = float(sample.scene.lens.multipole_amplitude.max())
        suited = suited_model(sample.renderer.grid.pixel_scale, multipoles)
        detector = NeuralDetector.of(self, self.device, sample.renderer.ideal, suited)
        if multipoles > (allowed := detector.model.fit.multipoles):
            raise InputError(
                f"model={detector.name} allows multipoles up to {allowed:g}, and would take these lenses' for "
                "subhaloes: m2 allows 0.01, m3 0.03, and `simlens train multipoles=…` makes others."
            )
        status = sample.examine(detector, sample.scene[:_DEFAULT_LENSES], np.random.default_rng(self.seed)).status
        if OK not in status:
            raise InputError(
                f"model={detector.name} cannot judge these lenses ({status[0]}): `simlens train` makes one that can."
            )
        return sample, detector


@dataclass(frozen=True)
class LensSample:
    """Smooth lenses with fixed sources."""

    names: list[str]
    scene: Scene
    hosts: list[Host]
    renderer: Renderer
    haloes: HaloSettings
    cosmology: str
    seed: int

    @classmethod
    def drawn(cls, config: SampleSettings) -> Self:
        """The lenses that `simlens mock` draws with the same keys, from the test galaxies."""
        generator = MockGenerator(device=config.device, subhaloes="none", **fields_of(config, SkySettings))
        rows = range(config.lenses or _DEFAULT_LENSES)
        scene = Scene.join([generator(rows[start : start + 256]).scene for start in rows[::256]])
        hosts = Host.all_of(scene, generator.distances.hubble_constant)
        names = [mock_name(generator.config, i) for i in rows]
        return cls(names, scene, hosts, generator.renderer, config.haloes, generator.distances.name, config.seed)

    @classmethod
    def stored(cls, config: SampleSettings, path: str) -> Self:
        """The lenses of a catalogue, without their subhaloes."""
        if not is_catalogue(path):
            raise InputError(
                f"input={path} is not a catalogue (.h5). Maps need a lens's true model, which only mocks have."
            )
        catalogue = Catalogue(path)
        catalogue.sky(config, SkySettings(), free=("seed", "haloes"))
        rows = range(config.lenses or len(catalogue))
        if len(rows) > min(len(catalogue), 10_000):
            raise InputError(
                f"{path} holds {len(catalogue):,} lenses: set lenses= to at most {min(len(catalogue), 10_000):,}."
            )
        scene = catalogue.scene(rows).with_subhaloes(None)
        renderer = catalogue.renderer(config.device)
        haloes = catalogue.config.haloes if config.haloes == HaloSettings() else config.haloes
        hosts = Host.all_of(scene, catalogue.hubble_constant)
        return cls(catalogue.names(rows), scene, hosts, renderer, haloes, catalogue.cosmology, config.seed)

    def __len__(self) -> int:
        return len(self.names)

    def key(self, stream: Stream, *indices: int) -> tuple[int, ...]:
        """A seed that no mock of any split shares."""
        return self.seed, 3, stream, *indices

    def populated(
        self, lenses: Sequence[int], rows: Sequence[np.ndarray], mass_function: MassFunction | None = None
    ) -> Scene:
        """Each of `lenses` with its own [4, n] row of subhaloes, which are a population if `mass_function` is given."""
        subhaloes = assemble(rows, [self.hosts[i] for i in lenses], self.haloes, mass_function)
        return replace(self.scene[list(lenses)], subhaloes=subhaloes)

    def examine(self, detector: Detector, scene: Scene, random: np.random.Generator) -> Detections:
        """The detector's verdicts on one noisy image of each scene."""
        return detector(self.renderer.observe(scene, random.integers(2**63, size=(len(scene), 1)).tolist()))
