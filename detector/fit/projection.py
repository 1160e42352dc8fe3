"""What is left of the data once the source and a small change of the lens have explained what they can."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from detector.fit.inversion import Inversion, SideBySide


@dataclass(frozen=True)
class Projection:
    """A Gauss–Newton step in K directions, each in units of its prior's width."""

    inversion: Inversion | SideBySide
    directions: Tensor
    """[B, K, P + E] what each does that no source can undo."""
    curvature: Tensor
    """[B, K, K] of χ²/2, in float64 as are its inverse and its downhill slope."""
    covariance: Tensor
    pull: Tensor
    change: Tensor
    """[B, K] the step."""
    residual: Tensor
    """[B, P + E] stacked, after it."""

    @classmethod
    def of(cls, inversion: Inversion | SideBySide, data: Tensor, responses: Tensor, offset: Tensor) -> Self:
        """For `data` [B, P], its `responses` [B, K, P] to each direction, and the `offset` from the prior's mean."""
        left = inversion.solve(torch.cat([data[:, None], responses], 1))[1]
        wide = left.double()
        products = wide[:, 1:] @ wide.mT
        curvature = products[..., 1:] + torch.eye(responses.shape[1], device=data.device)
        covariance, pull = torch.linalg.inv_ex(curvature).inverse, products[..., :1] - offset[..., None]
        change = (covariance @ pull).to(data.dtype)
        residual = left[:, 0] - (change.mT @ left[:, 1:])[:, 0]
        return cls(inversion, left[:, 1:], curvature, covariance, pull[..., 0], change[..., 0], residual)

    def damped(self, damping: Tensor, count: int) -> Callable[[Tensor], Tensor]:
        """From a pull [B, K] to the step, when the curvature of the first `count` directions gains `damping` [B]."""
        curvature = self.curvature.clone()
        curvature.diagonal(dim1=1, dim2=2)[:, :count] += damping[:, None]
        inverse = torch.linalg.inv_ex(curvature).inverse
        return lambda pull: (inverse @ pull.double()[..., None])[..., 0].to(self.change.dtype)

    def distance(self, count: int) -> Tensor:
        """[B] the squared length, in posterior σ, of the step in the first `count` directions."""
        step = self.change[:, :count].double()
        return (step * torch.linalg.solve_ex(self.covariance[:, :count, :count], step).result).sum(1).float()

    def noise_residuals(self, count: int) -> Tensor:
        """[B, count, P]: the residuals that fixed draws of noise and source structure would leave."""
        assert isinstance(self.inversion, Inversion)
        (batch, directions, length), cells = self.directions.shape, self.inversion.cells
        draws = fixed_normal(count, length + directions, self.residual.device).expand(batch, -1, -1)
        left = self.inversion.solve(draws[..., :cells], draws[..., cells:length])[1]
        absorbed = (left @ self.directions.mT + draws[..., length:]).double() @ self.covariance
        return left[..., :cells] - absorbed.float() @ self.directions[..., :cells]

    def test(self, templates: Tensor) -> tuple[Tensor, Tensor]:
        """For `templates` [B, T, P]: the significance of each in the residual, and that which it would have itself."""
        left = self.inversion.solve(templates)[1].double()
        overlap = left @ self.directions.double().mT
        norm = (left.square().sum(2) - (overlap @ self.covariance * overlap).sum(2)).clamp(min=1e-12).sqrt()
        return ((left @ self.residual.double()[..., None])[..., 0] / norm).float(), norm.float()


@cache
def fixed_normal(count: int, length: int, device: torch.device) -> Tensor:
    """The same draws for every image, so that a score depends on the image alone."""
    return torch.from_numpy(np.random.default_rng(0).standard_normal((count, length), np.float32)).to(device)
