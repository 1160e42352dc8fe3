"""The quick fit of many images or starts at once: a fixed number of steps, on a coarse grid for the source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from detector.fit import macro
from detector.fit.cells import Cells, Pyramid
from detector.fit.mass import MassModel
from detector.fit.projection import fixed_normal
from detector.fit.solution import AFFINE, Layer, Lensed, Solution
from detector.fit.source_grid import GridBasis
from detector.prepare.pixels import Pixels
from simlens.runtime.batch import Batch
from simlens.runtime.settings import Count, settings

_STRENGTH_PROBES = 3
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
    """See `Solution.loosening`."""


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

    solution: Solution
    """At that lens."""
    estimate: Estimate
    """After the last step."""

    @property
    def parameters(self) -> Tensor:
        return self.estimate.parameters

    @property
    def lens(self) -> macro.LensParameters:
        return self.estimate.lens

    @property
    def lensed(self) -> Lensed:
        return self.solution.lensed[0]

    @property
    def residual(self) -> Tensor:
        """[B, P] in σ."""
        return self.solution.loose.residual[:, : self.solution.data.shape[1]]

    def log_evidence(self) -> Tensor:
        """[B] after the step, up to a constant that depends on the cells alone."""
        tight = self.solution.tight
        offset = functional.pad(self.solution.offset, [0, AFFINE]) + tight.change
        return self.lensed.inversion.log_occam_factor() - (tight.residual.square().sum(1) + offset.square().sum(1)) / 2


def fit_smooth(
    pixels: Pixels, start: Estimate, stages: Sequence[Stage], multipoles: float, ring: Tensor | None = None
) -> SmoothFit:
    """Refine `start`, allowing multipoles of up to `multipoles`. The cells follow the lenses `ring`, or `start`."""
    mass = MassModel(*macro.prior(pixels.pixel_scale, multipoles, pixels.centre), waves=6 if multipoles else 0)
    followed, estimate = start.lens if ring is None else macro.LensParameters(ring), start
    x, y = followed.centre.unbind(1)
    pyramid = Pyramid(pixels, x, y, followed.einstein_radius)
    for stage in stages:
        fit = descended(Cells.choose(pyramid, stage.cells), mass, estimate, stage)
        estimate = fit.estimate
    return fit


def descended(cells: Cells, mass: MassModel, estimate: Estimate, stage: Stage) -> SmoothFit:
    """After the steps of `stage`. None is checked, so that a whole batch takes them together."""
    waves, (batch, count) = mass.wave_moves(estimate.parameters, cells.x, cells.y), cells.data.shape
    probes = fixed_normal(_STRENGTH_PROBES, count, cells.data.device)
    for _ in range(stage.steps):
        layer = Layer(cells, waves, GridBasis(stage.source_size, estimate.strength))
        solution = Solution((layer,), mass, estimate.parameters, stage.loosening)
        lensed = solution.lensed[0]
        # MacKay's update: the evidence peaks where the prior's χ² equals the number of well-measured modes.
        left = lensed.inversion.solve(probes.expand(batch, -1, -1))[1][..., :count]
        measured = (probes * (probes - left)).sum(2).mean(1).clamp(min=3)
        strength = estimate.strength * (measured / lensed.solved[1][:, count:].square().sum(1)).clamp(0.1, 4)
        # Damped by the misfit, so that a crude model of a bright lens does not drag it along a degeneracy.
        stepped = solution.stepped(_DAMPING * (solution.chi_squared - count).clamp(min=0))
        estimate = Estimate(stepped.parameters, strength.clamp(0.2, 3000))
    return SmoothFit(solution, estimate)
