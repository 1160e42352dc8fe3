"""A map's other dimensions: the lightest detectable halo on each plane, at each concentration. And their counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.special import ndtr

from simlens.dark_matter import field
from simlens.dark_matter.concentration import warm_inflation
from simlens.dark_matter.mass_function import LOG_MASS_RANGE, MassFunction

OFFSETS = np.array([-0.3, 0.0, 0.3])
"""The concentrations of the layers, in dex from the median of cold haloes."""
CELLS = 33
"""Across each plane's disc."""
BLIND = 13.0
"""log10 M☉. Between layers, this stands for a place where nothing is detectable."""
_EDGES = np.linspace(6, 11.5, 111)
_LOG_MASS = (_EDGES[1:] + _EDGES[:-1]) / 2
_POWER_LAW = 10 ** (-0.9 * _LOG_MASS)
_MEDIANS, _SCATTERED = np.linspace(-1, 0, 11), np.linspace(-1.6, 0.8, 25)
"""Offsets of the median, which warmth lowers, and of single haloes."""
_VISIBLE_SCATTER = 0.09
"""Dex of halo mass at one stellar mass."""


def cell_centres() -> tuple[np.ndarray, np.ndarray]:
    """[CELLS, CELLS] x + iy in units of a disc's radius, and which cells lie inside it."""
    axis = (2 * np.arange(CELLS) + 1) / CELLS - 1
    centres = axis + 1j * axis[:, None]
    return centres, np.abs(centres) <= 1


@dataclass(frozen=True)
class MapLayers:
    """Of one lens. Planes are nearest first, and arrays without a stated shape have one entry for each."""

    log_mass: np.ndarray
    """[kinds, planes, `OFFSETS`, CELLS, CELLS] log10 M☉: M200c, but the subhaloes' own mass on the lens's plane.
    Positions are where haloes lie, not where they are seen. A second kind is collapsed haloes."""
    kind_shares: np.ndarray
    """[kinds] of all haloes."""
    lens_plane: int
    redshift: np.ndarray
    radius: np.ndarray
    """Of the disc that the cells span, in arcsec."""
    log_per_dex: np.ndarray
    """[planes, nodes of `field.LOG_MASS`]: log10 of the cold field haloes per dex and arcsec²."""
    field_amplitude: float
    subhalo_log_m200: np.ndarray
    """[nodes]: of subhaloes whose own masses are those nodes."""
    satellite_radius: np.ndarray
    """Arcsec. Within it, a halo above `satellite_log_m200` shows a galaxy that excludes the lens."""
    satellite_log_m200: np.ndarray
    scatter: float
    warm_concentrations: bool

    def description(self) -> dict[str, Any]:
        """All but `log_mass`, as JSON values."""
        return {key: np.asarray(value).tolist() for key, value in vars(self).items() if key != "log_mass"}

    @classmethod
    def described(cls, log_mass: np.ndarray, description: dict[str, Any]) -> Self:
        """The inverse of `description`."""
        values: dict[str, Any] = {
            key: np.array(one) if isinstance(one, list) else one for key, one in description.items()
        }
        return cls(log_mass, **values)

    def per_dex(self, plane: int, log_mass: np.ndarray) -> np.ndarray:
        """Cold field haloes per dex on the whole disc of `plane`."""
        density = 10 ** field.at_mass(self.log_per_dex, np.array(plane), log_mass)
        return self.field_amplitude * math.pi * self.radius[plane] ** 2 * density

    def tail(self, plane: int, function: MassFunction, host_mass: float) -> tuple[np.ndarray, np.ndarray]:
        """Log masses that span the haloes of `plane`, and how many on its disc are heavier than each."""
        if plane == self.lens_plane:
            masses = np.linspace(function.lowest, LOG_MASS_RANGE[1], 501)
            return masses, host_mass * function.above(masses)
        masses = np.linspace(max(field.LOG_MASS[0], function.log_m_cutoff or 0), field.LOG_MASS[-1], 451)
        warmth = 1 if function.log_m_hm is None else field.warm_suppression(10**masses, function.log_m_hm)
        below = cumulative_trapezoid(self.per_dex(plane, masses) * warmth, masses, initial=0)
        return masses, below[-1] - below

    @property
    def band_shares(self) -> np.ndarray:
        """The share of cold haloes whose concentration is nearest to each of `OFFSETS`."""
        beside = ndtr(OFFSETS[0] / 2 / max(self.scatter, 0.01))
        return np.array([beside, 1 - 2 * beside, beside])


