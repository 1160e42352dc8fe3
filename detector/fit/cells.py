"""The data as a fixed number of cells: single pixels on bright arcs, and blocks of them where it is faint.

A fixed count lets a batch share one set of dense operations, whatever the size of each lens and cutout.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from detector.fit.pixels import SIDES, Pixels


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
    def choose(cls, pixels: Pixels, counts: tuple[int, int, int], x: Tensor, y: Tensor, radius: Tensor) -> Self:
        """Take the best counts[0] blocks of 4² pixels, split counts[1] of them, and counts[2] of the pieces.

        The ring of `radius` about (x, y) is preferred: where it is dark, it rules out models that light it.
        """
        distance = torch.hypot(pixels.x - x[:, None, None], pixels.y[:, None] - y[:, None, None])
        denoised, significance = pixels.denoised
        priority = significance + 2.5 / (1 + (4 * distance / radius[:, None, None] - 4) ** 2)

        width = pixels.image.shape[2]
        block = functional.max_pool2d(functional.max_pool2d(priority, 2), 4, 2, 1).flatten(1).topk(counts[0]).indices
        corner = block // (width // 4) * 4 * width + block % (width // 4) * 4
        groups = []
        for side, count in zip(SIDES[:2], counts[1:], strict=True):
            order = _at(functional.max_pool2d(priority, side), corner, side).argsort(descending=True, stable=True)
            corner = corner.gather(1, order)
            groups.append(corner[:, count:])
            quarters = corner.new_tensor([0, 1, width, width + 1]) * (side // 2)
            corner = (corner[:, :count, None] + quarters).flatten(1)
        groups.append(corner)

        planes = torch.stack(
            [pixels.weight, pixels.weight * pixels.image, denoised * (significance - 2).clamp(0, 1)], 1
        )
        weight, flux, brightness = torch.cat(
            [
                torch.stack([_at(plane, group, side) for plane in functional.avg_pool2d(planes, side).unbind(1)])
                for group, side in zip(groups, SIDES, strict=True)
            ],
            2,
        )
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


def _at(pooled: Tensor, corner: Tensor, side: int) -> Tensor:
    """Values of an image pooled by `side`, at flat full-resolution indices."""
    width = pooled.shape[2] * side
    return pooled.flatten(1).gather(1, corner // width // side * pooled.shape[2] + corner % width // side)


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
