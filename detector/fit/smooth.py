"""The blind smooth fit: Gauss–Newton steps on the lens, with the source solved for linearly at each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from detector.fit import macro
from detector.fit.cells import Cells, Pyramid
from detector.fit.inversion import Inversion, node_images
from detector.fit.projection import Projection, fixed_normal
from detector.fit.source_grid import SourceGrid
from detector.prepare.pixels import Pixels
from simlens.runtime.batch import Batch
from simlens.runtime.settings import Count, settings

_STRENGTH_PROBES = 3
_AFFINE = 6
_DAMPING = 0.15
"""Of a step, per unit of χ² beyond the noise's."""


@settings
class Stage:
    """One resolution of the fit."""

    cells: tuple[Annotated[int, Field(ge=1, le=256)], int, int]
    """See `Cells.choose`."""
    source_size: Annotated[int, Field(ge=4, le=64)]
    steps: Count
    loosening: Annotated[float, Field(gt=0, le=1)]
    """The factor on the source's regularisation when the lens is judged.

    No galaxy is a draw from the prior. At full strength the prior favours any lens that smooths the galaxy's core,
    which looks like a subhalo. Loosened, it leaves only the disagreement between the lensed images.
    """


@dataclass(frozen=True)
class Estimate(Batch):
    """Where a fit stands."""

    parameters: Tensor
    """[B, K] the lens: see `detector.fit.macro`."""
    strength: Tensor
    """[B] of the source's regularisation, as the evidence prefers it on a grid of 20² nodes."""

    @property
    def lens(self) -> macro.LensParameters:
        return macro.LensParameters(self.parameters)

    @classmethod
    def starting(cls, guess: Tensor, multipoles: float) -> Self:
        """From lenses [B, 8] without multipoles."""
        return cls(functional.pad(guess, [0, 6 if multipoles else 0]), torch.full_like(guess[:, 0], 20.0))


@dataclass(frozen=True)
class SmoothFit:
    """A batch of fits, linearised about the last lens tried."""

    cells: Cells
    grid: SourceGrid
    estimate: Estimate
    """After the last step."""
    inversion: Inversion
    """With the regularisation that the evidence prefers."""
    loose: Projection
    """With the loosened one."""
    model: Tensor
    """[B, P] lensed light, in the units of `cells.data`."""
    gradient: Tensor
    """[B, 2, P] of the source, at each cell."""
    responses: Tensor
    """[B, K + 6, P] of the data to the lens's parameters, and to moving or stretching the source as a whole."""
    offset: Tensor
    """[B, K + 6] of the last lens tried from the prior's mean."""

    @property
    def parameters(self) -> Tensor:
        return self.estimate.parameters

    @property
    def lens(self) -> macro.LensParameters:
        return self.estimate.lens

    @property
    def residual(self) -> Tensor:
        """[B, P] in σ."""
        return self.loose.residual[:, : self.model.shape[1]]

    def tight(self) -> Projection:
        """The counterpart of `loose` under `inversion`."""
        return Projection.of(self.inversion, self.cells.data, self.responses, self.offset)

    def log_evidence(self) -> Tensor:
        """[B] up to a constant that depends on the cells alone."""
        tight = self.tight()
        misfit = tight.residual.square().sum(1) + (self.offset + tight.change).square().sum(1)
        return self.inversion.log_occam_factor() - misfit / 2


def fit_smooth(
    pixels: Pixels,
    start: Estimate,
    stages: Sequence[Stage],
    multipoles: float,
    ring: Tensor | None = None,
    moves: Callable[[Tensor, Tensor], Tensor] | None = None,
    freedom: Tensor | float = 1.0,
) -> SmoothFit:
    """Refine `start`, allowing multipoles of up to `multipoles`. The cells follow the lenses `ring`, or `start`.

    In place of multipoles, `moves` may give how rays [B, P] move per unit of K other parameters, [B, K, 2, P].
    `freedom` is a factor on the widths of the smooth lens's prior.
    """
    mean, width = macro.prior(pixels.pixel_scale, multipoles, pixels.centre)
    others = [0, start.parameters.shape[1] - mean.shape[1]]
    mean, width = functional.pad(mean, others), functional.pad(width * freedom, others, value=1)
    followed, estimate = start.lens if ring is None else macro.LensParameters(ring), start
    x, y = followed.centre.unbind(1)
    pyramid = Pyramid(pixels, x, y, followed.einstein_radius)
    for stage in stages:
        cells = Cells.choose(pyramid, stage.cells)
        waves = moves(cells.x, cells.y) if moves else macro.multipole_moves(estimate.parameters, cells.x, cells.y)
        for _ in range(stage.steps):
            fit = _step(cells, stage, estimate, waves, mean, width)
            estimate = fit.estimate
    return fit


