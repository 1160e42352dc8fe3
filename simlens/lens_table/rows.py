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

from simlens.lens_table.cutout import Cutout
from simlens.lens_table.planes import Location, Plane, Planes
from simlens.lens_table.sky import celestial_wcs, pixel_scale_of, sky_axes_of
from simlens.observing.observation import Observation
from simlens.runtime.errors import InputError
from simlens.runtime.fits_images import read_image
from simlens.runtime.plane_names import NOISE
from simlens.runtime.table_formats import column_key
from simlens.runtime.tables import Row, read_table

if TYPE_CHECKING:
    from astropy.wcs import WCS

REQUIRED_COLUMNS = ("name", "file", "z_lens", "z_source")
OPTIONAL_COLUMNS = (
    *("band", "noise", "noise_kind", "psf", "mask", "dq", "pixel_scale", "lens_light"),
    *("r_eff_kpc", "log_stellar_mass", "satellite_x_pixel", "satellite_y_pixel"),
    *("einstein_radius", "lens_x_pixel", "lens_y_pixel"),
)
_ALIASES = {
    "name": ("lens_name", "lens_id", "lens", "object", "object_id", "target", "system", "id"),
    "file": ("file_name", "path", "image", "image_file", "cutout", "fits"),
    "z_lens": ("zl", "zd", "z_deflector", "z_fg", "lens_z", "lens_redshift", "redshift_lens"),
    "z_source": ("zs", "z_src", "z_bg", "source_z", "source_redshift", "redshift_source"),
}
_FILE_COLUMNS = ("file", "noise", "psf", "mask", "dq")
_RANGES = {
    "z_lens": (0, 20),
    "z_source": (0, 20),
    "pixel_scale": (1e-4, 10),
    "einstein_radius": (0.1, 10),
    "r_eff_kpc": (0, 1000),
    "log_stellar_mass": (5, 15),
}


@dataclass(frozen=True, slots=True)
class LensRow:
    """One row of a lens table: one image of one lens, which `load` reads.

    `name`, `band`, `where`, `title`, `files`, `wcs` and `sky_axes` never raise, so they can describe a faulty row.
    The other properties raise `InputError` for a bad cell, and are None for an empty one.
    """

    name: str
    """The lens's name, which its images in other bands share."""
    band: str
    """Empty where the table gives none."""
    _row: Row
    _folder: Path
    _repeats: int | None

    @property
    def where(self) -> str:
        """The table's path and the row's number, for messages."""
        return self._row.where

    @property
    def title(self) -> str:
        """The name and the band."""
        return f"{self.name} {self.band}".strip()

    @property
    def files(self) -> tuple[Path, ...]:
        """The files that `load` reads, less any that do not exist."""
        paths = dict.fromkeys(location.path for location in self._locations().values())
        return tuple(filter(os.path.isfile, paths))

    @property
    def r_eff_kpc(self) -> float | None:
        """The lens galaxy's effective radius, in kpc."""
        return self._optional("r_eff_kpc")

    @property
    def log_stellar_mass(self) -> float | None:
        """log10 of the lens galaxy's stellar mass in M☉."""
        return self._optional("log_stellar_mass")

    @property
    def satellite_pixel(self) -> tuple[float, float] | None:
        """The 0-based (x, y) of a luminous satellite."""
        return self._position("satellite")

    @property
    def lens_pixel(self) -> tuple[float, float] | None:
        """The 0-based (x, y) at which to start looking for the lens's centre."""
        return self._position("lens")

    @property
    def einstein_radius(self) -> float | None:
        """A starting value for the Einstein radius, in arcsec."""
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
        location = self._locations().get("file")
        with suppress(InputError):
            return read_image(*location)[1] if location else None
        return None

    def _position(self, of: str) -> tuple[float, float] | None:
        columns = f"{of}_x_pixel", f"{of}_y_pixel"
        if all(self._optional(column) is None for column in columns):
            return None
        return self._row.number(columns[0]), self._row.number(columns[1])

    def load(self) -> Observation:
        """Read the row's files into an `Observation`: a float32 batch of one, on the CPU.

        Bad pixels are masked, and the PSF is centred and brought to the image's pixels. Any fault raises an
        `InputError` that names the row, the file and the cause. Once this has passed, no property raises.
        """
        for column in REQUIRED_COLUMNS:
            self._row.text(column)
        _ = self.r_eff_kpc, self.log_stellar_mass, self.satellite_pixel
        lens_pixel, einstein_radius = self.lens_pixel, self.einstein_radius
        if self._repeats is not None:
            raise InputError(f"{self.where}: it has the same name and band as row {self._repeats}.")
        z_lens, z_source = self._number("z_lens"), self._number("z_source")
        if z_source <= z_lens:
            raise InputError(f"{self.where}: z_source ({z_source:g}) must exceed z_lens ({z_lens:g}).")
        has_lens_light = self._choice("lens_light", ("present", "subtracted")) != "subtracted"
        noise_kind, pixel_scale = self._choice("noise_kind", tuple(NOISE)), self._optional("pixel_scale")
        try:
            planes = Planes.read(self._locations(), noise_kind, self._uses_flags)
            pixel_scale = pixel_scale or _header_scale(planes.image)
            cutout = Cutout.of(planes, pixel_scale, lens_pixel, einstein_radius)
        except InputError as error:
            raise InputError(f"{self.where}: {error}") from None
        return Observation(
            image=torch.from_numpy(cutout.image).float()[None],
            noise=torch.from_numpy(cutout.sigma).float()[None],
            psf=cutout.psf[None],
            mask=torch.from_numpy(cutout.mask)[None],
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

    @property
    def _uses_flags(self) -> bool:
        return self._row.label("dq").lower() != "none"

    def _locations(self) -> dict[str, Location]:
        """The path and extension in each cell such as `cutouts/a.fits[WHT]`, by column."""
        locations = {}
        for column in _FILE_COLUMNS:
            cell = self._row.label(column).replace("\\", "/")
            if cell and (column != "dq" or self._uses_flags):
                bracketed = re.fullmatch(r"(.+)\[(\w+)\]", cell)
                name, extension = bracketed.groups() if bracketed else (cell, None)
                path = self._folder / os.path.expanduser(name)  # noqa: PTH111  Path's version can raise.
                locations[column] = Location(path, extension)
        return locations


def read_lens_table(path: str | Path) -> list[LensRow]:
    """Read a table that lists FITS cutouts, with the columns `name`, `file`, `z_lens` and `z_source` at least.

    Every row is returned, faulty ones included, and no image is opened until `LensRow.load`. A table that cannot
    be read, lacks one of those columns or has no rows raises `InputError`.
    """
    rows = read_table(path, REQUIRED_COLUMNS, _ALIASES)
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


def _header_scale(image: Plane) -> float:
    scale = pixel_scale_of(image.header, str(image))
    low, high = _RANGES["pixel_scale"]
    if scale is None or not low < scale < high:
        found = "no WCS" if scale is None else f"a WCS with pixels of {scale:g}″"
        raise InputError(f"{image} has {found}. Give the pixel_scale column, in arcsec.")
    return scale
