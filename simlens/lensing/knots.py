"""Compact star-forming knots in a source, which may be far smaller than the rays' spacing."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from simlens.runtime.batch import Batch

_RAY_WIDTH = 0.5
"""The σ of the Gaussian patch of the image that a ray stands for, in ray spacings."""


@dataclass(frozen=True)
class Knots(Batch):
    """Round Gaussians, [B, K]."""

    share: Tensor
    """Of the source's flux. The library galaxy has the rest."""
    radius: Tensor
    """σ in arcsec."""
    x: Tensor
    """Arcsec from the source's centre, along the image's axes."""
    y: Tensor

    def brightness(self, rays: Tensor) -> Tensor:
        """[B, rows, columns] share of the flux per arcsec², for `rays` [B, 2, rows, columns] from the source's centre.

        Each ray averages over its own patch, as the lens maps it to the source. So no knot slips between rays, and
        a knot stays as sharp as the magnification allows.
        """
        up, across = torch.gradient(rays, dim=(2, 3))
        wide, tall = (_RAY_WIDTH**2 * (up**2 + across**2)).unbind(1)
        skew = _RAY_WIDTH**2 * (up.prod(1) + across.prod(1))
        area = (_RAY_WIDTH**2 * (up[:, 0] * across[:, 1] - up[:, 1] * across[:, 0])) ** 2
        total = torch.zeros_like(skew)
        for slot in range(self.share.shape[1]):
            knot = self[:, slot, None, None]
            x, y, variance = rays[:, 0] - knot.x, rays[:, 1] - knot.y, knot.radius**2
            determinant = area + variance * (wide + tall + variance)
            distance = ((tall + variance) * x * x + (wide + variance) * y * y - 2 * skew * x * y) / determinant
            total = total + knot.share / (2 * math.pi) * determinant.rsqrt() * (-distance.clamp(0, 60) / 2).exp()
        return total
