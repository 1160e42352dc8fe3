"""Lens tables: one row per FITS cutout, read into observations."""

import difflib
import logging
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from astropy.io import fits

from simlens.lens_table.sky import celestial_wcs, pixel_scale_of, sky_axes_of
from simlens.observing.observation import Observation
from simlens.observing.psf import checked_psf
from simlens.runtime.errors import InputError
from simlens.runtime.fits_images import image_names, read_image
from simlens.runtime.tables import Row, column_key, read_table

if TYPE_CHECKING:
    from astropy.wcs import WCS

REQUIRED_COLUMNS = ("name", "file", "z_lens", "z_source")
OPTIONAL_COLUMNS = (
    *("band", "noise", "noise_kind", "psf", "mask", "pixel_scale", "lens_light"),
    *("r_eff_kpc", "log_stellar_mass", "satellite_x_pixel", "satellite_y_pixel"),
    *("einstein_radius", "lens_x_pixel", "lens_y_pixel"),
)
_NOISE_NAMES = {
    "sigma": ("ERR", "ERROR", "SIGMA", "SIG", "RMS", "STD"),
    "variance": ("VAR", "VARIANCE"),
    "weight": ("WHT", "WEIGHT", "WGT", "IVAR", "INVVAR", "IVM"),
}
_RANGES = {
    "z_lens": (0, 20),
    "z_source": (0, 20),
    "pixel_scale": (1e-4, 10),
    "einstein_radius": (0.1, 10),
    "r_eff_kpc": (0, 1000),
    "log_stellar_mass": (5, 15),
}
_SIGMA_SPAN = 1e4
"""A sigma this many times above or below the sky's is a flag, not a measurement."""


@dataclass(frozen=True)
class _Plane:
    """An image and where it came from."""

    pixels: np.ndarray
    header: fits.Header
    path: Path

    @property
    def extension(self) -> str:
        return str(self.header.get("EXTNAME", ""))

    def __str__(self) -> str:
        return f"{self.path}[{self.extension}]" if self.extension else str(self.path)


