"""Where a training run's images come from: mocks drawn on the fly, or a catalogue. No two stages share a mock."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from detector.neural.train.settings import TrainSettings
from simlens.lensing.ray_tracing import galaxy_light
from simlens.lensing.scene import Lens, LensLight
from simlens.mocks.catalogue import Catalogue
from simlens.mocks.dataset import MockDataset
from simlens.mocks.generator import MockGenerator
from simlens.mocks.result import Mocks
from simlens.mocks.settings import SkySettings
from simlens.observing.observation import Observation
from simlens.observing.psf import convolve
from simlens.observing.render import Systematics
from simlens.runtime.batch import Batch
from simlens.runtime.seeds import Stream
from simlens.runtime.settings import fields_of
from simlens.sources.library import SourceLibrary, Split

Stage = Literal["finder", "network", "ideal", "real"]
"""Of a training run. The last two are the calibrations."""
BLOCK = 100
"""Consecutive mocks that are observed under the same conditions."""
_FIRST_INDEX: dict[Stage, int] = {"network": 10**9, "ideal": 2 * 10**9, "real": 3 * 10**9, "finder": 4 * 10**9}
"""All lie beyond the last index of any catalogue."""
_ALL_MOCKS = 5 * 10**9
_CENTRE_OFFSETS = {6: 0.4, 7: 1.0}
"""How far from the middle a lens may lie, in arcsec, in two of every eight of the finder's blocks."""
_NEIGHBOUR_SHARE = 0.2
"""Of the network's images under real conditions, those that get a neighbouring galaxy."""


def real_conditions(systematics: Systematics, block: int) -> dict[str, Any]:
    """Mock keys that run through five noise correlations. Two blocks in three still hold the lens galaxy."""
    return {
        "systematics": replace(systematics, noise_correlation=block % 5 / 4 * systematics.noise_correlation),
        "lens_light": "present" if block % 3 else "subtracted",
    }


@dataclass(frozen=True)
class DrawnImages(Batch):
    """Observations, with as much of the truth as training uses."""

    index: Tensor
    observation: Observation
    lens: Lens
    galaxy: Tensor
    has_subhalo: Tensor

    @classmethod
    def of(cls, mocks: Mocks) -> Self:
        scene = mocks.scene
        count = torch.zeros_like(scene.source.galaxy) if scene.subhaloes is None else scene.subhaloes.count
        return cls(mocks.index, mocks.observation, scene.lens, scene.source.galaxy, count > 0)


@dataclass(frozen=True)
class TrainingImages:
    """The images of every stage. Its pickle holds nothing on a device, so each process of a run can have a copy."""

    config: TrainSettings
    library: SourceLibrary
    catalogue: Catalogue | None
    _datasets: dict[tuple[tuple[str, Any], ...], MockDataset] = field(default_factory=dict, repr=False)
    """One for each set of conditions met so far."""

    def draw(self, stage: Stage, split: Split, rows: np.ndarray, device: torch.device) -> DrawnImages:
        """A stage's mocks numbered `rows`, in ascending order."""
        dataset_of = {b: self._dataset(stage, split, b, device) for b in np.unique(rows // BLOCK).tolist()}
        indices: dict[MockDataset, list[int]] = {}
        for row in np.sort(rows).tolist():
            indices.setdefault(dataset_of[row // BLOCK], []).append(_FIRST_INDEX[stage] + row)
        parts = []
        for dataset, members in indices.items():
            mocks = dataset.mocks(members)
            if stage == "network" and dataset.generator.config.systematics != Systematics():
                mocks = with_neighbours(mocks, dataset.generator, _NEIGHBOUR_SHARE)
            parts.append(DrawnImages.of(mocks))
        joined = DrawnImages.join(parts)
        return joined[joined.index.argsort()]

    def labelled(self, split: Split, rows: np.ndarray, device: torch.device) -> tuple[Observation, Tensor]:
        """The ResNet's images, and which of them hold subhaloes."""
        if self.catalogue is None or split != "train":
            drawn = self.draw("network", split, rows, device)
            return drawn.observation, drawn.has_subhalo.to(device)
        rows = np.sort(rows)
        return self.catalogue.observation(rows).to(device), (self.catalogue.subhaloes(rows).count > 0).to(device)

    def _dataset(self, stage: Stage, split: Split, block: int, device: torch.device) -> MockDataset:
        keys: dict[str, Any] = self._conditions(stage, block) | {"split": split, "device": device}
        if (dataset := self._datasets.get(name := tuple(keys.items()))) is None:
            keys = fields_of(self.config, SkySettings) | keys
            dataset = self._datasets[name] = MockDataset(_ALL_MOCKS, library=self.library, **keys)
        return dataset

    def _conditions(self, stage: Stage, block: int) -> dict[str, Any]:
        """The mock keys in which a block differs from the run's sky."""
        config = self.config
        keys: dict[str, Any] = {"subhaloes": "none", "systematics": Systematics(), "lens_light": "subtracted"}
        if stage == "real":
            keys |= real_conditions(config.systematics, block)
        elif stage != "ideal" and block % 3 == 2 and config.learn_systematics:
            keys |= real_conditions(config.systematics, block // 3)
        if stage == "network":
            keys |= {"subhaloes": "training", "training": config.training}
        if stage == "finder":
            # A thumbnail shows neither subpixel detail nor the image's edge, and mutes the lens galaxy's place.
            camera = config.camera()
            camera = replace(camera, supersampling=1, size=max(8, round(4.8 / camera.pixel_scale)))
            keys |= {"instrument": camera, "size": None, "lens_light": "subtracted"}
            if offset := _CENTRE_OFFSETS.get(block % 8):
                keys["population"] = replace(config.population, centre_offset=(0, offset))
        return keys


def with_neighbours(mocks: Mocks, generator: MockGenerator, share: float) -> Mocks:
    """A `share` of the mocks gain a massless galaxy, 0.5–2.5 θ_E from the lens and up to twice as bright as the arcs.

    No smooth lens explains such light, and the network must learn that a subhalo does not either.
    """
    draws = np.stack(
        [np.random.default_rng(generator.key(Stream.NEIGHBOUR, i)).random(7) for i in mocks.index.tolist()]
    )
    if not len(rows := torch.from_numpy(np.flatnonzero(draws[:, 0] < share))):
        return mocks
    distance, turn, flux, size, axis_ratio, angle = torch.from_numpy(draws)[rows, 1:].mT
    scene, observation, renderer = mocks.scene[rows], mocks.observation[rows], generator.renderer
    place = torch.polar(scene.lens.einstein_radius * (0.25 + 6 * distance).sqrt(), 2 * math.pi * turn)
    shape = Lens.of(1, axis_ratio=0.3 + 0.7 * axis_ratio, position_angle=math.pi * angle, x=place.real, y=place.imag)
    light = LensLight.of(2 * 0.01**flux * renderer.image(scene).sum((1, 2)).cpu(), 0.06 * 15**size)
    neighbour = galaxy_light(
        light.to(renderer.device, torch.float32), shape.to(renderer.device, torch.float32), renderer.grid
    )
    crowded = replace(observation, image=observation.image + convolve(neighbour, observation.psf))
    return replace(mocks, observation=mocks.observation.updated(rows, crowded))
