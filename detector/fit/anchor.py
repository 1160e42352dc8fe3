"""What ties a fixed source basis to a moving lens."""

from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional

from detector.fit.cells import Cells
from detector.fit.inversion import Prior
from detector.fit.solution import Lensed, Placed, affine_shapes


@dataclass(frozen=True)
class Anchor:
    """Where the cells landed when the basis was laid out.

    Any other lens's rays are shifted, stretched and sheared to match, so that the basis suits it too. Magnification
    then neither helps nor harms a lens, and the evidence is a smooth function of it.
    """

    reference: Tensor
    """[1, 2, P] in the basis's coordinates."""
    share: Tensor
    """[1, P] of the lensed light."""

    @classmethod
    def of(cls, landing: Tensor, cells: Cells) -> Self:
        flux = cells.brightness * cells.side**2
        flux = flux + 1e-3 * flux.mean() + 1e-6
        return cls(landing, flux / flux.sum())

    def matching(self, landing: Tensor) -> Tensor:
        """[1, 2, 3]: the affine map that takes the cells' `landing` closest to `reference`."""
        affine = functional.pad(landing.double(), [0, 0, 0, 1], value=1)
        weighted = affine * self.share[:, None]
        return torch.linalg.solve_ex(weighted @ affine.mT, weighted @ self.reference.double().mT).result.mT.float()

    def moved(self, placed: "Matched", affine: Tensor) -> Self:
        change = affine.mT @ affine_shapes(placed.offset, placed.radius)
        return replace(self, reference=self.reference + placed.matching[..., :2] @ change)


@dataclass(frozen=True)
class Matched:
    """The part of `Placed` that all anchored bases share."""

    matching: Tensor
    points: Tensor
    """[1, 2, R, P] the rays, in the basis's coordinates."""
    offset: Tensor
    share: Tensor
    radius: Tensor

    @classmethod
    def of(cls, anchor: Anchor, rays: Tensor) -> "Matched":
        landing, share = rays.mean(2), anchor.share
        matching, offset = anchor.matching(landing), landing - landing @ share[..., None]
        radius = ((offset.square().sum(1) * share).sum(1) / 2 + 0.05).sqrt()
        return cls(matching, mapped(matching, rays.flatten(2)).view_as(rays), offset, share, radius)


class Adaptive(Protocol):
    """An anchored `Basis` that learns its prior from the data. It serves a batch of one."""

    def under(self, rays: Tensor, cells: Cells) -> tuple[Placed, Prior]: ...

    def moved(self, placed: Matched, affine: Tensor) -> Self: ...

    def chosen_for(self, rays: Tensor, cells: Cells, psf_area: float, most: int) -> Self:
        """With up to `most` nodes for `rays`, in the basis's coordinates. The PSF covers `psf_area` pixels."""

    def learned(self, lensed: Lensed, posterior_variances: Tensor, patience: float) -> Self:
        """With a prior nearer to the one that the evidence prefers."""

    def brightness(self, source: Tensor, points: Tensor) -> Tensor:
        """[n] of `source` [1, N], at `points` [2, n] of the basis."""


def mapped(matching: Tensor, points: Tensor) -> Tensor:
    """[..., 2, n] under the affine maps [..., 2, 3]."""
    return matching[..., :2] @ points + matching[..., 2:]
