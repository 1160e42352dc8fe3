"""Build source libraries: the built-in one, and a user's own from FITS files."""

import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch

from simlens.sources.deep_field import deep_field_cutouts
from simlens.sources.library import SourceLibrary
from simlens.sources.stamp import Galaxy, make_galaxy


def _library(galaxies: Sequence[Galaxy]) -> SourceLibrary:
    draws = [zlib.crc32(galaxy.name.encode()) % 100 for galaxy in galaxies]
    return SourceLibrary(
        torch.from_numpy(np.stack([galaxy.stamp for galaxy in galaxies])),
        torch.tensor([galaxy.half_light_radius for galaxy in galaxies]),
        tuple(galaxy.name for galaxy in galaxies),
        tuple("train" if draw < 65 else "validation" if draw < 80 else "test" for draw in draws),
    )


@cache
def builtin_library() -> SourceLibrary:
    """The galaxies of the Hubble eXtreme Deep Field."""
    return _library(list(filter(None, map(make_galaxy, deep_field_cutouts()))))


def build_library(inputs: Sequence[Path], include_builtin: bool = True) -> SourceLibrary:
    """A library from FITS files."""
    from simlens.sources.fits_input import fits_files, read_cutouts

    own = _library([g for path in fits_files(inputs) for g in map(make_galaxy, read_cutouts(path)) if g])
    return SourceLibrary.join([builtin_library(), own]) if include_builtin else own


def load_library(path: str | Path | None) -> SourceLibrary:
    """The library saved at `path`, or the built-in one for None."""
    return builtin_library() if path is None else SourceLibrary.load(path)