def _step(cells: Cells, stage: Stage, estimate: Estimate, waves: Tensor, mean: Tensor, width: Tensor) -> SmoothFit:
    parameters, (batch, count) = estimate.parameters, cells.data.shape
    rays = macro.trace(parameters, *cells.rays()) + (parameters[:, macro.EXTRA, None, None] * waves).sum(1)[:, :, None]
    grid = SourceGrid.under(rays, cells, stage.source_size)
    prior, extra = grid.prior(cells, estimate.strength), cells.galaxy_errors.shape[1]
    images = node_images(grid.lensing, cells.blur)
    inversion = Inversion(torch.cat([images, cells.galaxy_errors], 1) if extra else images, prior.extended(extra))
    probes = fixed_normal(_STRENGTH_PROBES, count, rays.device)
    sources, residuals = inversion.solve(torch.cat([cells.data[:, None], probes.expand(batch, -1, -1)], 1))
    source = sources[:, 0, : prior.nodes]

    # MacKay's update: the evidence peaks where the prior's χ² equals the number of well-measured modes.
    measured = (probes * (probes - residuals[:, 1:, :count])).sum(2).mean(1).clamp(min=3)
    strength = estimate.strength * (measured / residuals[:, 0, count:].square().sum(1)).clamp(0.1, 4)

    # The grid follows the source, so shifting or stretching the source plane as a whole must cost nothing.
    gradient = grid.gradient(source)
    landing, slopes = macro.linearised(parameters, cells.x, cells.y)
    moves = macro.relative(torch.cat([slopes, waves], 1), grid.offset, grid.share) * width[..., None, None]
    affine = torch.cat([grid.offset, grid.radius[:, None, None].expand(-1, 1, count)], 1)
    changes = torch.cat(
        [(moves * gradient[:, None]).sum(2), 3 * (affine[:, :, None] * gradient[:, None]).flatten(1, 2)], 1
    )
    responses, offset = changes @ cells.blur, functional.pad((parameters - mean) / width, [0, _AFFINE])

    judge = inversion if stage.loosening == 1 else inversion.under(prior.scaled(stage.loosening).extended(extra))
    loose = Projection.of(judge, cells.data, responses, offset)
    # Damped by the misfit, so that a crude model of a bright lens does not drag it along a degeneracy.
    excess = (residuals[:, 0].square().sum(1) - count).clamp(min=0)
    change_for = loose.damped(_DAMPING * excess, parameters.shape[1])
    step = width * _limited(change_for(loose.pull))

    # The valley of good lenses is curved, and a compact source leaves it at once. So the step bends to follow it.
    arrival = macro.trace(parameters + step, cells.x[:, None], cells.y[:, None], macro.FEW_TERMS)[:, :, 0]
    drift = arrival - landing - (step[:, macro.MAIN, None, None] * slopes).sum(1)
    drift = macro.relative(drift[:, None], grid.offset, grid.share)
    bend = change_for(((drift * gradient[:, None]).sum(2) @ cells.blur @ loose.directions[..., :count].mT)[:, 0])
    parameters = parameters + step - width * _limited(bend)
    estimate = Estimate(parameters, strength.clamp(0.2, 3000))
    return SmoothFit(
        cells, grid, estimate, inversion, loose, (source[:, None] @ images)[:, 0], gradient, responses, offset
    )


def _limited(step: Tensor) -> Tensor:
    """No parameter moves by more than its prior's width."""
    return step / step.abs().amax(1, keepdim=True).clamp(min=1)
