"""The mass of a small galaxy beside the lens. It belongs to the smooth lens, and is not one of the subhaloes."""

from dataclasses import dataclass

from torch import Tensor

from simlens.profiles.power_law import CORE_SQUARED
from simlens.runtime.batch import Batch


@dataclass(frozen=True)
class Satellite(Batch):
    """A truncated isothermal sphere, κ = b/2 · [1/r − 1/sqrt(r² + t²)]. Fields are [B], in arcsec."""

    einstein_radius: Tensor
    """b, which is 0 for a lens without a satellite."""
    truncation_radius: Tensor
    x: Tensor
    y: Tensor

    def deflection(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """At rays that broadcast to [B, rows, columns]."""
        each = self[:, None, None]
        x, y, cut = x - each.x, y - each.y, each.truncation_radius
        squared = x * x + y * y + CORE_SQUARED
        ratio = each.einstein_radius * (squared.rsqrt() - 1 / (cut + (squared + cut**2).sqrt()))
        return ratio * x, ratio * y
