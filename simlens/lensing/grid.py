"""The pixel grid, and the one convention that ties sky positions to pixels."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

PIXELS_PER_SHARD = 2**22


def to_pixel[Coordinate: (float, np.ndarray, Tensor)](
    position: Coordinate, side: int, pixel_scale: float | Coordinate
) -> Coordinate:
    """The 0-based pixel coordinate of `position`, in arcsec from the middle of an axis of `side` pixels."""
    return position / pixel_scale + (side - 1) / 2


@dataclass(frozen=True)
class Grid:
    """An image whose pixels are each sampled by `supersampling`² rays."""

    height: int
    width: int
    pixel_scale: float
    supersampling: int

    @property
    def spacing(self) -> float:
        """Arcsec between rays."""
        return self.pixel_scale / self.supersampling

    @property
    def of_rays(self) -> "Grid":
        """The same rays, each as a pixel of its own."""
        return Grid(self.height * self.supersampling, self.width * self.supersampling, self.spacing, 1)

    @property
    def images_per_shard(self) -> int:
        """As many as are worth handling at once, without a shard ever growing large."""
        return min(256, max(1, PIXELS_PER_SHARD // (self.height * self.width)))

    def axes(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The rays' x and y in arcsec, with the device and type of `like`."""
        x, y = (
            (torch.arange(rays, dtype=like.dtype, device=like.device) - (rays - 1) / 2) * self.spacing
            for rays in (self.width * self.supersampling, self.height * self.supersampling)
        )
        return x, y

    def pixelate(self, rays: Tensor) -> Tensor:
        """Sum [..., rows, columns] of rays within each pixel."""
        step = self.supersampling
        rows = sum((rays[..., i::step, :] for i in range(1, step)), rays[..., ::step, :])
        return sum((rows[..., i::step] for i in range(1, step)), rows[..., ::step])
