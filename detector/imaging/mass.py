"""Dark haloes as clumps of the modeller. A halo's strength is its log mass, and lengths are in pixels."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from detector.fit.mass import PLACE, STRENGTH, Companion
from detector.fit.model import Model
from simlens.dark_matter.subhaloes import HaloSettings, Host, radii
from simlens.lensing.cosmology import distances

KINDS = {"pseudo_jaffe": HaloSettings(profile="pseudo_jaffe"), "nfw": HaloSettings(profile="nfw")}
LOG_MASS_PRIORS = {"pseudo_jaffe": (math.log10(4e6), math.log10(4e10)), "nfw": (7.0, 11.5)}
"""A subhalo's prior is uniform in log mass and over the searched area."""
_FREE, _MATCHED = 1.0, 0.3
"""Arcsec: the prior width of a subhalo's position while it is fitted, and see `log_companion_mass`."""


def host_of(model: Model, cosmology: str) -> Host:
    """What sets the haloes' units and sizes."""
    observation, cosmos = model.views[0].band.observation, distances(cosmology)
    geometry = cosmos.geometry(float(observation.z_lens), float(observation.z_source))
    units = float(geometry.kpc_per_arcsec), float(geometry.critical_density), cosmos.hubble_constant
    return Host(0, 0, model.radius * model.pixel_scale, 0, *units)


@dataclass(frozen=True)
class Halo:
    """A kind of halo in one lens."""

    profile: str
    """A key of `KINDS`."""
    host: Host
    pixel_scale: float
    places: Tensor
    """[n, 2] the pixels in which it may lie."""

    def deflection(self, clumps: Tensor, x: Tensor, y: Tensor) -> Tensor:
        offset = torch.stack([x, y], 1) - clumps[:, PLACE, None]
        squared, log_mass = offset.square().sum(1, keepdim=True) + 1e-4, clumps[:, STRENGTH, None, None].clamp(5, 12.5)
        exponent, log_scale = self._sizes
        scale = 10 ** (exponent * (log_mass - 9) + log_scale)
        enclosed = 10**log_mass * KINDS[self.profile].shape.projected_mass(squared.sqrt() / scale)
        return offset * (enclosed / (math.pi * self.host.critical_density * self.pixel_scale**2 * squared))

    def confined(self, clumps: Tensor) -> Tensor:
        nearest = self.places[torch.cdist(clumps[:, PLACE], self.places).argmin(1)]
        log_mass = clumps[:, :1].clamp(*LOG_MASS_PRIORS[self.profile])
        return torch.cat([log_mass, clumps[:, PLACE].clamp(nearest - 0.5, nearest + 0.5)], 1)

    def put_in(self, model: Model, start: Tensor) -> Model:
        """`model` with one such halo at `start` [3]."""
        mass = model.mass.with_clump(self, start, start.new_tensor([1, *[_FREE / self.pixel_scale] * 2]))
        return model.at(mass, mass.confined(torch.cat([model.parameters, start[None]], 1)))

    @cached_property
    def _sizes(self) -> tuple[float, float]:
        """The scale radius is a power of the mass. These are that power, and its log10 in pixels at 1e9 M☉."""
        kind = KINDS[self.profile]
        kpc = radii(np.array([1e9, 1e10]), self.host, kind) / kind.shape.radius_per_scale
        low, high = np.log10(kpc / (self.host.kpc_per_arcsec * self.pixel_scale)).tolist()
        return high - low, low


def log_companion_mass(model: Model, host: Host) -> float:
    """log10 M☉ of the pseudo-Jaffe haloes that deflect as the luminous companions do. NaN without any.

    They are matched at the edge of a satellite's mask, where the nearest arcs are seen.
    """
    log_masses, place = torch.linspace(6, 12.5, 131), torch.tensor([[_MATCHED]])
    pulls = Halo("pseudo_jaffe", host, 1.0, place).deflection(
        functional.pad(log_masses[:, None], [0, 2]), place, 0 * place
    )
    clumps = model.mass.each_clump(model.parameters)
    sizes = [float(one[0, STRENGTH]) * model.pixel_scale for kind, one in clumps if isinstance(kind, Companion)]
    return math.log10((10 ** np.interp(sizes, pulls[:, 0, 0], log_masses)).sum()) if sizes else math.nan


def deprojected(projected_distance: float | np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Quantiles of a pseudo-Jaffe halo's true mass over its fitted one (Vegetti et al., Eqs 12–13).

    The fit puts the halo in the plane of the sky, `projected_distance` arcsec from the lens. Further out along the
    line of sight its tidal radius, and so its mass, grows in proportion. The host ends at 100″.
    """
    return 1 / np.cos(shares * np.arccos(projected_distance / 100))
