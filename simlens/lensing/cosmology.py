"""Distances, converted once into the two numbers that lensing needs: kpc and solar masses per arcsec."""

import math
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from simlens.profiles.haloes import GRAVITY
from simlens.runtime.batch import Batch
from simlens.runtime.errors import InputError

if TYPE_CHECKING:
    from astropy.cosmology import FLRW

LIGHT_SPEED = 299792.458
"""km/s."""
ARCSEC = math.pi / 648000
MAX_REDSHIFT = 20.0


@dataclass(frozen=True)
class Geometry(Batch):
    """Where lenses and their sources are. Every field is [B]."""

    z_lens: Tensor
    z_source: Tensor
    kpc_per_arcsec: Tensor
    """In the lens plane."""
    critical_density: Tensor
    """Σ_crit in M☉ / arcsec²."""


class Distances:
    """A table of distances in any astropy cosmology, curved ones included, good to 1e-7."""

    def __init__(self, cosmology: "FLRW") -> None:
        self.cosmology, self.name = cosmology, cosmology.name or repr(cosmology)
        self.hubble_constant = float(cosmology.H0.value)
        self.curvature = float(cosmology.Ok0)
        self._log_expansion = np.linspace(0, math.log1p(MAX_REDSHIFT), 20001)
        middle = (self._log_expansion[1:] + self._log_expansion[:-1]) / 2
        steps = np.exp(middle) * cosmology.inv_efunc(np.expm1(middle)) * self._log_expansion[1]
        self._comoving = np.concatenate([[0], steps.cumsum()])

    def comoving(self, z: ArrayLike) -> np.ndarray:
        """The distance along the line of sight in kpc."""
        return np.interp(np.log1p(z), self._log_expansion, self._comoving) * 1e3 * LIGHT_SPEED / self.hubble_constant

    def redshift_at(self, comoving: ArrayLike) -> np.ndarray:
        """The inverse of `comoving`."""
        reduced = np.multiply(comoving, self.hubble_constant / (1e3 * LIGHT_SPEED))
        return np.expm1(np.interp(reduced, self._comoving, self._log_expansion))

    def density_of_universe(self, z: ArrayLike) -> np.ndarray:
        """The critical density in M☉ / kpc³, to which M200 refers."""
        return 3 * (self.hubble_constant / 1e3 * self.cosmology.efunc(z)) ** 2 / (8 * math.pi * GRAVITY)

    def angular_diameter(self, z_near: ArrayLike, z_far: ArrayLike) -> np.ndarray:
        """Distance in kpc of `z_far` as seen from `z_near`."""
        near, far = (np.interp(np.log1p(z), self._log_expansion, self._comoving) for z in (z_near, z_far))
        span = far - near
        transverse = span * np.sinc(np.emath.sqrt(-self.curvature) * span / math.pi).real
        return transverse * 1e3 * LIGHT_SPEED / self.hubble_constant / np.add(1, z_far)

    def geometry(self, z_lens: ArrayLike, z_source: ArrayLike) -> Geometry:
        """The lensing geometry of each pair of redshifts."""
        near, far = (z.astype(float) for z in np.broadcast_arrays(np.atleast_1d(z_lens), z_source))
        if not ((near > 0) & (near < far) & (far <= MAX_REDSHIFT)).all():
            raise InputError(f"Redshifts must satisfy 0 < z_lens < z_source ≤ {MAX_REDSHIFT:g}.")
        lens = self.angular_diameter(0, near)
        efficiency = self.angular_diameter(near, far) / self.angular_diameter(0, far)
        critical = LIGHT_SPEED**2 / (4 * math.pi * GRAVITY) * lens / efficiency * ARCSEC**2
        return Geometry(*map(torch.from_numpy, (near, far, lens * ARCSEC, critical)))


def distances(cosmology: "str | FLRW" = "Planck15") -> Distances:
    """Distances in an astropy cosmology: an object, a built-in's name, or an ECSV file that astropy wrote."""
    return _named(cosmology) if isinstance(cosmology, str) else Distances(cosmology)


@cache
def _named(name: str) -> Distances:
    import astropy.cosmology

    if name in astropy.cosmology.realizations.available:
        return Distances(getattr(astropy.cosmology, name))
    try:
        return Distances(astropy.cosmology.Cosmology.read(name, format="ascii.ecsv"))
    except (OSError, ValueError, KeyError) as error:
        known = ", ".join(astropy.cosmology.realizations.available)
        raise InputError(f"cosmology={name} is neither one of {known} nor an astropy ECSV file.") from error
