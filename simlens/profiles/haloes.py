"""Round halo profiles. Each is known by its projected mass alone: α(R) = M(<R) / (π Σ_crit R)."""

import math
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

GRAVITY = 4.300917270e-6
"""G in kpc (km/s)² / M☉."""
R_MAX_PER_SCALE = 2.1625815870646
"""The NFW circular velocity peaks at this many scale radii."""
MASS_AT_R_MAX = math.log1p(R_MAX_PER_SCALE) - R_MAX_PER_SCALE / (1 + R_MAX_PER_SCALE)


class HaloProfile(Protocol):
    """A halo's shape. Any object with these three members can be given as `haloes.profile`."""

    mass_definition: ClassVar[str]
    """What a halo's `mass` means, in a few words. Results record it."""
    radius_per_scale: ClassVar[float]
    """A halo's `radius`, which the concentration relation gives, in scale radii."""

    def __hash__(self) -> int: ...

    def projected_mass(self, x: Tensor) -> Tensor:
        """Mass within a cylinder of `x` > 0 scale radii, in units of the halo's `mass`."""


@dataclass(frozen=True)
class NFW:
    """`radius` is r_max, and `mass` is M_max = v_max² r_max / G."""

    mass_definition: ClassVar[str] = "NFW M_max"
    radius_per_scale: ClassVar[float] = R_MAX_PER_SCALE

    def projected_mass(self, x: Tensor) -> Tensor:
        return nfw_mass(x) / MASS_AT_R_MAX


@dataclass(frozen=True)
class TruncatedNFW:
    """An NFW density times r_t²/(r² + r_t²) (Baltz et al. 2009). `mass` and `radius` are the uncut halo's."""

    truncation: float = 5.0
    """r_t in scale radii."""
    mass_definition: ClassVar[str] = "truncated NFW, M_max before truncation"
    radius_per_scale: ClassVar[float] = R_MAX_PER_SCALE

    def projected_mass(self, x: Tensor) -> Tensor:
        # The published form, regrouped about the NFW mass so that every term vanishes like x² by itself.
        tau, squared = self.truncation, x * x
        root = (tau**2 + squared).sqrt()
        growth = squared / (root + tau)
        log_half = (x / 2).log()
        uncut = nfw_mass(x)
        bracket = (
            (tau**2 - 1 + 2 * squared) * uncut
            - 2 * squared * log_half
            - math.pi * growth
            + (tau**2 - 1) / tau * (growth * (log_half - math.log(tau)) - root * (growth / (2 * tau)).log1p())
        )
        return tau**2 / (tau**2 + 1) ** 2 * bracket / MASS_AT_R_MAX


@dataclass(frozen=True)
class PseudoJaffe:
    """ρ ∝ 1/(r² (r² + r_t²)). `radius` is r_t, and `mass` is the total mass."""

    mass_definition: ClassVar[str] = "pseudo-Jaffe total mass"
    radius_per_scale: ClassVar[float] = 1.0

    def projected_mass(self, x: Tensor) -> Tensor:
        return 2 * x / (1 + x + (1 + x * x).sqrt())


def cold_r_max(mass: ArrayLike) -> np.ndarray:
    """r_max in kpc of cold subhaloes with M_max = `mass`: r_max = 0.344 (v_max/10)^1.607 (O'Riordan et al. 2023)."""
    return 0.344 * np.multiply(mass, GRAVITY / (0.344 * 10**2)) ** (1.607 / 3.607)


def nfw_mass(x: Tensor) -> Tensor:
    """h(x) = ln(x/2) + F(x), in three forms of which none cancels in float32."""
    gap = (1 - x) * (1 + x)
    inner, outer = gap > 0.01, gap < -0.01
    log_half = (x / 2).log()
    root = torch.where(inner | outer, gap.abs(), 1).sqrt()
    deficit = torch.where(inner, x * x / (1 + root), 0)
    near_gap = torch.where(inner | outer, 0, gap)
    series = torch.zeros_like(x)
    for k in reversed(range(7)):
        series = series * near_gap + 1 / (2 * k + 1)
    return torch.where(
        inner,
        ((-deficit / 2).log1p() - deficit * log_half) / root,
        log_half + torch.where(outer, root.atan() / root, series),
    )
