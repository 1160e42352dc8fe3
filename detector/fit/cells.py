"""The data as a fixed number of cells: single pixels on bright arcs, and blocks of them where it is faint.

A fixed count lets a batch share one set of dense operations, whatever the size of each lens and cutout.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from detector.prepare.lens_light import corrections
from detector.prepare.pixels import SIDES, Pixels
from simlens.runtime.batch import Batch
from simlens.runtime.constants import constant

_FARTHEST = 2.4
"""Einstein radii. Light beyond this belongs to a neighbour."""


class Pyramid:
    """An image in blocks of each side, and how much each block deserves a place in the fit.

    The ring of `radius` about (x, y) is preferred: where it is dark, it rules out models that light it.
    """

    def __init__(self, pixels: Pixels, x: Tensor, y: Tensor, radius: Tensor, farthest: float = _FARTHEST) -> None:
        planes = [pixels.weight, pixels.weight * pixels.image]
        if pixels.galaxy is not None:
            planes.append(pixels.weight * pixels.galaxy)
        pixel_means = torch.stack(planes)
        pair_means = _halved(pixel_means)
        across, up = pixels.x[::2] + 0.5, pixels.y[::2] + 0.5
        brightness, significance = _denoised(4 * pair_means[:2], across, up)
        distance = ((across - x[:, None, None]) ** 2 + (up[:, None] - y[:, None, None]) ** 2).sqrt() / radius[
            :, None, None
        ]
        priority = significance * (4 * (farthest - distance)).clamp(0, 1) + 2.5 / (1 + (4 * distance - 4) ** 2)
        merits = torch.stack([priority, brightness * (significance - 2).clamp(0, 1)])
        self.pixels, self.nearby = pixels, functional.max_pool2d(priority, 4, 2, 1)
        self._means, self._merits = (
            {1: pixel_means, 2: pair_means, 4: _halved(pair_means)},
            {2: merits, 4: _halved(merits)},
        )

    def also_for(self, other: "Pyramid") -> None:
        """Give each block at least the priority that it has in an `other` image of the same size."""
        self.nearby = self.nearby.maximum(other.nearby)
        for side, merits in self._merits.items():
            merits[0] = merits[0].maximum(other._merits[side][0])

    def means(self, corner: Tensor, side: int) -> Tensor:
        """[2 or 3, B, n] weight, weighted image and weighted galaxy of blocks, by their first pixel's index."""
        return self._at(self._means[side], corner, side)

    def merits(self, corner: Tensor, side: int) -> Tensor:
        """[2, B, n] priority and denoised brightness, which a single pixel takes from its block."""
        return self._at(self._merits[max(side, 2)], corner, max(side, 2))

    def _at(self, planes: Tensor, corner: Tensor, side: int) -> Tensor:
        width = self.pixels.image.shape[2]
        block = corner // width // side * (width // side) + corner % width // side
        return planes.flatten(2).gather(2, block.expand(len(planes), -1, -1))


def _halved(planes: Tensor) -> Tensor:
    rows = planes[..., ::2, :] + planes[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]) / 4


