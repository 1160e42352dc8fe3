"""Where a training run's images come from: mocks drawn on the fly, or a catalogue. No two uses share a mock."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from detector.neural.train.settings import TrainSettings
from simlens.lensing.ray_tracing import galaxy_light
from simlens.lensing.scene import Lens, LensLight
from simlens.mocks.catalogue import Catalogue
from simlens.mocks.generator import MockGenerator, Mocks, SkySettings
from simlens.observing.observation import Observation
from simlens.observing.psf import convolve
from simlens.observing.render import Systematics
from simlens.runtime.seeds import Stream
from simlens.runtime.settings import fields_of
from simlens.sources.library import SourceLibrary, Split

Use = Literal["finder", "network", "ideal", "real"]
"""The last two are the calibrations."""
BLOCK = 100
"""Consecutive mocks that are observed under the same conditions."""
_FIRST_INDEX: dict[Use, int] = {"network": 10**9, "ideal": 2 * 10**9, "real": 3 * 10**9, "finder": 4 * 10**9}
"""All lie beyond the last index of any catalogue."""
_FAR_FROM_THE_MIDDLE = {6: 0.4, 7: 1.0}
"""Arcsec, for two of every eight of the finder's blocks."""
_NEIGHBOURS = 0.2
"""The share of the network's real images that have one."""


def real_conditions(systematics: Systematics, block: int) -> dict[str, Any]:
    """Mock keys that run through five noise correlations. Two blocks in three still hold the lens galaxy."""
    return {
        "systematics": replace(systematics, noise_correlation=block % 5 / 4 * systematics.noise_correlation),
        "lens_light": "present" if block % 3 else "subtracted",
    }


@dataclass(frozen=True)
class TrainingImages:
    """It holds nothing on a device, so that each process of a distributed run can have a copy."""

    config: TrainSettings
    library: SourceLibrary
    catalogue: Catalogue | None

    def mocks(self, use: Use, split: Split, rows: np.ndarray, device: torch.device) -> Iterator[Mocks]:
        """Those of `rows`, one batch for each set of conditions."""
        groups: dict[tuple[tuple[str, Any], ...], list[int]] = {}
        for block in np.unique(rows // BLOCK).tolist():
            groups.setdefault(tuple(self._keys(use, block).items()), []).extend(rows[rows // BLOCK == block].tolist())
        for keys, members in groups.items():
            sky = fields_of(self.config, SkySettings) | dict(keys)
            generator = MockGenerator(device=device, library=self.library, split=split, **sky)
            mocks = generator(row + _FIRST_INDEX[use] for row in members)
            crowded = use == "network" and generator.config.systematics != Systematics()
            yield with_neighbours(mocks, generator, _NEIGHBOURS) if crowded else mocks

    def labelled(self, split: Split, rows: np.ndarray, device: torch.device) -> tuple[Observation, Tensor]:
        """The network's images, and which of them hold subhaloes."""
        if self.catalogue is None or split != "train":
            batches = list(self.mocks("network", split, rows, device))
            label = torch.cat(
                [mocks.scene.subhaloes.count > 0 for mocks in batches if mocks.scene.subhaloes is not None]
            )
            return Observation.join([mocks.observation for mocks in batches]), label
        runs = [range(run[0], run[-1] + 1) for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)]
        label = torch.cat([self.catalogue.subhaloes(run).count > 0 for run in runs])
        return Observation.join([self.catalogue.observation(run) for run in runs]).to(device), label

    def _keys(self, use: Use, block: int) -> dict[str, Any]:
        config = self.config
        keys: dict[str, Any] = {"subhaloes": "none", "systematics": Systematics(), "lens_light": "subtracted"}
        if use == "real":
            keys |= real_conditions(config.systematics, block)
        elif use != "ideal" and block % 3 == 2 and config.learn_systematics:
            keys |= real_conditions(config.systematics, block // 3)
        if use == "network":
            keys |= {"subhaloes": "training", "training": config.training}
        if use == "finder":
            # A thumbnail shows neither subpixel detail nor the image's edge, and mutes the lens galaxy's place.
            camera = config.camera()
            camera = replace(camera, supersampling=1, size=max(8, round(4.8 / camera.pixel_scale)))
            keys |= {"instrument": camera, "size": None, "lens_light": "subtracted"}
            if offset := _FAR_FROM_THE_MIDDLE.get(block % 8):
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
