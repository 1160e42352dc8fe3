"""Finding the planes of a cutout in FITS files: its image, noise map, PSF, mask and flags."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from astropy.io import fits

from simlens.runtime import plane_names
from simlens.runtime.errors import InputError
from simlens.runtime.fits_images import Window, image_names, read_image

_UNCERTAINTY_TYPES = {"StdDevUncertainty": "sigma", "VarianceUncertainty": "variance", "InverseVariance": "weight"}
"""The values of UTYPE, with which astropy's CCDData says what its UNCERT plane holds."""


class Location(NamedTuple):
    """A file, and the name or number of an extension if the table gives one."""

    path: Path
    extension: str | None


@dataclass(frozen=True)
class Plane:
    """A 2-D array and where it came from."""

    pixels: np.ndarray
    header: fits.Header
    path: Path

    @property
    def extension(self) -> str:
        return str(self.header.get("EXTNAME", ""))

    @property
    def shape(self) -> tuple[int, int]:
        """In the file, of which `pixels` may be a part."""
        return self.header["NAXIS2"], self.header["NAXIS1"]

    def __str__(self) -> str:
        return plane_name(self.path, self.header)


def plane_name(path: Path, header: fits.Header) -> str:
    """For messages."""
    return f"{path}[{header['EXTNAME']}]" if header.get("EXTNAME") else str(path)


@dataclass(frozen=True)
class Planes:
    """The arrays of one cutout, as its files hold them."""

    image: Plane
    noise: Plane
    noise_kind: str
    """sigma, variance or weight."""
    psf: Plane
    masks: tuple[Plane, ...]
    """The user's mask and the pipeline's flags, where there are any."""

    @classmethod
    def read(cls, locations: Mapping[str, Location], noise_kind: str, use_flags: bool, window: Window | None) -> Self:
        """From the `locations` that a row gives, by column. Other planes are sought by name beside the image.

        All but the PSF are cut to `window`, if there is one.
        """
        main = locations["file"].path
        image, in_main = Plane(*read_image(*locations["file"], window=window), main), image_names(main)
        # A file of several bands names its planes VIS_BGSUB, VIS_RMS and so on; one of several chips numbers them.
        band, chip = "".join(image.extension.upper().rpartition("_")[:2]), image.header.get("EXTVER")

        def find(column: str, usual: Sequence[str], required: bool) -> Plane | None:
            path, extension = locations.get(column, (main, None))
            present = in_main if path == main else image_names(path)
            names = (prefix + name for prefix in (band, "") for name in usual)
            extension = extension or next((name for name in names if name in present), None)
            if extension is not None or path != main:
                return Plane(*read_image(path, extension, chip, None if column == "psf" else window), path)
            if required or column in locations:
                raise InputError(
                    f"{main} has no {usual[0]} extension, only {', '.join(present)}. "
                    f"Name a file, or file[extension], in the {column} column."
                )
            return None

        noise = find("noise", [*plane_names.NOISE.get(noise_kind, ()), *plane_names.ANY_NOISE], True)
        psf, mask = find("psf", plane_names.PSF, True), find("mask", plane_names.MASK, False)
        flags = find("dq", plane_names.FLAGS, False) if use_flags else None
        assert noise is not None and psf is not None
        masks = tuple(filter(None, (mask, flags)))
        for plane in (noise, *masks):
            if plane.shape != image.shape:
                raise InputError(f"{plane} has shape {plane.shape}, but {image} has {image.shape}.")
        return cls(image, noise, noise_kind or _noise_kind(noise), psf, masks)


def _noise_kind(noise: Plane) -> str:
    """What a noise map's header, its extension's name or else its file's name says that it is. Sigma by default."""
    if stated := _UNCERTAINTY_TYPES.get(noise.header.get("UTYPE")):
        return stated
    for name in (noise.extension, noise.path.name):
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).upper()
        joined = re.sub(r"INV(ERSE)?[\W_]*VAR(IANCE)?", " IVAR ", spaced)
        words = {word.removesuffix("MAP") for word in re.findall("[A-Z]+", joined)}
        words |= {word.removesuffix("S") for word in words}
        kinds = [kind for kind, names in plane_names.NOISE.items() if words.intersection(names)]
        if len(kinds) > 1:
            raise InputError(f"{noise} could be {' or '.join(kinds)}. Say which in the noise_kind column.")
        if kinds or name.upper() == "NOISE":
            return kinds[0] if kinds else "sigma"
    return "sigma"
