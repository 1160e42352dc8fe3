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

Window = tuple[range, range]
"""Rows and columns of an image."""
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
    path: str | Path, extension: str | None = None, version: int | None = None, window: Window | None = None
) -> tuple[np.ndarray, fits.Header]:
    """A 2-D native float64 array, with NaN for blank pixels, and its header.

    `extension` is a name in any case, or a number. The default is SCI, or else the file's first image of
    the sky, or else its first image. Among extensions of one name, the one whose EXTVER is `version` is read.
    With a `window`, only its rows are read, and what lies beyond the image is NaN.
    """
    with open_fits(path) as extensions:
        unit, origin = _chosen(extensions, path, extension, version)
        if window is not None:
            return _within(unit, window), unit.header
        if max(unit.shape) > MAX_IMAGE_SIZE:
            size = "×".join(map(str, unit.shape))
            raise InputError(f"{origin} is {size} pixels, over the limit of {MAX_IMAGE_SIZE} a side. Use a cutout.")
        return np.array(unit.data, dtype=np.float64).reshape(unit.shape[-2:]), unit.header


def read_headers(path: str | Path, extension: str | None = None) -> tuple[fits.Header, fits.Header]:
    """The header that `read_image` would give, and the file's primary header. No pixel is read."""
    with open_fits(path) as extensions:
        return _chosen(extensions, path, extension, None)[0].header, extensions[0].header


def _chosen(
    extensions: fits.HDUList, path: str | Path, extension: str | None, version: int | None
) -> tuple[fits.ImageHDU, str]:
    """An image, and its name for messages."""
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
    if any(side != 1 for side in unit.shape[:-2]):
        raise InputError(f"{origin} is a {'×'.join(map(str, unit.shape))} cube, not a 2-D image.")
    return unit, origin


def _within(unit: fits.ImageHDU, window: Window) -> np.ndarray:
    pixels = np.full([len(span) for span in window], np.nan)
    rows, columns = (
        range(max(span.start, 0), min(span.stop, side)) for span, side in zip(window, unit.shape[-2:], strict=True)
    )
    if rows and columns:
        # Whole rows, since astropy seeks back after each part of one, which in a gzipped file means starting again.
        strip = unit.section[(0,) * (len(unit.shape) - 2) + (slice(rows.start, rows.stop),)]
        top, left = rows.start - window[0].start, columns.start - window[1].start
        pixels[top : top + len(rows), left : left + len(columns)] = strip[:, columns.start : columns.stop]
    return pixels


def _images(extensions: fits.HDUList) -> dict[int, str]:
    return {
        index: unit.name.strip().upper() or str(index)
        for index, unit in enumerate(extensions)
        if unit.is_image and len(unit.shape) >= 2 and all(unit.shape)
    }
