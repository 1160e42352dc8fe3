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

from simlens.lens_table.cutout import Cutout, window_about
from simlens.lens_table.photometry import unit_of, zero_point_of
from simlens.lens_table.planes import Location, Planes, plane_name
from simlens.lens_table.sky import celestial_wcs, pixel_scale_of, sky_axes_of
from simlens.observing.observation import Observation
from simlens.runtime.errors import InputError
from simlens.runtime.fits_images import Window, read_headers
from simlens.runtime.plane_names import NOISE
from simlens.runtime.settings import MAX_IMAGE_SIZE
from simlens.runtime.table_formats import column_key
from simlens.runtime.tables import Row, read_table

if TYPE_CHECKING:
    from astropy.wcs import WCS

REQUIRED_COLUMNS = ("name", "file", "z_lens", "z_source")
OPTIONAL_COLUMNS = (
    *("band", "noise", "noise_kind", "psf", "mask", "dq", "pixel_scale", "lens_light"),
    *("r_eff_kpc", "log_stellar_mass", "satellite_x_pixel", "satellite_y_pixel"),
    *("einstein_radius", "lens_x_pixel", "lens_y_pixel", "image_pixels", "zero_point"),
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
    "zero_point": (-100, 100),
}
_BRACKETED = re.compile(r"[(\[]([^()\[\]]*)[)\]]")


@dataclass(frozen=True)
class LensImage:
    """The image of a row, with what ties it to the user's file."""

    observation: Observation
    corner: tuple[int, int] = (0, 0)
    """The x and y, in the file, of the observation's first pixel."""
    wcs: "WCS | None" = None
    """Of the file's pixels."""
    sky_axes: np.ndarray | None = None
    unit: str = ""
    """The file's BUNIT."""
    flux_scale: float = 1.0
    """The file's flux per unit of the observation's."""
    zero_point: float | None = None
    """The AB magnitude of a pixel whose value in the file is 1."""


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
    def image_pixels(self) -> tuple[tuple[float, float], ...] | None:
        """The 0-based (x, y) of two or more lensed images of one point of the source."""
        if not _BRACKETED.search(cell := self._row.text("image_pixels", "")):
            with suppress(InputError):
                if self._row.number("image_pixels", None) is None:
                    return None
        with suppress(ValueError):
            places = tuple(map(_pair, _BRACKETED.findall(cell)))
            if len(set(places)) >= max(2, len(places)) and not _BRACKETED.sub("", cell).strip(" ,;()[]"):
                return places
        raise InputError(
            f"{self.where}: image_pixels is {cell!r}. Give the x and y of two or more different places, "
            "as in (41 52.5) (80 63)."
        )

    @property
    def einstein_radius(self) -> float | None:
        """A starting value for the Einstein radius, in arcsec."""
        return self._optional("einstein_radius")

    @property
    def wcs(self) -> "WCS | None":
        """The celestial `astropy.wcs.WCS` of the image in the file, or None where it has none or cannot be read."""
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
            return read_headers(*location)[0] if location else None
        return None

    def _position(self, of: str) -> tuple[float, float] | None:
        columns = f"{of}_x_pixel", f"{of}_y_pixel"
        if all(self._optional(column) is None for column in columns):
            return None
        return self._row.number(columns[0]), self._row.number(columns[1])

    def load(self) -> Observation:
        """Read the row's files into an `Observation`: a float32 batch of one, on the CPU.

        Bad pixels are masked, and the PSF is centred and brought to the image's pixels. With a `lens_pixel`, a large
        or off-centre image is cut out about it. Any fault raises an `InputError` that names the row, the file and the
        cause. Once this has passed, no property raises.
        """
        return self.read().observation

    def read(self, require_redshifts: bool = True) -> LensImage:
        """`load`, with the cutout's place in the file, its WCS and its zero point. An absent redshift is NaN."""
        for column in REQUIRED_COLUMNS[: 4 if require_redshifts else 2]:
            self._row.text(self._spelling(column))
        _ = self.r_eff_kpc, self.log_stellar_mass
        lens_pixel, einstein_radius, zero_point = self.lens_pixel, self.einstein_radius, self._optional("zero_point")
        places = list(filter(None, (lens_pixel, self.satellite_pixel, *(self.image_pixels or ()))))
        if self._repeats is not None:
            raise InputError(f"{self.where}: it has the same name and band as row {self._repeats}.")
        redshift = self._number if require_redshifts else self._optional
        z_lens, z_source = (redshift(column) or math.nan for column in ("z_lens", "z_source"))
        if z_source <= z_lens:
            raise InputError(f"{self.where}: z_source ({z_source:g}) must exceed z_lens ({z_lens:g}).")
        has_lens_light = self._choice("lens_light", ("present", "subtracted")) != "subtracted"
        noise_kind, pixel_scale = self._choice("noise_kind", tuple(NOISE)), self._optional("pixel_scale")
        try:
            locations = self._locations()
            headers = read_headers(*locations["file"])
            header, origin = headers[0], plane_name(locations["file"].path, headers[0])
            pixel_scale = pixel_scale or _header_scale(header, origin)
            window = _window(header, origin, pixel_scale, lens_pixel, einstein_radius, places)
            left, top = (window[1].start, window[0].start) if window else (0, 0)
            planes = Planes.read(locations, noise_kind, self._uses_flags, window)
            centre = lens_pixel and (lens_pixel[0] - left, lens_pixel[1] - top)
            cutout = Cutout.of(planes, pixel_scale, centre, einstein_radius)
        except InputError as error:
            raise InputError(f"{self.where}: {error}") from None
        observation = Observation(
            image=torch.from_numpy(cutout.image).float()[None],
            noise=torch.from_numpy(cutout.sigma).float()[None],
            psf=cutout.psf[None],
            mask=torch.from_numpy(cutout.mask)[None],
            pixel_scale=torch.tensor([pixel_scale], dtype=torch.float32),
            z_lens=torch.tensor([z_lens], dtype=torch.float32),
            z_source=torch.tensor([z_source], dtype=torch.float32),
            has_lens_light=torch.tensor([has_lens_light]),
        )
        zero_point = zero_point_of(headers, pixel_scale) if zero_point is None else zero_point
        sky = celestial_wcs(header), sky_axes_of(header, lens_pixel)
        return LensImage(observation, (left, top), *sky, unit_of(headers), cutout.unit, zero_point)

    def _spelling(self, column: str) -> str:
        """The table's name for a column. Only those that were required when it was read answer to their own."""
        if column not in _ALIASES or self._row.label(column):
            return column
        present = set(map(column_key, self._row.columns))
        other = next((name for name in (column, *_ALIASES[column]) if column_key(name) in present), column)
        return other if self._row.label(other) else column

    def _optional(self, column: str) -> float | None:
        return None if self._row.number(self._spelling(column), None) is None else self._number(column)

    def _number(self, column: str) -> float:
        value = self._row.number(self._spelling(column))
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


