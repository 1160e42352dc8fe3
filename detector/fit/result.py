"""A fitted lens as plain numbers and pictures.

Places are in the lens's frame: arcsec from the middle of its first band's image, along that image's pixel axes.
"""

from dataclasses import dataclass, field

import numpy as np
import torch

from detector.fit import ripples
from simlens.lensing.ray_tracing import smooth_deflection
from simlens.lensing.scene import Lens
from simlens.observing.observation import Observation
from simlens.profiles import multipoles, power_law

MEASURED = ("einstein_radius", "slope", "axis_ratio", "position_angle", "shear_1", "shear_2", "x", "y")
"""The parameters that have errors, in the order of `MassFit.covariance`."""


@dataclass(frozen=True)
class MassFit:
    """The mass of a lens. Fields that `simlens.Lens` has too mean the same here."""

    einstein_radius: float
    slope: float
    axis_ratio: float
    position_angle: float
    shear_1: float
    shear_2: float
    x: float
    y: float
    covariance: np.ndarray
    """[8, 8] of `MEASURED`."""
    multipole_amplitude: np.ndarray
    multipole_angle: np.ndarray
    ripples: np.ndarray
    """Twists and finer structure: see `detector.fit.ripples`."""
    companions: np.ndarray
    """[n, 3] Einstein radius, x and y of each luminous companion, as a singular isothermal sphere."""

    @property
    def errors(self) -> dict[str, float]:
        """The standard deviation of each of `MEASURED`."""
        return dict(zip(MEASURED, np.sqrt(self.covariance.diagonal()).tolist(), strict=True))

    @property
    def lens(self) -> Lens:
        """The power law with its shear and multipoles."""
        return Lens.of(**{key: value for key, value in vars(self).items() if key in Lens.__dataclass_fields__})

    def deflection(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """[2, ...] arcsec, of all the mass, at places of any one shape."""
        across, up = (torch.tensor(axis, dtype=torch.float64).reshape(1, 1, -1) for axis in (x, y))
        lens, terms = self.lens.to("cpu", torch.float64), power_law.series_length(self.axis_ratio, 1e-7)
        total = torch.stack(smooth_deflection(lens, across, up, terms, max(multipoles.ORDERS)))[:, 0, 0]
        shapes = ripples.deflections(across[0] - self.x, up[0] - self.y, lens.einstein_radius)[0]
        total = (total + torch.tensordot(torch.tensor(self.ripples, dtype=torch.float64), shapes, 1)).numpy()
        for radius, *place in self.companions:
            offset = np.stack([np.ravel(x) - place[0], np.ravel(y) - place[1]])
            total += radius * offset / np.sqrt((offset**2).sum(0) + power_law.CORE_SQUARED)
        return total.reshape(2, *np.shape(x))


@dataclass(frozen=True)
class BandFit:
    """The light of a lens in one image. Pictures cover the fitted window, in the image's flux unit per pixel."""

    observation: Observation
    """A batch of one: the window, with the mask, the noise level and the PSF that the fit ended with."""
    corner: np.ndarray
    """x and y of the window's first pixel, as 0-based pixels of the user's image."""
    to_frame: np.ndarray
    """[2, 3]: takes (column, row, 1) of the window to the lens's frame. It includes `offset`."""
    offset: np.ndarray
    """Arcsec by which the fit moved this band against the first."""
    galaxy: np.ndarray
    """The lens galaxy, after the PSF."""
    foreground: np.ndarray
    """The sky and the light of neighbours."""
    arcs: np.ndarray
    """The lensed source, after the PSF."""
    source: np.ndarray
    """Flux in each pixel of a square grid, along the axes of the lens's frame."""
    source_centre: np.ndarray
    source_pixel_scale: float
    supersampling: int
    """Rays along the side of a pixel, by which `arcs` were made from `source`."""
    magnification: float
    """The flux of the arcs over that of the source."""
    galaxy_flux: float
    """In all, beyond the window too. NaN if the galaxy was subtracted beforehand."""
    galaxy_radius: float
    """Arcsec: of the circle that holds half of that, before the PSF."""
    chi_squared_per_cell: float
    noise_correlation: float
    """Between adjacent pixels."""

    @property
    def model(self) -> np.ndarray:
        return self.galaxy + self.foreground + self.arcs


@dataclass(frozen=True)
class LensFit:
    """All that the modeller found. A lens whose status is not `ok` still has its best model, if there is any."""

    status: str
    mass: MassFit | None = None
    bands: tuple[BandFit, ...] = field(default=())
    """In the order in which the images were given."""
    peak_sigma: float = float("nan")
    """The largest significance, near the ring, of a small halo that the model lacks."""
    negative_peak_sigma: float = float("nan")
    """The same for a halo of negative mass. There are none, so this tests the model."""
    freedoms: str = ""
    """The names of the optional parts that the evidence asked for, with spaces between."""
