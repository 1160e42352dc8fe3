"""The cells that a lens's map divides its haloes among, each with its own detection threshold."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from sensitivity.maps.labels import map_grid
from sensitivity.maps.layers import CELLS, MapLayers, cell_centres
from sensitivity.maps.map import SensitivityMap
from simlens.dark_matter import field as field_haloes
from simlens.dark_matter.halo_list import HaloList
from simlens.dark_matter.mass_function import LOG_MASS_RANGE, MassFunction
from simlens.dark_matter.subhaloes import HaloSettings, Host, radii

_BLIND = 0.3
"""Dex above the heaviest halo: the threshold where nothing is detectable."""
_LIT = 0.2
"""Dex above the mass that holds an obvious galaxy: the highest threshold, as light alone may cause a detection."""


@dataclass(frozen=True)
class Pixels:
    """Subhaloes alone, in the pixels of a map."""

    map: SensitivityMap
    host: Host
    haloes: HaloSettings
    function: MassFunction

    def louder(self, margin: float) -> np.ndarray:
        """The expected haloes in each cell that are more than `margin` above its threshold."""
        threshold = np.minimum(self.map.log_mass[~np.isnan(self.map.log_mass)], LOG_MASS_RANGE[1] + _BLIND)
        return self.map.pixel_mass * self.function.above(threshold + margin)

    def drawn(self, cell: np.ndarray, heavier: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """[4, n] haloes in these cells, of the masses above which each cell expects `heavier`."""
        mass, scale = 10 ** self.function.log_mass_at(heavier / self.map.pixel_mass), self.map.pixel_scale
        x, y, inside = map_grid(self.host, scale)
        position = np.stack([x[inside][cell], y[inside][cell]]) + random.uniform(-0.5, 0.5, (2, len(cell))) * scale
        return np.stack([mass, radii(mass, self.host, self.haloes, self.function.log_m_hm, random), *position])


@dataclass(frozen=True)
class LayerCells:
    """Haloes of every kind, in the cells of a map's layers. It has the methods of `Pixels`."""

    layers: MapLayers
    host: Host
    function: MassFunction
    _louder: dict[float, np.ndarray] = field(default_factory=dict)

    def louder(self, margin: float) -> np.ndarray:
        if margin not in self._louder:
            above = [np.interp(one + margin, *tail) for one, tail in zip(self._thresholds, self._tails, strict=True)]
            self._louder[margin] = (np.stack(above, 1) * self._shares[:, None, :, None]).ravel()
        return self._louder[margin]

    def drawn(self, cell: np.ndarray, heavier: np.ndarray, random: np.random.Generator) -> HaloList:
        layers, (centres, inside) = self.layers, cell_centres()
        kind, plane, band, place = np.unravel_index(cell, (*layers.log_mass.shape[:3], inside.sum()))
        heavier, log_mass = heavier / self._shares[kind, band], np.zeros(len(cell))
        for number, (masses, above) in enumerate(self._tails):
            log_mass[plane == number] = np.interp(-heavier[plane == number], -above, masses)
        across, up, quantile, stars = random.random((4, len(cell)))
        position = (centres[inside][place] + (across - 0.5 + 1j * (up - 0.5)) * 2 / CELLS) * layers.radius[plane]
        bands = layers.band_shares
        offset = layers.scatter * ndtri((bands.cumsum()[band] - bands[band] * quantile).clip(1e-12, 1 - 1e-12))
        x, y = self.host.x + position.real, self.host.y + position.imag
        return HaloList(np.zeros_like(cell), plane, 10**log_mass, x, y, offset, stars, kind > 0)

    @cached_property
    def _shares(self) -> np.ndarray:
        """[kinds, concentrations] of a plane's haloes, in each cell."""
        return np.outer(self.layers.kind_shares, self.layers.band_shares) / cell_centres()[1].sum()

    @cached_property
    def _tails(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Of each plane: log masses, and the haloes above each."""
        return [self.layers.tail(plane, self.function, self.host.mass) for plane in range(len(self.layers.radius))]

    @cached_property
    def _thresholds(self) -> np.ndarray:
        """[planes, kinds, concentrations, cells]."""
        layers = self.layers
        highest = np.array([masses[-1] + _BLIND for masses, _ in self._tails])
        if layers.satellite_radius.any():
            lit = layers.satellite_log_m200.copy()
            lit[layers.lens_plane] = np.interp(lit[layers.lens_plane], layers.subhalo_log_m200, field_haloes.LOG_MASS)
            highest = np.minimum(highest, lit + _LIT)
        return np.minimum(layers.log_mass[..., cell_centres()[1]].swapaxes(0, 1), highest[:, None, None, None])
