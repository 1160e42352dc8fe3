"""Unlensed light as a sum of Sérsic profiles: bulges, discs, neighbouring galaxies and stars."""

import math
from dataclasses import dataclass

from torch import Tensor

from simlens.lensing.grid import Grid
from simlens.runtime.batch import Padded

_SMALLEST = 0.6
"""The least half-light radius that the rays can sample, in their spacings."""


@dataclass(frozen=True)
class Sersics(Padded):
    """Up to N profiles per image, [B, N], each I ∝ exp[−b (ξ/R)^(1/n)] with ξ² = q x² + y²/q along its own axes."""

    flux: Tensor
    half_light_radius: Tensor
    """R in arcsec. A star has 0, and an `index` of 0.5."""
    index: Tensor
    axis_ratio: Tensor
    position_angle: Tensor
    """Of the major axis at R."""
    twist: Tensor
    """Radians by which the major axis turns per e-fold of radius. It stops turning within a tenth of R."""
    x: Tensor
    y: Tensor

    PADDING = (
        ("flux", 0),
        ("half_light_radius", 1),
        ("index", 1),
        ("axis_ratio", 1),
        ("position_angle", 0),
        ("twist", 0),
        ("x", 0),
        ("y", 0),
    )

    def image(self, grid: Grid) -> Tensor:
        """[B, H, W] flux per pixel. Cusps are softened over up to a quarter of a ray spacing."""
        across, up = grid.axes(self.x)
        total = self.x.new_zeros(len(self), len(up), len(across))
        for slot in range(self.flux.shape[1]):
            one = self[:, slot, None, None]
            radius, index = one.half_light_radius.clamp(min=_SMALLEST * grid.spacing), one.index
            x, y = (across - one.x) / radius, (up[:, None] - one.y) / radius
            circle = x * x + y * y
            angle = one.position_angle + one.twist / 2 * ((circle + 0.01) / 1.01).log()
            minor = angle.cos() * y - angle.sin() * x
            core = grid.spacing / 4 / radius * ((index - 0.5) / 3.5).clamp(max=1)
            squared = one.axis_ratio * circle + (1 / one.axis_ratio - one.axis_ratio) * minor**2 + (core**2 + 1e-12)
            # The series of Ciotti & Bertin (1999) for the b that puts half the light within R.
            steepness = 2 * index - 1 / 3 + 4 / (405 * index) + 46 / (25515 * index**2)
            log_peak = 2 * index * steepness.log() - (2 * index + 1).lgamma() - math.log(math.pi)
            profile = (log_peak - steepness * (squared.log() / (2 * index)).exp()).clamp(min=-50).exp()
            total = total + profile * (one.flux * (grid.spacing / radius) ** 2)
        return grid.pixelate(total)
