"""A mass model at one point, with the source solved for: its evidence, its linear model, and the step from there.

This is the one optimiser. Everything is batched, over images or over starts.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional

from detector.fit import macro
from detector.fit.cells import Cells
from detector.fit.inversion import Inversion, Prior, SideBySide, node_images
from detector.fit.mass import MassModel
from detector.fit.projection import Projection

AFFINE = 6
"""Each band's source may shift and stretch as a whole."""
_SETTLED, _TRIALS = 0.25, 3
"""Gain in log posterior, and how often a step is retried."""


class Placed(Protocol):
    """A source basis under the rays of a batch of lenses. See `SourceGrid`."""

    @property
    def lensing(self) -> Tensor: ...
    @property
    def offset(self) -> Tensor: ...
    @property
    def share(self) -> Tensor: ...
    @property
    def radius(self) -> Tensor: ...
    def gradient(self, source: Tensor) -> Tensor: ...


class Basis(Protocol):
    """A way to describe a source."""

    def under(self, rays: Tensor, cells: Cells) -> tuple[Placed, Prior]:
        """For each cell's `rays` [B, 2, R, P]."""

    def moved(self, placed: Any, affine: Tensor) -> Self:
        """After the rays that `under` has `placed` changed by `affine` [B, 3, 2] times `affine_shapes`."""


def affine_shapes(offset: Tensor, radius: Tensor) -> Tensor:
    """[B, 3, P]: a loose prior's width of stretching a placed source along x and y, and of shifting it."""
    return 3 * torch.cat([offset, radius[:, None, None].expand(-1, 1, offset.shape[2])], 1)


@dataclass(frozen=True)
class Layer:
    """The data of one band, and how its source is described."""

    cells: Cells
    waves: Tensor
    """See `MassModel.wave_moves`."""
    basis: Basis
    supersampling: int = 2
    shifts: Tensor | float = 0.0
    """[B, 2, P] further moves of the rays, which no parameter changes."""


def traced(
    cells: Cells,
    waves: Tensor,
    mass: MassModel,
    parameters: Tensor,
    band: int,
    supersampling: int,
    shifts: Tensor | float = 0.0,
) -> Tensor:
    """[B, 2, R, P] where the rays of each cell land."""
    moves = (parameters[:, macro.COUNT : macro.COUNT + mass.waves, None, None] * waves).sum(1) + shifts
    return mass.landing(parameters, *cells.rays(supersampling), band) + moves[:, :, None]


@dataclass(frozen=True)
class Lensed:
    """One layer under a batch of lenses."""

    cells: Cells
    placed: Placed
    prior: Prior
    inversion: Inversion
    """Its unknowns are the source's nodes, and then the errors of the foreground."""

    @classmethod
    def of(cls, layer: Layer, mass: MassModel, parameters: Tensor, band: int) -> Self:
        cells = layer.cells
        rays = traced(cells, layer.waves, mass, parameters, band, layer.supersampling, layer.shifts)
        (placed, prior), extra = layer.basis.under(rays, cells), cells.galaxy_errors.shape[1]
        images = node_images(placed.lensing, cells.blur)
        images = torch.cat([images, cells.galaxy_errors], 1) if extra else images
        return cls(cells, placed, prior, Inversion(images, prior.extended(extra)))

    @cached_property
    def solved(self) -> tuple[Tensor, Tensor]:
        """The unknowns [B, N], and the stacked residual."""
        amplitudes, residual = self.inversion.solve(self.cells.data[:, None])
        return amplitudes[:, 0], residual[:, 0]

    @property
    def source(self) -> Tensor:
        return self.solved[0][:, : self.prior.nodes]

    @cached_property
    def model(self) -> Tensor:
        """[B, P] lensed light, in the units of `cells.data`."""
        return (self.source[:, None] @ self.inversion.images[:, : self.prior.nodes])[:, 0]

    @cached_property
    def gradient(self) -> Tensor:
        """[B, 2, P] of the source, at each cell."""
        return self.placed.gradient(self.source)

    def changes(self, moves: Tensor) -> Tensor:
        """[B, K, P] of the brightness, when rays make `moves` [B, K, 2, P] and the source follows as a whole."""
        return (macro.relative(moves, self.placed.offset, self.placed.share) * self.gradient[:, None]).sum(2)


