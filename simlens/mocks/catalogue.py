"""Mock catalogues on disk: images and the whole truth in one HDF5 file, written and read in constant memory."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from simlens.dark_matter import mass_function
from simlens.dark_matter.subhaloes import HaloSettings
from simlens.lensing.cosmology import Geometry
from simlens.lensing.grid import to_pixel
from simlens.lensing.knots import Knots
from simlens.lensing.satellite import Satellite
from simlens.lensing.scene import Flaws, Lens, LensLight, Scene, Source, Subhaloes
from simlens.lensing.sersic import Sersics
from simlens.mocks.halo_tables import LISTS, halo_columns, read_subhaloes, with_field_haloes
from simlens.mocks.result import Mocks, Origin
from simlens.mocks.settings import MockSettings, SkySettings
from simlens.observing.instrument import Instrument
from simlens.observing.observation import Observation
from simlens.observing.render import Renderer
from simlens.runtime.batch import Batch
from simlens.runtime.errors import InputError
from simlens.runtime.settings import fields_of, parse, plain
from simlens.runtime.shards import Arrays
from simlens.runtime.storage import atomic, check_format
from simlens.sources.library import STAMP_SIZE

KIND, FORMAT_VERSION = "simlens catalogue", 2
Rows = Sequence[int] | np.ndarray
_UNITS = {
    "": ("components/flux",),
    "electron / s": ("images", "noise", "flux"),
    "arcsec": ("einstein_radius", "x", "y", "half_light_radius", "stamp_scale", "truncation_radius", "knots/radius"),
    "rad": ("position_angle", "multipole_angle", "angle", "twist"),
    "solMass / kpc3": ("density_of_universe",),
    "kpc": ("radius",),
    "kpc / arcsec": ("kpc_per_arcsec",),
    "solMass": ("mass", "host_mass"),
    "solMass / arcsec2": ("critical_density", "sheet"),
    "pix": ("x_pixel", "y_pixel"),
}
"""By the end of a dataset's path. The first that fits counts."""
_INNER_PARTS = {"satellite": Satellite, "knots": Knots, "components": Sersics}


def catalogue_arrays(mocks: Mocks) -> Arrays:
    """One shard's datasets, by their path in the file."""
    observation, scene = mocks.observation, mocks.scene
    columns = {
        "index": mocks.index,
        "images": observation.image,
        "noise": observation.noise,
        "psf": observation.psf,
        "signal_to_noise": mocks.signal_to_noise,
        "drawn_signal_to_noise": mocks.drawn_signal_to_noise,
        "host_mass": scene.host_mass,
        **halo_columns(scene),
    }
    for group in ("lens", "source", "geometry", "light", "neighbours", "flaws"):
        columns |= _datasets(getattr(scene, group), group)
    for axis, side in zip("yx", observation.image.shape[1:], strict=True):
        pixel_scale = float(observation.pixel_scale[0])
        columns[f"subhaloes/{axis}_pixel"] = to_pixel(columns[f"subhaloes/{axis}"], side, pixel_scale)
    return {name: values.detach().cpu().numpy() for name, values in columns.items()}


def _datasets(part: Any, path: str) -> dict[str, Tensor]:
    """A part's tensors, and those of the parts within it. Stamps are stored once for each galaxy instead."""
    if isinstance(part, Batch):
        return {key: v for name, one in vars(part).items() for key, v in _datasets(one, f"{path}/{name}").items()}
    return {path: part} if isinstance(part, Tensor) and path != "source/stamp" else {}


def write_catalogue(
    path: str | Path, origin: Origin, stamps: Tensor | Mapping[int, Tensor], shards: Iterable[Arrays]
) -> None:
    """Store shards of mocks, in order. `stamps` gives each of their galaxies by its index in the library."""
    with atomic(path) as scratch, h5py.File(scratch, "w", rdcc_nbytes=0) as file:
        file.attrs.update(
            format=KIND,
            format_version=FORMAT_VERSION,
            config=json.dumps(plain(origin.config)),
            pixel_scale=origin.config.camera().pixel_scale,
            cosmology=origin.cosmology,
            hubble_constant=origin.hubble_constant,
            dark_matter=origin.config.halo_model().label,
            mass_definition=origin.mass_definition,
            mass_function=mass_function.describe_shape(origin.config.haloes.mass_function),
        )
        used, listed = np.zeros(len(origin.galaxies), bool), dict.fromkeys(LISTS, 0)
        for arrays in shards:
            for group, first in LISTS.items():
                if (counts := arrays.get(f"n_{group}")) is not None:
                    _append(file, first, listed[group] + counts.cumsum() - counts)
                    listed[group] += counts.sum()
            for name, values in arrays.items():
                _append(file, name, values)
            used[arrays["source/galaxy"]] = True
        file["galaxies/name"] = np.array(origin.galaxies, h5py.string_dtype())
        side = STAMP_SIZE, STAMP_SIZE
        stored = file.create_dataset("galaxies/stamp", (len(used), *side), "f4", chunks=(1, *side), fletcher32=True)
        for galaxy in np.flatnonzero(used).tolist():
            stored[galaxy] = stamps[galaxy].cpu().numpy()


