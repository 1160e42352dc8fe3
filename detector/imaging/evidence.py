"""The evidence of a mass model with the source integrated out (Vegetti et al., Eqs 3–5), and its optimum."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional

from detector.fit import macro
from detector.fit.delaunay import Form, Mesh, Rays
from detector.fit.inversion import Inversion, Prior, sparse_product
from detector.fit.projection import Projection
from detector.imaging.cutout import Cutout
from detector.imaging.mass import SLOPES, MassModel
from detector.prepare.lens_light import corrections
from simlens.observing.psf import convolve

LOG_STRENGTHS = (-14.0, 14.0)
"""The range of ln λ, the source's regularisation."""
_ROUNDS, _STEPS = 5, 8
_SETTLED, _WORTH_A_ROUND = 0.3, 8.0
"""In log evidence."""
_NUDGE = 1e-4
"""For finite differences, in prior widths."""


@dataclass(frozen=True)
class SourcePlane:
    """A mesh under one lens. Other lenses' rays are shifted, stretched and sheared to match, so it suits them too."""

    cutout: Cutout
    mesh: Mesh
    form: Form
    supersampling: int
    reference: Tensor
    """[2, P] where the cells land under the mesh's own lens."""

    @classmethod
    def under(cls, cutout: Cutout, mass: MassModel, lens: Tensor, nodes: int, form: Form, supersampling: int) -> Self:
        cells, count = cutout.cells, supersampling**2
        rays = mass.landing(lens[None], *(axis.flatten() for axis in cells.rays(supersampling)))[0]
        area = cells.side**2 * (cells.root_weight > 0) + 1e-6
        areas, brightness = (values[0].repeat(count).cpu().numpy() for values in (area, cells.brightness))
        mesh = Mesh.under(rays.mT.cpu().numpy(), areas, brightness, nodes)
        return cls(cutout, mesh, form, supersampling, rays.unflatten(1, (count, -1)).mean(1))

    @cached_property
    def rays(self) -> tuple[Tensor, Tensor]:
        """x and y, [R × P]."""
        x, y = self.cutout.cells.rays(self.supersampling)
        return x.flatten(), y.flatten()

    @cached_property
    def share(self) -> Tensor:
        """[P] of the lensed light."""
        flux = (self.cutout.cells.brightness * self.cutout.cells.side**2)[0] + 1e-6
        return flux / flux.sum()

    @cached_property
    def prior(self) -> Prior:
        return self.mesh.prior(self.form, self.reference)

    @cached_property
    def log_root_determinant(self) -> float:
        """Of the prior's precision at λ = 1."""
        empty = self.reference.new_zeros(1, self.mesh.nodes, self.mesh.nodes)
        return float(self.prior.factorised(empty)[0][0].diagonal().log().sum())

    def matching(self, landing: Tensor) -> Tensor:
        """[..., 2, 3]: the affine maps that take the cells' `landing` [..., 2, P] closest to `reference`."""
        affine = functional.pad(landing, [0, 0, 0, 1], value=1)
        weighted = affine * self.share
        return torch.linalg.solve(weighted @ affine.mT, weighted @ self.reference.mT).mT


def _mapped(matching: Tensor, points: Tensor) -> Tensor:
    return matching[..., :2] @ points + matching[..., 2:]


