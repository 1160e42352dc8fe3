"""Multipoles of orders 1, 3 and 4 that follow the lens's radial profile.

Each adds a fraction a_m cos m(ϕ − ϕ_m) of the power law's convergence. Elliptical multipoles modulate the
flattened power law, with ϕ = atan2(y, q x) in the lens's frame; circular ones are their case q = 1. Either
way the result is κ = (r/θ_E)^(1 − γ) Re Σ k_n exp(i n φ), whose deflection is known for each harmonic n.
"""

import math

import torch
from torch import Tensor

from simlens.profiles.power_law import CORE_SQUARED

ORDERS = (1, 3, 4)


def harmonics(amplitude: Tensor, phase: Tensor, slope: Tensor, axis_ratio: Tensor, highest: int) -> Tensor:
    """k_0 … k_highest in the lens's frame, [..., highest + 1], for `amplitude` and `phase` ϕ_m [..., 3]."""
    samples = 4 * highest
    polar = torch.arange(samples, dtype=slope.dtype, device=slope.device) * (2 * math.pi / samples)
    slope, axis_ratio = slope[..., None], axis_ratio[..., None]
    eccentric = torch.atan2(polar.sin(), axis_ratio * polar.cos())
    profile = (3 - slope) / 2 * (axis_ratio * polar.cos() ** 2 + polar.sin() ** 2 / axis_ratio) ** ((1 - slope) / 2)
    modulation = sum(
        amplitude[..., i, None] * torch.cos(order * (eccentric - phase[..., i, None])) for i, order in enumerate(ORDERS)
    )
    spectrum = torch.fft.rfft(profile * modulation, norm="forward")
    return torch.cat([spectrum[..., :1], 2 * spectrum[..., 1 : highest + 1]], -1)


def deflection(
    x: Tensor, y: Tensor, einstein_radius: Tensor, slope: Tensor, angle: Tensor, harmonics: Tensor
) -> tuple[Tensor, Tensor]:
    """Deflection at offsets (x, y) for `harmonics` [..., n] given in a frame turned by `angle`.

    With s = 3 − γ and z = exp(iφ), α_x + iα_y = θ_E (r/θ_E)^(s − 1) z Σ [k_n zⁿ/(s + n) + k̄_n z⁻ⁿ/(s − n)].
    The last term diverges for n = 1 at γ = 2, so its value at θ_E, a uniform deflection that only moves the
    source, is taken off. What is left passes smoothly through the isothermal limit, ln(r/θ_E).
    """
    order = torch.arange(harmonics.shape[-1], dtype=slope.dtype, device=slope.device)
    turned = harmonics * torch.polar(torch.ones_like(order), -order * angle[..., None])
    outward = turned / (3 - slope[..., None] + order)
    inward = turned[..., 2:].conj() / (3 - slope[..., None] - order[2:])

    radius = (x * x + y * y + CORE_SQUARED).sqrt()
    direction = torch.complex(x / radius, y / radius)
    mirrored = direction.conj().resolve_conj()
    monopole = turned[..., 0].conj() / (3 - slope)
    regular = direction * (_polynomial(outward, direction) + monopole) + mirrored * _polynomial(inward, mirrored)

    log_radius = (radius / einstein_radius).log()
    exponent = (2 - slope) * log_radius
    small = exponent.abs() < 1e-4
    safe = torch.where(small, 1, exponent)
    dipole = log_radius * torch.where(small, 1 + exponent * (1 / 2 + exponent / 6), safe.expm1() / safe)
    total = einstein_radius * (regular * exponent.exp() + turned[..., 1].conj() * dipole)
    return total.real, total.imag


def _polynomial(coefficients: Tensor, z: Tensor) -> Tensor:
    *lower, total = coefficients.unbind(-1)
    for coefficient in reversed(lower):
        total = torch.addcmul(coefficient, total, z)
    return total
