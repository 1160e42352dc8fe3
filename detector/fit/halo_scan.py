"""The linear response to a small halo at many places, with the sources and the mass model marginalised."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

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


def null_test(model: Model) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Places x + iy near the ring, and `scanned` for an NFW halo at each, of M_max = π Σ_crit θ_E²."""
    axis, radius = np.arange(-1.5, 1.51, _SPACING), model.radius
    places = axis + 1j * axis[:, None]
    places = model.centre + radius * places[abs(abs(places) - 1) < _RING]

    def deflection(haloes: Tensor, x: Tensor, y: Tensor) -> Tensor:
        offset = torch.stack([x, y], 1) - haloes[..., None]
        squared = offset.square().sum(1, keepdim=True) + 1e-4
        return offset * (radius**2 * NFW().projected_mass(squared.sqrt() / (_SCALE * radius)) / squared)

    found, expected = scanned(
        model, deflection, model.parameters.new_tensor(np.column_stack([places.real, places.imag]))
    )
    return places, found.cpu().numpy(), expected.cpu().numpy()
