"""The smooth lens as a vector of parameters with a Gaussian prior.

The vector is ln θ_E, slope, two components of ellipticity (1 − q)/(1 + q), the centre, two of shear, and
optionally a cosine and a sine amplitude for each multipole. Lengths are in pixels.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from simlens.profiles.multipoles import ORDERS
from simlens.ray_tracing import smooth_deflection
from simlens.scene import Lens

_TERMS = 9


def prior(pixel_scale: Tensor, multipoles: float, centre: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """Mean and standard deviation of the parameters, each [B, K], for multipoles of up to `multipoles`."""
    extra = 2 * len(ORDERS) if multipoles else 0
    mean = pixel_scale.new_tensor([math.log(1.1), 2, 0, 0, 0, 0, 0, 0] + [0] * extra).repeat(len(pixel_scale), 1)
    widths = [0.3, 0.15, 0.13, 0.13, 0.15, 0.15, 0.045, 0.045] + [multipoles / 2] * extra
    width = pixel_scale.new_tensor(widths).repeat(len(pixel_scale), 1)
    mean[:, 0] -= pixel_scale.log()
    mean[:, 4:6] = centre
    width[:, 4:6] /= pixel_scale[:, None]
    return mean, width


def as_lens(parameters: Tensor) -> Lens:
    """The lenses that [B, K] `parameters` describe, in pixels."""
    log_radius, slope, e_1, e_2, x, y, shear_1, shear_2 = parameters[:, :8].unbind(1)
    ellipticity, angle = torch.hypot(e_1, e_2).clamp(max=0.6), torch.atan2(e_2, e_1) / 2
    orders = parameters.new_tensor(ORDERS)
    cos, sin = functional.pad(parameters, [0, 14 - parameters.shape[1]])[:, 8:].unflatten(1, (2, 3)).unbind(1)
    return Lens(
        log_radius.exp(),
        slope.clamp(1.3, 2.7),
        (1 - ellipticity) / (1 + ellipticity),
        angle,
        x,
        y,
        shear_1,
        shear_2,
        torch.hypot(cos, sin),
        torch.atan2(sin, cos) / orders - angle[:, None],
    )


def trace(parameters: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """[B, 2, R, P] source-plane positions of rays [B, R, P]."""
    harmonics = max(ORDERS) if parameters.shape[1] > 8 else 0
    deflection_x, deflection_y = smooth_deflection(as_lens(parameters), x, y, _TERMS, harmonics)
    return torch.stack([x - deflection_x, y - deflection_y], 1)


def derivatives(parameters: Tensor, width: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """[B, K, 2, P]: how rays [B, P] move in the source plane per prior `width` of each parameter."""
    count, step = parameters.shape[1], 0.01
    shifts = functional.pad(torch.diag_embed(step * width[:, :8], 0), [0, 0, 1, 0])
    shifted = (parameters[:, None, :8] + shifts).flatten(0, 1)
    rays = (axis.repeat_interleave(9, 0)[:, None] for axis in (x, y))
    moved = trace(shifted, *rays)[:, :, 0].unflatten(0, (-1, 9))
    columns = [(moved[:, 1:] - moved[:, :1]) / step]
    if count > 8:
        # The deflection is linear in the multipoles, so unit amplitudes about a round lens give their columns.
        round_lens = parameters[:, None].repeat(1, count - 7, 1)
        round_lens[..., 2:4], round_lens[..., 8:] = (
            0,
            functional.pad(torch.diag_embed(width[:, 8:]), [0, 0, 1, 0]),
        )
        rays = (axis.repeat_interleave(count - 7, 0)[:, None] for axis in (x, y))
        moved = trace(round_lens.flatten(0, 1), *rays)[:, :, 0].unflatten(0, (-1, count - 7))
        columns.append(moved[:, 1:] - moved[:, :1])
    return torch.cat(columns, 1)


def as_parameters(lens: Lens, pixel_scale: float) -> Tensor:
    """[B, 8] for lenses in arcsec: the inverse of `as_lens`, without the multipoles."""
    ellipticity = torch.polar((1 - lens.axis_ratio) / (1 + lens.axis_ratio), 2 * lens.position_angle)
    centre = lens.x / pixel_scale, lens.y / pixel_scale
    shape = (lens.einstein_radius / pixel_scale).log(), lens.slope, ellipticity.real, ellipticity.imag
    return torch.stack([*shape, *centre, lens.shear_1, lens.shear_2], 1).float()