@dataclass(frozen=True, slots=True)
class LensRow:
    """One image of one lens. `name`, `band`, `where` and `files` never raise; `load` reports any fault."""

    name: str
    band: str
    """Empty where the table gives none."""
    _row: Row
    _folder: Path
    _repeats: int | None

    @property
    def where(self) -> str:
        return self._row.where

    @property
    def title(self) -> str:
        return f"{self.name} {self.band}".strip()

    @property
    def files(self) -> tuple[Path, ...]:
        """The files that `load` reads, less any that do not exist."""
        named = [self._location(column) for column in ("file", "noise", "psf", "mask")]
        paths = dict.fromkeys(location[0] for location in named if location)
        return tuple(filter(os.path.isfile, paths))

    @property
    def r_eff_kpc(self) -> float | None:
        return self._optional("r_eff_kpc")

    @property
    def log_stellar_mass(self) -> float | None:
        return self._optional("log_stellar_mass")

    @property
    def satellite_pixel(self) -> tuple[float, float] | None:
        """The 0-based (x, y) of a luminous satellite."""
        return self._position("satellite")

    @property
    def lens_pixel(self) -> tuple[float, float] | None:
        """A starting value for the lens's centre."""
        return self._position("lens")

    @property
    def einstein_radius(self) -> float | None:
        """A starting value, in arcsec."""
        return self._optional("einstein_radius")

    @property
    def wcs(self) -> "WCS | None":
        """The image's celestial `astropy.wcs.WCS`, or None where it has none or cannot be read."""
        header = self._header()
        return None if header is None else celestial_wcs(header)

    @property
    def sky_axes(self) -> np.ndarray | None:
        """The 2×2 rotation from the image's x and y to equatorial east and north, if its header gives one."""
        header = self._header()
        return None if header is None else sky_axes_of(header)

    def _header(self) -> fits.Header | None:
        location = self._location("file")
        with suppress(InputError):
            return read_image(*location)[1] if location else None
        return None

    def _position(self, of: str) -> tuple[float, float] | None:
        columns = f"{of}_x_pixel", f"{of}_y_pixel"
        if all(self._optional(column) is None for column in columns):
            return None
        return self._row.number(columns[0]), self._row.number(columns[1])

    def load(self) -> Observation:
        """A float32 batch of one on the CPU. Once this has passed, no property raises."""
        for column in REQUIRED_COLUMNS:
            self._row.text(column)
        _ = self.r_eff_kpc, self.log_stellar_mass, self.satellite_pixel, self.lens_pixel, self.einstein_radius
        if self._repeats is not None:
            raise InputError(f"{self.where}: it has the same name and band as row {self._repeats}.")
        z_lens, z_source = self._number("z_lens"), self._number("z_source")
        if z_source <= z_lens:
            raise InputError(f"{self.where}: z_source ({z_source:g}) must exceed z_lens ({z_lens:g}).")
        has_lens_light = self._choice("lens_light", ("present", "subtracted")) != "subtracted"
        noise_kind, pixel_scale = (
            self._choice("noise_kind", tuple(_NOISE_NAMES)),
            self._optional("pixel_scale"),
        )
        try:
            image, noise, psf, mask = self._planes(noise_kind)
            pixel_scale = pixel_scale or _header_scale(image)
            pixels, sigma, ignored = _cleaned(image, noise, noise_kind or _noise_kind(noise), mask)
            kernel = checked_psf(psf.pixels, str(psf))
        except InputError as error:
            raise InputError(f"{self.where}: {error}") from None
        return Observation(
            image=torch.from_numpy(pixels).float()[None],
            noise=torch.from_numpy(sigma).float()[None],
            psf=kernel[None],
            mask=torch.from_numpy(ignored)[None],
            pixel_scale=torch.tensor([pixel_scale], dtype=torch.float32),
            z_lens=torch.tensor([z_lens], dtype=torch.float32),
            z_source=torch.tensor([z_source], dtype=torch.float32),
            has_lens_light=torch.tensor([has_lens_light]),
        )

    def _optional(self, column: str) -> float | None:
        return None if self._row.number(column, None) is None else self._number(column)

    def _number(self, column: str) -> float:
        value = self._row.number(column)
        low, high = _RANGES.get(column, (-math.inf, math.inf))
        if not low < value < high:
            raise InputError(f"{self.where}: {column} is {value:g}, and must lie between {low} and {high}.")
        return value

    def _choice(self, column: str, choices: Sequence[str]) -> str:
        cell = self._row.text(column, "")
        if cell and cell.lower() not in choices:
            raise InputError(f"{self.where}: {column} is {cell!r}, and must be {' or '.join(choices)}.")
        return cell.lower()

    def _location(self, column: str) -> tuple[Path, str | None] | None:
        """The path and extension in a cell such as `cutouts/a.fits[WHT]`."""
        cell = self._row.label(column).replace("\\", "/")
        if not cell:
            return None
        bracketed = re.fullmatch(r"(.+)\[(\w+)\]", cell)
        name, extension = bracketed.groups() if bracketed else (cell, None)
        return self._folder / os.path.expanduser(name), extension  # noqa: PTH111  Path's version can raise.

    def _planes(self, noise_kind: str) -> tuple[_Plane, _Plane, _Plane, _Plane | None]:
        """The image, noise map, PSF and mask."""
        main_location = self._location("file")
        assert main_location is not None
        main = main_location[0]
        image, in_main = _Plane(*read_image(*main_location), main), image_names(main)

        def find(column: str, usual: Sequence[str]) -> _Plane | None:
            path, extension = self._location(column) or (main, None)
            present = in_main if path == main else image_names(path)
            extension = extension or next((name for name in usual if name in present), None)
            if extension is None and path == main:
                if column == "mask" and not self._location(column):
                    return None
                raise InputError(
                    f"{main} has no {usual[0]} extension, only {', '.join(present)}. "
                    f"Name a file, or file[extension], in the {column} column."
                )
            return _Plane(*read_image(path, extension), path)

        noise_names = [*_NOISE_NAMES.get(noise_kind, ()), *sum(_NOISE_NAMES.values(), ()), "NOISE"]
        noise, psf, mask = find("noise", noise_names), find("psf", ["PSF"]), find("mask", ["MASK"])
        assert noise is not None and psf is not None
        for plane in (noise, mask):
            if plane is not None and plane.pixels.shape != image.pixels.shape:
                raise InputError(f"{plane} has shape {plane.pixels.shape}, but {image} has {image.pixels.shape}.")
        return image, noise, psf, mask