def read_lens_table(path: str | Path, require_redshifts: bool = True) -> list[LensRow]:
    """Read a table that lists FITS cutouts, with the columns `name`, `file`, `z_lens` and `z_source` at least.

    Every row is returned, faulty ones included, and no image is opened until `LensRow.load`. A table that cannot
    be read, lacks one of those columns or has no rows raises `InputError`. Modelling can do without the redshifts.
    """
    rows = read_table(path, REQUIRED_COLUMNS[: 4 if require_redshifts else 2], _ALIASES)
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


def _pair(text: str) -> tuple[float, float]:
    """x and y with a space or a comma between them. Beside a space, a comma within a number is a decimal mark."""
    words = re.split(r",?[\s;]+", text.strip())
    x, y = (float(word.replace(",", ".")) for word in (words if len(words) > 1 else text.split(",")))
    return x, y


def _window(
    header: fits.Header,
    origin: str,
    pixel_scale: float,
    lens_pixel: tuple[float, float] | None,
    einstein_radius: float | None,
    places: Sequence[tuple[float, float]],
) -> Window | None:
    """What to read of an image. All the `places` that its row gives must lie in that."""
    height, width = shape = header["NAXIS2"], header["NAXIS1"]
    if lens_pixel is None and max(shape) > MAX_IMAGE_SIZE:
        raise InputError(
            f"{origin} is {height}×{width} pixels, over the limit of {MAX_IMAGE_SIZE} a side. "
            "Give lens_x_pixel and lens_y_pixel, or use a cutout."
        )
    for x, y in places:
        if not (0 <= x < width and 0 <= y < height):
            raise InputError(f"the pixel ({x:g}, {y:g}) is outside the image.")
    window = window_about(lens_pixel, shape, pixel_scale, einstein_radius) if lens_pixel else None
    for x, y in places:
        if window and not (round(y) in window[0] and round(x) in window[1]):
            raise InputError(f"the pixel ({x:g}, {y:g}) is too far from the lens to belong to it.")
    return window


def _header_scale(header: fits.Header, origin: str) -> float:
    scale = pixel_scale_of(header, origin)
    low, high = _RANGES["pixel_scale"]
    if scale is None or not low < scale < high:
        found = "no WCS" if scale is None else f"a WCS with pixels of {scale:g}″"
        raise InputError(f"{origin} has {found}. Give the pixel_scale column, in arcsec.")
    return scale
