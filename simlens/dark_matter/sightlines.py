"""The line of sight to each lens: its planes, and what haloes are expected on each."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import roots_jacobi, roots_legendre

from simlens.dark_matter import galaxies
from simlens.dark_matter.field import field_tables
from simlens.dark_matter.model import DarkMatter
from simlens.dark_matter.subhaloes import Host
from simlens.lensing.cosmology import Distances
from simlens.lensing.field_haloes import Planes
from simlens.lensing.scene import Scene


@dataclass(frozen=True)
class Sightlines:
    """Arrays are [B, P], nearest plane first, and the lens's own plane is among them."""

    hosts: Host
    planes: Planes
    lens_plane: int
    log_per_dex: np.ndarray
    """[B, P, nodes of `field.LOG_MASS`]: log10 of the cold field haloes per dex and arcsec². Unused for the lens."""
    log_concentration: np.ndarray
    """[B, P, nodes]: log10 of their median concentration."""
    flux_per_solar_mass: np.ndarray
    """Of stars on each plane, in e⁻/s."""
    flux_noise: np.ndarray
    """[B]: the error of a faint star's flux, in e⁻/s."""

    @classmethod
    def of(
        cls, scene: Scene, distances: Distances, model: DarkMatter, galaxy_rate: ArrayLike, flux_noise: ArrayLike
    ) -> Self:
        """With the planes of `model`. `galaxy_rate` is the e⁻/s of AB magnitude 0 at one micron.

        The planes are the nodes of Gaussian quadratures in comoving distance, and each holds its weight's share of
        the haloes. So a few planes give any smooth sum over the line of sight far better than equal slabs would.
        """
        geometry, planes = scene.geometry.to("cpu"), model.haloes.planes
        near, far = (distances.comoving(z.numpy())[:, None] for z in (geometry.z_lens, geometry.z_source))
        (front, front_weight), (back, back_weight) = roots_jacobi(planes[0], 0, 2), roots_legendre(planes[1])
        comoving = np.hstack([near * (1 + front) / 2, near, near + (far - near) * (1 + back) / 2])
        depth = np.hstack([near * front_weight / (1 + front) ** 2, near, (far - near) * back_weight]) / 2
        redshift = distances.redshift_at(comoving)
        redshift[:, planes[0]] = geometry.z_lens
        placed, tables, log_expansion = (
            Planes.at(redshift, geometry, distances),
            field_tables(distances),
            np.log1p(redshift),
        )
        return cls(
            Host.of(scene, distances.hubble_constant),
            placed,
            planes[0],
            tables.log_abundance(log_expansion) + np.log10(depth * placed.volume_per_depth.numpy())[..., None],
            tables.log_concentration(log_expansion),
            np.reshape(galaxy_rate, (-1, 1)) * galaxies.flux_per_solar_mass(redshift, distances),
            np.broadcast_to(flux_noise, len(scene)),
        )

    def __len__(self) -> int:
        return len(self.planes)

    def __getitem__(self, rows: Any) -> Self:
        """The lenses at a list of `rows`."""
        arrays = {one.name: getattr(self, one.name)[rows] for one in fields(self)[3:]}
        return replace(self, hosts=self.hosts.take(np.asarray(rows)), planes=self.planes[rows], **arrays)

    @property
    def plane_count(self) -> int:
        return self.log_per_dex.shape[1]

    def radius(self, einstein_radii: float = 2.0) -> np.ndarray:
        """Arcsec: the circle on each plane that an isothermal lens images onto one of so many Einstein radii."""
        bent = (1 - self.planes.lever.numpy()).clip(min=0)
        return (einstein_radii - bent) * np.reshape(self.hosts.einstein_radius, (-1, 1))

    @property
    def area(self) -> np.ndarray:
        """Arcsec² of the disc in which haloes are drawn."""
        return math.pi * self.radius() ** 2

    def log_m200_at(self, signal_to_noise: float) -> np.ndarray:
        """log10 of the halo mass whose median galaxy has this flux, in units of `flux_noise`."""
        return galaxies.log_m200_holding(signal_to_noise * self.flux_noise[:, None] / self.flux_per_solar_mass)