def read_lens_table(path: str | Path) -> list[LensRow]:
    """Every row of a lens table, faulty ones included. No image is opened until `LensRow.load`."""
    rows = read_table(path, REQUIRED_COLUMNS)
    if not rows:
        raise InputError(f"{path} has a header but no lenses.")
    _warn_of_near_misses(path, rows[0].columns)
    folder = Path(path).absolute().parent
    lenses = []
    first_rows: dict[tuple[str, str], int] = {}
    for row in rows:
        name, band = row.label("name") or f"row {row.position}", row.label("band")
        first = first_rows.setdefault((name, band), row.position)
        lenses.append(LensRow(name, band, row, folder, None if first == row.position else first))
    return lenses


def files_of(rows: Sequence[LensRow]) -> list[Path]:
    """Every file that `rows` read, once."""
    return sorted({file for row in rows for file in row.files})


def _warn_of_near_misses(path: str | Path, columns: Sequence[str]) -> None:
    """Other columns are ignored, so a misspelt optional one would silently give the default."""
    present = set(map(column_key, columns))
    known = set(map(column_key, REQUIRED_COLUMNS + OPTIONAL_COLUMNS))
    for column in columns:
        key = column_key(column)
        for optional in OPTIONAL_COLUMNS:
            wanted = column_key(optional)
            resembles = key.startswith(wanted) or difflib.get_close_matches(key, [wanted], cutoff=0.8)
            if resembles and key not in known and wanted not in present:
                logging.getLogger(__name__).warning(f"{path}: {column} is ignored. Did you mean {optional}?")


def _header_scale(image: _Plane) -> float:
    scale = pixel_scale_of(image.header, str(image))
    low, high = _RANGES["pixel_scale"]
    if scale is None or not low < scale < high:
        found = "no WCS" if scale is None else f"a WCS with pixels of {scale:g}″"
        raise InputError(f"{image} has {found}. Give the pixel_scale column, in arcsec.")
    return scale


def _noise_kind(noise: _Plane) -> str:
    """What the extension's name, or else the file's name, says that a noise map is. Sigma by default."""
    for name in (noise.extension, noise.path.name):
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).upper()
        joined = re.sub(r"INV(ERSE)?[\W_]*VAR(IANCE)?", " IVAR ", spaced)
        words = {word.removesuffix("MAP") for word in re.findall("[A-Z]+", joined)}
        words |= {word.removesuffix("S") for word in words}
        kinds = [kind for kind, names in _NOISE_NAMES.items() if words.intersection(names)]
        if len(kinds) > 1:
            raise InputError(f"{noise} could be {' or '.join(kinds)}. Say which in the noise_kind column.")
        if kinds or name.upper() == "NOISE":
            return kinds[0] if kinds else "sigma"
    return "sigma"


def _cleaned(image: _Plane, noise: _Plane, kind: str, mask: _Plane | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The image, sigma and mask, with stand-ins in bad pixels and in a unit whose square fits float32."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        sigma = noise.pixels ** {"sigma": 1, "variance": 0.5, "weight": -0.5}[kind]
    good = np.isfinite(image.pixels) & np.isfinite(sigma) & (sigma > 0)
    if good.any():
        sky = np.percentile(sigma[good], 1)  # Not the median: flags may cover most of the image.
        good &= (sigma > sky / _SIGMA_SPAN) & (sigma < sky * _SIGMA_SPAN)
        good &= np.abs(image.pixels) < sky * _SIGMA_SPAN**3
    if not good.any():
        raise InputError(f"no pixel has both a finite value in {image} and a positive {kind} in {noise}.")
    ignored = ~good if mask is None else ~good | (mask.pixels != 0)
    if ignored.all():
        raise InputError(f"{mask} excludes every usable pixel. In a mask, 0 keeps a pixel.")
    typical = np.median(sigma[good])
    unit = 1.0 if 1e-6 < typical < 1e6 else 2.0 ** round(math.log2(typical))
    return np.where(good, image.pixels, 0) / unit, np.where(good, sigma, typical) / unit, ignored