@dataclass(frozen=True)
class Solution:
    """Nothing is computed until it is asked for."""

    layers: tuple[Layer, ...]
    mass: MassModel
    parameters: Tensor
    """[B, K]."""
    loosening: float = 1.0
    """The factor on the precision of the source's prior when the lens is judged.

    No galaxy is a draw from the prior. At full strength the prior favours any lens that smooths the galaxy's core,
    which looks like a subhalo. Loosened, it leaves only the disagreement between the lensed images.
    """

    @property
    def lens(self) -> macro.LensParameters:
        return macro.LensParameters(self.parameters)

    @cached_property
    def lensed(self) -> list[Lensed]:
        return [Lensed.of(layer, self.mass, self.parameters, band) for band, layer in enumerate(self.layers)]

    @cached_property
    def data(self) -> Tensor:
        return torch.cat([layer.cells.data for layer in self.layers], 1)

    @property
    def offset(self) -> Tensor:
        """[B, K] from the prior's mean, in its widths."""
        return (self.parameters - self.mass.mean) / self.mass.width

    @cached_property
    def chi_squared(self) -> Tensor:
        """[B] of the data and the sources' priors."""
        return torch.stack([one.solved[1].square().sum(1, dtype=torch.float64) for one in self.lensed]).sum(0)

    @cached_property
    def log_peak(self) -> Tensor:
        """[B] the posterior density with the best source, which is what the steps raise."""
        return self._where_solved(-(self.chi_squared + self.offset.square().sum(1)) / 2)

    @cached_property
    def log_posterior(self) -> Tensor:
        """[B] the same with the source integrated out. The noise's normalisation is left out."""
        return self._where_solved(self.log_peak + sum(one.inversion.log_occam_factor() for one in self.lensed))

    @property
    def log_evidence(self) -> Tensor:
        """[B] with the mass model integrated out too, in Laplace's approximation."""
        count = self.parameters.shape[1]
        return self._where_solved(self.log_posterior - self.tight.curvature[:, :count, :count].logdet() / 2)

    def _where_solved(self, values: Tensor) -> Tensor:
        failed = SideBySide([one.inversion for one in self.lensed]).failed
        return values.where(values.isfinite() & ~failed, -torch.inf)

    @cached_property
    def _linearised(self) -> list[tuple[Tensor, Tensor]]:
        return [
            self.mass.linearised(self.parameters, layer.cells.x, layer.cells.y, layer.waves, band)
            for band, layer in enumerate(self.layers)
        ]

    @cached_property
    def responses(self) -> Tensor:
        """[B, K + AFFINE × bands, P] of the data, per prior width of each parameter and of moving each source."""
        parts, count = [], self.parameters.shape[1]
        for band, (one, (_, moves)) in enumerate(zip(self.lensed, self._linearised, strict=True)):
            affine = (affine_shapes(one.placed.offset, one.placed.radius)[:, :, None] * one.gradient[:, None]).flatten(
                1, 2
            )
            blurred = torch.cat([one.changes(moves) * self.mass.width[..., None], affine], 1) @ one.cells.blur
            gaps = [0, 0, AFFINE * band, AFFINE * (len(self.layers) - band - 1)]
            parts.append(torch.cat([blurred[:, :count], functional.pad(blurred[:, count:], gaps)], 1))
        return torch.cat(parts, 2)

    def effects(self, moves: list[Tensor]) -> Tensor:
        """[B, V, P] of the data, when each band's rays make `moves` [B, V, 2, its cells]."""
        return torch.cat([one.changes(some) @ one.cells.blur for one, some in zip(self.lensed, moves, strict=True)], 2)

    @cached_property
    def tight(self) -> Projection:
        """The fit, linear in the sources and in the mass model."""
        return self._projection([one.inversion for one in self.lensed])

    @cached_property
    def loose(self) -> Projection:
        """The same with `loosening`."""
        if self.loosening == 1:
            return self.tight
        priors = (one.prior.scaled(self.loosening).extended(one.cells.galaxy_errors.shape[1]) for one in self.lensed)
        return self._projection([one.inversion.under(prior) for one, prior in zip(self.lensed, priors, strict=True)])

    def _projection(self, inversions: list[Inversion]) -> Projection:
        offset = functional.pad(self.offset, [0, AFFINE * len(self.layers)])
        return Projection.of(
            inversions[0] if len(inversions) == 1 else SideBySide(inversions), self.data, self.responses, offset
        )

    def stepped(self, damping: Tensor) -> Self:
        """After a Gauss–Newton step, for which the curvature of the mass model's parameters gains `damping` [B]."""
        count, width, loose = self.parameters.shape[1], self.mass.width, self.loose
        change_for = loose.damped(damping, count)
        change = _limited(change_for(loose.pull), count)
        step = width * change[:, :count]

        # The valley of good lenses is curved, and a compact source leaves it at once. So the step bends to follow it.
        drifts, without_waves = [], step.clone()
        without_waves[:, macro.COUNT : macro.COUNT + self.mass.waves] = 0
        for band, (layer, (landing, moves)) in enumerate(zip(self.layers, self._linearised, strict=True)):
            rays = layer.cells.x[:, None], layer.cells.y[:, None]
            arrival = self.mass.landing(self.parameters + step, *rays, band, macro.FEW_TERMS)[:, :, 0]
            drifts.append((arrival - landing - (without_waves[..., None, None] * moves).sum(1))[:, None])
        bend = change_for((self.effects(drifts) @ loose.directions[..., : self.data.shape[1]].mT)[:, 0])
        change = change - _limited(bend, count)
        affines = change[:, count:].unflatten(1, (-1, 3, 2)).unbind(1)
        layers = (
            replace(layer, basis=layer.basis.moved(one.placed, affine))
            for layer, one, affine in zip(self.layers, self.lensed, affines, strict=True)
        )
        return replace(
            self, layers=tuple(layers), parameters=self.mass.confined(self.parameters + width * change[:, :count])
        )

    def optimised(self, steps: int = 8) -> Self:
        """For a batch of one, after up to `steps` steps. Each is damped until it does better (Levenberg–Marquardt)."""
        best, damping = self, 0.0
        for _ in range(steps):
            if not best.loose.distance(self.parameters.shape[1]) / 2 > _SETTLED:
                break
            for _ in range(_TRIALS):
                trial = best.stepped(self.parameters.new_full((1,), damping))
                if gained := (gain := float(trial.log_peak - best.log_peak)) > 0:
                    break
                damping = max(10.0, 12 * damping)
            if not gained:
                break
            best, damping = trial, damping / 4
            if gain < _SETTLED:
                break
        return best


def _limited(change: Tensor, count: int) -> Tensor:
    """None of the first `count` moves by more than its prior's width."""
    return change / change[:, :count].abs().amax(1, keepdim=True).clamp(min=1)
