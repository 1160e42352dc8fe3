"""The source basis: a grid of quadratic B-splines that follows the source, packed towards its brightest point."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from detector.fit.cells import Cells
from detector.fit.inversion import Prior

_CORE, _EDGE = 0.6, 5.0
"""Node spacing is even within `_CORE`, and the grid ends at `_EDGE`, both in the source's own rms sizes."""
_FLOOR = 0.12


@dataclass(frozen=True)
class SourceGrid:
    """size² nodes inside a border that is held at zero."""

    size: int
    lensing: Tensor
    """[B, nodes, P] the brightness that each node gives each cell."""
    whiten: Tensor
    """[B, 2, 2] from source-plane offsets to the grid's axes."""
    offset: Tensor
    """[B, 2, P] of each cell from the source's centre."""
    share: Tensor
    """[B, P] of the lensed light in each cell."""
    radius: Tensor
    """[B] rms size of the source, in pixels."""

    @classmethod
    def under(cls, rays: Tensor, cells: Cells, size: int) -> Self:
        """The grid under `rays` [B, 2, 4, P], placed by the moments of the light that they carry."""
        position = rays.mean(2)
        flux = cells.brightness * cells.side**2 + 1e-6
        peaked = flux * (cells.brightness + 1e-6) ** 2
        centre = (position * (peaked / peaked.sum(1, keepdim=True))[:, None]).sum(2, keepdim=True)
        offset = position - centre
        share = flux / flux.sum(1, keepdim=True)
        moments = (offset * share[:, None]) @ offset.mT
        xx, xy, yy = moments[:, 0, 0] + 0.05, moments[:, 0, 1], moments[:, 1, 1] + 0.05
        # The inverse of the symmetric square root of the moments.
        area = (xx * yy - xy**2).clamp(min=1e-4).sqrt()
        whiten = torch.stack([yy + area, -xy, -xy, xx + area], 1) / (area * (xx + yy + 2 * area).sqrt())[:, None]
        whiten = whiten.view(-1, 2, 2) / _CORE

        scaled = (whiten @ (rays - centre[..., None]).flatten(2)).view_as(rays)
        coordinate = (scaled.abs() + (1 + scaled**2).sqrt()).log().copysign(scaled) * _stretch(size) + (size - 1) / 2
        coordinate = coordinate.clamp(-1.5, size + 0.5)
        node = coordinate.round()[:, :, None] + torch.arange(-1, 2, device=rays.device)[:, None, None]
        gap = (coordinate[:, :, None] - node).abs()
        weight = ((1.5 - gap).square() / 4 - 0.75 * (0.5 - gap).relu().square()) * ((node >= 0) & (node < size))
        node = node.long().clamp_(0, size - 1)
        index, weight = node[:, 1, :, None] * size + node[:, 0, None], weight[:, 1, :, None] * weight[:, 0, None]
        lensing = rays.new_zeros(len(rays), size**2, rays.shape[3])
        return cls(
            size, lensing.scatter_add_(1, index.flatten(1, 3), weight.flatten(1, 3)), whiten, offset, share, area.sqrt()
        )

    def gradient(self, source: Tensor) -> Tensor:
        """[B, 2, P] source-plane gradient of `source` [B, nodes], averaged over each cell's rays.

        It is taken between the nodes and then interpolated, so that the grid can follow any shift exactly.
        """
        values, slope = source.unflatten(1, (self.size, self.size)), _slope(self.size, source.device)
        return self.whiten @ torch.stack([values @ slope.mT, slope @ values], 1).flatten(2) @ self.lensing

    def prior(self, cells: Cells, strength: Tensor) -> Prior:
        """Third differences along each axis, in proportion to the local brightness, divided by sqrt(`strength`) [B]."""
        area = cells.side**2
        planes = torch.stack([cells.brightness * area, area], 1) @ self.lensing.mT
        smoothing = _smoothing(self.size, planes.device)
        light, coverage = (smoothing @ planes.unflatten(2, (self.size, self.size)) @ smoothing).flatten(2).unbind(1)
        envelope = light / (coverage + 1e-6)
        envelope = envelope + _FLOOR * envelope.amax(1, keepdim=True) + 0.1
        index, stencil = _differences(self.size, planes.device)
        scale = (strength.sqrt()[:, None] * (self.size / 20) ** 2 / envelope).repeat(1, 2)
        return Prior(index, stencil * scale[:, None], self.size**2)


@dataclass(frozen=True)
class GridBasis:
    """A `SourceGrid` that is laid afresh under every lens."""

    size: int
    strength: Tensor

    def under(self, rays: Tensor, cells: Cells) -> tuple[SourceGrid, Prior]:
        grid = SourceGrid.under(rays, cells, self.size)
        return grid, grid.prior(cells, self.strength)

    def moved(self, placed: object, affine: Tensor) -> Self:
        return self


def _stretch(size: int) -> float:
    return (size + 1) / 2 / math.asinh(_EDGE / _CORE)


@cache
def _slope(size: int, device: torch.device) -> Tensor:
    """Fourth-order differences along an axis, per unit of the whitened offset."""
    node = torch.arange(size, device=device)
    gap = node - node[:, None]
    stencil = gap.sign() * ((gap.abs() == 1) * 2 / 3 - (gap.abs() == 2) / 12)
    return stencil * _stretch(size) / ((node[:, None] - (size - 1) / 2) / _stretch(size)).cosh()


@cache
def _smoothing(size: int, device: torch.device) -> Tensor:
    node = torch.arange(size, device=device)
    return torch.exp(-0.5 * ((node - node[:, None]) / 0.8) ** 2).clamp(min=1e-8)


@cache
def _differences(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Nodes and coefficients of the third differences along x and then y, each [4, 2 size²]."""
    nodes = functional.pad(torch.arange(size**2, device=device).view(size, size), [2, 1, 2, 1], value=-1)
    along_x = torch.stack([nodes[2:-1, i : i + size].flatten() for i in range(4)])
    along_y = torch.stack([nodes[i : i + size, 2:-1].flatten() for i in range(4)])
    index = torch.cat([along_x, along_y], 1)
    return index.clamp(min=0), torch.tensor([[-1.0], [3.0], [-3.0], [1.0]], device=device) * (index >= 0)