def _append(file: h5py.File, name: str, values: np.ndarray) -> None:
    if name not in file:
        row = values.shape[1:]
        chunks = (max(1, 2**11 // int(np.prod(row))), *row)
        dataset = file.create_dataset(
            name, (0, *row), values.dtype, maxshape=(None, *row), chunks=chunks, fletcher32=True
        )
        dataset.attrs["unit"] = next(
            (unit for unit, ends in _UNITS.items() for end in ends if f"/{name}".endswith(f"/{end}")), ""
        )
    dataset = file[name]
    start = len(dataset)
    dataset.resize(start + len(values), 0)
    dataset[start:] = values


def is_catalogue(path: str | Path) -> bool:
    """Whether an input is meant as a catalogue rather than as a lens table."""
    return Path(path).suffix.lower() in (".h5", ".hdf5")


class Catalogue:
    """A `catalogue.h5` of any size, whose rows are read on demand.

    Methods take `rows` as a range or a list of row numbers. No file is held open, so worker processes can share it.

    A file never holds code. To render mocks again that were made with your own halo profile, concentration relation
    or mass function, give it again as `profile=`, `relation=` or `mass_function=`. Reading needs none of them.
    """

    def __init__(self, path: str | Path, **parts: Any) -> None:
        self.path = Path(path)
        with self._open() as file:
            about = file.attrs
            check_format(path, KIND, FORMAT_VERSION, about.get("format"), about.get("format_version"))
            self._first_format = about["format_version"] == 1
            self._length, self.subhalo_count = len(file["images"]), len(file["subhaloes/mass"])
            self.hubble_constant, self.cosmology = float(about["hubble_constant"]), str(about["cosmology"])
            config = parse(MockSettings, {"dark_matter": "paper"} | json.loads(about["config"]), f"{path}: ")
            self.field_halo_count = 0 if self._first_format else len(file["field_haloes/mass"])
            given = parse(HaloSettings, parts)
            if wrong := [key for key in parts if getattr(given, key) != getattr(config.haloes, key)]:
                raise InputError(f"{path} was made with another {wrong[0]}: {getattr(config.haloes, wrong[0])}.")
            self.config = replace(config, haloes=config.haloes.with_parts_of(given))
            galaxies = tuple(file["galaxies/name"].asstr()[()])
            self.origin = Origin(self.config, self.cosmology, self.hubble_constant, about["mass_definition"], galaxies)
        self.instrument: Instrument = self.config.camera()
        self.dark_matter = self.config.halo_model()

    def __len__(self) -> int:
        return self._length

    def renderer(self, device: str | torch.device | None = None) -> Renderer:
        """One that observes as the catalogue's mocks were observed."""
        return self.config.renderer(device)

    def sky(self, config: SkySettings, usual: SkySettings, free: tuple[str, ...]) -> dict[str, Any]:
        """The sky's keys, but for the `free` ones. `config` must give them these values, or the `usual` ones.

        The user's own parts, which a file only names, are taken from `config`.
        """
        stored = replace(self.config, haloes=self.config.haloes.with_parts_of(config.haloes))
        keys = {key: value for key, value in fields_of(stored, SkySettings).items() if key not in free}
        for key in keys:
            path = [f"{key}.{part.name}" for part in fields(HaloSettings)] if key == "haloes" else [key]
            for name, value in zip(path, map(attrgetter, path), strict=True):
                if value(config) not in (value(usual), value(stored)):
                    raise InputError(f"{name} cannot be set together with input=: the catalogue decides it.")
        return keys

    def names(self, rows: Rows) -> list[str]:
        """The names of `rows`, as SPLIT-SEED-INDEX."""
        with self._open() as file:
            return self.origin.names(self._index(file, self._spans(rows)))

    def identities(self, rows: Rows) -> list[str]:
        """The identities of `rows`, as in `Mocks.identities`. No image is read."""
        spans = self._spans(rows)
        with self._open() as file:
            return self.origin.identities(self._smooth(file, spans, stamps=False), self._drawn(file, spans))

    def mocks(self, rows: Rows) -> Mocks:
        """The observations of `rows` and the truth behind them, in memory."""
        spans = self._spans(rows)
        with self._open() as file:
            index, drawn = self._index(file, spans), self._drawn(file, spans)
            signal_to_noise = _read(file["signal_to_noise"], spans)
        return Mocks(index, self.observation(rows), self.scene(rows), signal_to_noise, drawn, self.origin)

    def observation(self, rows: Rows) -> Observation:
        """What a detector may see of `rows`."""
        spans = self._spans(rows)
        with self._open() as file:
            names = "images", "noise", "psf", "geometry/z_lens", "geometry/z_source"
            image, noise, psf, z_lens, z_source = (_read(file[name], spans).float() for name in names)
        pixel_scale = torch.full_like(z_lens, self.instrument.pixel_scale)
        has_lens_light = torch.full((len(image),), self.config.lens_light == "present")
        mask = torch.zeros_like(image, dtype=torch.bool)
        return Observation(image, noise, psf, mask, pixel_scale, z_lens, z_source, has_lens_light)

    def scene(self, rows: Rows) -> Scene:
        """The truth behind `rows`, ready to render again."""
        spans, subhaloes = self._spans(rows), self.subhaloes(rows)
        with self._open() as file:
            scene = self._smooth(file, spans, stamps=True).with_subhaloes(subhaloes)
            if "planes" not in file:
                return scene
            planes = {name: _read(dataset, spans) for name, dataset in file["planes"].items()}
            return with_field_haloes(scene, partial(_read_list, file, spans), planes, self.dark_matter)

    def subhaloes(self, rows: Rows) -> Subhaloes:
        """Every subhalo of `rows`."""
        spans = self._spans(rows)
        with self._open() as file:
            return read_subhaloes(partial(_read_list, file, spans), _read(file["sheet"], spans), self.dark_matter)

    def _smooth(self, file: h5py.File, spans: list[slice], stamps: bool) -> Scene:
        groups = ["lens", "source", "geometry", *([] if self.config.lens_light == "none" else ["light"])]
        troubled = [group for group in ("neighbours", "flaws") if group in file]
        parts = {group: _read_group(file[group], spans) for group in groups + troubled}
        galaxies, each = parts["source"]["galaxy"].unique(return_inverse=True)
        stamp = torch.empty(len(galaxies), 0, 0)
        if stamps:
            stamp = _read(file["galaxies/stamp"], _merged(galaxies.numpy(), galaxies.numpy() + 1))
        return Scene(
            Lens(**parts["lens"], elliptical_multipoles=self.config.multipole_shape == "elliptical"),
            Source(stamp[each], **parts["source"]),
            Geometry(**parts["geometry"]),
            light=LensLight(**parts["light"]) if "light" in parts else None,
            neighbours=Sersics(**parts["neighbours"]) if "neighbours" in parts else None,
            flaws=Flaws(**parts["flaws"]) if "flaws" in parts else None,
        )

    def _index(self, file: h5py.File, spans: list[slice]) -> Tensor:
        if self._first_format:  # Format 1 always began at mock 0.
            return torch.cat([torch.arange(span.start, span.stop) for span in spans])
        return _read(file["index"], spans)

    def _drawn(self, file: h5py.File, spans: list[slice]) -> Tensor:
        return _read(file["signal_to_noise" if self._first_format else "drawn_signal_to_noise"], spans)

    def _spans(self, rows: Rows) -> list[slice]:
        if isinstance(rows, range) and rows.step > 0:  # As a slice does, a range may run past the end.
            rows = range(rows.start, min(rows.stop, len(self)), rows.step)
        numbers = np.asarray(rows)
        if numbers.dtype.kind not in "iu" or not numbers.size or numbers.min() < 0 or numbers.max() >= len(self):
            raise InputError(f"{self.path} holds rows 0 to {len(self) - 1}: ask for one or more of those.")
        return _merged(numbers, numbers + 1)

    @contextmanager
    def _open(self) -> Iterator[h5py.File]:
        # Through a Python file, HDF5 takes no lock and does not mind how else the same file is open.
        try:
            with self.path.open("rb") as stream, h5py.File(stream) as file:
                yield file
        except InputError:
            raise
        except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
            raise InputError(f"{self.path} is missing or cannot be read: {error.strerror}.") from None
        except (OSError, LookupError, ValueError, TypeError, RuntimeError, OverflowError) as error:
            raise InputError(f"{self.path} is damaged, or is not a whole {KIND}: make or copy it again.") from error


def _merged(starts: np.ndarray, stops: np.ndarray) -> list[slice]:
    """Spans of rows, with those that follow one another joined."""
    gap = starts[1:] != stops[:-1]
    return list(map(slice, starts[np.r_[True, gap]].tolist(), stops[np.r_[gap, True]].tolist()))


def _read_list(file: h5py.File, spans: list[slice], group: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    first, counts = (_read(file[name], spans).numpy() for name in (LISTS[group], f"n_{group}"))
    theirs, names = _merged(first, first + counts), [name for name in file[group] if not name.endswith("_pixel")]
    return np.arange(len(counts)).repeat(counts), {name: _read(file[group][name], theirs).numpy() for name in names}


def _read_group(group: h5py.Group, spans: list[slice]) -> dict[str, Any]:
    return {
        name: _INNER_PARTS[name](**_read_group(one, spans)) if name in _INNER_PARTS else _read(one, spans)
        for name, one in group.items()
    }


def _read(dataset: h5py.Dataset, spans: list[slice]) -> Tensor:
    if max(span.stop for span in spans) > len(dataset):
        raise IndexError(f"{dataset.name} is too short")
    parts = [dataset[span] for span in spans]
    return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts))
