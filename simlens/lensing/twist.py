"""A lens whose major axis turns, and whose axis ratio changes, with radius.

To first order in the flattening ε = (1 − q²)/(1 + q²), the power law is κ₀(r) [1 + (γ − 1)/2 · ε cos 2φ], with φ from
the major axis. If axis and ratio change in proportion to L = ln(r/θ_E), it gains δκ = κ₀(r) L Re(g exp(−2iφ)), where
g = (γ − 1)/2 · (dε/dL + 2iε dφ/dL). That is zero at θ_E, and adds no mass within any circle.
"""

import torch
from torch import Tensor

from simlens.profiles.power_law import CORE_SQUARED


def deflection(
    x: Tensor,
    y: Tensor,
    einstein_radius: Tensor,
    slope: Tensor,
    axis_ratio: Tensor,
    angle: Tensor,
    twist: Tensor,
    axis_ratio_gradient: Tensor,
) -> tuple[Tensor, Tensor]:
    """Of δκ at offsets (x, y), for a `twist` in radians and a change in axis ratio, both per e-fold of radius.

    With s = 3 − γ, the potential is θ_E² (r/θ_E)^s · s/(s² − 4) · [L − 2s/(s² − 4)] · Re(g exp(−2iφ)).
    """
    spread, power = 1 + axis_ratio**2, 3 - slope
    change = torch.complex(-4 * axis_ratio * axis_ratio_gradient / spread**2, 2 * twist * (2 / spread - 1))
    strength = torch.polar((slope - 1) / 2 * power / (power**2 - 4), 2 * angle) * change

    radius = (x * x + y * y + CORE_SQUARED).sqrt()
    direction, log_radius = torch.complex(x / radius, y / radius), (radius / einstein_radius).log()
    pattern, level = strength * direction.conj() ** 2, log_radius - 2 * power / (power**2 - 4)
    polar = torch.complex((power * level + 1) * pattern.real, 2 * level * pattern.imag)
    total = polar * direction * (einstein_radius * ((power - 1) * log_radius).exp())
    return total.real, total.imag
