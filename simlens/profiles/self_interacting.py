"""Haloes of self-interacting dark matter. `mass` and `radius` are the M_max and r_max that each would have if cold."""

import math
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np
import torch
from scipy.integrate import cumulative_simpson
from torch import Tensor

from simlens.profiles.haloes import MASS_AT_R_MAX, R_MAX_PER_SCALE

_CORE_AGE = 0.15
"""In collapse times. A core is least dense at about this age."""
_COLLAPSED_SCALE = 0.05
"""In the cold halo's scale radii."""
_LOG_X = np.linspace(math.log(1e-7), math.log(1e7), 4097)


@dataclass(frozen=True)
class Cored:
    """ρ = ρ_s r_s / [(r⁴ + r_c⁴)^¼ (1 + r/r_s)²] (Yang et al. 2024), times r_t²/(r² + r_t²) if it is truncated."""

    truncation: float = math.inf
    """r_t in the cold halo's scale radii."""
    mass_definition: ClassVar[str] = "NFW M_max before self-interaction"
    radius_per_scale: ClassVar[float] = R_MAX_PER_SCALE

    def density(self, r: np.ndarray) -> np.ndarray:
        """In units of the cold halo's ρ_s and r_s."""
        t = _CORE_AGE
        early = math.log(t + 0.001) / math.log(0.001)
        density = 2.0331 + 0.7381 * t + 7.2637 * t**5 - 12.7298 * t**7 + 9.9149 * t**9 - 1.0331 * early
        scale = 0.7178 - 0.1026 * t + 0.2474 * t**2 - 0.4079 * t**3 + 0.2822 * early
        core = 2.5550 * math.sqrt(t) - 3.6322 * t + 2.1314 * t**2 - 1.4152 * t**3 + 0.4683 * t**4
        return density * scale / (r**4 + core**4) ** 0.25 / (1 + r / scale) ** 2 / (1 + (r / self.truncation) ** 2)

    def projected_mass(self, x: Tensor) -> Tensor:
        table = torch.from_numpy(_log_projected_mass(self)).to(x)
        place = (x.log() - _LOG_X[0]) / (_LOG_X[1] - _LOG_X[0])
        node = place.detach().clamp(0, len(table) - 2).long()
        return table[node].lerp(table[node + 1], place - node).exp()


@cache
def _log_projected_mass(profile: Cored) -> np.ndarray:
    radius, depth = np.exp(_LOG_X), np.exp(np.arange(-20, 24, 0.25))
    surface = 0.5 * profile.density(np.hypot(radius[:, None], depth)) @ depth
    mass = cumulative_simpson(surface * radius**2, x=_LOG_X, initial=surface[0] * radius[0] ** 2 / 2)
    return np.log(mass / 2 / MASS_AT_R_MAX)


@dataclass(frozen=True)
class Collapsed:
    """ρ ∝ (r² + a²)^−3/2, where a is a twentieth of the cold halo's scale radius."""

    mass_definition: ClassVar[str] = "NFW M_max before core collapse"
    radius_per_scale: ClassVar[float] = R_MAX_PER_SCALE / _COLLAPSED_SCALE

    def projected_mass(self, x: Tensor) -> Tensor:
        return (x * x).log1p() / (2 * MASS_AT_R_MAX)

    @staticmethod
    def mass_factor(concentration: Tensor) -> Tensor:
        """The factor on `mass` with which a halo of this cold r200 / r_s keeps its mass within r200."""
        edge = concentration / _COLLAPSED_SCALE
        return (concentration.log1p() - concentration / (1 + concentration)) / (edge.asinh() - (1 + edge**-2).rsqrt())
