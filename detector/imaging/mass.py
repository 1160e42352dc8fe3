"""The mass model as a vector: the smooth lens of `detector.fit.macro`, then log mass, x and y of each halo."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from detector.fit import macro
from simlens.dark_matter.subhaloes import HaloSettings, Host, radii

KINDS = {"pseudo_jaffe": HaloSettings(profile="pseudo_jaffe"), "nfw": HaloSettings(profile="nfw")}
LOG_MASS_PRIORS = {"pseudo_jaffe": (math.log10(4e6), math.log10(4e10)), "nfw": (7.0, 11.5)}
"""A subhalo's prior is uniform in log mass and over the searched area."""
HALO, HOST = slice(-3, None), slice(-3)
"""Of the vector: its last halo, and all before that."""
LOG_MASS, PLACE = -3, slice(-2, None)
"""Of that halo."""
SLOPES = (1.32, 2.68)
"""That can be traced."""
_TERMS = 10
_FREE, _LUMINOUS = 1.0, 0.15
"""Arcsec: the prior width of a subhalo's position while it is fitted, and of a satellite's about its light."""


@dataclass(frozen=True)
class MassModel:
    """Lengths are in pixels. The prior is Gaussian."""

    host: Host
    """In arcsec. It only sets the haloes' units and sizes."""
    pixel_scale: float
    mean: Tensor
    width: Tensor
    haloes: tuple[str, ...] = ()
    """Their profiles: keys of `KINDS`."""
    places: Tensor | None = None
    """[n, 2] the pixels in which the last halo may lie, if it is a dark one."""

    @property
    def smooth_count(self) -> int:
        return len(self.mean) - 3 * len(self.haloes)

    def with_halo(self, profile: str, start: Tensor, places: Tensor | None = None) -> Self:
        """With a satellite near `start`, or with a dark halo anywhere in `places`."""
        spread = (_LUMINOUS if places is None else _FREE) / self.pixel_scale
        mean, width = torch.cat([self.mean, start]), torch.cat([self.width, start.new_tensor([1, spread, spread])])
        return replace(self, mean=mean, width=width, haloes=(*self.haloes, profile), places=places)

    def confined(self, parameters: Tensor) -> Tensor:
        """With the slope in `SLOPES`, and the dark halo within its prior."""
        parameters = parameters.clone()
        parameters[macro.SLOPE].clamp_(*SLOPES)
        if self.places is not None:
            nearest = self.places[(self.places - parameters[PLACE]).norm(dim=1).argmin()]
            parameters[LOG_MASS].clamp_(*LOG_MASS_PRIORS[self.haloes[-1]])
            parameters[PLACE].clamp_(nearest - 0.5, nearest + 0.5)
        return parameters

    def with_multipoles(self, largest: float, parameters: Tensor) -> tuple[Self, Tensor]:
        """The model that allows multipoles up to `largest`, and `parameters` in its terms."""
        count, pixel_scale = self.smooth_count, parameters.new_tensor([self.pixel_scale])
        zeros, widths = (values[0, macro.EXTRA] for values in macro.prior(pixel_scale, largest))
        mean, width, parameters = (
            torch.cat([values[macro.MAIN], extra, values[count:]])
            for values, extra in ((self.mean, zeros), (self.width, widths), (parameters, zeros))
        )
        return replace(self, mean=mean, width=width), parameters

    def landing(self, parameters: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """[B, 2, n] source-plane positions of rays [n], for `parameters` [B, K]."""
        count = self.smooth_count
        landing = macro.trace(parameters, x[None, None], y[None, None], _TERMS)[:, :, 0]
        if count > macro.COUNT:
            waves = macro.multipole_moves(parameters[:, :count], x[None], y[None])
            landing = landing + (parameters[:, macro.COUNT : count, None, None] * waves).sum(1)
        for profile, halo in zip(self.haloes, parameters[:, count:].unflatten(1, (-1, 3)).unbind(1), strict=True):
            landing = landing - self.deflection(profile, halo, x, y)
        return landing

    def deflection(self, profile: str, haloes: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """[B, 2, n] at rays [n], of haloes [B, 3]."""
        offset = torch.stack(torch.broadcast_tensors(x, y), -2) - haloes[:, PLACE, None]
        squared = offset.square().sum(1, keepdim=True) + 1e-6
        return offset * (
            self.enclosed(profile, haloes[:, LOG_MASS], squared.sqrt()) / (math.pi * self.critical_density * squared)
        )

    def enclosed(self, profile: str, log_mass: Tensor, distance: Tensor) -> Tensor:
        """M☉ in projection within `distance` [B, 1, n] of haloes [B]."""
        mass, shape = 10 ** log_mass.clamp(5, 12.5), KINDS[profile].shape
        scale = radii(mass.cpu().numpy(), self.host, KINDS[profile]) / (shape.radius_per_scale * self.kpc_per_pixel)
        return mass[:, None, None] * shape.projected_mass(distance / distance.new_tensor(scale)[:, None, None])

    @cached_property
    def critical_density(self) -> float:
        """M☉ per pixel."""
        return self.host.critical_density * self.pixel_scale**2

    @property
    def kpc_per_pixel(self) -> float:
        return self.host.kpc_per_arcsec * self.pixel_scale


def deprojected(projected_distance: float | np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Quantiles of a pseudo-Jaffe halo's true mass over its fitted one (Vegetti et al., Eqs 12–13).

    The fit puts the halo in the plane of the sky, `projected_distance` arcsec from the lens. Further out along the
    line of sight its tidal radius, and so its mass, grows in proportion. The host ends at 100″.
    """
    return 1 / np.cos(shares * np.arccos(projected_distance / 100))
