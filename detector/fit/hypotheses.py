"""The global search. Each rough lens, with each reading of which light is foreign, is fitted and judged.

Hypotheses mask different pixels, so their evidences cannot be compared. Each is therefore measured against no lens at
all on its own pixels: its gain is what it earns by explaining light as several images of one source.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from detector.fit import macro
from detector.fit.foreign import Sorting
from detector.fit.mass import Companion, MassModel
from detector.fit.model import Model
from detector.fit.race import raced, starts_about
from detector.fit.rings import Ring, rings_in
from detector.fit.settings import Effort
from detector.fit.view import View

PATIENCE = 30.0
"""See `Multiscale.learned`. A prior that adapts freely would flatter a wrong lens."""
_TOLERANCE, _DECISIVE = 0.02, 60.0
"""The fraction by which the arcs' model may be wrong, and the gain after which no other ring is tried."""
_TWIN_REACH, _TWIN_LIGHT = 1.6, 0.1
"""A second lens galaxy is looked for within so many arcsec, if its peak is this share of the first one's."""


@dataclass(frozen=True)
class Clues:
    """What a person has said about a lens. Places are in the frame."""

    radius: float | None = None
    """Arcsec."""
    images: Sequence[complex] = ()


@dataclass(frozen=True)
class Hypothesis:
    model: Model
    """Of one band."""
    sorting: Sorting
    ring: Ring
    gain: float

    @property
    def merit(self) -> float:
        """The gain rests on a prior for sources, and the pairs of images on none, so both count."""
        radius = self.model.radius + sum(
            float(part[0, 0]) for _, part in self.model.mass.each_clump(self.model.parameters)
        )
        return self.gain + self.ring.score_at(radius)


@dataclass(frozen=True)
class Lead:
    """A band with its rough lenses."""

    sorting: Sorting
    rings: list[Ring]
    twin: tuple[complex, float] | None = None
    """The place of a second lens galaxy, and its share of the Einstein radius."""

    @property
    def score(self) -> float:
        return max((ring.score for ring in self.rings), default=-math.inf)


def lead_of(sorting: Sorting, clues: Clues) -> Lead:
    """The rough lenses of a band, with one lens galaxy or, if that pairs more light, with two."""
    view, band = sorting.blind, sorting.blind.band
    centre = view.centre
    steps = np.zeros(1) if band.has_galaxy else np.arange(-2, 3) * 0.14 * view.arcsec
    radius = clues.radius or _radius_of(view, centre, clues.images)
    lead = Lead(sorting, rings_in(view, list((centre + steps + 1j * steps[:, None]).ravel()), radius))
    peaks = sorting.peaks
    heights = np.where(
        abs(view.to_frame(peaks.places) - centre) / view.arcsec < _TWIN_REACH,
        peaks.light[peaks.pixels],
        0,
    )
    if not band.has_galaxy or heights.max(initial=0) < _TWIN_LIGHT * band.foreground.galaxy.max():
        return lead
    place = peaks.places[heights.argmax()]
    both = replace(band, neighbours=np.array([[place.real, place.imag, 0.3 / band.pixel_scale]])).refitted(
        band.arcs, (0.03, 0.02, 0.01, 0.005)
    )
    near = (abs(peaks.grid - there) * band.pixel_scale < 0.5 for there in (complex(*band.foreground.centre), place))
    fluxes = np.sqrt(
        [
            max(light[where].sum(), 1e-6)
            for light, where in zip((both.foreground.galaxy, both.foreground.neighbours), near, strict=True)
        ]
    )
    share, twin, paired = fluxes[1] / fluxes.sum(), complex(view.to_frame(place)), replace(view, band=both)
    rings = rings_in(paired, list(centre + (twin - centre) * share * np.array([0.3, 0.65, 1, 1.3])), radius)
    rival = Lead(Sorting.of(paired, np.append(sorting.stated, place)), rings, (twin, share))
    return (
        rival
        if rival.score > 1.2 * max(lead.score, 10) and abs(twin - rings[0].centre) < 0.7 * rings[0].radius
        else lead
    )


def _radius_of(view: View, centre: complex, images: Sequence[complex]) -> float | None:
    """Arcsec. An isothermal lens's images lie as far outside its ring as inside."""
    distances = abs(np.array(images) - centre) / view.arcsec
    return float(distances.min() + distances.max()) / 2 if len(images) else None


