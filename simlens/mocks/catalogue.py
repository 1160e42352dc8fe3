"""Mock catalogues on disk: images and the whole truth in one HDF5 file, written and read in constant memory."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from simlens.dark_matter import mass_function
from simlens.lensing.cosmology import Geometry
from simlens.lensing.grid import to_pixel
from simlens.lensing.scene import Lens, LensLight, Scene, Source, Subhaloes
from simlens.mocks.generator import MockGenerator, Mocks, MockSettings, SkySettings, mock_name
from simlens.observing.instrument import Instrument
from simlens.observing.observation import Observation
from simlens.observing.render import Renderer
from simlens.runtime.errors import InputError
from simlens.runtime.settings import fields_of, parse, plain
from simlens.runtime.shards import Arrays
from simlens.runtime.storage import atomic, check_format

KIND, FORMAT_VERSION = "simlens catalogue", 1
_HALO_COLUMNS = ("mass", "radius", "x", "y")
_UNITS = {
    "electron / s": ("images", "noise", "flux"),
    "arcsec": ("einstein_radius", "x", "y", "half_light_radius", "stamp_scale"),
    "rad": ("position_angle", "multipole_angle", "angle"),
    "kpc": ("radius",),
    "kpc / arcsec": ("kpc_per_arcsec",),
    "solMass": ("mass", "host_mass"),
    "solMass / arcsec2": ("critical_density", "sheet"),
    "pix": ("x_pixel", "y_pixel"),
}


def catalogue_arrays(mocks: Mocks) -> Arrays:
    """One shard's datasets, by their path in the file."""
    observation, scene = mocks.observation, mocks.scene
    haloes = scene.subhaloes if scene.subhaloes is not None else Subhaloes.padded([np.empty((4, 0))] * len(scene))
    columns = {
        "images": observation.image,
        "noise": observation.noise,
        "psf": observation.psf,
        "n_subhaloes": haloes.count,
        "signal_to_noise": mocks.signal_to_noise,
        "host_mass": scene.host_mass,
        "sheet": haloes.sheet,
    }
    for group in ("lens", "source", "geometry", "light"):
        if (part := getattr(scene, group)) is not None:
            columns |= {
                f"{group}/{name}": v for name, v in vars(part).items() if isinstance(v, Tensor) and name != "stamp"
            }
    columns |= {f"subhaloes/{name}": getattr(haloes, name)[haloes.mass > 0] for name in _HALO_COLUMNS}
    for axis, side in zip("yx", observation.image.shape[1:], strict=True):
        pixel_scale = float(observation.pixel_scale[0])
        columns[f"subhaloes/{axis}_pixel"] = to_pixel(columns[f"subhaloes/{axis}"], side, pixel_scale)
    return {name: values.cpu().numpy() for name, values in columns.items()}


def write_catalogue(path: str | Path, generator: MockGenerator, shards: Iterable[Arrays]) -> None:
    """Store consecutive shards of `generator`'s mocks, from mock 0 on."""
    config = generator.config
    instrument = replace(generator.instrument, psf=tuple(map(tuple, generator.instrument.kernel.tolist())))
    with atomic(path) as scratch, h5py.File(scratch, "w", rdcc_nbytes=0) as file:
        file.attrs.update(
            format=KIND,
            format_version=FORMAT_VERSION,
            config=json.dumps(plain(replace(config, instrument=instrument))),
            pixel_scale=instrument.pixel_scale,
            cosmology=generator.distances.name,
            hubble_constant=generator.distances.hubble_constant,
            mass_definition=config.haloes.shape.mass_definition,
            mass_function=mass_function.describe_shape(config.haloes.mass_function),
        )
        used, haloes = np.zeros(len(generator.library), bool), 0
        for arrays in shards:
            counts = arrays["n_subhaloes"]
            for name, values in (arrays | {"first_subhalo": haloes + counts.cumsum() - counts}).items():
                _append(file, name, values)
            used[arrays["source/galaxy"]], haloes = True, haloes + counts.sum()
        file["galaxies/name"] = np.array(generator.library.names, h5py.string_dtype())
        stamps = generator.library.stamps.numpy()
        stored = file.create_dataset("galaxies/stamp", stamps.shape, stamps.dtype, chunks=(1, *stamps.shape[1:]))
        for galaxy in np.flatnonzero(used):
            stored[galaxy] = stamps[galaxy]


