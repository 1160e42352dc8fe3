"""Which lenses exist: a realistic population for science, and wide priors for training.

A population turns one row of uniform numbers per lens into a scene, so that a lens depends on its own seed
and never on the batch that it is drawn in.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from functools import lru_cache
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from scipy.special import ndtr, ndtri
from torch import Tensor

from simlens.dark_matter.galaxies import micron_magnitude
from simlens.lensing.cosmology import ARCSEC, LIGHT_SPEED, MAX_REDSHIFT, Distances
from simlens.lensing.scene import Lens, LensLight, Scene, Source
from simlens.observing.instrument import Instrument
from simlens.runtime.errors import InputError
from simlens.runtime.settings import Positive, Range, settings
from simlens.sources.library import SourceLibrary

UNIFORMS = 32
"""Random numbers set aside for each lens."""
Redshift = Annotated[float, Field(gt=0, le=MAX_REDSHIFT)]


@settings
class Population:
    """Lenses within limits. A limit left at None takes the value for the `model`, from `LIMITS`."""

    model: Literal["collett", "wide"] = "collett"
    """`collett` follows Collett (2015). `wide` is uniform within the limits."""
    z_lens: Range[Redshift] | None = None
    z_source: Range[Redshift] | None = None
    einstein_radius: Range[Annotated[float, Field(ge=0.05, le=10)]] | None = None
    axis_ratio: Range[Annotated[float, Field(ge=0.1, le=1)]] | None = None
    slope: Range[Annotated[float, Field(gt=1, lt=3)]] | None = None
    shear: Range[Annotated[float, Field(ge=0, le=0.5)]] | None = None
    centre_offset: Range[Annotated[float, Field(ge=0, le=10)]] | None = None
    """Of the lens from the middle of the image, in arcsec."""
    source_offset: Range[Annotated[float, Field(ge=0, le=1)]] | None = None
    """Of the source from the lens, in Einstein radii."""
    source_radius: Range[Annotated[float, Field(ge=0.005, le=5)]] | None = None
    signal_to_noise: Range[Positive] | None = None

    def resolved(self) -> "Population":
        """With every limit filled in."""
        given = {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}
        return replace(LIMITS[self.model], **given)

    @property
    def arc_reach(self) -> float:
        """How far from the middle of the image the outer arc may lie, in arcsec."""
        return _limits(self.einstein_radius)[1] * (1 + _limits(self.source_offset)[1]) + _limits(self.centre_offset)[1]


LIMITS = {
    # The cuts of O'Riordan's Eq. 4.
    "collett": Population(
        model="collett",
        z_lens=(0.05, 2.0),
        z_source=(0.2, 5.0),
        einstein_radius=(0.8, 1.6),
        axis_ratio=(0.5, 1.0),
        slope=(1.7, 2.3),
        shear=(0.0, 0.08),
        centre_offset=(0.0, 0.05),
        source_offset=(0.0, 0.2),
        source_radius=(0.03, 0.8),
        signal_to_noise=(50, 300),
    ),
    "wide": Population(
        model="wide",
        z_lens=(0.1, 1.0),
        z_source=(0.4, 3.5),
        einstein_radius=(0.7, 1.7),
        axis_ratio=(0.5, 1.0),
        slope=(1.7, 2.3),
        shear=(0.0, 0.1),
        centre_offset=(0.0, 0.15),
        source_offset=(0.0, 0.5),
        source_radius=(0.03, 0.8),
        signal_to_noise=(40, 700),
    ),
}


def draw_lenses(
    population: Population,
    uniforms: np.ndarray,
    library: SourceLibrary,
    galaxies: np.ndarray,
    distances: Distances,
    instrument: Instrument,
    multipoles: float,
) -> tuple[Scene, Tensor]:
    """Smooth scenes with sources of unit flux, and the total S/N that each is to have.

    `population` is resolved, `uniforms` is [B, UNIFORMS], and sources come from the library's `galaxies`.
    """
    draws = iter(uniforms.T)
    realistic = population.model == "collett"
    z_lens, z_source, einstein_radius = (_collett if realistic else _wide)(population, distances, draws)
    geometry = distances.geometry(z_lens, z_source)
    dispersion = _dispersion(distances, z_lens, z_source, einstein_radius)
    if realistic:
        flattest, roundest = (_rayleigh_share(dispersion, q) for q in _limits(population.axis_ratio))
        axis_ratio = 1 - _rayleigh_scale(dispersion) * np.sqrt(-2 * np.log1p(-_between((roundest, flattest), draws)))
        slope = _normal(2.0, 0.1, _limits(population.slope), draws)
        source_radius = np.exp(_normal(math.log(0.13), 0.94, np.log(_limits(population.source_radius)), draws))
    else:
        axis_ratio, slope = (_between(_limits(limits), draws) for limits in (population.axis_ratio, population.slope))
        source_radius = np.exp(_between(np.log(_limits(population.source_radius)), draws))
    centre = _in_annulus(population.centre_offset, draws)
    offset = _in_annulus(population.source_offset, draws) * einstein_radius
    shear = _between(_limits(population.shear), draws) * np.exp(2j * np.pi * next(draws))
    lens = Lens.of(
        einstein_radius,
        slope=slope,
        axis_ratio=axis_ratio.clip(*_limits(population.axis_ratio)),
        position_angle=np.pi * next(draws),
        x=centre.real,
        y=centre.imag,
        shear_1=shear.real,
        shear_2=shear.imag,
        multipole_amplitude=multipoles * np.stack([next(draws) for _ in range(3)], 1),
        multipole_angle=2 * np.pi * np.stack([next(draws) for _ in range(3)], 1),
    )
    # The shear displaces the caustics of an off-centre lens, and the source follows them.
    position = centre - shear * centre.conj() + offset
    source = Source.of(
        library,
        galaxies[(next(draws) * len(galaxies)).astype(int)],
        half_light_radius=source_radius,
        flux=1.0,
        x=position.real,
        y=position.imag,
        angle=2 * np.pi * next(draws),
        parity=np.where(next(draws) < 0.5, -1.0, 1.0),
    )
    signal_to_noise = np.exp(_between(np.log(_limits(population.signal_to_noise)), draws))
    light = _galaxy(dispersion, z_lens, distances, instrument)
    return Scene(lens, source, geometry, light=light), torch.from_numpy(signal_to_noise)


def _limits(limits: tuple[float, float] | None) -> tuple[float, float]:
    assert limits is not None, "resolve the population first"
    return limits


def _between(limits: Iterable[float | np.ndarray], draws: Iterator[np.ndarray]) -> np.ndarray:
    low, high = limits
    return low + (high - low) * next(draws)


def _normal(
    mean: float, width: float, limits: tuple[float, float] | np.ndarray, draws: Iterator[np.ndarray]
) -> np.ndarray:
    low, high = ndtr((np.asarray(limits) - mean) / width)
    return (mean + width * ndtri(_between((low, high), draws))).clip(*limits)


def _in_annulus(limits: tuple[float, float] | None, draws: Iterator[np.ndarray]) -> np.ndarray:
    return np.sqrt(_between(np.square(_limits(limits)), draws)) * np.exp(2j * np.pi * next(draws))


def _wide(population: Population, distances: Distances, draws: Iterator[np.ndarray]) -> list[np.ndarray]:
    (nearest, farthest), (lowest, highest) = _limits(population.z_lens), _limits(population.z_source)
    if highest <= farthest:
        raise InputError("population.z_source must reach beyond population.z_lens.")
    z_lens = _between((nearest, farthest), draws)
    z_source = _between((np.clip(1.2 * z_lens + 0.1, lowest, highest), highest), draws)
    return [z_lens, z_source, _between(_limits(population.einstein_radius), draws)]


def _collett(population: Population, distances: Distances, draws: Iterator[np.ndarray]) -> list[np.ndarray]:
    edges, cumulative = _collett_table(population, distances)
    cells = np.unravel_index(cumulative.searchsorted(next(draws), "right"), [len(edge) - 1 for edge in edges])
    return [_between((edge[cell], edge[cell + 1]), draws) for edge, cell in zip(edges, cells, strict=True)]


@lru_cache(maxsize=4)
def _collett_table(population: Population, distances: Distances) -> tuple[list[np.ndarray], np.ndarray]:
    """Cell edges in (z_lens, z_source, θ_E), and the cumulative share of lenses over the flattened cells."""
    limits = population.z_lens, population.z_source, population.einstein_radius
    edges = [np.linspace(*_limits(pair), cells + 1) for pair, cells in zip(limits, (100, 100, 32), strict=True)]
    z_lens, z_source, einstein_radius = np.meshgrid(*((e[1:] + e[:-1]) / 2 for e in edges), indexing="ij", sparse=True)
    behind = edges[1][None, :-1, None] > edges[0][1:, None, None]
    dispersion = _dispersion(distances, z_lens, np.where(behind, z_source, z_lens + 1), einstein_radius)

    # Choi et al.'s velocity function per unit θ_E, which grows as σ².
    galaxies = (dispersion / 161) ** 2.32 * np.exp(-((dispersion / 161) ** 2.67)) / einstein_radius
    flattest, roundest = (_rayleigh_share(dispersion.clip(max=400), q) for q in _limits(population.axis_ratio))
    shapes = np.maximum((flattest - roundest) / _rayleigh_share(dispersion.clip(max=400), 0.2), 1e-12)
    depth = distances.angular_diameter(z_lens, z_lens + 1e-3) * (1 + z_lens + 1e-3)
    volume = (distances.angular_diameter(0, z_lens) * (1 + z_lens)) ** 2 * depth
    # Collett's sources come from a simulated catalogue. This law for the visible ones stands in for it.
    sources = z_source * np.exp(-((z_source / 1.55) ** 2))
    weight = galaxies * shapes * volume * sources * einstein_radius**2 * behind * (abs(dispersion - 250) <= 150)
    if not weight.any():
        raise InputError("No galaxy of 100–400 km/s gives a lens within these limits: use population.model=wide.")
    cumulative = weight.cumsum()
    return edges, cumulative / cumulative[-1]


def _dispersion(
    distances: Distances, z_lens: np.ndarray, z_source: np.ndarray, einstein_radius: np.ndarray
) -> np.ndarray:
    """Of the isothermal sphere with this Einstein radius, in km/s."""
    efficiency = distances.angular_diameter(z_lens, z_source) / distances.angular_diameter(0, z_source)
    return LIGHT_SPEED * np.sqrt(einstein_radius * ARCSEC / (4 * np.pi * efficiency))


def _rayleigh_scale(dispersion: np.ndarray) -> np.ndarray:
    return 0.378 - 5.72e-4 * dispersion


def _rayleigh_share(dispersion: np.ndarray, axis_ratio: float) -> np.ndarray:
    """The share of galaxies rounder than `axis_ratio`."""
    return -np.expm1(-0.5 * ((1 - axis_ratio) / _rayleigh_scale(dispersion)) ** 2)


def _galaxy(dispersion: np.ndarray, z_lens: np.ndarray, distances: Distances, instrument: Instrument) -> LensLight:
    """Collett's fundamental-plane galaxy, with a spectrum f_ν ∝ λ² for its colour and K-correction."""
    log_dispersion = np.log10(dispersion.clip(100, 400))
    absolute = (-0.37 + np.sqrt(0.37**2 - 0.024 * (2.97 + log_dispersion))) / 0.012
    distance = distances.angular_diameter(0, z_lens)
    magnitude = micron_magnitude(absolute, z_lens, distances)
    radius = 10 ** (2.46 - 2.79 * log_dispersion + 0.84 * log_dispersion**2)
    return LensLight.of(galaxy_rate(instrument) * 10 ** (-0.4 * magnitude), radius / (distance * ARCSEC))


def galaxy_rate(instrument: Instrument) -> float:
    """e⁻/s from a lens galaxy whose AB magnitude at one micron is 0."""
    return 10 ** (0.4 * instrument.zero_point) * instrument.wavelength**2