def _denoised(sums: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """From weight and weighted image [2, B, h, w]: each place smoothed just enough to be seen, and the S/N of that."""
    widths = constant((0.5, 1.4, 3.0), x)[:, None, None]
    across, up = (((axis - axis[:, None]) / widths).square().clamp(max=40).mul(-0.5).exp() for axis in (x, y))
    total, flux = up @ sums[:, :, None] @ across
    total = total + 1e-3
    # A Gaussian kernel's squares add up to half its sum, unless it covers just one block.
    means, ratios = flux / total, flux * (total * constant((1, 0.5, 0.5), x)[:, None, None]).rsqrt()
    brightness, wide = means[:, 2], ratios[:, 2]
    for scale in (1, 0):
        brightness = brightness.lerp(means[:, scale], (ratios[:, scale] / 2 - 2).clamp(0, 1))
    # Wide smoothing spreads bright arcs, so it only speaks for faint places.
    significance = torch.maximum(ratios[:, :2].amax(1), wide.clamp(max=5) + wide.clamp(min=1).log() / 4)
    return brightness.clamp(min=0), significance


@dataclass(frozen=True)
class Cells(Batch):
    """P cells per image. Fields are [B, P] unless stated."""

    x: Tensor
    y: Tensor
    side: Tensor
    data: Tensor
    """Mean brightness over its noise."""
    root_weight: Tensor
    brightness: Tensor
    """Denoised, and zero where that is not significant."""
    blur: Tensor
    """[B, P, P]: row q is what a unit brightness in cell q adds to `data`."""
    galaxy_errors: Tensor
    """[B, V, P] what 1σ errors of the subtracted lens galaxy add to `data`. Without one, V is 0."""

    @classmethod
    def choose(cls, pyramid: Pyramid, counts: tuple[int, int, int]) -> Self:
        """Take the best counts[0] blocks of 4² pixels, split counts[1] of them, and counts[2] of the pieces."""
        pixels, width = pyramid.pixels, pyramid.pixels.image.shape[2]
        # Neighbouring blocks tie, and only a stable sort orders them alike on every device.
        block = pyramid.nearby.flatten(1).argsort(descending=True, stable=True)[:, : counts[0]]
        corner = block // (width // 4) * 4 * width + block % (width // 4) * 4
        groups = []
        for side, count in zip(SIDES[:2], counts[1:], strict=True):
            corner = corner.gather(1, pyramid.merits(corner, side)[0].argsort(descending=True, stable=True))
            groups.append(corner[:, count:])
            quarters = constant((0, 1, width, width + 1), corner) * (side // 2)
            corner = (corner[:, :count, None] + quarters).flatten(1)
        groups.append(corner)

        weight, flux, *galaxy = torch.cat(list(map(pyramid.means, groups, SIDES)), 2)
        brightness = torch.cat(list(map(pyramid.merits, groups, SIDES)), 2)[1]
        corner = torch.cat(groups, 1)
        level = torch.cat([torch.full_like(group, i) for i, group in enumerate(groups)], 1)
        row, column, side_of = corner // width, corner % width, (4 >> level).float()
        root_weight = weight.sqrt() * side_of
        x, y = pixels.x[column] + (side_of - 1) / 2, pixels.y[row] + (side_of - 1) / 2
        galaxy_errors = x.new_zeros(len(x), 0, x.shape[1])
        if galaxy:
            offsets = (torch.stack([x, y]) - pixels.centre.mT[..., None]) * pixels.pixel_scale[:, None]
            galaxy_errors = corrections(galaxy[0] / weight.clamp(min=1e-20), *offsets) * root_weight[:, None]
        return cls(
            x=x,
            y=y,
            side=side_of,
            data=flux / weight.clamp(min=1e-20) * root_weight,
            root_weight=root_weight,
            brightness=brightness,
            blur=_blur(pixels, level, row, column).mul_(root_weight[:, None]),
            galaxy_errors=galaxy_errors,
        )

    def rays(self, supersampling: int = 2) -> tuple[Tensor, Tensor]:
        """x and y of the rays in each cell, [B, supersampling², P]."""
        steps = (torch.arange(supersampling, device=self.x.device, dtype=self.x.dtype) + 0.5) / supersampling - 0.5
        up, across = torch.cartesian_prod(steps, steps).mT[..., None]
        return self.x[:, None] + self.side[:, None] * across, self.y[:, None] + self.side[:, None] * up


def _blur(pixels: Pixels, level: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Look every pair of cells up in `responses`. Pairs beyond its edge land in a margin of zeros."""
    half, width = pixels.responses.shape[-1] // 2, pixels.image.shape[2]
    table = functional.pad(pixels.responses.flatten(1, 2).movedim(1, 3), [0, 0, 0, width, 1, 1])
    stride, size = table.shape[2], table[0].numel()
    place = (row * stride + column) * 9
    target, origin = (place + ((half + 1) * stride + half) * 9 + level * 3).int(), (level - place).int()
    pairs = (target[:, None] + origin[:, :, None]).clamp_(0, size - 1)
    pairs += size * torch.arange(len(level), device=level.device, dtype=pairs.dtype)[:, None, None]
    return table.flatten().index_select(0, pairs.flatten()).view_as(pairs)
