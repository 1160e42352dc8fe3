"""Images from FITS files, whatever their byte order, scaling, compression or layout."""

import gzip
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from simlens.runtime.errors import InputError
from simlens.runtime.plane_names import is_sky
from simlens.runtime.settings import MAX_IMAGE_SIZE

_DAMAGE = (OSError, EOFError, ValueError, TypeError, KeyError, zlib.error, fits.VerifyError, AstropyWarning)


@contextmanager
def open_fits(path: str | Path) -> Iterator[fits.HDUList]:
    """Open a local FITS file. One that is absent, damaged or cut short raises InputError."""
    try:
        with warnings.catch_warnings(), Path(path).open("rb") as file:
            # astropy remarks on each card or unit that is not standard, and reads on.
            warnings.filterwarnings("ignore", category=AstropyWarning, module=r"astropy\.(io|table|units)")
            warnings.filterwarnings("error", "File may have been truncated|Error validating header")
            if file.read(2) == b"\x1f\x8b":  # astropy takes a gzip stream that breaks off for the file's end.
                with gzip.open(path) as unpacked:
                    unpacked.seek(0, os.SEEK_END)
            file.seek(0)
            with fits.open(file, memmap=False, uint=False) as extensions:
                yield extensions
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split(". ")[0].split())
        raise InputError(f"Cannot read {path} as FITS: {cause.rstrip('.')}.") from None


def image_names(path: str | Path) -> list[str]:
    """The extensions that hold an image: upper-case names, or numbers for those that have no name."""
    with open_fits(path) as extensions:
        return list(_images(extensions).values())


def read_image(
    path: str | Path, extension: str | None = None, version: int | None = None
) -> tuple[np.ndarray, fits.Header]:
    """A 2-D native float64 array, with NaN for blank pixels, and its header.

    `extension` is a name in any case, or a number. The default is SCI, or else the file's first image of
    the sky, or else its first image. Among extensions of one name, the one whose EXTVER is `version` is read.
    """
    with open_fits(path) as extensions:
        images = _images(extensions)
        if not images:
            raise InputError(f"{path} holds no image.")
        if extension is None:
            extension = "SCI" if "SCI" in images.values() else str(min(images, key=lambda i: not is_sky(images[i])))
        matches = [index for index, name in images.items() if extension.upper() in (name, str(index))]
        if not matches:
            raise InputError(f"{path} has no image extension {extension}, only {', '.join(images.values())}.")
        matches = [index for index in matches if extensions[index].header.get("EXTVER", "") == version] or matches
        if len(matches) > 1:
            raise InputError(
                f"{path} has {len(matches)} extensions named {extension}. "
                f"Choose one by number, as in {Path(path).name}[{matches[0]}]."
            )
        unit, origin = extensions[matches[0]], f"{path}[{images[matches[0]]}]"
        size = "×".join(map(str, unit.shape))
        if any(side != 1 for side in unit.shape[:-2]):
            raise InputError(f"{origin} is a {size} cube, not a 2-D image.")
        if max(unit.shape) > MAX_IMAGE_SIZE:
            raise InputError(f"{origin} is {size} pixels, over the limit of {MAX_IMAGE_SIZE} a side. Use a cutout.")
        return np.array(unit.data, dtype=np.float64).reshape(unit.shape[-2:]), unit.header


def _images(extensions: fits.HDUList) -> dict[int, str]:
    return {
        index: unit.name.strip().upper() or str(index)
        for index, unit in enumerate(extensions)
        if unit.is_image and len(unit.shape) >= 2 and all(unit.shape)
    }
