"""The blind smooth fit: Gauss–Newton steps on the lens, with the source solved for linearly at each."""

from dataclasses import dataclass, field
from functools import cache
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from detector.fit import macro
from detector.fit.cells import Cells, Pyramid
from detector.fit.inversion import Inversion
from detector.fit.pixels import Pixels
from detector.fit.source_grid import SourceGrid
from simlens.settings import Count, settings

_STRENGTH_PROBES = 4


@settings
class Stage:
    """One resolution of the fit."""

    cells: tuple[Annotated[int, Field(ge=1, le=256)], int, int]
    """See `Cells.choose`."""
    source_size: Annotated[int, Field(ge=4, le=64)]
    steps: Count


@settings
class Restart:
    """Another start for a fit that may be in a false minimum: factors on the guessed ellipticity and shear."""

    ellipticity: float
    shear: float


@settings
class FitSettings:
    """A trained model holds the settings of the fit that it learned from."""

    multipoles: Annotated[float, Field(ge=0, le=0.1)] = 0.0
    """The largest multipole amplitude that the smooth lens may have."""
    stages: tuple[Stage, ...] = field(
        default_factory=lambda: (
            Stage(cells=(104, 36, 24), source_size=9, steps=3),
            Stage(cells=(176, 64, 56), source_size=13, steps=2),
            Stage(cells=(240, 88, 112), source_size=20, steps=1),
        )
    )
    probes: Count = 64
    """Noise vectors that normalise the matched filter."""
    restarts: tuple[Restart, ...] = field(
        default_factory=lambda: (Restart(ellipticity=1.8, shear=1.0), Restart(ellipticity=0.2, shear=0.2))
    )


@dataclass(frozen=True)
class SmoothFit:
    """A batch of fits, linearised about the last lens tried."""

    cells: Cells
    inversion: Inversion
    parameters: Tensor
    """[B, K] the best lens: see `detector.fit.macro`."""
    step: Tensor
    """[B] the χ² that the last step gained; large where the fit has not converged."""
    strength: Tensor
    """[B] of the source's regularisation, as the evidence prefers it."""
    source_radius: Tensor
    model: Tensor
    """[B, P] in the units of `cells.data`."""
    residual: Tensor
    """[B, P + E] stacked, for the best lens."""
    gradient: Tensor
    """[B, 2, P] of the source, at each cell."""
    directions: Tensor
    """[B, K + 3, P + E] what a change of lens does that no source can undo."""
    covariance: Tensor

    def noise_residuals(self, count: int) -> Tensor:
        """[B, count, P]: the residuals that fixed draws of noise and source structure would leave."""
        draws = _normal(count, self.residual.shape[1] + self.directions.shape[1], self.residual.device)
        length = self.residual.shape[1]
        left = self.inversion.solve(draws[:, :length].expand(len(self.residual), -1, -1))[1]
        absorbed = (left @ self.directions.mT + draws[:, length:]) @ self.covariance
        return (left - absorbed @ self.directions)[..., : self.model.shape[1]]


def fit_smooth(pixels: Pixels, start: Tensor, config: FitSettings) -> SmoothFit:
    """Refine the lenses `start`, [B, 8]."""
    mean, width = macro.prior(pixels.pixel_scale, config.multipoles, pixels.centre)
    parameters = torch.cat([start, mean[:, 8:]], 1)
    strength = torch.full_like(mean[:, 0], 3.0)
    pyramid = Pyramid(pixels, start[:, 4], start[:, 5], start[:, 0].exp())
    for stage in config.stages:
        cells = Cells.choose(pyramid, stage.cells)
        for _ in range(stage.steps):
            fit = _step(cells, stage.source_size, parameters, strength, mean, width)
            parameters, strength = fit.parameters, fit.strength
    return fit


def _step(cells: Cells, size: int, parameters: Tensor, strength: Tensor, mean: Tensor, width: Tensor) -> SmoothFit:
    grid = SourceGrid.under(macro.trace(parameters, *cells.rays()), cells, size)
    inversion = Inversion(grid.basis.images(cells.blur), grid.prior(cells, strength))
    count, data = cells.data.shape[1], inversion.stacked(cells.data[:, None])
    probes = inversion.stacked(_normal(_STRENGTH_PROBES, count, data.device))
    sources, residuals = inversion.solve(torch.cat([data, probes.expand(len(data), -1, -1)], 1))
    residual = residuals[:, 0]

    # MacKay's update: the evidence peaks where the prior's χ² equals the number of well-measured modes.
    measured = (probes[:, :count] * (probes - residuals[:, 1:])[..., :count]).sum(2).mean(1).clamp(min=3)
    strength = (strength * (measured / (residual[:, count:] ** 2).sum(1)).clamp(0.25, 4)).clamp(0.1, 1000)

    # The grid follows the source, so shifting or stretching the source plane as a whole must cost nothing.
    gradient = grid.gradient(sources[:, 0])
    moves = grid.relative(macro.derivatives(parameters, width, cells.x, cells.y))
    free = torch.cat([gradient * grid.radius[:, None, None], (gradient * grid.offset).sum(1, keepdim=True)], 1)
    changes = torch.cat([(moves * gradient[:, None]).sum(2), 3 * free], 1) @ cells.blur
    directions = inversion.solve(inversion.stacked(changes))[1]

    wide = directions.double()
    curvature = wide @ wide.mT + torch.eye(wide.shape[1], device=wide.device)
    covariance = torch.linalg.inv_ex(curvature).inverse
    pull = wide @ residual.double()[..., None] - functional.pad((parameters - mean) / width, [0, 3])[..., None]
    change = covariance @ pull
    step = change[:, :-3, 0].float()
    return SmoothFit(
        cells=cells,
        inversion=inversion,
        parameters=parameters + width * step / step.abs().amax(1, keepdim=True).clamp(min=1),
        step=(change * pull).sum((1, 2)).float(),
        strength=strength,
        source_radius=grid.radius,
        model=cells.data - residual[:, :count],
        residual=residual - (change.mT.float() @ directions)[:, 0],
        gradient=gradient,
        directions=directions,
        covariance=covariance.float(),
    )


@cache
def _normal(count: int, length: int, device: torch.device) -> Tensor:
    """The same draws for every image, so that a score depends on the image alone."""
    return torch.from_numpy(np.random.default_rng(0).standard_normal((count, length), np.float32)).to(device)