def _append(file: h5py.File, name: str, values: np.ndarray) -> None:
    if name not in file:
        row = values.shape[1:]
        chunks = (max(1, 2**13 // int(np.prod(row))), *row)
        dataset = file.create_dataset(name, (0, *row), values.dtype, maxshape=(None, *row), chunks=chunks)
        dataset.attrs["unit"] = next((unit for unit, names in _UNITS.items() if name.split("/")[-1] in names), "")
    dataset = file[name]
    start = len(dataset)
    dataset.resize(start + len(values), 0)
    dataset[start:] = values


def is_catalogue(path: str | Path) -> bool:
    """Whether an input is meant as a catalogue rather than as a lens table."""
    return Path(path).suffix.lower() in (".h5", ".hdf5")


class Catalogue:
    """Reads rows on demand. It holds no open file, so worker processes can share it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        with self._open() as file:
            check_format(path, KIND, FORMAT_VERSION, file.attrs.get("format"), file.attrs.get("format_version"))
            self._length, self.subhalo_count = len(file["images"]), len(file["subhaloes/mass"])
            self.hubble_constant, self.cosmology = (
                float(file.attrs["hubble_constant"]),
                str(file.attrs["cosmology"]),
            )
            self.config = parse(MockSettings, json.loads(file.attrs["config"]), f"{path}: ")
        self.instrument: Instrument = self.config.camera()

    def __len__(self) -> int:
        return self._length

    def renderer(self, device: str | None) -> Renderer:
        """One that observes as the catalogue's did."""
        keep = self.config.lens_light == "present"
        return Renderer(self.instrument, device, keep_lens_light=keep, systematics=self.config.systematics)

    def sky(self, config: SkySettings, usual: SkySettings, free: tuple[str, ...]) -> dict[str, Any]:
        """The sky's keys, but for the `free` ones. `config` must give them these values, or the `usual` ones."""
        own, stored = fields_of(config, SkySettings), fields_of(self.config, SkySettings)
        stored = {key: value for key, value in stored.items() if key not in free}
        if clash := [key for key in stored if own[key] not in (getattr(usual, key), stored[key])]:
            raise InputError(f"{clash[0]} cannot be set together with input=: the catalogue decides it.")
        return stored

    def names(self, rows: range) -> list[str]:
        return [mock_name(self.config, i) for i in rows]

    def observation(self, rows: range) -> Observation:
        """What a detector may see of consecutive `rows`."""
        with self._open() as file:
            names = "images", "noise", "psf", "geometry/z_lens", "geometry/z_source"
            image, noise, psf, z_lens, z_source = (_read(file[name], rows).float() for name in names)
        pixel_scale = torch.full_like(z_lens, self.instrument.pixel_scale)
        has_lens_light = torch.full((len(image),), self.config.lens_light == "present")
        mask = torch.zeros_like(image, dtype=torch.bool)
        return Observation(image, noise, psf, mask, pixel_scale, z_lens, z_source, has_lens_light)

    def scene(self, rows: range) -> Scene:
        """The truth behind consecutive `rows`, ready to render again."""
        with self._open() as file:
            parts: dict[str, dict[str, Any]] = {
                group: {name: _read(dataset, rows) for name, dataset in file[group].items()}
                for group in ("lens", "source", "geometry", "light")
                if group in file
            }
            stamps = np.stack([file["galaxies/stamp"][galaxy] for galaxy in parts["source"]["galaxy"].tolist()])
        return Scene(
            Lens(**parts["lens"], elliptical_multipoles=self.config.multipole_shape == "elliptical"),
            Source(torch.from_numpy(stamps), **parts["source"]),
            Geometry(**parts["geometry"]),
            self.subhaloes(rows),
            LensLight(**parts["light"]) if "light" in parts else None,
        )

    def subhaloes(self, rows: range) -> Subhaloes:
        """Every subhalo of consecutive `rows`."""
        with self._open() as file:
            first, counts, sheet = (_read(file[name], rows) for name in ("first_subhalo", "n_subhaloes", "sheet"))
            span = slice(int(first[0]), int(first[-1] + counts[-1]))
            table = np.stack([file["subhaloes"][name][span] for name in _HALO_COLUMNS])
        haloes = Subhaloes.padded(np.split(table, counts.cumsum(0)[:-1].numpy(), 1), self.config.haloes.shape)
        return replace(haloes, sheet=sheet)

    def _open(self) -> h5py.File:
        try:
            return h5py.File(self.path, "r", locking=False)
        except OSError:
            raise InputError(f"{self.path} is missing, or is not a whole HDF5 file.") from None


def _read(dataset: h5py.Dataset, rows: range) -> Tensor:
    return torch.from_numpy(dataset[rows.start : rows.stop])
