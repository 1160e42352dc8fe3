"""The data as a fixed number of cells: single pixels on bright arcs, and blocks of them where it is faint.

A fixed count lets a batch share one set of dense operations, whatever the size of each lens and cutout.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from detector.fit.pixels import SIDES, Pixels


class Pyramid:
    """An image in blocks of each side, and how much each block deserves a place in the fit.

    The ring of `radius` about (x, y) is preferred: where it is dark, it rules out models that light it.
    """

    def __init__(self, pixels: Pixels, x: Tensor, y: Tensor, radius: Tensor) -> None:
        denoised, significance = pixels.denoised()
        distance = ((pixels.x - x[:, None, None]) ** 2 + (pixels.y[:, None] - y[:, None, None]) ** 2).sqrt()
        priority = significance + 2.5 / (1 + (4 * distance / radius[:, None, None] - 4) ** 2)
        planes = (
            priority,
            pixels.weight,
            pixels.weight * pixels.image,
            denoised * (significance - 2).clamp(0, 1),
        )
        self.pixels, self._means = pixels, {1: torch.stack(planes)}
        for side in (2, 4):
            rows = self._means[side // 2][..., ::2, :] + self._means[side // 2][..., 1::2, :]
            self._means[side] = (rows[..., ::2] + rows[..., 1::2]) / 4
        self.nearby = functional.max_pool2d(self._means[2][0], 4, 2, 1)

    def at(self, corner: Tensor, side: int) -> Tensor:
        """[4, B, n] mean priority, weight, weighted image and brightness of blocks, by their first pixel's index."""
        width = len(self.pixels.x)
        block = corner // width // side * (width // side) + corner % width // side
        return self._means[side].flatten(2).gather(2, block.expand(4, -1, -1))


@dataclass(frozen=True)
class Cells:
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

    @classmethod
    def choose(cls, pyramid: Pyramid, counts: tuple[int, int, int]) -> Self:
        """Take the best counts[0] blocks of 4² pixels, split counts[1] of them, and counts[2] of the pieces."""
        pixels, width = pyramid.pixels, len(pyramid.pixels.x)
        block = pyramid.nearby.flatten(1).topk(counts[0]).indices
        corner = block // (width // 4) * 4 * width + block % (width // 4) * 4
        groups = []
        for side, count in zip(SIDES[:2], counts[1:], strict=True):
            corner = corner.gather(1, pyramid.at(corner, side)[0].argsort(descending=True, stable=True))
            groups.append(corner[:, count:])
            quarters = corner.new_tensor([0, 1, width, width + 1]) * (side // 2)
            corner = (corner[:, :count, None] + quarters).flatten(1)
        groups.append(corner)

        _, weight, flux, brightness = torch.cat(list(map(pyramid.at, groups, SIDES)), 2)
        corner = torch.cat(groups, 1)
        level = torch.cat([torch.full_like(group, i) for i, group in enumerate(groups)], 1)
        row, column, side_of = corner // width, corner % width, (4 >> level).float()
        root_weight = weight.sqrt() * side_of
        return cls(
            x=pixels.x[column] + (side_of - 1) / 2,
            y=pixels.y[row] + (side_of - 1) / 2,
            side=side_of,
            data=flux / weight.clamp(min=1e-20) * root_weight,
            root_weight=root_weight,
            brightness=brightness,
            blur=_blur(pixels, level, row, column).mul_(root_weight[:, None]),
        )

    def rays(self) -> tuple[Tensor, Tensor]:
        """x and y of four rays in each cell, [B, 4, P]."""
        quarter = self.side[:, None] / 4
        across, up = self.x.new_tensor([[-1, 1, -1, 1], [-1, -1, 1, 1]])[..., None]
        return self.x[:, None] + quarter * across, self.y[:, None] + quarter * up


def _blur(pixels: Pixels, level: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Look every pair of cells up in `responses`, padded so that any offset within the image is in range."""
    (height, width), half = pixels.image.shape[1:], pixels.responses.shape[-1] // 2
    table = functional.pad(pixels.responses, [width - half, width - half, height - half, height - half])
    stride, plane = 2 * width + 1, (2 * width + 1) * (2 * height + 1)
    place = row * stride + column
    image = torch.arange(len(level), device=level.device)[:, None]
    target = ((image * 9 + level * 3) * plane + height * stride + width + place).int()
    origin = (level * plane - place).int()
    pairs = target[:, None] + origin[:, :, None]
    return table.flatten().index_select(0, pairs.flatten()).view_as(pairs)
