"""The smooth lens as a vector of parameters with a Gaussian prior.

The vector is ln θ_E, slope, two components of ellipticity (1 − q)/(1 + q), the centre, two of shear, and
optionally a cosine and a sine amplitude for each multipole. Lengths are in pixels.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from simlens.lensing.ray_tracing import smooth_deflection
from simlens.lensing.scene import Lens
from simlens.profiles import multipoles
from simlens.runtime.constants import constant

FEW_TERMS = 5
"""Of the power law's series: enough for differences between lenses."""
_STEPS = (0.003, 0.003, 0.001, 0.001, 0.03, 0.03, 0.001, 0.001)
"""For finite differences."""
LOG_RADIUS, SLOPE, ELLIPTICITY, CENTRE, SHEAR = 0, 1, slice(2, 4), slice(4, 6), slice(6, 8)
COUNT = 8
MAIN, EXTRA = slice(COUNT), slice(COUNT, None)
"""The power law with its shear, and whatever follows them."""


@dataclass(frozen=True)
class LensParameters:
    """Vectors [..., K], read by name."""

    vector: Tensor

    @property
    def einstein_radius(self) -> Tensor:
        return self.vector[..., LOG_RADIUS].exp()

    @property
    def slope(self) -> Tensor:
        return self.vector[..., SLOPE]

    @property
    def centre(self) -> Tensor:
        """[..., 2] x and y."""
        return self.vector[..., CENTRE]


def prior(pixel_scale: Tensor, largest_multipole: float, centre: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """Mean and standard deviation of the parameters, each [B, K]."""
    extra = 2 * len(multipoles.ORDERS) if largest_multipole else 0
    means = math.log(1.1), 2, 0, 0, 0, 0, 0, 0, *[0] * extra
    widths = 0.3, 0.15, 0.13, 0.13, 0.15, 0.15, 0.045, 0.045, *[largest_multipole / 2] * extra
    mean, width = (constant(row, pixel_scale).repeat(len(pixel_scale), 1) for row in (means, widths))
    mean[:, LOG_RADIUS] -= pixel_scale.log()
    mean[:, CENTRE] += centre
    width[:, CENTRE] /= pixel_scale[:, None]
    return mean, width


def as_lens(parameters: Tensor) -> Lens:
    """The lenses that [B, K] `parameters` describe, in pixels and without their multipoles."""
    log_radius, slope, e_1, e_2, x, y, shear_1, shear_2 = parameters[:, MAIN].unbind(1)
    ellipticity, angle = torch.hypot(e_1, e_2).clamp(max=0.6), torch.atan2(e_2, e_1) / 2
    axis_ratio, none = (1 - ellipticity) / (1 + ellipticity), parameters.new_zeros(len(parameters), 3)
    return Lens(log_radius.exp(), slope.clamp(1.3, 2.7), axis_ratio, angle, x, y, shear_1, shear_2, none, none)


def with_multipoles(parameters: Tensor) -> Lens:
    """`as_lens` with the multipoles, which must be all that follows the main parameters, if anything does."""
    lens = as_lens(parameters)
    if parameters.shape[1] == COUNT:
        return lens
    waves = torch.complex(*parameters[:, EXTRA].chunk(2, 1))
    angle = waves.angle() / constant(multipoles.ORDERS, parameters) - lens.position_angle[:, None]
    return replace(lens, multipole_amplitude=waves.abs(), multipole_angle=angle)


def trace(parameters: Tensor, x: Tensor, y: Tensor, terms: int = 8) -> Tensor:
    """[B, 2, R, P] source-plane positions of rays [B, R, P], without the multipoles."""
    deflection_x, deflection_y = smooth_deflection(as_lens(parameters), x, y, terms, 0)
    return torch.stack([x - deflection_x, y - deflection_y], 1)


def linearised(parameters: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Where rays [B, P] land, [B, 2, P], and how that moves per unit of each of the 8 parameters, [B, 8, 2, P]."""
    steps = constant(_STEPS, parameters)
    shifted = (parameters[:, None, MAIN] + functional.pad(steps.diag(), [0, 0, 1, 0])).flatten(0, 1)
    x, y = (axis.repeat_interleave(COUNT + 1, 0)[:, None] for axis in (x, y))
    moved = trace(shifted, x, y, FEW_TERMS)[:, :, 0].unflatten(0, (-1, COUNT + 1))
    return moved[:, 0], (moved[:, 1:] - moved[:, :1]) / steps[:, None, None]


def multipole_moves(parameters: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """[B, K − 8, 2, P]: how rays [B, P] move per unit of each multipole, which hardly depends on the rest."""
    if parameters.shape[1] == COUNT:
        return x.new_zeros(len(x), 0, 2, x.shape[1])
    lens = as_lens(parameters)[:, None, None]
    unit = (
        constant(multipoles.ORDERS, x)[:, None, None] == torch.arange(max(multipoles.ORDERS) + 1, device=x.device)
    ).to(x.dtype)
    series = torch.cat([unit, -1j * unit]) * (3 - lens.slope[..., None]) / 2
    offsets = x[:, None] - lens.x, y[:, None] - lens.y
    return -torch.stack(multipoles.deflection(*offsets, lens.einstein_radius, lens.slope, 0 * lens.slope, series), 2)


def relative(moves: Tensor, landing: Tensor, share: Tensor) -> Tensor:
    """Moves [B, K, 2, P] of rays at `landing` [B, 2, P], as seen by a source that follows any shift, stretch or shear.

    `share` [B, P] is the part of the source's light that each ray carries.
    """
    affine = functional.pad(landing, [0, 0, 0, 1], value=1)
    weighted = affine * share[:, None]
    moments = weighted @ affine.mT + 1e-3 * torch.eye(3, device=moves.device)
    followed = torch.linalg.solve_ex(moments, weighted @ moves.flatten(1, 2).mT).result
    return moves - (followed.mT @ affine).view_as(moves)


def as_parameters(lens: Lens, pixel_scale: float) -> Tensor:
    """[B, 8] for lenses in arcsec: the inverse of `as_lens`."""
    ellipticity = torch.polar((1 - lens.axis_ratio) / (1 + lens.axis_ratio), 2 * lens.position_angle)
    centre = lens.x / pixel_scale, lens.y / pixel_scale
    shape = (lens.einstein_radius / pixel_scale).log(), lens.slope, ellipticity.real, ellipticity.imag
    return torch.stack([*shape, *centre, lens.shear_1, lens.shear_2], 1).float()
