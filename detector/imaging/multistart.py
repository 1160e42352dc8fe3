"""Global searches: many quick fits from different starts, of which the best by evidence go on to finer ones.

The evidence of a compact source has narrow valleys and many false minima, so no single start will do.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from detector.fit import macro
from detector.fit.cells import Cells, Pyramid
from detector.fit.mass import MassModel
from detector.fit.smooth import Estimate, Stage, descended
from detector.imaging.cutout import Cutout
from detector.imaging.evidence import Solution

_COARSE = Stage(cells=(144, 30, 16), source_size=10, steps=6, loosening=1)
_FINE = Stage(cells=(224, 70, 60), source_size=16, steps=7, loosening=1)
_BATCH, _SECOND_ROUND, _FINALISTS = 48, 12, 3
_OUTSIDER = 1.5
"""A fit whose misfit is this many times the winner's is no finalist."""
_LOG_MASS, _PLACES, _APART = 9.7, 16, 0.25
"""The subhalo that a search starts from, at so many bright places, so many arcsec apart."""

Moves = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From the numbers of B starts and their rays' x and y, further moves [B, K, 2, P] with unit priors."""


@dataclass(frozen=True)
class _Moved(MassModel):
    moves: Callable[[Tensor, Tensor], Tensor] | None = None

    def wave_moves(self, parameters: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return self.moves(x, y) if self.moves else super().wave_moves(parameters, x, y)


def smooth_multistart(cutout: Cutout) -> Tensor:
    """[n, 8] the best few lenses, best first."""
    return _best_starts(cutout, _starts(cutout, 32), None, 1.0)[1]


def clumpy_multistart(smooth: Solution) -> Tensor:
    """[n, 11] the best few lenses with a pseudo-Jaffe halo, for one so heavy that no smooth lens comes close."""
    cutout, step = smooth.cutout, _APART / 2 / smooth.cutout.pixel_scale
    places, shapes = _bright_places(smooth), _starts(cutout, 12)
    haloes = functional.pad(places, [1, 0], value=_LOG_MASS).repeat_interleave(len(shapes), 0)
    nudges = functional.pad(torch.eye(2, device=places.device), [1, 0]) * step

    def moves(starts_left: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Of the halo's strength, and of a shift in each direction."""

        def pull(change: Tensor | float) -> Tensor:
            return -smooth.mass.deflection("pseudo_jaffe", haloes[starts_left] + change, x[0], y[0])

        return torch.stack([pull(0.0), *((pull(nudge) - pull(-nudge)) / 2 for nudge in nudges)], 1).float()

    starts = functional.pad(functional.pad(shapes.repeat(len(places), 1), [0, 1], value=1), [0, 2])
    # With a free slope and centre as well, too many false minima would fit.
    centre = 1.0 if cutout.pixels.galaxy is None else 0.01
    winners, fitted = _best_starts(cutout, starts, moves, starts.new_tensor([1, 0.01, 1, 1, centre, centre, 1, 1]))
    strength, shift = fitted[:, macro.EXTRA].split([1, 2], 1)
    strength = strength.clamp(min=0.2)
    # A pseudo-Jaffe halo's central deflection goes as its mass to the power 2/3.
    change = torch.cat([1.5 * strength.log10(), (step * shift / strength).clamp(-2 * step, 2 * step)], 1)
    return torch.cat([fitted[:, macro.MAIN], haloes[winners] + change], 1)


def _ring(cutout: Cutout) -> Tensor:
    ring = macro.prior(cutout.pixels.pixel_scale, 0, cutout.pixels.centre)[0]
    ring[:, macro.LOG_RADIUS] = math.log(cutout.surroundings.einstein_radius)
    return ring


def _starts(cutout: Cutout, turns: int) -> Tensor:
    """[3 × turns, 8] lenses of three sizes and every shape."""
    starts = _ring(cutout).repeat(3 * turns, 1)
    for start, (size, turn) in zip(starts, itertools.product((-0.12, 0, 0.1), range(turns)), strict=True):
        shape = (0.08, 0.2)[turn % 2] * np.exp(2j * np.pi * turn / turns + 4j * size)
        start[macro.LOG_RADIUS] += size
        start[macro.ELLIPTICITY] += start.new_tensor([shape.real, shape.imag])
    return starts


def _bright_places(smooth: Solution) -> Tensor:
    cutout, places = smooth.cutout, list[tuple[float, float]]()
    light, (x, y) = smooth.arcs[0].cpu().numpy().copy(), cutout.grid
    least = 0.1 * light.max()
    while len(places) < _PLACES and (not places or light.max() > least):
        places.append((x.flat[light.argmax()], y.flat[light.argmax()]))
        light[np.hypot(x - places[-1][0], y - places[-1][1]) * cutout.pixel_scale < _APART] = -np.inf
    return smooth.parameters.new_tensor(places)


def _best_starts(cutout: Cutout, starts: Tensor, moves: Moves | None, freedom: Tensor | float) -> tuple[Tensor, Tensor]:
    """The finalists' numbers and parameters."""
    ring, estimate = _ring(cutout), Estimate.starting(starts, 0)
    starts_left = torch.arange(len(starts), device=starts.device)
    for stage, survivors in ((_COARSE, max(_SECOND_ROUND, len(starts) // 12)), (_FINE, _SECOND_ROUND)):
        results = []
        for some in torch.arange(len(starts_left), device=starts.device).split(_BATCH):
            pixels, extra = cutout.pixels[[0] * len(some)], moves and partial(moves, starts_left[some])
            mean, width = macro.prior(pixels.pixel_scale, 0, pixels.centre)
            others = [0, starts.shape[1] - macro.COUNT]
            mass = _Moved(
                functional.pad(mean, others), functional.pad(width * freedom, others, value=1), others[1], moves=extra
            )
            rings = macro.LensParameters(ring.expand(len(some), -1))
            cells = Cells.choose(Pyramid(pixels, *rings.centre.unbind(1), rings.einstein_radius), stage.cells)
            fit = descended(cells, mass, estimate[some], stage)
            results.append((fit.log_evidence(), fit.estimate))
        evidence, estimate = torch.cat([one for one, _ in results]), Estimate.join([one for _, one in results])
        usable = evidence.isfinite() & estimate.parameters.isfinite().all(1)
        ranked = evidence.where(usable, -torch.inf).sort(descending=True, stable=True)
        evidence, order = ranked.values[:survivors], ranked.indices[:survivors]
        starts_left, estimate = starts_left[order], estimate[order]
    if not evidence[0].isfinite():
        raise torch.linalg.LinAlgError("No start gave a finite evidence.")
    lenses, finalists = estimate.parameters[:, macro.MAIN] / macro.prior(cutout.pixels.pixel_scale, 0)[1], [0]
    for rival in range(1, len(lenses)):
        if evidence[rival] > _OUTSIDER * evidence[0] and (lenses[finalists] - lenses[rival]).norm(dim=1).min() > 1:
            finalists.append(rival)
    return starts_left[finalists[:_FINALISTS]], estimate.parameters[finalists[:_FINALISTS]].double()
