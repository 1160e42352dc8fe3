"""Fitted models as plain numbers and pictures, in arcsec from the middle of the image and in its flux unit."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from detector.fit.description import band_fit, mass_fit
from detector.fit.model import Model
from detector.fit.settings import ModelSettings
from detector.imaging.mass import host_of, log_companion_mass
from detector.prepare.cutouts import PreparedCutouts
from detector.prepare.pixels import LARGEST
from simlens.lensing.cosmology import Geometry
from simlens.lensing.scene import Lens, Scene, Source
from simlens.observing.observation import Observation

_STAMP = 256


@dataclass(frozen=True)
class FittedLens:
    """A smooth lens and its source. The lens's fields mean what those of `simlens.Lens` do."""

    einstein_radius: float
    slope: float
    axis_ratio: float
    position_angle: float
    shear_1: float
    shear_2: float
    centre: np.ndarray
    multipole_amplitude: np.ndarray
    multipole_angle: np.ndarray
    source: np.ndarray
    """Flux in each pixel of a square grid that holds nearly all of the source's light."""
    source_centre: np.ndarray
    source_pixel_scale: float

    @classmethod
    def of(cls, model: Model, config: ModelSettings) -> Self:
        mass = mass_fit(model, config)
        values: dict[str, Any] = vars(mass) | vars(band_fit(model, 0, _STAMP)) | {"centre": np.array([mass.x, mass.y])}
        return cls(**{key: values[key] for key in cls.__dataclass_fields__})

    def scene(self, geometry: Geometry, galaxy: int = 0) -> Scene:
        """Ready to render. `galaxy` is any number by which to know the source again."""
        shape = {key: value for key, value in vars(self).items() if key in Lens.__dataclass_fields__}
        lens, flux = Lens.of(x=self.centre[0], y=self.centre[1], **shape), self.source.sum()
        numbers = torch.tensor([[self.source_pixel_scale, 0, flux, *self.source_centre, 0, 1]], dtype=torch.float64)
        source = Source(torch.tensor(self.source / flux)[None].float(), torch.tensor([galaxy]), *numbers.mT)
        return Scene(lens, source, geometry)


@dataclass(frozen=True)
class SmoothModel:
    """The best model of an image without a subhalo. Its pictures cover the fitted middle of the image."""

    lens: FittedLens
    observation: Observation
    """The image as it was given, cropped to what any detector looks at."""
    foreign: Tensor
    """Of `observation`: the light that the preparation masks for a network."""
    fitted: Observation
    """The fitted part, with the fit's final mask and the noise level that it measured."""
    galaxy: np.ndarray
    """The lens galaxy, its neighbours and the sky."""
    arcs: np.ndarray
    region: np.ndarray
    """True where subhaloes are searched for."""
    log_satellite_mass: float
    """NaN without a luminous satellite."""
    source_pixels: int
    regularisation: str
    chi_squared_per_cell: float
    noise_correlation: float

    @classmethod
    def of(cls, smooth: Model, prepared: PreparedCutouts, region: np.ndarray, config: ModelSettings) -> Self:
        band = band_fit(smooth, 0)
        return cls(
            lens=FittedLens.of(smooth, config),
            observation=prepared.observation.cropped(LARGEST).to("cpu"),
            foreign=replace(prepared.observation, mask=prepared.foreign).cropped(LARGEST).mask.cpu(),
            fitted=band.observation,
            galaxy=band.galaxy + band.foreground,
            arcs=band.arcs,
            region=region,
            log_satellite_mass=log_companion_mass(smooth, host_of(smooth, config.cosmology)),
            source_pixels=smooth.solution.lensed[0].prior.nodes,
            regularisation=config.regularisation,
            chi_squared_per_cell=band.chi_squared_per_cell,
            noise_correlation=band.noise_correlation,
        )

    @property
    def pixel_scale(self) -> float:
        return float(self.observation.pixel_scale)

    def nearest_pixels(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows and columns of the pictures at these places, or at the nearest edge."""
        row, column = (
            np.floor(axis / self.pixel_scale + side / 2).astype(int).clip(0, side - 1)
            for axis, side in zip((y, x), self.region.shape, strict=True)
        )
        return row, column
