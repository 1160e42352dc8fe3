"""Haloes in front of a lens and behind it, on planes, and the galaxies that haloes hold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from simlens.lensing.cosmology import Distances, Geometry
from simlens.profiles.haloes import MASS_AT_R_MAX, R_MAX_PER_SCALE, HaloProfile, TruncatedNFW
from simlens.runtime.batch import Batch, Padded
from simlens.runtime.errors import InputError

TRUNCATION = 20.0
"""Of a field halo, in scale radii. That lies between r100 and r50 for the usual concentrations."""


@dataclass(frozen=True)
class Planes(Batch):
    """Where the planes of each line of sight are. Every field is [B, P], nearest first."""

    redshift: Tensor
    kpc_per_arcsec: Tensor
    critical_density: Tensor
    """Σ_crit for the source, in M☉ / arcsec²."""
    density_of_universe: Tensor
    """M☉ / kpc³."""
    lever: Tensor
    """D_ps / (D_p (1 + z_p)), over the same of the lens. A plane i moves the rays on a later plane j by
    1 − lever_j / lever_i of what it moves them on the source. So behind the lens, `lever` is the usual 1 − β."""

    @classmethod
    def at(cls, redshift: np.ndarray, geometry: Geometry, distances: Distances) -> Self:
        """Planes at `redshift` [B, P], for the lenses and sources of `geometry`."""
        z_source = geometry.z_source.numpy()[:, None]
        both = distances.geometry(np.hstack([redshift, geometry.z_lens.numpy()[:, None]]), z_source)
        lever = 1 / (both.critical_density * (1 + both.z_lens))
        density = torch.from_numpy(distances.density_of_universe(redshift))
        columns = (column[:, :-1] for column in (both.z_lens, both.kpc_per_arcsec, both.critical_density))
        return cls(*columns, density, lever[:, :-1] / lever[:, -1:])  # type: ignore[call-arg]

    @property
    def volume_per_depth(self) -> Tensor:
        """The comoving area in kpc² that one arcsec² covers."""
        return (self.kpc_per_arcsec * (1 + self.redshift)) ** 2


@dataclass(frozen=True)
class FieldHaloes(Padded):
    """Up to N haloes on each of P planes, [B, P, N]. Shorter rows are padded with zero mass."""

    mass: Tensor
    """M200c in M☉, before truncation."""
    concentration: Tensor
    """r200 / r_s."""
    x: Tensor
    """Arcsec: the direction in which the halo would be seen if nothing lensed it."""
    y: Tensor
    sheet: Tensor
    """[B, P] uniform surface density in M☉ / arcsec², negative where it takes out the haloes' mean."""
    planes: Planes
    in_front: int
    """How many of the planes lie in front of the lens."""
    profile: HaloProfile = field(default_factory=lambda: TruncatedNFW(TRUNCATION))
    collapsed: Tensor | None = None
    """True for a halo that has the `Collapsed` profile instead."""

    PADDING = (("mass", 0), ("concentration", 1), ("x", 0), ("y", 0), ("collapsed", 0))

    @classmethod
    def of(
        cls,
        mass: ArrayLike,
        concentration: ArrayLike,
        redshift: ArrayLike,
        x: ArrayLike,
        y: ArrayLike,
        geometry: Geometry,
        distances: Distances,
    ) -> Self:
        """The haloes of one image, from numbers or [N] arrays. Each distinct `redshift` is a plane, with no sheet."""
        *table, z = np.broadcast_arrays(*map(np.atleast_1d, (mass, concentration, x, y, redshift)))
        if len(geometry) != 1 or not (np.isfinite(table).all() and np.min(table[:2], initial=1) > 0):
            raise InputError("Field haloes need one lens's geometry, finite values, mass > 0 and concentration > 0.")
        redshifts, plane = np.unique(z, return_inverse=True)
        order = plane.argsort(stable=True)
        columns = cls.packed(plane[order], (1, len(redshifts)), [column[order].astype(float) for column in table])
        sheet, in_front = torch.zeros(1, len(redshifts)).double(), int((redshifts <= float(geometry.z_lens)).sum())
        return cls(*columns, sheet, Planes.at(redshifts[None], geometry, distances), in_front)  # type: ignore[arg-type, call-arg]

    @property
    def count(self) -> Tensor:
        """[B] haloes in each image."""
        return (self.mass > 0).sum((1, 2))

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        if len({(one.in_front, one.x.shape[1]) for one in batches}) > 1:
            raise InputError("Field haloes can be joined only if they have as many planes on each side of the lens.")
        return super().join(batches)


def r_200[Values: (Tensor, np.ndarray)](mass: Values, density_of_universe: Values) -> Values:
    """In kpc, of haloes with M200c = `mass`."""
    return (mass / (800 / 3 * math.pi * density_of_universe)) ** (1 / 3)


def peak_mass_and_radius(mass: Tensor, concentration: Tensor, density_of_universe: Tensor) -> tuple[Tensor, Tensor]:
    """M_max in M☉ and r_max in kpc of NFW haloes with M200c = `mass`."""
    enclosed = concentration.log1p() - concentration / (1 + concentration)
    return mass * MASS_AT_R_MAX / enclosed, R_MAX_PER_SCALE * r_200(
        mass.clamp(min=1), density_of_universe
    ) / concentration


@dataclass(frozen=True)
class HaloLight(Padded):
    """Up to N round, exponential galaxies in each image, [B, N]. Shorter rows are padded with zero flux."""

    flux: Tensor
    """Unlensed, in e⁻/s."""
    half_light_radius: Tensor
    """Arcsec."""
    x: Tensor
    y: Tensor
    plane: Tensor
    """Counted from the nearest, with the lens's own plane among them."""

    PADDING = (("flux", 0), ("half_light_radius", 1), ("x", 0), ("y", 0), ("plane", 0))
