"""The lenses that maps and trials are made for, with the means to observe them again and again."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from detector.detections import Detections, Detector
from simlens.dark_matter.mass_function import MassFunction
from simlens.dark_matter.subhaloes import HaloSettings, Host, assemble, radii
from simlens.lensing.scene import Scene
from simlens.mocks.catalogue import Catalogue
from simlens.mocks.generator import MockGenerator, SkySettings, mock_name
from simlens.observing.observation import Observation
from simlens.observing.render import Renderer
from simlens.runtime.errors import InputError
from simlens.runtime.seeds import Stream
from simlens.runtime.settings import fields_of

MOST_LENSES = 10_000


@dataclass(frozen=True)
class LensSample:
    """Smooth lenses with fixed sources."""

    names: list[str]
    scene: Scene
    hosts: list[Host]
    renderers: list[Renderer]
    """One for each `camera`."""
    haloes: HaloSettings
    cosmology: str
    seed: int

    @classmethod
    def drawn(cls, sky: SkySettings, lenses: int, device: str | None = None) -> Self:
        """The lenses that `simlens mock` draws with the same keys, from the test galaxies."""
        generator, rows = MockGenerator(device=device, subhaloes="none", **fields_of(sky, SkySettings)), range(lenses)
        scene = Scene.join([generator(rows[start : start + 256]).scene for start in rows[::256]])
        hosts = Host.all_of(scene, generator.distances.hubble_constant)
        names = [mock_name(generator.config, i) for i in rows]
        return cls(names, scene, hosts, [generator.renderer], sky.haloes, generator.distances.name, sky.seed)

    @classmethod
    def stored(cls, sky: SkySettings, path: str, lenses: int | None, device: str | None = None) -> Self:
        """The first `lenses` of a catalogue, or all, without their subhaloes."""
        catalogue = Catalogue(path)
        catalogue.sky(sky, SkySettings(), free=("seed", "haloes"))
        rows = range(lenses or len(catalogue))
        if len(rows) > (most := min(len(catalogue), MOST_LENSES)):
            raise InputError(f"{path} holds {len(catalogue):,} lenses: set lenses= to at most {most:,}.")
        scene = catalogue.scene(rows).with_subhaloes(None)
        haloes = catalogue.config.haloes if sky.haloes == HaloSettings() else sky.haloes
        hosts = Host.all_of(scene, catalogue.hubble_constant)
        return cls(
            catalogue.names(rows), scene, hosts, [catalogue.renderer(device)], haloes, catalogue.cosmology, sky.seed
        )

    def __len__(self) -> int:
        return len(self.names)

    def key(self, stream: Stream, *indices: int) -> tuple[int, ...]:
        """A seed that no mock of any split shares."""
        return self.seed, 3, stream, *indices

    def pixel_scale(self, lens: int) -> float:
        return self.renderers[0].grid.pixel_scale

    def camera(self, scene: Scene) -> Tensor:
        """[B]: images can share a batch where this is the same."""
        return torch.zeros(len(scene))

    def observe(self, scene: Scene, seeds: Sequence[Sequence[int]]) -> Observation:
        """Noisy images of scenes that share a `camera`."""
        return self.renderers[0].observe(scene, seeds)

    def populated(
        self, lenses: Sequence[int], rows: Sequence[np.ndarray], mass_function: MassFunction | None = None
    ) -> Scene:
        """Each of `lenses` with its own [4, n] row of subhaloes, which are a population if `mass_function` is given."""
        subhaloes = assemble(rows, [self.hosts[i] for i in lenses], self.haloes, mass_function)
        return replace(self.scene[list(lenses)], subhaloes=subhaloes)

    def one_halo_each(
        self, lens: int, log_mass: np.ndarray, x: np.ndarray, y: np.ndarray, random: np.random.Generator
    ) -> Scene:
        """Copies of `lens`, each with one of these subhaloes."""
        haloes = np.stack([10**log_mass, radii(10**log_mass, self.hosts[lens], self.haloes, random=random), x, y])
        return self.populated([lens] * len(x), list(haloes.T[..., None]))

    def judge(self, detector: Detector, scene: Scene, random: np.random.Generator) -> Detections:
        """The detector's verdicts on one noisy image of each scene."""
        seeds, camera = random.integers(2**63, size=(len(scene), 1)), self.camera(scene).numpy()
        groups = [np.flatnonzero(camera == one) for one in np.unique(camera)]
        parts = (astuple(detector(self.observe(scene[rows.tolist()], seeds[rows].tolist()))) for rows in groups)
        order = np.concatenate(groups).argsort()
        return Detections(*(np.concatenate(column)[order] for column in zip(*parts, strict=True)))
