"""Which light is not the lensed source: whatever lacks the other images that a lens would give it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage
from skimage.morphology import local_maxima, reconstruction
from skimage.segmentation import watershed

from detector.prepare.band import Band

_PEAK, _EDGE, _CLEAR = 4.5, 2.0, 10.0
"""In σ: a peak, the edge of its basin, and a neighbour whose light is modelled."""
_FAR, _FARTHEST, _INWARD = 1.4, 2.6, 0.1
"""Einstein radii. Beyond the first, the other image may be lost in the galaxy's core, so a peak must be joined to
light further in, by the third, to count as lensed. Beyond the second, none counts."""
_MOST_NEIGHBOURS = 4
_COMPACT = 0.3
"""Arcsec: the radius that is masked about a stated neighbour."""


@dataclass(frozen=True)
class Peaks:
    """The light of one band, parted into basins. Places are x + iy, in pixels from the middle of the window."""

    light: np.ndarray
    error: np.ndarray
    basins: np.ndarray
    """1 for the first peak's, and so on."""
    pixels: tuple[np.ndarray, np.ndarray]
    """The row and column of each peak."""

    @classmethod
    def of(cls, band: Band) -> Self:
        light, error = band.seen
        significance = np.where(light > _EDGE * error, light / error, 0)
        height = np.arcsinh(significance / 8)
        labels, count = ndimage.label(local_maxima(reconstruction(height - 0.25, height)) & (significance > _PEAK))
        places = np.array(ndimage.maximum_position(light, labels, range(1, count + 1)) if count else [], int)
        rows, columns = places.reshape(-1, 2).T
        return cls(light, error, watershed(-significance, labels, mask=significance > 0), (rows, columns))

    @property
    def grid(self) -> np.ndarray:
        y, x = (np.arange(side) - (side - 1) / 2 for side in self.light.shape)
        return x + 1j * y[:, None]

    @property
    def places(self) -> np.ndarray:
        return self.grid[self.pixels]

    @property
    def significance(self) -> np.ndarray:
        return (self.light / self.error)[self.pixels]

    @property
    def power(self) -> np.ndarray:
        """The sum of the squared significance in each basin."""
        return np.bincount(self.basins.ravel(), ((self.light / self.error) ** 2).ravel())[1:]

    def unlensed(self, landing: np.ndarray, centre: complex, radius: float, tolerance: float) -> np.ndarray:
        """For each peak, under a lens whose rays have this `landing` to within `tolerance` pixels."""
        grid, verdicts = self.grid, []
        distance = abs(grid - centre) / radius
        for number, pixel in enumerate(zip(*self.pixels, strict=True), 1):
            height, alike = self.light[pixel] - self.error[pixel], abs(landing - landing[pixel]) < tolerance
            others = alike & (abs(grid - grid[pixel]) > 0.5 * radius) & (distance > 0.1) & (distance[pixel] < 2.1)
            light, error = self.light[others], self.error[others]
            # The PSF dims the smaller image of a compact source, by up to their ratio of magnifications.
            dimming = min(1, len(light) / (alike.sum() - len(light))) ** 0.7
            is_seen = ((light > 4 * error) & (light > 0.15 * height)).any()
            is_missing = len(light) > 0 and (light + 2 * error).max() < 0.3 * dimming * height
            further_in = distance < distance[pixel] - _INWARD
            is_apart = distance[pixel] > _FAR and self._inner_saddle(number, further_in) < 0.3 * height
            verdicts.append(distance[pixel] > _FARTHEST or (not is_seen and (is_missing or is_apart)))
        return np.array(verdicts, bool)

    def _inner_saddle(self, number: int, inside: np.ndarray) -> float:
        """The brightest light by which a basin is joined to another one, among the pixels `inside`."""
        own = self.basins == number
        return float(self.light[ndimage.binary_dilation(own) & ~own & (self.basins > 0) & inside].max(initial=0))

    def masked_in(self, band: Band, foreign: np.ndarray, ring: np.ndarray, stated: np.ndarray) -> Band:
        """`band` without the peaks `foreign`, nor neighbours at the places `stated`. Arcs may lie in `ring`."""
        grid, reach = self.grid, _COMPACT / band.pixel_scale
        mask, neighbours = np.zeros_like(ring), [(place.real, place.imag, reach) for place in stated]
        heights = np.where(foreign, self.significance, 0)
        for place in stated:
            mask |= abs(grid - place) < reach
        for index in np.argsort(-heights)[: foreign.sum()]:
            basin, place = self.basins == index + 1, self.places[index]
            if heights[index] > _CLEAR and len(neighbours) < _MOST_NEIGHBOURS and (abs(stated - place) > reach).all():
                neighbours.append((place.real, place.imag, max(2.0, np.sqrt(basin.sum() / np.pi) / 1.5)))
                basin &= ~ring | (self.light > 0.3 * self.light[self.pixels][index])
            mask |= basin
        return replace(band, foreign=ndimage.binary_dilation(mask), neighbours=np.array(neighbours).reshape(-1, 3))
