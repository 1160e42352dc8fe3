"""The default source basis: B-splines of many sizes, each with a prior variance that is learned from its surroundings.

Lattices of quadratic B-splines double in spacing from one level to the next. Only the splines that the data can see
are kept, so the finest gather on knots and cores, and smooth light costs few. Their priors are independent, and
follow the source's brightness times a factor that the evidence sets place by place (MacKay 1992).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from detector.fit.anchor import Anchor, Matched
from detector.fit.cells import Cells
from detector.fit.inversion import Prior
from detector.fit.solution import Lensed

_ACROSS = 7
"""Splines along the side of the coarsest lattice."""
_FALL = 0.3
"""The variance of one level over that of the next coarser, before the data have spoken."""
_FLOOR, _FAINT = 0.02, 0.1
"""The least brightness that the prior assumes: of the brightest, and in units of the sky noise."""
_VISIBLE = 0.1
"""A spline is left out if its prior variance is under this share of its noise's."""


@dataclass(frozen=True)
class Multiscale:
    """For a batch of one. Level 0 is the coarsest, and "all nodes" are those of every level in turn."""

    anchor: Anchor
    corner: Tensor
    """[2] of the square that the lattices cover."""
    side: float
    factors: list[Tensor]
    """For each level, [n, n]: the prior variance over the squared brightness."""
    envelope: Tensor
    """The rough brightness at all nodes."""
    chosen: Tensor
    """[N] of all nodes."""

    @classmethod
    def laid(cls, rays: Tensor, cells: Cells, psf_area: float, most: int) -> Self:
        """Under `rays` [1, 2, R, P], with up to `most` splines. The PSF covers `psf_area` pixels."""
        anchor = Anchor.of(rays.mean(2), cells)
        lit = anchor.reference[0][:, (cells.brightness[0] > 0) | (anchor.share[0] == anchor.share.max())]
        low, high = lit.aminmax(dim=1)
        finest = 0.84 * float(cells.side.min()) / math.sqrt(rays.shape[2])
        extent = 1.3 * float((high - low).max()) + 24 * finest
        levels = min(7, max(3, math.ceil(math.log2(extent / finest / _ACROSS)) + 1))
        across = math.ceil(extent / finest / 2 ** (levels - 1))
        side = across * finest * 2 ** (levels - 1)
        factors = [rays.new_full((across << level,) * 2, _FALL ** (level + 1)) for level in range(levels)]
        return cls(anchor, (low + high - side) / 2, side, factors, rays, rays).chosen_for(rays, cells, psf_area, most)

    def chosen_for(self, rays: Tensor, cells: Cells, psf_area: float, most: int) -> Self:
        """With the splines that matter most under `rays`, which are in the basis's coordinates."""
        anchor, area = Anchor.of(rays.mean(2), cells), cells.side[0] ** 2
        weight = cells.root_weight[0] ** 2
        index, share = self._stencils(rays[0])
        sums = rays.new_zeros(2, self._count + 1)
        for total, values in zip(sums, (weight * cells.brightness[0], weight), strict=True):
            total.index_add_(0, index.flatten(), (share * values).flatten())
        light, coverage = sums[:, :-1]
        typical = float((weight / area).median())
        mean = light / (coverage + 0.05 * typical)
        spread = torch.cat([_smoothed(one).maximum(one).flatten() for one in self._levels(mean)])
        brightness = spread + _FLOOR * spread.max() + _FAINT
        # Light that is thinner than the PSF is seen over the PSF's area all the same.
        covered = coverage / (typical + 1e-12)
        visibility = self._variances(brightness) * 0.3 * coverage * covered / (covered + 1.5 * psf_area)
        order = visibility.argsort(descending=True, stable=True)[:most]
        chosen = order[: max(12, int((visibility[order] > _VISIBLE).sum()))].sort().values
        return replace(self, anchor=anchor, envelope=brightness, chosen=chosen)

    def learned(self, lensed: Lensed, posterior_variances: Tensor, patience: float) -> Self:
        """With the `factors` that the evidence prefers, by one of MacKay's updates.

        What the coarser level suggests weighs as much as `patience` well-measured splines nearby.
        """
        prior = self._variances(self.envelope)[self.chosen]
        dense = prior.new_zeros(2, self._count)
        dense[0, self.chosen] = (lensed.source[0] / self.envelope[self.chosen]) ** 2
        dense[1, self.chosen] = (1 - posterior_variances[0, : len(prior)] / prior).clamp(0, 1)
        factors: list[Tensor] = []
        for power, measured in zip(*map(self._levels, dense), strict=True):
            coarser = _doubled(factors[-1].log()).exp() if factors else torch.ones_like(power)
            expected = coarser * ((power / coarser).sum() + 2 * _FALL) / (measured.sum() + 2)
            factors.append((9 * _smoothed(power) + patience * expected) / (9 * _smoothed(measured) + patience))
        return replace(self, factors=factors)

    def under(self, rays: Tensor, cells: Cells) -> tuple["Splines", Prior]:
        matched, count = Matched.of(self.anchor, rays), len(self.chosen)
        index, share = self._stencils(matched.points[0])
        rows = torch.full((self._count + 1,), count, device=rays.device)
        rows[self.chosen] = numbers = torch.arange(count, device=rays.device)
        lensing = rays.new_zeros(count + 1, rays.shape[3]).scatter_add_(0, rows[index], share)[None, :-1]
        prior = Prior(numbers[None], self._variances(self.envelope)[None, None, self.chosen].rsqrt(), count)
        return Splines(**vars(matched), lensing=lensing, basis=self), prior

    def moved(self, placed: Matched, affine: Tensor) -> Self:
        return replace(self, anchor=self.anchor.moved(placed, affine))

    def brightness(self, source: Tensor, points: Tensor) -> Tensor:
        return self.sampled(self.picture(source)[None], points)[0]

    def picture(self, source: Tensor) -> Tensor:
        """The brightness of `source` [1, N] on a grid that is twice as fine as the finest lattice."""
        coarsest, *others = self._levels(source.new_zeros(self._count).index_put_((self.chosen,), source[0]))
        total = coarsest
        for level in others:
            total = _doubled(total, "zeros") + level
        return _doubled(total, "zeros")

    def sampled(self, planes: Tensor, points: Tensor) -> Tensor:
        """[C, ...]: `planes` [C, n, n] that cover the square, at `points` [2, ...]."""
        grid = ((points.flatten(1).mT - self.corner) * (2 / self.side) - 1)[None, None]
        return functional.grid_sample(planes[None], grid, align_corners=False).view(-1, *points.shape[1:])

    @cached_property
    def _count(self) -> int:
        return sum(level.numel() for level in self.factors)

    def _levels(self, values: Tensor) -> list[Tensor]:
        parts = values.split([level.numel() for level in self.factors])
        return [part.view_as(level) for part, level in zip(parts, self.factors, strict=True)]

    def _variances(self, brightness: Tensor) -> Tensor:
        return torch.cat([level.flatten() for level in self.factors]) * brightness**2

    def _stencils(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """For `points` [2, R, P]: the nodes at each cell and their mean values there, each [entries, P]."""
        indices, shares, first = [], [], 0
        steps = torch.arange(-1, 2, device=points.device)[:, None, None]
        for level in self.factors:
            size = len(level)
            place = (
                ((points - self.corner[:, None, None]) * (size / self.side) - 0.5).nan_to_num(-2).clamp(-2, size + 1)
            )
            node = place.round()
            gap = place - node
            weight = torch.stack([(0.5 - gap).square() / 2, 0.75 - gap.square(), (0.5 + gap).square() / 2], 1)
            node = node.long()[:, None] + steps
            weight = weight * ((node >= 0) & (node < size))
            node = node.clamp_(0, size - 1)
            indices.append(((node[1] * size + first)[:, None] + node[0]).flatten(0, 2))
            shares.append(((weight[1] / points.shape[1])[:, None] * weight[0]).flatten(0, 2))
            first += size**2
        return torch.cat(indices), torch.cat(shares)


@dataclass(frozen=True)
class Splines(Matched):
    """A `Multiscale` under one lens."""

    lensing: Tensor
    basis: Multiscale

    def gradient(self, source: Tensor) -> Tensor:
        picture = self.basis.picture(source)
        up, across = torch.gradient(picture, spacing=self.basis.side / len(picture))
        return self.matching[..., :2].mT @ self.basis.sampled(torch.stack([across, up]), self.points[0]).mean(1)


def _doubled(level: Tensor, beyond: str = "replicate") -> Tensor:
    """The coefficients of the same quadratic spline on the next finer lattice (Chaikin 1974)."""
    padded = functional.pad(level[None, None], [1] * 4, "constant" if beyond == "zeros" else beyond)
    return functional.interpolate(padded, scale_factor=2, mode="bilinear")[0, 0, 2:-2, 2:-2]


def _smoothed(level: Tensor) -> Tensor:
    """The mean of each node's 3² neighbourhood."""
    padded = functional.pad(level, [1] * 4)
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    return (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 9
