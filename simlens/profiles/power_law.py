"""The elliptical power law, κ = (3 − γ)/2 · (θ_E / sqrt(q x² + y²/q))^(γ − 1), with x along the major axis."""

import math

import torch
from torch import Tensor

CORE_SQUARED = 1e-12
"""arcsec². Keeps values and gradients finite for a ray through a profile's centre."""


def series_length(axis_ratio: float, tolerance: float) -> int:
    """Terms of the angular series that give a relative error near `tolerance` down to `axis_ratio`."""
    ratio = max((1 - axis_ratio) / (1 + axis_ratio), 1e-3)
    return next(n for n in range(3, 1000) if ratio**n / math.sqrt(2 * n + 1) ** 1.5 < tolerance)


def deflection(
    x: Tensor,
    y: Tensor,
    einstein_radius: Tensor,
    slope: Tensor,
    axis_ratio: Tensor,
    angle: Tensor,
    terms: int,
) -> tuple[Tensor, Tensor]:
    """Deflection at offsets (x, y) from the centre, for a major axis at `angle` anticlockwise from +x.

    All arguments broadcast. The series of Tessore & Metcalf (2015), Σ a_n exp i(2n + 1)ϕ, is summed by
    Clenshaw's recurrence, which serves both components at once and needs no trigonometry per ray.
    """
    cos, sin = angle.cos(), angle.sin()
    major = (axis_ratio * cos) * x + (axis_ratio * sin) * y
    minor = cos * y - sin * x
    major_squared = major * major
    radius_squared = torch.addcmul(major_squared, minor, minor).add_(CORE_SQUARED)
    twice_cos_double = (major_squared / radius_squared).mul_(4).sub_(2)

    order = torch.arange(1, terms, dtype=x.dtype, device=x.device).view(-1, *[1] * slope.ndim)
    flattening = (1 - axis_ratio) / (1 + axis_ratio)
    ratios = -flattening * (2 * order + slope - 3) / (2 * order - slope + 3)
    coefficients = [2 * (einstein_radius * axis_ratio.sqrt()) ** (slope - 1) / (1 + axis_ratio)]
    for ratio in ratios:
        coefficients.append(coefficients[-1] * ratio)

    current, previous = coefficients[-1], torch.zeros_like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        current, previous = torch.addcmul(coefficient - previous, twice_cos_double, current), current

    radial = (radius_squared.log() * ((1 - slope) / 2)).exp_()
    along = (current - previous) * major * radial
    across = (current + previous) * minor * radial
    return (cos * along).addcmul_(-sin, across), (sin * along).addcmul_(cos, across)


def convergence(x: Tensor, y: Tensor, einstein_radius: float, slope: float, axis_ratio: float, angle: float) -> Tensor:
    """κ at offsets (x, y) from the centre of one lens."""
    major, minor = math.cos(angle) * x + math.sin(angle) * y, math.cos(angle) * y - math.sin(angle) * x
    squared = axis_ratio * major**2 + minor**2 / axis_ratio + CORE_SQUARED
    return (3 - slope) / 2 * (einstein_radius**2 / squared) ** ((slope - 1) / 2)


def mean_convergence(radius_ratio: float, slope: Tensor, axis_ratio: Tensor) -> Tensor:
    """Mean convergence within a circle of `radius_ratio` Einstein radii."""
    angle = (torch.arange(64, dtype=slope.dtype, device=slope.device) + 0.5) * math.pi / 128
    stretch = axis_ratio[..., None] * angle.cos() ** 2 + angle.sin() ** 2 / axis_ratio[..., None]
    return radius_ratio ** (1 - slope) * (stretch ** ((1 - slope[..., None]) / 2)).mean(-1)
