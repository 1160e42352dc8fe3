"""Where a search starts: a band's rough lenses, about one lens galaxy or two."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from detector.fit.foreign import Sorting
from detector.fit.rings import Ring, rings_in

_CENTRES = np.arange(-2, 3) * 0.14
"""Arcsec along each axis, at which a lens without its galaxy is tried."""
_TWIN_REACH, _TWIN_LIGHT = 1.6, 0.1
"""A second lens galaxy is looked for within so many arcsec, if its peak is this share of the first one's."""
_ARC = 0.5
"""A peak with more than this (1 − q²) / (1 + q²) is an arc, and no galaxy."""


@dataclass(frozen=True)
class Clues:
    """What a person has said about a lens. Places are in the frame."""

    radius: float | None = None
    """Arcsec."""
    images: Sequence[complex] = ()


@dataclass(frozen=True)
class Twin:
    """A second lens galaxy inside the ring."""

    place: complex
    share: float
    """Of the Einstein radius, as its light suggests."""


@dataclass(frozen=True)
class Lead:
    """A band with its rough lenses."""

    sorting: Sorting
    rings: list[Ring]
    twin: Twin | None = None
    rival: "Lead | None" = None
    """The reading with a twin, where only fits can decide."""

    @property
    def score(self) -> float:
        return max((ring.score for ring in self.rings), default=-math.inf)


def lead_of(sorting: Sorting, clues: Clues) -> Lead:
    """With one lens galaxy or, if that pairs more light, with two."""
    view, radius = sorting.blind, clues.radius
    if radius is None and len(clues.images):  # An isothermal lens's images lie as far outside its ring as inside.
        distances = abs(np.array(clues.images) - view.centre) / view.arcsec
        radius = float(distances.min() + distances.max()) / 2
    steps = np.zeros(1) if view.band.has_galaxy else _CENTRES * view.arcsec
    lead = Lead(sorting, rings_in(view, list((view.centre + steps + 1j * steps[:, None]).ravel()), radius))
    rival = _with_twin(sorting, radius) if view.band.has_galaxy else None
    if rival is not None and rival.score > 1.2 * max(lead.score, 10):
        return rival
    # A bright inner image looks like a twin too, so one that pairs little light is not worth a fit.
    return replace(lead, rival=rival) if rival is not None and rival.score > 0.5 * max(lead.score, 60) else lead


def _with_twin(sorting: Sorting, radius: float | None) -> Lead | None:
    view, band, peaks = sorting.blind, sorting.blind.band, sorting.peaks
    is_near = abs(view.to_frame(peaks.places) - view.centre) / view.arcsec < _TWIN_REACH
    heights = np.where(is_near, peaks.light[peaks.pixels], 0)
    if not heights.max(initial=0) > _TWIN_LIGHT * band.foreground.galaxy.max():
        return None
    place = peaks.places[heights.argmax()]
    top = peaks.grid[(peaks.basins == heights.argmax() + 1) & (peaks.light > heights.max() / 2)]
    spread = top - top.mean()
    if abs((spread**2).sum()) > _ARC * (abs(spread) ** 2).sum():
        return None
    both = replace(band, neighbours=np.array([[place.real, place.imag, 0.3 / band.pixel_scale]]))
    both = both.refitted(band.arcs, (0.03, 0.02, 0.01, 0.005))
    cores = (both.foreground.galaxy, complex(*band.foreground.centre)), (both.foreground.neighbours, place)
    # An Einstein radius goes as the root of the light (Faber & Jackson 1976).
    sizes = np.sqrt([max(light[abs(peaks.grid - core) * band.pixel_scale < 0.5].sum(), 1e-6) for light, core in cores])
    twin, paired = Twin(complex(view.to_frame(place)), sizes[1] / sizes.sum()), replace(view, band=both)
    centres = view.centre + (twin.place - view.centre) * twin.share * np.array([0.3, 0.65, 1, 1.3])
    rings = rings_in(paired, list(centres), radius)
    if not rings or abs(twin.place - rings[0].centre) >= 0.7 * rings[0].radius:
        return None
    return Lead(Sorting.of(paired, np.append(sorting.stated, place)), rings, twin)
