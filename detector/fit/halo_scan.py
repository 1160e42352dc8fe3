"""The linear response to a small halo at many places, with the sources and the mass model marginalised."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from detector.fit.mass import PLACE, STRENGTH
from detector.fit.model import Model
from simlens.profiles.haloes import NFW

Deflection = Callable[[Tensor, Tensor, Tensor], Tensor]
"""See `Clump.deflection`."""
_CHUNK = 256
_SCALE, _RING, _SPACING = 0.1, 0.4, 0.125
"""Of the null test, in Einstein radii: the NFW scale radius, how far from the ring it looks, and how closely."""


def scanned(model: Model, deflection: Deflection, clumps: Tensor) -> tuple[Tensor, Tensor]:
    """For each of `clumps` [T, 3]: its significance in the residual, and that which it would have if it were there."""
    solution, parts = model.solution, []
    for some in clumps.split(_CHUNK):
        moves = [-deflection(some, layer.cells.x, layer.cells.y)[None] for layer in solution.layers]
        parts.append(torch.cat(solution.loose.test(solution.effects(moves))))
    found, expected = torch.cat(parts, 1)
    return found, expected


def ring_halo(radius: float) -> Deflection:
    """Of the null test's NFW halo, in a lens of this Einstein `radius`. Its strength is M_max / (π Σ_crit θ_E²)."""

    def deflection(haloes: Tensor, x: Tensor, y: Tensor) -> Tensor:
        offset = torch.stack([x, y], 1) - haloes[:, PLACE, None]
        squared = offset.square().sum(1, keepdim=True) + 1e-4
        mass = haloes[:, STRENGTH, None, None] * NFW().projected_mass(squared.sqrt() / (_SCALE * radius))
        return offset * (radius**2 * mass / squared)

    return deflection


def null_test(model: Model) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Places x + iy near the ring, and `scanned` for a `ring_halo` of unit strength at each."""
    axis = np.arange(-1.5, 1.51, _SPACING)
    places = axis + 1j * axis[:, None]
    places = model.centre + model.radius * places[abs(abs(places) - 1) < _RING]
    haloes = model.parameters.new_tensor(np.column_stack([np.ones(len(places)), places.real, places.imag]))
    found, expected = scanned(model, ring_halo(model.radius), haloes)
    return places, found.cpu().numpy(), expected.cpu().numpy()
