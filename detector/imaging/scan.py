"""The linear response to a subhalo of each mass at each place, with source and lens marginalised (§6.1)."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from detector.fit.halo_scan import scanned
from detector.fit.model import Model
from detector.imaging.mass import LOG_MASS_PRIORS, Halo

THRESHOLD = 50.0
"""Of Δln E."""
NEAR_NEIGHBOUR, MARGIN, BRIGHT = 0.5, 0.3, 3.0
"""The searched region is where the model's S/N exceeds BRIGHT, MARGIN arcsec around, and no neighbour is near."""
LOG_MASSES = {"pseudo_jaffe": np.array([8.2, 9.0, 9.8, math.log10(4e10)]), "nfw": np.array([8.6, 9.4, 10.2, 11.0])}
_STEP = 0.1
_POSTERIOR_VOLUME = math.tau**1.5 * 0.04 * 0.05**2
"""Dex × arcsec², of a subhalo that is just detectable."""


def region(smooth: Model) -> np.ndarray:
    """[H, W]: the one area that serves detections, expected counts and the dark mass."""
    band, grid = smooth.views[0].band, smooth.views[0].grid
    bright = (band.blur(smooth.pictures[0]) * np.sqrt(band.stated) > BRIGHT) & ~band.mask
    inside = bright.any() & (ndimage.distance_transform_edt(~bright) * band.pixel_scale <= MARGIN)
    return inside & ~near_neighbour(smooth, grid) & (abs(grid - smooth.centre) <= 2 * smooth.radius)


def near_neighbour(model: Model, places: np.ndarray) -> np.ndarray:
    """For `places` x + iy."""
    x, y, _ = model.views[0].band.neighbours.T
    return (abs(places[..., None] - x - 1j * y) * model.pixel_scale < NEAR_NEIGHBOUR).any(-1)


@dataclass(frozen=True)
class Scan:
    """For each of a profile's `LOG_MASSES`, [masses, H, W], and NaN outside the region."""

    profile: str
    found: np.ndarray
    """The significance of such a halo in the smooth model's residual."""
    expected: np.ndarray
    """The significance that it would have if it were there."""

    @classmethod
    def of(cls, smooth: Model, halo: Halo, searched: np.ndarray) -> Self:
        """Computed every 0.1″, and interpolated to the pixels."""
        step, masses = max(1, round(_STEP / smooth.pixel_scale)), LOG_MASSES[halo.profile]
        chosen = ndimage.maximum_filter(searched, 2 * step - 1)[::step, ::step]
        places = smooth.views[0].grid[::step, ::step][chosen]
        haloes = smooth.views[0].tensor([[mass, place.real, place.imag] for mass in masses for place in places])
        values = [one.cpu().numpy() for one in scanned(smooth, halo.deflection, haloes)]
        coarse = np.zeros((2 * len(masses), *chosen.shape))
        coarse[:, chosen] = np.reshape(values, (len(coarse), -1))
        fine = [
            ndimage.map_coordinates(one, np.indices(searched.shape) / step, order=1, mode="nearest") for one in coarse
        ]
        return cls(halo.profile, *np.split(np.where(searched, fine, np.nan), 2))

    def at(self, log_mass: float, row: int, column: int) -> tuple[float, float]:
        """`found` and `expected` for any mass."""
        masses = LOG_MASSES[self.profile]
        log_expected = np.interp(log_mass, masses, np.log(self.expected[:, row, column]))
        return float(np.interp(log_mass, masses, self.found[:, row, column])), float(np.exp(log_expected))

    def lightest(self, pixel_scale: float) -> np.ndarray:
        """[H, W] the log mass whose expected Δln E reaches `THRESHOLD`; +inf where none does."""
        masses, searched = LOG_MASSES[self.profile], ~np.isnan(self.expected[0])
        volume = np.ptp(LOG_MASS_PRIORS[self.profile]) * searched.sum() * pixel_scale**2
        # Fitting the halo's three parameters gains 3/2 on average, and their prior costs its volume.
        needed = math.log(2 * (THRESHOLD - 1.5 + math.log(volume / _POSTERIOR_VOLUME))) / 2
        margin = np.log(np.where(searched, self.expected, 1e-9)) - needed
        upper = np.maximum((margin > 0).argmax(0), 1)
        below, above = (np.take_along_axis(margin, index[None], 0)[0] for index in (upper - 1, upper))
        crossing = masses[upper] - above / np.maximum(above - below, 1e-9) * np.diff(masses)[upper - 1]
        return np.where((margin > 0).any(0), crossing.clip(min=LOG_MASS_PRIORS[self.profile][0]), np.inf)