def hypotheses_for(lead: Lead, clues: Clues, effort: Effort) -> list[Hypothesis]:
    """All that were tried, best first."""
    found: list[Hypothesis] = []
    places = lead.sorting.blind.to_frame(lead.sorting.peaks.places)
    named = np.array([abs(np.array(clues.images) - place).min(initial=np.inf) for place in places])
    for ring in lead.rings[: effort.rings]:
        if found and max(one.merit for one in found) > _DECISIVE + 2 * ring.score:
            break
        sorting = lead.sorting.by_ring(ring.centre, ring.radius)
        sorting = replace(sorting, foreign=sorting.foreign & (named > 0.25 * ring.radius))
        found += _tried(sorting, ring, lead.twin, effort)
        inside = np.where(sorting.distances(ring.centre, ring.radius) < 2.1, sorting.peaks.significance, 0)
        if (doubtful := sorting.foreign & (inside > inside.max(initial=0) / 2)).any():
            found += _tried(replace(sorting, foreign=sorting.foreign & ~doubtful), ring, lead.twin, effort)
    for _ in range(effort.rings - 1 if found else 0):
        best = max(found, key=lambda one: one.merit)
        if (peak := best.sorting.likeliest_intruder(best.model)) is None or named[peak] < 0.25 * best.ring.radius:
            break
        foreign = best.sorting.foreign | (np.arange(len(places)) == peak)
        found += (others := _tried(replace(best.sorting, foreign=foreign), best.ring, lead.twin, effort))
        if max(one.merit for one in others) < best.merit:
            break
    return sorted(found, key=lambda one: -one.merit)


def _tried(sorting: Sorting, ring: Ring, twin: tuple[complex, float] | None, effort: Effort) -> list[Hypothesis]:
    view = sorting.applied(sorting.blind, ring.centre, ring.radius)
    if len(view.band.neighbours):
        view = replace(view, band=view.band.refitted(view.band.arcs, (0.02, 0.01)))
    mass = _prior(view, ring, twin)
    lenses, evidence = raced(
        view, ring.centre, ring.radius, mass, starts_about(ring, mass, effort.starts), effort.finalists
    )
    cells, nothing = view.cells(ring.centre, ring.radius, effort.medium, _TOLERANCE), mass.mean[:, macro.MAIN].clone()
    nothing[:, macro.LOG_RADIUS] = -5
    wider = replace(effort.medium, nodes=effort.medium.nodes * 4 // 3)
    unlensed = Model.laid([view], MassModel(nothing, mass.width[:, macro.MAIN]), nothing, wider, [cells]).adapted(
        2, PATIENCE
    )
    level, found = float(unlensed.solution.log_posterior) - _negative_light(unlensed), []
    for lens in lenses[evidence > 1.1 * evidence[0] - 30]:
        model = Model.laid([view], mass, lens[None], effort.medium, [cells])
        model = model.adapted(1, PATIENCE).optimised(4).adapted(1, PATIENCE)
        found.append(
            Hypothesis(model, sorting, ring, float(model.solution.log_evidence) - _negative_light(model) - level)
        )
    return found


def _negative_light(model: Model) -> float:
    """No source has any, though the prior allows it. This is its χ² / 2."""
    return float(model.solution.lensed[0].model.clamp(max=0).square().sum()) / 2


def _prior(view: View, ring: Ring, twin: tuple[complex, float] | None) -> MassModel:
    """Mass follows the lens galaxy's light closely in place, and loosely in shape."""
    band, arcsec = view.band, view.arcsec
    centre, play, shape, spread = ring.centre, 0.15 * arcsec, 0j, 0.13
    if band.has_galaxy and len(light := band.foreground.gaussians):
        weight = light.flux * np.exp(-(np.log(2 * light.major * view.pixel / ring.radius) ** 2)) + 1e-9
        axes = view.to_frame(np.exp(1j * light.angle)) - view.to_frame(np.array(0j))
        shape = 0.7 * np.average(
            (light.major - light.minor) / (light.major + light.minor) * axes / axes.conj(), weights=weight
        )
        centre, play, spread = view.centre, 0.04 * arcsec, 0.1
    share = 0 if twin is None else twin[1]
    mean = math.log(ring.radius * (1 - share)), 2, shape.real, shape.imag, centre.real, centre.imag, 0, 0
    mass = MassModel(view.tensor([mean]), view.tensor([[0.2, 0.17, spread, spread, play, play, 0.05, 0.05]]))
    if twin is None:
        return mass
    radius = share * ring.radius
    return mass.with_clump(
        Companion(), view.tensor([radius, twin[0].real, twin[0].imag]), view.tensor([radius / 2, play, play])
    )