@dataclass(frozen=True)
class LayerCounts:
    """All that the expected counts need of many lenses' layers, at 10 kB a lens."""

    detectable: np.ndarray
    """[lenses, 2, medians, masses], averaged over the scatter: the host mass behind the area where a subhalo is
    detectable, and the detectable field haloes per dex, over a power law."""
    log_m200: np.ndarray
    """[lenses, masses] of subhaloes."""
    warm_concentrations: bool

    @classmethod
    def of(cls, layers: MapLayers, host_mass: float) -> Self:
        (centres, inside), detectable = cell_centres(), np.zeros((2, len(_SCATTERED), len(_LOG_MASS)))
        subhalo_m200 = field.at_mass(layers.subhalo_log_m200, np.array(0), _LOG_MASS)
        side = (_SCATTERED > 0).astype(int)
        beyond = ((_SCATTERED - OFFSETS[side]) / np.diff(OFFSETS)[side])[:, None]
        for kind, plane in np.ndindex(layers.log_mass.shape[:2]):
            nodes, is_lens = layers.log_mass[kind, plane][:, inside].clip(max=BLIND), plane == layers.lens_plane
            limits = nodes[side] + beyond * (nodes[side + 1] - nodes[side])
            is_near = np.abs(centres[inside]) * layers.radius[plane] < layers.satellite_radius[plane]
            log_m200 = subhalo_m200 if is_lens else _LOG_MASS
            dark = ndtr((layers.satellite_log_m200[plane] - log_m200) / _VISIBLE_SCATTER)
            share = (_below(limits[:, ~is_near]) + dark * _below(limits[:, is_near])) / inside.sum()
            weight = host_mass if is_lens else layers.per_dex(plane, _LOG_MASS) / _POWER_LAW
            detectable[int(not is_lens)] += layers.kind_shares[kind] * weight * share
        spread = np.exp(-0.5 * ((_SCATTERED - _MEDIANS[:, None]) / max(layers.scatter, 0.01)) ** 2)
        averaged = (spread / spread.sum(1, keepdims=True) @ detectable).astype(np.float32)
        return cls(averaged[None], subhalo_m200[None].astype(np.float32), layers.warm_concentrations)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        detectable, log_m200 = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("detectable", "log_m200")
        )
        return cls(detectable, log_m200, parts[0].warm_concentrations)

    def select(self, lenses: Sequence[int] | np.ndarray) -> Self:
        return type(self)(self.detectable[lenses], self.log_m200[lenses], self.warm_concentrations)

    def above(self, function: MassFunction, margins: np.ndarray) -> np.ndarray:
        """[2, lenses, margins]: the subhaloes, and the field haloes, that lie more than each margin above the map."""
        log_m_hm = -np.inf if function.log_m_hm is None else function.log_m_hm
        widths = np.diff(_EDGES.clip(min=max(field.LOG_MASS[0], function.log_m_cutoff or 0)))
        numbers = (
            -np.diff(function.above(_EDGES)),
            widths * _POWER_LAW * field.warm_suppression(10**_LOG_MASS, log_m_hm),
        )
        # A halo is that much above the map where one lighter by the margin is just detectable.
        lighter = (np.arange(len(_LOG_MASS)) - margins[:, None] / np.diff(_EDGES)[0]).clip(0, len(_LOG_MASS) - 1)
        mass, lens, counts = lighter.round().astype(int), np.arange(len(self.detectable))[:, None, None], []
        for kind, log_m200 in enumerate([self.log_m200[:, None], _LOG_MASS]):
            offset = -np.log10(warm_inflation(10.0**log_m200, log_m_hm if self.warm_concentrations else -np.inf))
            place = np.interp(offset, _MEDIANS, np.arange(len(_MEDIANS)))
            node = place.astype(int).clip(max=len(_MEDIANS) - 2)
            lower, upper = (self.detectable[lens, kind, node + step, mass] for step in (0, 1))
            counts.append((lower + (upper - lower) * (place - node)) @ numbers[kind] * np.isfinite(margins))
        return np.array(counts)


def _below(limits: np.ndarray) -> np.ndarray:
    """[rows, masses]: how many of each row's `limits` lie below each mass."""
    return np.array([row.searchsorted(_LOG_MASS) for row in np.sort(limits)])
