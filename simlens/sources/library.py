"""A library of galaxy stamps, ready to be lensed."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, get_args

import h5py
import numpy as np
import torch
from torch import Tensor

from simlens.runtime.errors import InputError
from simlens.runtime.storage import atomic, check_format

if TYPE_CHECKING:
    from simlens.runtime.results import Figure

STAMP_SIZE = 96
Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)

FORMAT = "simlens source library"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class SourceLibrary:
    """Galaxies that are denoised, tapered to zero and scaled to fill their stamps."""

    stamps: Tensor
    """[n, 96, 96] float32. Each is non-negative, sums to 1, is 0 on its outer two pixels and has its flux centroid at
    (47.5, 47.5)."""
    half_light_radius: Tensor
    """[n] float32, circular, in stamp pixels."""
    names: tuple[str, ...]
    """Unique, as "origin/galaxy"."""
    splits: tuple[Split, ...]
    """What each galaxy may be used for. Pictures of one galaxy share a split."""

    def __post_init__(self) -> None:
        count = len(self.names)
        if count == 0:
            raise InputError("A source library needs at least one galaxy.")
        if self.stamps.shape != (count, STAMP_SIZE, STAMP_SIZE):
            raise InputError(
                f"{count} names need stamps of shape {[count, STAMP_SIZE, STAMP_SIZE]}, not {list(self.stamps.shape)}."
            )
        if self.half_light_radius.shape != (count,) or len(self.splits) != count:
            raise InputError(f"{count} names need {count} half-light radii and {count} splits.")
        if unknown := set(self.splits) - set(SPLITS):
            raise InputError(f"Unknown split {min(unknown)!r}: choose from {', '.join(SPLITS)}.")
        if len(set(self.names)) != count:
            repeated = next(name for name in self.names if self.names.count(name) > 1)
            raise InputError(f"Two galaxies are named {repeated!r}.")
        if not (self.stamps.min() >= 0 and self.stamps.max().isfinite()):
            raise InputError("Source stamps must be finite and non-negative.")
        if not (self.half_light_radius > 0).all():
            raise InputError("Half-light radii must be positive.")

    def __len__(self) -> int:
        return len(self.names)

    def indices(self, split: Split) -> np.ndarray:
        """The rows that belong to `split`, in order."""
        if split not in SPLITS:
            raise InputError(f"Unknown split {split!r}: choose from {', '.join(SPLITS)}.")
        rows = np.flatnonzero(np.array(self.splits) == split)
        if len(rows) == 0:
            raise InputError(
                f"None of this library's {len(self)} galaxies is in the {split} split. "
                "Build it from more galaxies, or include the built-in ones."
            )
        return rows

    def save(self, path: str | Path) -> None:
        """Write an HDF5 file, whole or not at all."""
        with atomic(path) as scratch, h5py.File(scratch, "w") as file:
            file.attrs.update(format=FORMAT, version=FORMAT_VERSION)
            file["stamps"] = self.stamps.cpu().numpy()
            file["stamps"].attrs["unit"] = "fraction of the total flux"
            file["half_light_radius"] = self.half_light_radius.cpu().numpy()
            file["half_light_radius"].attrs["unit"] = "stamp pixel"
            file.create_dataset("names", data=self.names, dtype=h5py.string_dtype())
            file.create_dataset("splits", data=self.splits, dtype=h5py.string_dtype())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file that `save` wrote."""
        if not Path(path).is_file():
            raise InputError(f"There is no source library at {path}.")
        try:
            with h5py.File(path, "r") as file:
                check_format(path, FORMAT, FORMAT_VERSION, file.attrs.get("format"), file.attrs.get("version"))
                return cls(
                    stamps=torch.from_numpy(file["stamps"][()]).float(),
                    half_light_radius=torch.from_numpy(file["half_light_radius"][()]).float(),
                    names=tuple(file["names"].asstr()[()]),
                    splits=tuple(file["splits"].asstr()[()]),
                )
        except (OSError, KeyError) as error:
            raise InputError(
                f"{path} is not a readable {FORMAT} ({error}). `simlens sources` builds one from FITS files."
            ) from error

    def plot(self, columns: int = 12, rows_per_split: int = 2) -> "Figure":
        """An even sample of each split, on a square-root stretch."""
        from simlens.runtime.results import Figure

        present = [split for split in SPLITS if split in self.splits]
        figure = Figure(figsize=(0.8 * columns, (0.8 * rows_per_split + 0.3) * len(present)), layout="tight")
        for axes, split in zip(figure.subplots(len(present), squeeze=False)[:, 0], present, strict=True):
            members = self.indices(split)
            shown = min(len(members), columns * rows_per_split)
            stamps = self.stamps[members[np.linspace(0, len(members) - 1, shown).astype(int)]].cpu().numpy()
            tiles = np.zeros((rows_per_split * columns, STAMP_SIZE, STAMP_SIZE))
            tiles[:shown] = np.sqrt(stamps / stamps.max(axis=(1, 2), keepdims=True))[:, ::-1]
            axes.imshow(np.vstack([np.hstack(list(row)) for row in np.split(tiles, rows_per_split)]), cmap="magma")
            axes.set_title(f"{split}: {shown} of {len(members)} galaxies", loc="left", fontsize=10)
            axes.set_axis_off()
        return figure
