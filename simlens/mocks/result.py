"""A batch of mocks in memory, and what it takes to name, store and observe them again."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from simlens.dark_matter.model import DarkMatter
from simlens.lensing.cosmology import Distances, distances
from simlens.lensing.scene import Scene
from simlens.mocks.settings import MockSettings, describe_instrument
from simlens.observing.figures import gallery
from simlens.observing.identity import identity
from simlens.observing.observation import Observation
from simlens.observing.render import Renderer
from simlens.runtime.batch import Batch
from simlens.runtime.errors import InputError
from simlens.runtime.results import Figure, Result
from simlens.runtime.settings import plain

if TYPE_CHECKING:
    from astropy.table import Table


@dataclass(frozen=True)
class Origin:
    """What all the mocks of one generator, or of one catalogue, have in common."""

    config: MockSettings
    """With the instruments written out."""
    cosmology: str
    hubble_constant: float
    mass_definition: str
    galaxies: tuple[str, ...]
    """The names in the source library."""
    known_distances: Distances | None = field(default=None, compare=False, repr=False)

    def distances(self) -> Distances:
        """In the cosmology of the mocks."""
        found = self.known_distances or distances(self.config.cosmology)
        if (found.name, found.hubble_constant) != (self.cosmology, self.hubble_constant):
            raise InputError(
                f"These mocks were made with the cosmology {self.cosmology}, which their file does not hold. "
                "Write it as an ECSV file, and make them with cosmology= that file."
            )
        return found

    def names(self, index: Tensor) -> list[str]:
        """Of the mocks with these indices."""
        return [f"{self.config.split}-{self.config.seed}-{i}" for i in index.tolist()]

    def identities(self, scene: Scene, drawn_signal_to_noise: Tensor) -> list[str]:
        """They rest on numbers that the host draws in float64, and so never on a device's rounding."""
        config, lens, source = self.config, scene.lens, scene.source
        instruments = [describe_instrument(one) for one in (config.camera(), config.reference_camera()) if one]
        systematics = {key: value for key, value in plain(config.systematics).items() if value}
        systematics |= {f"troubles.{key}": getattr(config.troubles, key) for key in config.troubles.changed()}
        observed = json.dumps([instruments, systematics, config.lens_light, lens.elliptical_multipoles], sort_keys=True)
        columns = [
            *(lens.einstein_radius, lens.slope, lens.axis_ratio, lens.position_angle, lens.x, lens.y),
            *(lens.shear_1, lens.shear_2, lens.multipole_amplitude, lens.multipole_angle),
            *(source.half_light_radius, source.x, source.y, source.angle, source.parity, drawn_signal_to_noise.log()),
        ]
        rounded = np.rint(1e5 * np.column_stack([column.cpu() for column in columns])).astype("<i8")
        rows = rounded, source.galaxy.tolist(), scene.geometry.z_lens.tolist(), scene.geometry.z_source.tolist()
        return [
            identity("mock", z_lens, z_source, numbers.tobytes() + f"{observed}{self.galaxies[galaxy]}".encode())
            for numbers, galaxy, z_lens, z_source in zip(*rows, strict=True)
        ]


