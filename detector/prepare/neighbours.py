"""Light that is not the lensed source: neighbours, satellites and other sources' arcs, found without a lens model.

Any lens is roughly isothermal, and then an image at θ_E + δ has a partner at θ_E − δ on the opposite side, of the
same surface brightness. That gives the Einstein radius, and a peak well off the ring without a partner is foreign.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage
from skimage.morphology import h_maxima
from skimage.segmentation import watershed

from detector.prepare.pixels import Pixels
from simlens.dark_matter.galaxies import SATELLITE_REACH

_BLUR, _COMPACT = 0.06, 0.4
"""Arcsec."""
_RADII = np.arange(0.4, 3.01, 0.025)
"""The Einstein radii that are tried, in arcsec."""
_ANGLES = np.arange(120) * np.pi / 60
_ON_RING, _SINGLY_IMAGED = 0.35, 1.85
"""In Einstein radii: how far from the ring a peak must be to be doubted, and where it can have no partner."""
_PEAK, _EDGE = 5.0, 2.0
"""In σ of the smoothed image."""


@dataclass(frozen=True)
class Surroundings:
    """Of one image."""

    einstein_radius: float
    """In pixels, and good to about 10%."""
    neighbours: np.ndarray
    """[n, 2] x and y of each clear foreign peak, in pixels from the middle of the image."""
    mask: np.ndarray
    """True on all foreign light."""
    centre: np.ndarray
    """x and y of the lens, in pixels from the middle of the image."""

    @classmethod
    def of(cls, pixels: Pixels, einstein_radius: float | None = None) -> Self:
        """For a batch of one. A known `einstein_radius` is in pixels."""
        light, significance = _smoothed(pixels)
        centre = _middle(light) + complex(*pixels.centre[0].tolist())
        radius = einstein_radius or _ring(significance, centre, float(pixels.pixel_scale))
        labels, peaks = _peaks(significance)
        distance, height = np.abs(peaks - centre) / radius, _sample(light, peaks)
        partner_light, partner_significance = (
            np.array([_sample(plane, _partners(centre, peak, radius)).max() for peak in peaks])
            for plane in (light, significance)
        )
        # The PSF dims the smaller image of a compact source, by up to their ratio of magnifications.
        least = np.where(distance < 1, 0.75, 0.4 * np.sqrt(np.abs(2 / (distance + 0.01) - 1)))
        outshone = partner_light < least * height
        unseen = (partner_significance < _PEAK) & (height < height[distance < _SINGLY_IMAGED].max(initial=0) / 2)
        off_ring = (np.abs(distance - 1) > _ON_RING) & (distance > 0.2)
        foreign = (distance > _SINGLY_IMAGED) | (off_ring & (outshone | (unseen & (distance > 1))))
        basins = watershed(-significance, labels, mask=significance > _EDGE)
        mask = ndimage.binary_dilation(np.isin(basins, 1 + np.flatnonzero(foreign)), iterations=2)
        clear = peaks[foreign & (_sample(significance, peaks) > 2 * _PEAK)]
        return cls(radius, _offsets(clear, light), mask, pixels.centre[0].cpu().numpy())

    def with_neighbour(self, pixels: Pixels, place: tuple[float, float]) -> Self:
        """With a compact one at `place` pixels from the middle."""
        (row, column), radius = np.indices(self.mask.shape), _COMPACT / float(pixels.pixel_scale)
        disc = np.abs(column + 1j * row - _middle(self.mask) - complex(*place)) < radius
        others = self.neighbours[np.hypot(*(self.neighbours - place).T) > radius]
        return replace(self, neighbours=np.vstack([place, others]), mask=self.mask | disc)

    @property
    def has_satellite(self) -> bool:
        """Whether a neighbour is so near that the lens is not used to count dark haloes."""
        return bool((np.hypot(*(self.neighbours - self.centre).T) < SATELLITE_REACH * self.einstein_radius).any())


def _smoothed(pixels: Pixels) -> tuple[np.ndarray, np.ndarray]:
    """Surface brightness on the scale of the PSF, and its significance."""
    window, blur = tuple(map(slice, pixels.shape)), max(_BLUR / float(pixels.pixel_scale), 0.8)
    image, weight = (plane[0].cpu().numpy()[window] for plane in (pixels.image, pixels.weight))
    flux, total = (ndimage.gaussian_filter(plane, blur) for plane in (image * weight, weight))
    return flux / (total + 0.01), flux / np.sqrt(total + 0.01) * 2 * blur * np.sqrt(np.pi)


def _peaks(significance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Labels of the peaks that stand clear of their surroundings, and x + iy of each."""
    labels, count = ndimage.label(h_maxima(np.arcsinh(significance / 8), 0.3) & (significance > _PEAK))
    places = ndimage.maximum_position(significance, labels, range(1, count + 1)) if count else []
    return labels, np.array([complex(x, y) for y, x in places], complex)


def _middle(plane: np.ndarray) -> complex:
    return complex(plane.shape[1] - 1, plane.shape[0] - 1) / 2


def _offsets(peaks: np.ndarray, plane: np.ndarray) -> np.ndarray:
    return (peaks - _middle(plane)).view(float).reshape(-1, 2)


def _sample(plane: np.ndarray, places: np.ndarray) -> np.ndarray:
    return ndimage.map_coordinates(plane, [places.imag, places.real], order=1)


def _ring(significance: np.ndarray, centre: complex, scale: float) -> float:
    """The radius about which the most light has a partner."""
    offsets = np.linspace(-0.55, 0.55, 23)[:, None, None]
    places = centre + (1 + offsets) * _RADII[:, None] / scale * np.exp(1j * _ANGLES)
    polar = np.arcsinh((_sample(significance, places) - 1).clip(min=0) / 3)
    opposite = np.roll(ndimage.maximum_filter1d(polar, 11, mode="wrap"), len(_ANGLES) // 2, 2)[::-1]
    pairs = np.minimum(polar, opposite) ** 2 * (1 - offsets**2)
    return float(_RADII[pairs.max(0).sum(1).argmax()] / scale)


def _partners(centre: complex, peak: complex, radius: float) -> np.ndarray:
    """The places where the other image of `peak` could be."""
    reach = (2 * radius - abs(peak - centre) + radius * np.linspace(-0.2, 0.2, 9)[:, None]).clip(min=0.15 * radius)
    return centre - reach * np.exp(1j * (np.angle(peak - centre) + np.linspace(-0.6, 0.6, 25)))
