"""Telling neighbours from lensed light, by a rough lens or by a fitted one."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy import ndimage

from detector.fit.model import Model
from detector.fit.view import View
from detector.prepare.foreign import Peaks
from detector.prepare.gaussians import smoothed

_ON_RING = 0.3
"""Einstein radii from the ring, within which a rough lens cannot judge a peak."""
_MAIN = 0.2
"""Of the lensed light's squared significance."""
_BLOB = 0.07
"""Arcsec: the Gaussian width of a small galaxy."""


@dataclass(frozen=True)
class Sorting:
    """The peaks of a band as it was before anything was masked in it, and which of them are foreign."""

    blind: View
    peaks: Peaks
    stated: np.ndarray
    """x + iy in the window, of galaxies that are known."""
    foreign: np.ndarray

    @classmethod
    def of(cls, view: View, stated: np.ndarray) -> Self:
        peaks = Peaks.of(view.band)
        return cls(view, peaks, stated, np.zeros(len(peaks.places), bool))

    def distances(self, centre: complex, radius: float) -> np.ndarray:
        """Of the peaks from a lens, in its Einstein radii."""
        return abs(self.blind.to_frame(self.peaks.places) - centre) / radius

    def by_ring(self, centre: complex, radius: float) -> Self:
        offset = self.blind.grid - centre
        foreign = self._unlensed(offset - radius * offset / (abs(offset) + 1e-6), centre, radius, 0.3)
        return replace(self, foreign=foreign & (abs(self.distances(centre, radius) - 1) > _ON_RING))

    def by_model(self, model: Model, band: int) -> Self:
        """On the ring, a peak changes sides only if both its other images and the model's light say so."""
        view, step = self.blind, max(1, round(0.06 * model.radius / self.blind.pixel))
        coarse = view.grid[::step, ::step]
        x, y = model.landing(band, coarse.ravel())[0, :, 0].cpu().numpy()
        landing = ndimage.map_coordinates(
            (x + 1j * y).reshape(coarse.shape), np.indices(view.grid.shape) / step, order=1, mode="nearest"
        )
        unlensed = self._unlensed(landing, model.centre, model.radius, 0.1)
        arcs = ndimage.maximum_filter(view.band.blur(model.pictures[band]), 3)
        explained = arcs[self.peaks.pixels] / self.peaks.light[self.peaks.pixels]
        off_ring = abs(self.distances(model.centre, model.radius) - 1) > _ON_RING
        kept, added = unlensed | (explained < 0.4), unlensed & (off_ring | (explained < 0.5))
        # The model was chosen for how it explains the main light, which therefore stays.
        power = self.peaks.power * ~self.foreign
        return replace(
            self, foreign=np.where(self.foreign, kept, added & ((power < _MAIN * power.sum()) | (explained < 0.5)))
        )

    def _unlensed(self, landing: np.ndarray, centre: complex, radius: float, tolerance: float) -> np.ndarray:
        view = self.blind
        centre, radius = complex(view.from_frame(np.array(centre))), radius / view.pixel
        return self.peaks.unlensed(landing / view.pixel, centre, radius, tolerance * radius + 1)

    def likeliest_intruder(self, model: Model) -> int | None:
        """The peak that a blob of unlensed light explains much better than `model` does, even on the ring itself."""
        cells, places = model.solution.layers[0].cells, self.blind.to_frame(self.peaks.places)
        if not len(candidates := np.flatnonzero(~self.foreign & (self.distances(model.centre, model.radius) < 2))):
            return None
        x, y = self.blind.tensor([places.real, places.imag])[:, candidates, None]
        width = max(_BLOB / model.pixel_scale, 0.7 * self.blind.pixel)
        blobs = (-((cells.x - x) ** 2 + (cells.y - y) ** 2) / (2 * width**2)).exp() @ cells.blur
        found, expected = (values[0] for values in model.solution.tight.test(blobs))
        share = found / expected * blobs[0].square().sum(1) / (blobs[0] @ cells.data[0])
        found = torch.where(share > 0.4, found, 0).nan_to_num()
        return int(candidates[int(found.argmax())]) if found.max() > 5 else None

    def applied(self, view: View, centre: complex, radius: float) -> View:
        """`view` with the foreign light masked, and its neighbours listed for the next fit of the foreground."""
        ring = abs(abs(view.grid - centre) / radius - 1) < _ON_RING
        return replace(view, band=self.peaks.masked_in(view.band, self.foreign, ring, self.stated))


def without_specks(view: View) -> View:
    """With faint stars, clusters and cosmic rays masked: peaks in the residual that the arcs cannot have made."""
    band = view.band
    mean, variance = smoothed(band.residual - band.arcs, band.weight, 1.0)
    height = mean - smoothed(band.residual - band.arcs, band.weight, 4.0)[0]
    near = ndimage.maximum_filter(band.arcs, 1 + 2 * round(0.15 / band.pixel_scale))
    specks = (height > 4 * np.sqrt(variance)) & (near < 1.5 * height)
    if band.has_cosmic_rays:
        specks |= (band.residual - band.arcs - 0.3 * near) * np.sqrt(band.weight) > 4
    return replace(view, band=replace(band, artefacts=band.artefacts | ndimage.binary_dilation(specks, iterations=2)))
