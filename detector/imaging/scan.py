"""The linear response to a subhalo of each mass at each place, with source and lens marginalised (§6.1)."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import ndimage

from detector.imaging.evidence import Solution
from detector.imaging.mass import LOG_MASS_PRIORS

THRESHOLD = 50.0
"""Of Δln E."""
NEAR_NEIGHBOUR, MARGIN, BRIGHT = 0.5, 0.3, 3.0
"""The searched region is where the model's S/N exceeds BRIGHT, MARGIN arcsec around, and no neighbour is near."""
LOG_MASSES = {"pseudo_jaffe": np.array([8.2, 9.0, 9.8, math.log10(4e10)]), "nfw": np.array([8.6, 9.4, 10.2, 11.0])}
_STEP, _CHUNK = 0.1, 256
_POSTERIOR_VOLUME = math.tau**1.5 * 0.04 * 0.05**2
"""Dex × arcsec², of a subhalo that is just detectable."""


def region(smooth: Solution) -> np.ndarray:
    """[H, W]: the one area that serves detections, expected counts and the dark mass."""
    cutout, (x, y) = smooth.cutout, smooth.cutout.grid
    ratio = (smooth.arcs * cutout.pixels.unit / cutout.observation.noise)[0].cpu().numpy()
    bright = (ratio > BRIGHT) & ~cutout.observation.mask[0].cpu().numpy()
    radius, (centre_x, centre_y) = float(smooth.lens.einstein_radius), smooth.lens.centre.tolist()
    inside = bright.any() & (ndimage.distance_transform_edt(~bright) * cutout.pixel_scale <= MARGIN)
    return inside & ~near_neighbour(smooth, x, y) & (np.hypot(x - centre_x, y - centre_y) <= 2 * radius)


def near_neighbour(solution: Solution, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    across, up = solution.cutout.surroundings.neighbours.T
    gaps = np.hypot(x[..., None] - across, y[..., None] - up) * solution.cutout.pixel_scale
    return (gaps < NEAR_NEIGHBOUR).any(-1)


@dataclass(frozen=True)
class Scan:
    """For each of a profile's `LOG_MASSES`, [masses, H, W], and NaN outside the region."""

    profile: str
    found: np.ndarray
    """The significance of such a halo in the smooth model's residual."""
    expected: np.ndarray
    """The significance that it would have if it were there."""

    @classmethod
    def of(cls, smooth: Solution, profile: str, searched: np.ndarray) -> Self:
        """Computed every 0.1″, and interpolated to the pixels."""
        cells, step, masses = (
            smooth.cutout.cells,
            max(1, round(_STEP / smooth.cutout.pixel_scale)),
            LOG_MASSES[profile],
        )
        chosen = ndimage.maximum_filter(searched, 2 * step - 1)[::step, ::step]
        places = np.column_stack([axis[::step, ::step][chosen] for axis in smooth.cutout.grid])
        parts = [
            smooth.projection.test(smooth.responses(-smooth.mass.deflection(profile, some, cells.x[0], cells.y[0])))
            for some in cells.x.new_tensor([[mass, *place] for mass in masses for place in places]).split(_CHUNK)
        ]
        coarse = np.zeros((2 * len(masses), *chosen.shape))
        coarse[:, chosen] = torch.cat([torch.cat(pair) for pair in parts], 1).cpu().view(len(coarse), -1)
        fine = [
            ndimage.map_coordinates(one, np.indices(searched.shape) / step, order=1, mode="nearest") for one in coarse
        ]
        return cls(profile, *np.split(np.where(searched, fine, np.nan), 2))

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