@dataclass(frozen=True, repr=False)
class Mocks(Result, Batch):
    """Simulated observations of lenses, with the truth behind them.

    `mocks[:10]`, `mocks[[3, 5]]` and `mocks[mocks.signal_to_noise > 100]` select some, which keep their names.
    """

    index: Tensor
    """[B] places in the generator's endless sequence."""
    observation: Observation
    """The images, and all else that a detector may see."""
    scene: Scene
    """The truth: lenses, sources and subhaloes."""
    signal_to_noise: Tensor
    """[B] total S/N of the lensed source in the instrument, without the subhaloes."""
    drawn_signal_to_noise: Tensor
    """[B] the same in the reference instrument, where it sets the source's flux."""
    origin: Origin

    @property
    def config(self) -> MockSettings:
        """The settings that they were drawn with."""
        return self.origin.config

    @property
    def dark_matter(self) -> DarkMatter:
        """The model that their haloes were drawn from."""
        return self.config.halo_model()

    @property
    def cosmology(self) -> str:
        """The name of the cosmology."""
        return self.origin.cosmology

    @property
    def hubble_constant(self) -> float:
        """In km/s/Mpc."""
        return self.origin.hubble_constant

    @property
    def names(self) -> list[str]:
        """Each mock's name, SPLIT-SEED-INDEX."""
        return self.origin.names(self.index)

    @property
    def identities(self) -> list[str]:
        """A text for each mock that tells its smooth lens, its source and how it is observed, whatever its subhaloes.

        Verdicts and sensitivity maps record it, so that only those of one lens are ever joined.
        """
        return self.origin.identities(self.scene, self.drawn_signal_to_noise)

    def renderer(self, device: str | torch.device | None = None) -> Renderer:
        """One that observes as these mocks were observed."""
        return self.config.renderer(device)

    def __str__(self) -> str:
        height, width = self.observation.image.shape[1:]
        mocks = f"{len(self):,} mock lens{'' if len(self) == 1 else 'es'} of {height}×{width} pixels"
        if not len(self):
            return f"{mocks}."
        haloes = 0 if self.scene.subhaloes is None else float(self.scene.subhaloes.count.double().mean())
        holding = f"{haloes:,.{0 if haloes > 10 else 1}f} subhaloes each on average" if haloes else "no subhaloes"
        if (outside := self.scene.field_haloes) is not None:
            holding = f"{haloes:,.0f} subhaloes and {outside.count.double().mean():,.0f} field haloes each on average"
        return f"{mocks}, with {holding} and a median S/N of {self.signal_to_noise.quantile(0.5):.0f}."

    def table(self) -> "Table":
        """One row for each mock, with its main true values."""
        from astropy.table import Table

        scene = self.scene.to("cpu")
        mass = np.zeros((len(self), 0)) if scene.subhaloes is None else scene.subhaloes.mass.numpy()
        columns = {
            "name": self.names,
            "z_lens": scene.geometry.z_lens.numpy(),
            "z_source": scene.geometry.z_source.numpy(),
            "einstein_radius": scene.lens.einstein_radius.numpy(),
            "slope": scene.lens.slope.numpy(),
            "axis_ratio": scene.lens.axis_ratio.numpy(),
            "signal_to_noise": self.signal_to_noise.cpu().numpy(),
            "n_subhaloes": (mass > 0).sum(1),
            "n_field_haloes": scene.field_haloes.count.numpy() if scene.field_haloes else np.zeros(len(self), int),
            "heaviest_subhalo": mass.max(1, initial=0),
        }
        if scene.light is not None and scene.light.components is not None:
            columns["disc_share"] = scene.light.components.flux[:, 1].numpy()
        if scene.lens.satellite is not None:
            columns["has_satellite"] = scene.lens.satellite.einstein_radius.numpy() > 0
        if scene.flaws is not None:
            columns |= {"depth": scene.flaws.depth.numpy(), "has_cosmic_rays": scene.flaws.cosmic_ray_seed.numpy() > 0}
        return Table(columns, units={"einstein_radius": "arcsec", "heaviest_subhalo": "solMass"})

    def plot(self, most: int = 8) -> Figure:
        """The first `most` images, as S/N per pixel."""
        return gallery(self.observation[:most], self.names[:most])

    def save(self, path: str | Path) -> None:
        """Write a catalogue, which every command takes as `input=` if its name ends in `.h5`."""
        from simlens.mocks.catalogue import catalogue_arrays, write_catalogue

        if not len(self):
            raise InputError("There are no mocks to save.")
        stamps = dict(zip(self.scene.source.galaxy.tolist(), self.scene.source.stamp, strict=True))
        write_catalogue(path, self.origin, stamps, map(catalogue_arrays, self.split(256)))

    @classmethod
    def load(cls, path: str | Path, **parts: Any) -> "Mocks":
        """Read a whole catalogue into memory. `Catalogue` reads some rows at a time, and explains `parts`."""
        from simlens.mocks.catalogue import Catalogue

        catalogue = Catalogue(path, **parts)
        return catalogue.mocks(range(len(catalogue)))

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        """One batch from several that were drawn with the same settings."""
        if any(batch.origin != batches[0].origin for batch in batches):
            raise InputError("Mocks that were drawn with different settings cannot be joined.")
        return super().join(batches)
