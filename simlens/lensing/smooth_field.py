"""Evaluating a lens's smooth field on few points, and interpolating it to every ray.

A power law varies on the scale of the distance from its centre. So it is sampled on a tensor grid that is
even in asinh of each offset, with a twentieth as many points as there are rays, and two matrix products do the rest.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from simlens.lensing.grid import Grid

_POINTS = 8
"""Of the Lagrange interpolation."""
_CORE = 4
"""Ray spacings from the centre within which the nodes are evenly spaced."""


def interpolated(
    field: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    grid: Grid,
    offset: float,
    axis_ratio: float,
) -> Tensor:
    """[B, C, rows, columns] from `field`, which maps positions [B, 1, n] and [B, n, 1] to [B, C, n, n].

    The field may be singular at (x, y), each [B], which lie within `offset` of the middle of the image. Its
    angular structure is that of a lens no flatter than `axis_ratio`.
    """
    step = 0.2 * min(1, 2 * axis_ratio)
    reach = max(grid.height, grid.width) * grid.pixel_scale / 2 + offset
    half = math.ceil(math.asinh(reach / (_CORE * grid.spacing)) / step) + _POINTS // 2
    (nodes_x, across), (nodes_y, up) = (
        _along(axis, centre[:, None], grid.spacing, step, half)
        for axis, centre in zip(grid.axes(x), (x, y), strict=True)
    )
    values = field(nodes_x[:, None], nodes_y[..., None])
    return ((up[:, None] @ values).flatten(1, 2) @ across.mT).unflatten(1, (values.shape[1], -1))


def _along(axis: Tensor, centre: Tensor, spacing: float, step: float, half: int) -> tuple[Tensor, Tensor]:
    """Nodes [B, n] along one axis, and the matrices [B, rays, n] that interpolate from them to its rays."""
    core, count = _CORE * spacing, torch.arange(max(2 * half, len(axis)), device=axis.device)
    nodes = centre + core * torch.sinh(step * (count[: 2 * half] - half + 0.5))
    place = torch.asinh((axis - centre) / core) / step + half - 0.5
    below = place.floor()
    weights = torch.linalg.vander(place - below - 0.5, N=_POINTS) @ _lagrange(axis.device)
    index = below.long()[..., None] + count[:_POINTS] + (1 - _POINTS // 2)
    matrix = place.new_zeros(*place.shape, 2 * half).scatter_(2, index, weights)

    # No polynomial follows the singularity, so the rays nearest to it are nodes themselves.
    nearest = ((centre - axis[0]) / spacing).ceil() + count[: 2 * _CORE] - _CORE
    own = count[: len(axis), None] == nearest[:, None]
    return torch.cat([nodes, axis[0] + nearest * spacing], 1), torch.cat([matrix * ~own.any(2, keepdim=True), own], 2)


@cache
def _lagrange(device: torch.device) -> Tensor:
    vandermonde = np.vander(np.arange(_POINTS) - (_POINTS - 1) / 2, increasing=True)
    return torch.tensor(np.linalg.inv(vandermonde), dtype=torch.float32, device=device)
