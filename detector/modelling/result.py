"""The model of one lens, with its name, its place on the sky and its mass."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from detector.detections import OK
from detector.fit.result import MEASURED, LensFit
from detector.modelling.band import MEASURES, BandModel
from detector.modelling.export import lenstronomy_keywords
from detector.modelling.figure import plot_model
from detector.modelling.file import read_model, write_model
from detector.statuses import advice
from simlens.lens_table import LensImage
from simlens.lens_table.sky import tangent_at
from simlens.lensing.cosmology import distances
from simlens.runtime.errors import InputError
from simlens.runtime.results import Figure, Result

if TYPE_CHECKING:
    from astropy.table import Table

TEXT = "name", "status", "band", "freedoms", "left_out"
COLUMNS = (
    *("name", "status", *(name + suffix for name in MEASURED[:6] for suffix in ("", "_error"))),
    *("peak_sigma", "negative_peak_sigma", "lens_x_pixel", "lens_y_pixel", "ra", "dec", "sky_position_angle"),
    *("log_einstein_mass", "log_einstein_mass_error", "band", *MEASURES, "bands", "companions", "freedoms", "left_out"),
)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class LensModel(Result, LensFit):
    """The model of one lens: its `status`, its `mass`, and the light in each of its `bands`.

    A lens whose status is not `ok` keeps its best model, if it has one. If not, `mass` is None and `bands` is empty.
    """

    bands: tuple[BandModel, ...] = ()
    """Those that could be read, in the order of the table."""
    name: str = ""
    left_out: str = ""
    """Each band that could not be read, and why."""
    z_lens: float = math.nan
    z_source: float = math.nan
    cosmology: str = "Planck15"
    critical_density: float = math.nan
    """Σ_crit in M☉ / arcsec², if both redshifts are known."""
    ra: float = math.nan
    """ICRS degrees of the centre of the mass, if the first band has a WCS."""
    dec: float = math.nan
    sky_axes: np.ndarray | None = None
    """The matrix from offsets in the lens's frame to offsets east and north, if the first band's header gives one."""

    @classmethod
    def of(cls, fit: LensFit, name: str, images: Mapping[str, LensImage], cosmology: str, left_out: str = "") -> Self:
        """The `fit` to the `images` of a lens, which are given by band."""
        parts = {field.name: getattr(fit, field.name) for field in fields(fit)}
        parts["bands"] = tuple(map(BandModel.of, fit.bands, images.values(), images))
        for z_lens, z_source in ((one.observation.z_lens, one.observation.z_source) for one in images.values()):
            if z_lens < z_source:
                near, far = round(float(z_lens), 6), round(float(z_source), 6)
                density = float(distances(cosmology).geometry(near, far).critical_density)
                parts |= {"z_lens": near, "z_source": far, "critical_density": density}
                break
        model = cls(**parts, name=name, left_out=left_out, cosmology=cosmology)
        if model.mass is None or not model.bands:
            return model
        image, band = next(iter(images.values())), model.bands[0]
        if image.wcs is None or not (tangent := tangent_at(image.wcs, tuple(band.pixel(model.mass.x, model.mass.y)))):
            return replace(model, sky_axes=image.sky_axes)
        (ra, dec), matrix = tangent
        return replace(model, ra=float(ra), dec=float(dec), sky_axes=matrix @ np.linalg.inv(band.to_frame[:, :2]))

    @property
    def einstein_mass(self) -> float:
        """M☉ in projection within the Einstein radius, π θ_E² Σ_crit. NaN without redshifts."""
        return math.nan if self.mass is None else math.pi * self.mass.einstein_radius**2 * self.critical_density

    @property
    def sky_position_angle(self) -> float:
        """Of the mass's major axis, in degrees east of north, from 0 to 180. NaN if north is unknown."""
        if self.mass is None or self.sky_axes is None:
            return math.nan
        east, north = self.sky_axes @ [math.cos(self.mass.position_angle), math.sin(self.mass.position_angle)]
        return math.degrees(math.atan2(east, north)) % 180

    def band(self, band: int | str = 0) -> BandModel:
        """One of `bands`, by its number or its label."""
        if not self.bands:
            raise InputError(f"{self.name} has no model: {self.status.rstrip('.')}.")
        for number, one in enumerate(self.bands):
            if band in (number, number - len(self.bands), one.band):
                return one
        raise InputError(f"{self.name} has no band {band!r}, only {[one.band for one in self.bands]}.")

    def cells(self) -> dict[str, Any]:
        """Its row of `lens_models.csv`. What is unknown is left out."""
        row = {
            column: getattr(self, column)
            for column in COLUMNS
            if column not in ("band", "bands") and hasattr(self, column)
        }
        row["bands"] = len(self.bands)
        if self.bands:
            row |= {column: getattr(self.bands[0], column) for column in ("band", *MEASURES)}
        if (mass := self.mass) is not None:
            for name, error in mass.errors.items():
                row[name], row[f"{name}_error"] = getattr(mass, name), error
            row["companions"], row["log_einstein_mass"] = len(mass.companions), math.log10(self.einstein_mass)
            if math.isfinite(self.einstein_mass):
                row["log_einstein_mass_error"] = 2 / math.log(10) * row["einstein_radius_error"] / mass.einstein_radius
            if self.bands:
                row["lens_x_pixel"], row["lens_y_pixel"] = self.bands[0].pixel(mass.x, mass.y)
        known = {column: row[column] for column in COLUMNS if column in row and row[column] == row[column]}
        return {
            column: cell if isinstance(cell, str | int) else round(float(cell), 8 if column in ("ra", "dec") else 6)
            for column, cell in known.items()
        }

    def __str__(self) -> str:
        found = "has no model"
        if (mass := self.mass) is not None:
            errors = mass.errors
            found = (
                f"has an Einstein radius of {mass.einstein_radius:.3f} ± {errors['einstein_radius']:.3f}″, a slope of "
                f"{mass.slope:.2f} ± {errors['slope']:.2f} and an axis ratio of "
                f"{mass.axis_ratio:.2f} ± {errors['axis_ratio']:.2f}"
            )
        status = "" if self.status == OK else f"Its status is {self.status.rstrip('.')}. {advice(self.status)}"
        return " ".join(filter(None, [f"{self.name} {found}.", status, self.left_out and f"Left out: {self.left_out}"]))

    def table(self) -> "Table":
        """Its row of `lens_models.csv`."""
        return table_of([self.cells()])

    def plot(self) -> Figure:
        """For each band: data, arcs with critical curves, model, residual, and source with caustics."""
        return plot_model(self)

    def to_lenstronomy(self, band: int | str = 0) -> dict[str, Any]:
        """The keywords with which lenstronomy's `ImageModel` renders the arcs of one band.

        They are `kwargs_model`, `kwargs_lens`, `kwargs_source`, `kwargs_data`, `kwargs_psf`, `kwargs_numerics` and
        `likelihood_mask`. The data have the lens galaxy, its neighbours and the sky taken out.
        """
        chosen = self.band(band)
        assert self.mass is not None
        return lenstronomy_keywords(self.mass, [chosen])[0]

    def save(self, path: str | Path) -> None:
        """Write it as a FITS file."""
        write_model(path, self)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a lens's FITS file."""
        return read_model(path, cls)


def table_of(rows: Sequence[Mapping[str, Any]]) -> "Table":
    """The `cells` of some lenses. An unknown number is NaN."""
    from astropy.table import Table

    empty = dict.fromkeys(COLUMNS, math.nan) | dict.fromkeys(TEXT, "") | {"bands": 0, "companions": 0}
    return Table({column: [type(cell)(row.get(column, cell)) for row in rows] for column, cell in empty.items()})
