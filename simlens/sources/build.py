"""Build source libraries: the built-in one, and a user's own from FITS files."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from simlens.runtime.errors import InputError
from simlens.sources.deep_field import deep_field_cutouts
from simlens.sources.library import SourceLibrary, Split
from simlens.sources.splits import SPLIT_LIST, assign_splits, listed_split, write_split_list
from simlens.sources.stamp import Galaxy, make_galaxy

if TYPE_CHECKING:
    from simlens.sources.fits_input import Kind


@cache
def builtin_library() -> SourceLibrary:
    """The galaxies of the Hubble eXtreme Deep Field picture in scikit-image. Callers share its tensors."""
    galaxies = _builtin_galaxies()
    return _library(galaxies, assign_splits(galaxies))


def build_library(inputs: Sequence[str | Path], include_builtin: bool = True, kind: "Kind" = "auto") -> SourceLibrary:
    """A library from FITS files of stamps, from mosaics, and from folders of either.

    With `kind="auto"`, an image longer than 512 pixels on either side is a mosaic, and any other a stamp.
    `kind="stamps"` or `"mosaic"` overrides that. Splits are matched to those of the built-in galaxies whether or
    not `include_builtin` adds these. An input that is unreadable or holds no usable galaxy raises `InputError`.
    """
    if not inputs and not include_builtin:
        raise InputError("A source library needs an input file, or the built-in galaxies.")
    own = _read_galaxies(inputs, kind)
    galaxies = [*_builtin_galaxies(), *own]
    first = 0 if include_builtin else len(_builtin_galaxies())
    return _library(galaxies[first:], assign_splits(galaxies)[first:])


def load_library(path: str | Path | None) -> SourceLibrary:
    """The library saved at `path`, or the built-in one for None."""
    return builtin_library() if path is None else SourceLibrary.load(path)


def regenerate_split_list(inputs: Sequence[str | Path], path: str | Path = SPLIT_LIST) -> None:
    """Match the built-in galaxies with those of `inputs`, and write the list of their splits."""
    builtin = filter(None, map(make_galaxy, deep_field_cutouts()))
    write_split_list([*builtin, *_read_galaxies(inputs, "auto")], path)


@cache
def _builtin_galaxies() -> tuple[Galaxy, ...]:
    """Only listed ones: a borderline galaxy that another JPEG decoder lets in has not been matched."""
    return tuple(filter(None, map(make_galaxy, filter(listed_split, deep_field_cutouts()))))


def _read_galaxies(inputs: Sequence[str | Path], kind: "Kind") -> list[Galaxy]:
    from simlens.sources.fits_input import file_stem, fits_files, read_cutouts  # Slow to import.

    files = {Path(path): fits_files(Path(path)) for path in inputs}
    by_stem: dict[str, Path] = {}
    for file in chain(*files.values()):
        if not by_stem.setdefault(file_stem(file), file).samefile(file):
            raise InputError(f"{by_stem[file_stem(file)]} and {file} would give galaxies the same names. Rename one.")
    found = {stem: list(filter(None, map(make_galaxy, read_cutouts(file, kind)))) for stem, file in by_stem.items()}
    for path, members in files.items():
        if not any(found[file_stem(file)] for file in members):
            raise InputError(
                f"{path} holds no usable galaxy: it is blank, or every object is faint, point-like, blended "
                "or cut by an edge."
            )
    return list(chain(*found.values()))


def _library(galaxies: Sequence[Galaxy], splits: Sequence[Split]) -> SourceLibrary:
    return SourceLibrary(
        stamps=torch.from_numpy(np.stack([galaxy.stamp for galaxy in galaxies])),
        half_light_radius=torch.tensor([galaxy.half_light_radius for galaxy in galaxies], dtype=torch.float32),
        names=tuple(galaxy.name for galaxy in galaxies),
        splits=tuple(splits),
    )