@dataclass(frozen=True)
class Solution:
    """One mass model at one point, on one source plane, with one regularisation."""

    plane: SourcePlane
    mass: MassModel
    parameters: Tensor
    log_strength: float
    shifts: Tensor | None = None
    """[2, P] further moves of each cell's rays: the potential corrections."""

    @property
    def cutout(self) -> Cutout:
        return self.plane.cutout

    @property
    def lens(self) -> macro.LensParameters:
        return macro.LensParameters(self.parameters)

    @property
    def offset(self) -> Tensor:
        return (self.parameters - self.mass.mean) / self.mass.width

    @property
    def misfit(self) -> float:
        """χ² per cell."""
        return float(self.projection.residual.square().sum() / len(self.plane.share))

    @property
    def prior_chi_squared(self) -> float:
        """χ² of the smooth lens under its prior, multipoles apart."""
        return float(self.offset[macro.MAIN].square().sum())

    @property
    def slope_at_limit(self) -> bool:
        return not SLOPES[0] + 0.02 < self.lens.slope < SLOPES[1] - 0.02

    @cached_property
    def log_evidence(self) -> float:
        """Given the lens and λ. The noise's normalisation, which no model changes, is left out."""
        return self._evidence(self.log_strength, *self._factorised)

    @property
    def log_posterior(self) -> float:
        return self.log_evidence - float(self.offset.square().sum()) / 2

    def log_evidence_at(self, log_strength: float) -> float:
        return self._evidence(log_strength, *self._prior(log_strength).factorised(self._gram[None]))

    def _evidence(self, log_strength: float, factor: Tensor, failed: Tensor) -> float:
        pull = factor.new_tensor(self._lensing @ self.cutout.overlaps[1].cpu().numpy())
        half = torch.linalg.solve_triangular(factor[0], pull[:, None], upper=False)
        misfit = self.cutout.cells.data.square().sum() - half.square().sum()
        occam = self.plane.log_root_determinant + self.plane.mesh.nodes * log_strength / 2
        value = occam - float(factor[0].diagonal().log().sum() + misfit / 2)
        return value if math.isfinite(value) and not failed else -math.inf

    def regularised(self, span: float = 3.0) -> Self:
        """With the λ that the evidence prefers, within `span` of the present ln λ."""
        bounds = np.clip(self.log_strength + np.array([-span, span]), *LOG_STRENGTHS)
        best = minimize_scalar(
            lambda value: min(-self.log_evidence_at(value), 1e30), bounds=bounds, options={"xatol": 0.15}
        )
        return replace(self, log_strength=float(best.x))

    def optimised(self) -> Self:
        """Quasi-Newton steps on the lens, from the Gauss–Newton curvature, with λ refitted before and after."""
        best = self.regularised()
        for _ in range(_ROUNDS):
            start, best = best, best._climbed()
            if best.log_posterior - start.log_posterior < _WORTH_A_ROUND:
                break
        return best.regularised(1.5)

    def _climbed(self) -> Self:
        best, inverse = self, self.projection.covariance[0, : len(self.parameters), : len(self.parameters)]
        for _ in range(_STEPS):
            step = inverse @ best.uphill
            if step @ best.uphill < _SETTLED:
                break
            step = step / step.abs().max().clamp(min=1)
            trials = (best.moved(share * step - self._bend(best, share * step)) for share in (1, 0.3, 0.08, 0.02))
            trial = next((one for one in trials if one.log_posterior > best.log_posterior), None)
            if trial is None:
                break
            step, change, best = trial.offset - best.offset, best.uphill - trial.uphill, trial
            if (along := step @ change) > 0:
                turn = torch.eye(len(step), device=step.device) - step.outer(change) / along
                inverse = turn @ inverse @ turn.mT + step.outer(step) / along
        return best

    def _bend(self, start: Self, step: Tensor) -> Tensor:
        """What keeps a `step` in the curved valley of good lenses, judged by this solution's linear model."""
        landing, moves = start._linearised
        drift = start._on_mesh((start.parameters + start.mass.width * step)[None])[0] - landing
        change = ((drift - torch.tensordot(step, moves, 1)) * self._gradient).sum(0) @ self.cutout.cells.blur[0]
        linear = self.projection
        bend = linear.covariance[0] @ (linear.directions[0, :, : len(change)] @ change)
        return bend * (step.norm() / (bend.norm() + 1e-12) / 2).clamp(max=1)

    @cached_property
    def uphill(self) -> Tensor:
        """The gradient of `log_posterior`, per prior width."""
        factor, (overlaps, pull) = self._factorised[0][0], self.cutout.overlaps
        source = torch.cholesky_solve(pull.new_tensor(self._lensing @ pull.cpu().numpy())[:, None], factor)[:, 0]
        slope = source.outer(pull - source @ self._half_gram) - torch.cholesky_inverse(factor) @ self._half_gram
        pulls = overlaps.new_tensor(self._rays.pull(slope.cpu().numpy()))
        return (self._linearised[1] * pulls.mT).sum((1, 2)) - self.offset

    def with_multipoles(self, largest: float) -> Self:
        """The same lens, now free to have multipoles up to `largest`."""
        mass, parameters = self.mass.with_multipoles(largest, self.parameters)
        return replace(self, mass=mass, parameters=parameters)

    def moved(self, step: Tensor) -> Self:
        """By `step` prior widths."""
        return replace(self, parameters=self.mass.confined(self.parameters + self.mass.width * step))

    @cached_property
    def inversion(self) -> Inversion:
        images = sparse_product(self._lensing, self.cutout.light)
        return Inversion(images[None], self._prior(self.log_strength), self._gram[None])

    @cached_property
    def source(self) -> np.ndarray:
        """[nodes] surface brightness."""
        return self._amplitudes[: self.plane.mesh.nodes].cpu().numpy()

    @cached_property
    def projection(self) -> Projection:
        """The fit, linear in the source and in the mass model's parameters."""
        return Projection.of(self.inversion, self.cutout.cells.data, self.lens_responses, self.offset[None])

    @property
    def lens_responses(self) -> Tensor:
        """[1, K, P] of the data, per prior width of each parameter."""
        return (self._linearised[1] * self._gradient).sum(1) @ self.cutout.cells.blur

    def responses(self, moves: Tensor) -> Tensor:
        """[1, K, P]: the change of the data when the cells' rays move by each of `moves` [K, 2, P]."""
        seen = macro.relative(moves[None], self.plane.reference[None], self.plane.share[None])
        return (seen * (self._landing[1][:, :2].mT @ self._gradient)).sum(2) @ self.cutout.cells.blur

    def brightness(self, landing: Tensor) -> np.ndarray:
        """[n] of the source, at this lens's own source-plane positions [2, n]."""
        points = _mapped(self._landing[1], landing).mT[:, None].cpu().numpy()
        return self.plane.mesh.locate(points).lensing() @ self.source

    @cached_property
    def arcs(self) -> Tensor:
        """[1, H, W]: the model in the units of `cutout.pixels`, with nothing beyond the fitted cells."""
        cells, shape = self.cutout.cells, self.cutout.pixels.shape
        light = cells.x.new_tensor(self._lensing.T[: cells.x.shape[1], : self.plane.mesh.nodes] @ self.source)
        x, y = (cells.x.new_tensor(axis) for axis in self.cutout.grid)
        columns, rows = (
            (axis[:, None] - centres).abs() < cells.side / 2 for axis, centres in ((x[0], cells.x), (y[:, 0], cells.y))
        )
        return convolve(((rows * light) @ columns.double().mT).view(1, *shape), self.cutout.pixels.psf.double())

    @property
    def galaxy_change(self) -> Tensor:
        """[1, H, W]: what this fit adds to the subtracted lens galaxy."""
        pixels = self.cutout.pixels
        if pixels.galaxy is None:
            return torch.zeros_like(self.arcs)
        x, y = (
            (pixels.image.new_tensor(axis).view(1, -1) - centre) * self.cutout.pixel_scale
            for axis, centre in zip(self.cutout.grid, pixels.centre[0], strict=True)
        )
        shapes = corrections(pixels.galaxy[:, : pixels.shape[0], : pixels.shape[1]].flatten(1), x, y)
        return (self._amplitudes[self.plane.mesh.nodes :] @ shapes.double()).view_as(self.arcs)

    @cached_property
    def _amplitudes(self) -> Tensor:
        return self.inversion.solve(self.cutout.cells.data[None])[0][0, 0]

    def _prior(self, log_strength: float) -> Prior:
        return self.plane.prior.scaled(math.exp(log_strength)).extended(self.cutout.cells.galaxy_errors.shape[1])

    def _on_mesh(self, parameters: Tensor) -> Tensor:
        """[B, 2, P] where the cells' centres land for `parameters` [B, K]."""
        landing = self.mass.landing(parameters, self.cutout.cells.x[0], self.cutout.cells.y[0])
        landing = landing if self.shifts is None else landing + self.shifts
        return _mapped(self.plane.matching(landing), landing)

    @cached_property
    def _linearised(self) -> tuple[Tensor, Tensor]:
        """`_on_mesh`, and how it moves per prior width of each parameter, [K, 2, P]."""
        landing = self._on_mesh(self.parameters + functional.pad((self.mass.width * _NUDGE).diag(), [0, 0, 1, 0]))
        return landing[0], (landing[1:] - landing[0]) / _NUDGE

    @cached_property
    def _landing(self) -> tuple[Tensor, Tensor]:
        """[2, R, P] where the rays land, and the map from there to the mesh."""
        landing = self.mass.landing(self.parameters[None], *self.plane.rays)[0].view(2, -1, len(self.plane.share))
        landing = landing if self.shifts is None else landing + self.shifts[:, None]
        return landing, self.plane.matching(landing.mean(1))

    @cached_property
    def _rays(self) -> Rays:
        landing, matching = self._landing
        on_mesh = _mapped(matching, landing.flatten(1)).view_as(landing)
        return self.plane.mesh.locate(on_mesh.permute(2, 1, 0).cpu().numpy())

    @cached_property
    def _lensing(self) -> sparse.csr_array:
        """[nodes + V, P + V]: from the source and the galaxy's errors to the rows of `cutout.light`."""
        errors = sparse.eye_array(self.cutout.cells.galaxy_errors.shape[1], format="csr")
        return sparse.block_diag([self._rays.lensing().T, errors], "csr")

    @cached_property
    def _half_gram(self) -> Tensor:
        return sparse_product(self._lensing, self.cutout.overlaps[0])

    @cached_property
    def _gram(self) -> Tensor:
        return sparse_product(self._lensing, self._half_gram.mT.contiguous())

    @cached_property
    def _factorised(self) -> tuple[Tensor, Tensor]:
        return self._prior(self.log_strength).factorised(self._gram[None])

    @cached_property
    def _gradient(self) -> Tensor:
        """[2, P] of the source at each cell, on the mesh. It is smoothed, or its noise would pass for signal."""
        nodes, count = self.plane.mesh.nodes, len(self.plane.share)
        return self.parameters.new_tensor(self._lensing.T[:count, :nodes] @ self.plane.mesh.gradient(self.source)).mT
