"""Fitted models as plain numbers and pictures, in arcsec from the middle of the image and in its flux unit."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from detector.fit import macro
from detector.imaging.evidence import Solution
from detector.prepare.cutouts import PreparedCutouts
from detector.prepare.pixels import LARGEST
from simlens.lensing.cosmology import Geometry
from simlens.lensing.scene import Lens, Scene, Source
from simlens.observing.observation import Observation

_STAMP = 128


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
    def of(cls, solution: Solution) -> Self:
        cells, share, scale = solution.cutout.cells, solution.plane.share, solution.cutout.pixel_scale
        landing = solution.mass.landing(solution.parameters[None], cells.x[0], cells.y[0])[0]
        centre = landing @ share
        reach, order = (landing - centre[:, None]).abs().amax(0).sort()
        spacing = 2.4 * float(reach[share[order].cumsum(0) < 0.98].max().clamp(min=2)) / _STAMP
        axis = (torch.arange(_STAMP, device=centre.device) - (_STAMP - 1) / 2) * spacing
        points = centre[:, None] + torch.cartesian_prod(axis, axis).flip(1).mT
        taper = np.clip(np.minimum(np.arange(_STAMP), np.arange(_STAMP)[::-1]) / (_STAMP / 12), 0, 1)
        stamp = solution.brightness(points).reshape(_STAMP, _STAMP) * np.outer(taper, taper)
        lens = macro.with_multipoles(solution.parameters[None, : solution.mass.smooth_count].cpu())
        return cls(
            einstein_radius=lens.einstein_radius.item() * scale,
            slope=lens.slope.item(),
            axis_ratio=lens.axis_ratio.item(),
            position_angle=lens.position_angle.item(),
            shear_1=lens.shear_1.item(),
            shear_2=lens.shear_2.item(),
            centre=solution.lens.centre.cpu().numpy() * scale,
            multipole_amplitude=lens.multipole_amplitude[0].numpy(),
            multipole_angle=lens.multipole_angle[0].numpy(),
            source=stamp * float(solution.cutout.pixels.unit) * spacing**2,
            source_centre=centre.cpu().numpy() * scale,
            source_pixel_scale=spacing * scale,
        )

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
    """Of `observation`: the light that the preparation masks for every detector."""
    fitted: Observation
    """The fitted part, with the fit's final mask and the noise level that it measured."""
    galaxy: np.ndarray
    """The lens galaxy and the sky."""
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
    def of(cls, smooth: Solution, prepared: PreparedCutouts, region: np.ndarray) -> Self:
        cutout, fitted = smooth.cutout, smooth.cutout.observation
        unit, satellites = float(cutout.pixels.unit), smooth.parameters[smooth.mass.smooth_count :: 3]
        stated = fitted.noise.masked_fill(fitted.mask, torch.nan).nanmedian()
        return cls(
            lens=FittedLens.of(smooth),
            observation=prepared.observation.cropped(LARGEST).to("cpu"),
            foreign=replace(prepared.observation, mask=prepared.foreign).cropped(LARGEST).mask.cpu(),
            fitted=replace(fitted, noise=fitted.noise * (cutout.pixels.scatter * unit / stated)).to("cpu"),
            galaxy=cutout.background + unit * smooth.galaxy_change[0].cpu().numpy(),
            arcs=unit * smooth.arcs[0].cpu().numpy(),
            region=region,
            log_satellite_mass=math.log10((10**satellites).sum()) if len(satellites) else math.nan,
            source_pixels=smooth.plane.mesh.nodes,
            regularisation=smooth.plane.form,
            chi_squared_per_cell=smooth.misfit,
            noise_correlation=float(cutout.pixels.correlation),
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
