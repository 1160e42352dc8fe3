"""Read galaxies from FITS files of stamps and from mosaics."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from astropy.io import fits

from simlens.runtime.errors import InputError
from simlens.runtime.fits_images import open_fits
from simlens.runtime.plane_names import is_sky
from simlens.sources.fits_stamps import stamp_cutout
from simlens.sources.mosaic import mosaic_cutouts
from simlens.sources.stamp import Cutout

Kind = Literal["auto", "stamps", "mosaic"]

FITS_SUFFIX = re.compile(r"\.(fits|fit|fts)(\.gz|\.fz)?$", re.IGNORECASE)
# With kind="auto", an image is a mosaic when either side is longer than this.
LARGEST_AUTOMATIC_STAMP = 512
LARGEST_SIDE = {"stamp": 2048, "mosaic": 25_000}


def fits_files(path: Path) -> list[Path]:
    """The file itself, or the FITS files directly inside a folder, less those named as weight maps and the like."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.glob("[!.]*") if FITS_SUFFIX.search(file.name))
    # Only the last word counts: exp_disc.fits shows a galaxy, and disc_exp.fits its exposure time.
    if pictures := [file for file in files if is_sky(re.split(r"[_.\- ]", file_stem(file))[-1])]:
        return pictures
    raise InputError(f"The folder {path} holds no FITS files of the sky.")


def file_stem(path: Path) -> str:
    """What the names of a file's galaxies start with."""
    return FITS_SUFFIX.sub("", path.name)


def read_cutouts(path: Path, kind: Kind = "auto") -> Iterator[Cutout]:
    """The galaxies in every image of a FITS file, named "FILE/EXTENSION", then a plane or a position."""
    if kind not in get_args(Kind):
        raise InputError(f"Unknown kind of input {kind!r}: choose from {', '.join(get_args(Kind))}.")
    stem = file_stem(path)
    labels: set[str] = set()
    with open_fits(path) as file:
        for index, hdu in enumerate(file):
            if hdu.is_image and len(hdu.shape) >= 2 and is_sky(hdu.name):
                label = f"{hdu.name}{index}" if hdu.name in labels or not hdu.name else hdu.name
                labels.add(label)
                yield from _image_cutouts(f"{stem}/{label}", hdu.section, kind, f"{path}[{label}]")
    if not labels:
        raise InputError(f"{path} holds no image of the sky.")


def _image_cutouts(name: str, pixels: fits.Section, kind: Kind, where: str) -> Iterator[Cutout]:
    *planes, height, width = pixels.shape
    if len(planes) > 1 or (planes and kind == "mosaic"):
        raise InputError(f"{where} has {len(pixels.shape)} axes. A mosaic has 2, and a cube of stamps has 3.")
    large = not planes and max(height, width) > LARGEST_AUTOMATIC_STAMP
    role = "mosaic" if kind == "mosaic" or (kind == "auto" and large) else "stamp"
    if max(height, width) > LARGEST_SIDE[role]:
        raise InputError(
            f"{where} is {width} × {height} pixels, and a {role} may have at most {LARGEST_SIDE[role]} on a "
            "side. Cut it into pieces."
        )
    if role == "mosaic":
        yield from mosaic_cutouts(f"{name}-", pixels)
        return
    stamps = {f"{name}-{plane:04d}": plane for plane in range(planes[0])} if planes else {name: slice(None)}
    for stamp_name, selection in stamps.items():
        image = np.asarray(pixels[selection], dtype=float)
        if cutout := stamp_cutout(stamp_name, image):
            yield replace(cutout, checksum=hashlib.sha256(image.astype("<f8").tobytes()).hexdigest()[:12])
