"""Free-form corrections to the potential (Vegetti et al., §4.2), as a grid of Gaussian blobs of convergence."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from detector.fit.mass import PLACE
from detector.fit.model import Model
from detector.fit.projection import Projection
from detector.fit.solution import AFFINE, Solution
from detector.imaging.search import Comparison

LEVELS = (0.01, 0.03, 0.1)
"""The regularisations: prior rms of each blob's central convergence."""
_SPACING, _BEYOND, _APERTURE = 0.15, 0.2, 0.1
"""Arcsec: between blobs, beyond the searched region, and the Gaussian radius within which a clump is weighed."""
_WIDTH, _STEPS = 0.6, 3


@dataclass(frozen=True)
class Clump:
    """What the corrections show at a candidate, for each of `LEVELS`."""

    significance: np.ndarray
    mass_ratio: np.ndarray
    """The correction's mass there, over that which the fitted subhalo would cause."""
    distance: np.ndarray
    """Arcsec from the most significant clump anywhere to the subhalo, or to where that would put one."""


@dataclass(frozen=True)
class Corrections:
    """About one smooth model."""

    smooth: Model
    centres: Tensor
    """[n, 2]."""
    width: float

    @classmethod
    def over(cls, smooth: Model, searched: np.ndarray) -> Self:
        view, scale = smooth.views[0], smooth.pixel_scale
        step, covered = max(1, round(_SPACING / scale)), ndimage.distance_transform_edt(~searched) * scale <= _BEYOND
        centres = view.grid[::step, ::step][covered[::step, ::step]]
        return cls(smooth, view.tensor(np.column_stack([centres.real, centres.imag])), _WIDTH * step)

    def convergence(self) -> np.ndarray:
        """[H, W] at the middle level, after Gauss–Newton steps on source, lens and corrections together."""
        best, level, amplitudes = self.smooth.solution, LEVELS[1], self.centres.new_zeros(len(self.centres))
        for _ in range(_STEPS):
            change = self._joint(best, amplitudes, level).change
            lens, blobs = change[:, : best.parameters.shape[1]], change[0, -len(amplitudes) :]
            for share in (1, 0.3):
                moved = amplitudes + share * blobs
                layer = replace(best.layers[0], shifts=torch.tensordot(level * moved, self._moves, 1))
                trial = replace(best, layers=(layer,), parameters=best.parameters + share * lens * best.mass.width)
                if trial.log_peak - moved.square().sum() / 2 > best.log_peak - amplitudes.square().sum() / 2:
                    best, amplitudes = trial, moved
                    break
        view = self.smooth.views[0]
        across, up = (
            (-((view.tensor(axis)[:, None] - centres) ** 2) / (2 * self.width**2)).exp()
            for axis, centres in zip((view.grid[0].real, view.grid[:, 0].imag), self.centres.mT, strict=True)
        )
        return ((up * level * amplitudes) @ across.mT).cpu().numpy()

    def clump(self, candidate: Comparison) -> Clump:
        """From one linear step, about a smooth model that holds the candidate as `shifts`. Those count too."""
        smooth = self.smooth.solution
        (layer,), count = smooth.layers, smooth.responses.shape[1]
        joint = self._joint(smooth, self.centres.new_zeros(len(self.centres)), 1.0)
        moves = -candidate.kind.deflection(candidate.halo[None], layer.cells.x, layer.cells.y)
        signal = joint.directions[0, :, : smooth.data.shape[1]].double() @ smooth.effects([moves[None]])[0, 0].double()
        pulls = torch.stack([joint.pull[0] + signal, signal], 1)
        places = torch.cat([candidate.halo[None, PLACE], self.centres])
        gaps = torch.cdist(places, self.centres).double() * self.smooth.pixel_scale
        apertures = functional.pad((-((gaps / _APERTURE) ** 2) / 2).exp(), [count, 0])
        is_blob = functional.pad(torch.ones_like(gaps[0]), [count, 0]).diag()
        rows = []
        for level in LEVELS:
            filters = torch.linalg.solve(joint.curvature[0] + (level**-2 - 1) * is_blob, apertures.mT).mT
            noise = (filters @ (joint.curvature[0] - is_blob) * filters).sum(1).sqrt()
            found, expected = (filters @ pulls).mT / noise
            distance = gaps[[0, 1 + int(expected[1:].argmax())], found[1:].argmax()].min()
            rows.append([found[0].item(), (found[0] / expected[0]).item(), distance.item()])
        return Clump(*np.array(rows).T)

    @cached_property
    def _moves(self) -> Tensor:
        """[n, 2, P] of the rays, for a unit central convergence in each blob."""
        cells = self.smooth.solution.layers[0].cells
        offset = torch.cat([cells.x, cells.y]) - self.centres[..., None]
        squared = offset.square().sum(1, keepdim=True) / (2 * self.width**2) + 1e-9
        return offset * (-squared).expm1() / squared

    def _joint(self, solution: Solution, amplitudes: Tensor, level: float) -> Projection:
        responses = torch.cat([solution.responses, solution.effects([level * self._moves[None]])], 1)
        offset = torch.cat([functional.pad(solution.offset, [0, AFFINE]), amplitudes[None]], 1)
        return Projection.of(solution.tight.inversion, solution.data, responses, offset)
