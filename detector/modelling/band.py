"""One band of a lens's model, in the pixels, flux unit and sky coordinates of the user's file."""

import math
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch

from detector.fit.result import BandFit
from simlens.lens_table import LensImage

LIGHT = "galaxy", "foreground", "arcs", "source"
"""The pictures of a `BandFit`."""
MEASURES = (
    *("galaxy_magnitude", "galaxy_half_light_radius", "source_magnitude", "source_half_light_radius"),
    *("magnification", "chi_squared_per_cell"),
)
"""The properties of a band that the table gives."""
_SAMPLES, _RINGS = 200, 20
"""To measure a source's size: the samples that a coarse grid is split into along each side, and the rings to each."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class BandModel(BandFit):
    """The light of a lens in one image: the pictures `data`, `galaxy`, `arcs`, `model`, `residual` and `source`.

    All but the source cover the window that was fitted. Fluxes are in the unit of the user's file.
    """

    band: str = ""
    unit: str = ""
    """The file's BUNIT, if it has one."""
    zero_point: float = math.nan
    """The AB magnitude of a flux of 1."""
    wcs_header: str = ""
    """The WCS of the user's file, if it has one, as `astropy.wcs.WCS` reads it."""

    @classmethod
    def of(cls, fit: BandFit, image: LensImage, band: str) -> Self:
        """The `fit` to `image`, with the cutting out and the rescaling of that image undone."""
        scale, kind = image.flux_scale, torch.float32 if image.flux_scale == 1 else torch.float64
        seen = fit.observation.to("cpu", kind)
        seen = replace(seen, image=seen.image * scale, noise=seen.noise * scale)
        parts = {field.name: getattr(fit, field.name) for field in fields(fit)}
        parts |= {name: np.asarray(parts[name], seen.image.numpy().dtype) * scale for name in LIGHT}
        parts |= {"observation": seen, "corner": fit.corner + image.corner, "galaxy_flux": fit.galaxy_flux * scale}
        zero_point = math.nan if image.zero_point is None else image.zero_point
        header = "" if image.wcs is None else image.wcs.to_header_string(relax=True).rstrip().removesuffix("END")
        return cls(**parts, band=band, unit=image.unit, zero_point=zero_point, wcs_header=header)

    def __repr__(self) -> str:
        return f"<BandModel {self.band!r}: {'×'.join(map(str, self.data.shape))} pixels>"

    @property
    def pixel_scale(self) -> float:
        """Arcsec."""
        return float(self.observation.pixel_scale)

    @property
    def data(self) -> np.ndarray:
        """The observed image."""
        return self.observation.image[0].numpy()

    @property
    def noise(self) -> np.ndarray:
        """Each pixel's σ, at the level that the fit measured."""
        return self.observation.noise[0].numpy()

    @property
    def mask(self) -> np.ndarray:
        """True where a pixel was not fitted."""
        return self.observation.mask[0].numpy()

    @property
    def residual(self) -> np.ndarray:
        """The data less the model."""
        return self.data - self.model

    @property
    def galaxy_magnitude(self) -> float:
        """AB, of the whole lens galaxy. NaN without a zero point."""
        return self._magnitude(self.galaxy_flux)

    @property
    def galaxy_half_light_radius(self) -> float:
        """Arcsec, before the PSF."""
        return self.galaxy_radius

    @property
    def source_magnitude(self) -> float:
        """AB, as the source would be seen without the lens. NaN without a zero point."""
        return self._magnitude(float(self.source.sum(dtype=float)))

    @property
    def source_position(self) -> np.ndarray:
        """x and y in the lens's frame of the centroid of the source's bright part."""
        bright = np.where(self.source > 0.1 * max(self.source.max(), 0), self.source, 0).astype(float)
        if not bright.any():
            return self.source_centre
        column, row = (bright.sum(along) @ np.arange(len(bright)) / bright.sum() for along in (0, 1))
        return self.source_to_frame @ [column, row, 1]

    @property
    def source_half_light_radius(self) -> float:
        """Arcsec, unlensed: of the circle about `source_position` that holds half its flux."""
        parts = max(1, _SAMPLES // len(self.source))
        flux = self.source.astype(float).repeat(parts, 0).repeat(parts, 1)
        if not flux.sum() > 0:
            return math.nan
        middle = (len(flux) - 1) / 2 + (self.source_position - self.source_centre) / self.source_pixel_scale * parts
        x, y = np.arange(len(flux)) - middle[:, None]
        rings = (_RINGS * np.sqrt(x**2 + y[:, None] ** 2)).astype(int)
        reached = np.bincount(rings.ravel(), flux.ravel()).cumsum() >= flux.sum() / 2
        return float(reached.argmax() + 0.5) / _RINGS / parts * self.source_pixel_scale

    @property
    def source_to_frame(self) -> np.ndarray:
        """[2, 3]: takes (column, row, 1) of `source` to the lens's frame."""
        first = self.source_centre - (len(self.source) - 1) / 2 * self.source_pixel_scale
        return np.column_stack([self.source_pixel_scale * np.eye(2), first])

    def pixel(self, x: float, y: float) -> np.ndarray:
        """The 0-based x and y in the user's file, of a place in the lens's frame."""
        return self.corner + np.linalg.solve(self.to_frame[:, :2], np.array([x, y]) - self.to_frame[:, 2])

    def _magnitude(self, flux: float) -> float:
        return self.zero_point - 2.5 * math.log10(flux) if flux > 0 else math.nan
