"""The galaxies in haloes: how much light a halo of a given M200c holds, and how it is spread."""

import numpy as np
from numpy.typing import ArrayLike

from simlens.lensing.cosmology import Distances
from simlens.lensing.scene import Scene

SCATTER = 0.2
"""Dex of stellar mass at one halo mass."""
RADIUS_SHARE = 0.015
"""The half-light radius over r200 (Kravtsov 2013)."""
FAINTEST, SEEN, OBVIOUS = 1.0, 5.0, 50.0
"""Fluxes in units of a faint star's error: drawn at all, bright enough to be masked, and sure to be noticed."""
SATELLITE_REACH = 1.3
"""Einstein radii. A galaxy nearer than this to the lens is a satellite, and the lens is not used."""
_LOG_MASS = np.linspace(6, 14, 161)
_ABSOLUTE_PER_SOLAR_MASS = 4.65 + 2.5 * np.log10(2)
"""The red AB magnitude of 1 M☉ of stars, with twice the Sun's ratio of mass to light."""


def stellar_mass(m200: ArrayLike) -> np.ndarray:
    """The median in M☉, from Moster et al. (2013) at z = 0."""
    ratio = np.divide(m200, 10**11.59)
    return np.multiply(m200, 0.0702) / (ratio**-1.376 + ratio**0.608)


def log_m200_holding(stars: ArrayLike) -> np.ndarray:
    """The inverse of `stellar_mass`, as log10 M☉."""
    return np.interp(np.log(stars), np.log(stellar_mass(10**_LOG_MASS)), _LOG_MASS)


def micron_magnitude(absolute: ArrayLike, redshift: np.ndarray, distances: Distances) -> np.ndarray:
    """The AB magnitude at one micron of galaxies with this absolute one at 0.62 microns, and f_ν ∝ λ²."""
    distance = distances.angular_diameter(0, redshift)
    colour = -5 * np.log10(1 / 0.62 / (1 + redshift)) - 2.5 * np.log10(1 + redshift)
    return absolute + 5 * np.log10(100 * distance * (1 + redshift) ** 2) + colour


def flux_per_solar_mass(redshift: np.ndarray, distances: Distances) -> np.ndarray:
    """In units of the flux of AB magnitude 0 at one micron."""
    return 10 ** (-0.4 * micron_magnitude(_ABSOLUTE_PER_SOLAR_MASS, redshift, distances))


def noticed(scene: Scene, flux_noise: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Whether each image shows any halo's galaxy, and whether it shows a satellite that nobody would overlook."""
    if scene.halo_light is None or scene.field_haloes is None:
        return np.zeros(len(scene), bool), np.zeros(len(scene), bool)
    light, lens, planes = scene.halo_light.to("cpu"), scene.lens.to("cpu")[:, None], scene.field_haloes.planes.to("cpu")
    lever = np.insert(planes.lever.numpy(), scene.field_haloes.in_front, 1, 1)
    reach = SATELLITE_REACH - (1 - np.take_along_axis(lever, light.plane.numpy(), 1)).clip(min=0)
    distance = ((light.x - lens.x).hypot(light.y - lens.y) / lens.einstein_radius).numpy()
    strength = light.flux.numpy() / np.reshape(flux_noise, (-1, 1))
    return (strength > SEEN).any(1), ((strength > OBVIOUS) & (distance < reach)).any(1)
