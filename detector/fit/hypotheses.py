"""The global search. Each rough lens, with each reading of which light is foreign, is fitted and judged.

Hypotheses mask different pixels, so their evidences cannot be compared. Each is therefore measured against no lens at
all on its own pixels: its gain is what it earns by explaining light as several images of one source.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from detector.fit import macro
from detector.fit.foreign import Sorting
from detector.fit.leads import Clues, Lead, Twin
from detector.fit.mass import Companion, MassModel
from detector.fit.model import Model
from detector.fit.race import raced, starts_about
from detector.fit.rings import Ring
from detector.fit.settings import Effort
from detector.fit.view import View

PATIENCE = 30.0
"""See `Multiscale.learned`. A prior that adapts freely would flatter a wrong lens."""
_TOLERANCE, _DECISIVE = 0.02, 60.0
"""The fraction by which the arcs' model may be wrong, and the gain after which no other ring is tried."""


@dataclass(frozen=True)
class Hypothesis:
    model: Model
    """Of one band."""
    sorting: Sorting
    ring: Ring
    gain: float

    @property
    def radius(self) -> float:
        """The Einstein radius, with that of any twin."""
        return self.model.radius + sum(
            float(part[0, 0]) for _, part in self.model.mass.each_clump(self.model.parameters)
        )

    @property
    def merit(self) -> float:
        """The gain rests on a prior for sources, and the pairs of images on none, so both count."""
        return self.gain + self.ring.score_at(self.radius)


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
    found += [] if lead.rival is None else hypotheses_for(lead.rival, clues, effort)
    return sorted(found, key=lambda one: -one.merit)


def _tried(sorting: Sorting, ring: Ring, twin: Twin | None, effort: Effort) -> list[Hypothesis]:
    view = sorting.applied(sorting.blind, ring.centre, ring.radius)
    if len(view.band.neighbours):
        view = replace(view, band=view.band.refitted(view.band.arcs, (0.02, 0.01)))
    mass = _prior(view, ring, twin)
    starts = starts_about(ring, mass, effort.starts)
    lenses, evidence = raced(view, ring.centre, ring.radius, mass, starts, effort.finalists)
    cells, nothing = view.cells(ring.centre, ring.radius, effort.medium, _TOLERANCE), mass.mean[:, macro.MAIN].clone()
    nothing[:, macro.LOG_RADIUS] = -5
    no_lens, wider = MassModel(nothing, mass.width[:, macro.MAIN]), effort.medium.nodes * 4 // 3
    unlensed = Model.laid([view], no_lens, nothing, replace(effort.medium, nodes=wider), [cells]).adapted(2, PATIENCE)
    level, found = float(unlensed.solution.log_posterior) - _negative_light(unlensed), []
    for lens in lenses[evidence > 1.1 * evidence[0] - 30]:
        model = Model.laid([view], mass, lens[None], effort.medium, [cells])
        model = model.adapted(1, PATIENCE).optimised(4).adapted(1, PATIENCE)
        gain = float(model.solution.log_evidence) - _negative_light(model) - level
        found.append(Hypothesis(model, sorting, ring, gain))
    return found


def _negative_light(model: Model) -> float:
    """No source has any, though the prior allows it. This is its χ² / 2."""
    return float(model.solution.lensed[0].model.clamp(max=0).square().sum()) / 2


def _prior(view: View, ring: Ring, twin: Twin | None) -> MassModel:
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
    share = 0 if twin is None else twin.share
    mean = math.log(ring.radius * (1 - share)), 2, shape.real, shape.imag, centre.real, centre.imag, 0, 0
    mass = MassModel(view.tensor([mean]), view.tensor([[0.2, 0.17, spread, spread, play, play, 0.05, 0.05]]))
    if twin is None:
        return mass
    radius, place = share * ring.radius, twin.place
    return mass.with_clump(Companion(), *view.tensor([[radius, place.real, place.imag], [radius / 2, play, play]]))
