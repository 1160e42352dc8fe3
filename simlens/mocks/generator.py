"""The mock generator: an endless, reproducible sequence of lenses. Mock i depends only on the seed and i."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from simlens.dark_matter import subhaloes as draw
from simlens.dark_matter.mass_function import MassFunction
from simlens.dark_matter.subhaloes import HaloSettings, TrainingHaloes
from simlens.lensing.cosmology import distances
from simlens.lensing.scene import Scene, Subhaloes
from simlens.mocks.populations import UNIFORMS, Population, draw_lenses
from simlens.observing.instrument import Instrument, Side, load_instrument
from simlens.observing.observation import Observation
from simlens.observing.render import Renderer, Systematics
from simlens.runtime.batch import Batch
from simlens.runtime.seeds import Seed, Stream
from simlens.runtime.settings import MAX_IMAGE_SIZE, LogMass, PathText, fields_of, parse, settings
from simlens.sources.build import load_library
from simlens.sources.library import SourceLibrary, Split

if TYPE_CHECKING:
    from astropy.cosmology import FLRW


@settings
class SkySettings:
    """Which lenses there are, what their subhaloes are like, and how they are observed."""

    seed: Seed = 0
    instrument: Instrument | PathText = "hst_acs"
    size: Side | tuple[Side, Side] | None = None
    """Overrides the instrument's image size."""
    sources: PathText | None = None
    """A source library; None is the built-in one."""
    cosmology: PathText = "Planck15"
    population: Population = field(default_factory=Population)
    multipoles: Annotated[float, Field(ge=0, le=0.1)] = 0.0
    """The largest amplitude of each of orders 1, 3 and 4: the paper's levels are 0, 0.01 and 0.03."""
    multipole_shape: Literal["circular", "elliptical"] = "circular"
    lens_light: Literal["subtracted", "present", "none"] = "subtracted"
    haloes: HaloSettings = field(default_factory=HaloSettings)
    systematics: Systematics = field(default_factory=Systematics)

    def camera(self) -> Instrument:
        """The instrument, loaded and at the chosen size."""
        instrument = load_instrument(self.instrument) if isinstance(self.instrument, str) else self.instrument
        return instrument if self.size is None else replace(instrument, size=self.size)

    def input_files(self) -> list[Path]:
        """The files whose contents decide the mocks."""
        names = self.instrument, self.camera().psf, self.sources, self.cosmology
        return [Path(name) for name in names if isinstance(name, str) and Path(name).is_file()]


@settings
class MockSettings(SkySettings):
    """A sky, and which subhaloes to put in it."""

    split: Split = "test"
    """Splits share no galaxy and no random number."""
    subhaloes: Literal["none", "training", "population"] = "population"
    f_sub: Annotated[float, Field(ge=0, le=1)] = 0.01
    log_m_hm: LogMass | None = None
    log_m_cutoff: Annotated[float, Field(ge=0, le=11)] | None = None
    training: TrainingHaloes = field(default_factory=TrainingHaloes)
    exact: bool = False


@dataclass(frozen=True)
class Mocks(Batch):
    """Observations, with the truth behind them."""

    index: Tensor
    observation: Observation
    scene: Scene
    signal_to_noise: Tensor
    """Total, of the lens without its subhaloes."""


class MockGenerator:
    """Draws and renders mocks by index. Keywords are the fields of `MockSettings`.

    `library` and `astropy_cosmology` give objects in place of the `sources` and `cosmology` files.
    """

    def __init__(
        self,
        config: MockSettings | None = None,
        *,
        device: str | torch.device | None = None,
        library: SourceLibrary | None = None,
        astropy_cosmology: "FLRW | None" = None,
        **keys: Any,
    ) -> None:
        self.config = config = parse(MockSettings, fields_of(config, MockSettings) | keys)
        self.instrument = config.camera()
        self.library = library or load_library(config.sources)
        self.distances = distances(astropy_cosmology or config.cosmology)
        self.mass_function = MassFunction(
            config.f_sub, config.log_m_hm, config.log_m_cutoff, config.haloes.mass_function
        )
        self.renderer = Renderer(
            self.instrument,
            device,
            exact=config.exact,
            keep_lens_light=config.lens_light == "present",
            systematics=config.systematics,
        )
        self._population = config.population.resolved()
        self._galaxies = self.library.indices(config.split)
        # S/N belongs to the whole of the arcs. An image that may crop them has it measured on a wider one.
        side, grid = (
            math.ceil(2 * self._population.arc_reach / self.instrument.pixel_scale),
            self.instrument.grid,
        )
        self._wider = None
        if min(grid.height, grid.width) < side:
            self._wider = Renderer(replace(self.instrument, size=min(side, MAX_IMAGE_SIZE)), self.renderer.device)

    def key(self, stream: Stream, *indices: int) -> tuple[int, ...]:
        """A seed for `numpy.random.default_rng` that no other split, stream or index shares."""
        return self.config.seed, ("train", "validation", "test").index(self.config.split), stream, *indices

    def __call__(self, indices: int | Iterable[int]) -> Mocks:
        """The mocks with these indices, or the first `indices` of them."""
        index = list(range(indices) if isinstance(indices, int) else indices)
        uniforms = np.stack([np.random.default_rng(self.key(Stream.LENS, i)).random(UNIFORMS) for i in index])
        config = self.config
        scene, signal_to_noise = draw_lenses(
            self._population,
            uniforms,
            self.library,
            self._galaxies,
            self.distances,
            self.instrument,
            config.multipoles,
        )
        scene = replace(
            scene,
            lens=replace(scene.lens, elliptical_multipoles=config.multipole_shape == "elliptical"),
            light=None if config.lens_light == "none" else scene.light,
            subhaloes=self._subhaloes(scene, index),
        )
        seeds = [self.key(Stream.NOISE, i) for i in index]
        if self._wider is None:
            observation, scene = self.renderer.observe_at(scene, seeds, signal_to_noise)
        else:
            scene = replace(
                scene,
                source=self._wider.observe_at(scene.with_subhaloes(None), None, signal_to_noise)[1].source,
            )
            observation = self.renderer.observe(scene, seeds)
        return Mocks(torch.tensor(index), observation, scene, signal_to_noise)

    def _subhaloes(self, scene: Scene, index: list[int]) -> Subhaloes | None:
        config = self.config
        if config.subhaloes == "none":
            return None
        hosts = draw.Host.all_of(scene, self.distances.hubble_constant)
        pairs = zip((np.random.default_rng(self.key(Stream.SUBHALOES, i)) for i in index), hosts, strict=True)
        if config.subhaloes == "training":
            rows = [draw.draw_training(*pair, config.haloes, config.training) for pair in pairs]
            return draw.assemble(rows, hosts, config.haloes)
        rows = [draw.draw_population(*pair, config.haloes, self.mass_function) for pair in pairs]
        return draw.assemble(rows, hosts, config.haloes, self.mass_function)


def mock_name(config: MockSettings, index: int) -> str:
    """Ties a mock's detection to its sensitivity map."""
    return f"{config.split}-{config.seed}-{index}"
