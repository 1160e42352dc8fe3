"""From the best hypothesis to the final model: all bands, finer cells, and whatever freedom the evidence asks for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage
from scipy.optimize import brentq

from detector.fit import freedoms, macro
from detector.fit.foreign import Sorting, without_specks
from detector.fit.halo_scan import scanned
from detector.fit.hypotheses import PATIENCE, Hypothesis
from detector.fit.mass import Companion, MassModel
from detector.fit.model import Model
from detector.fit.settings import EFFORTS, ModelSettings
from detector.fit.solution import Lensed
from detector.fit.view import View

_OFFSET, _LUMINOUS = 0.05, 0.04
"""Arcsec: the prior widths of a band's offset, and of a companion's place about its light."""
_COMPANION_SIGMA, _COMPANION_REACH = 3.0, 2.5
"""A neighbour within so many Einstein radii gets a mass, if the arcs show one by so many σ."""
_WIDENINGS = (0.15, 0.3, 0.45)
"""Pixels² of variance."""
_EXTREME, _HELD = 3.0, 0.03
"""Prior widths from the usual slope, and the prior width that holds it there."""
_WORTH_MORE_NODES, _WORTH_A_WIDER_PSF, _WORTH_AN_EXTREME = 5.0, 3.0, 5.0
"""In log evidence."""
_ROUGH, MOST_TOLERANCE = 1.25, 0.2
"""χ² per cell on the arcs, beyond which their model is given a fractional error, and the largest such error."""


def refined(
    best: Hypothesis, lead: int, sortings: Sequence[Sorting], satellite: complex | None, config: ModelSettings
) -> Model:
    """`sortings` are of all bands, of which `best` is a model of the one at `lead`. A `satellite` is in the frame.

    Steps follow the peak of the posterior, which under a smooth ring can slide to an extreme slope that the evidence
    does not prefer. Such a fit must therefore beat one whose slope is held near the usual value.
    """
    free = _refined(best, lead, sortings, satellite, config)
    if not abs(free.solution.offset[0, macro.SLOPE]) > _EXTREME:
        return free
    start = _with_slope_width(best.model, _HELD).optimised().afresh().adapted(2, PATIENCE)
    held = _refined(replace(best, model=start), lead, sortings, satellite, config)
    held = _with_slope_width(held, float(free.mass.width[0, macro.SLOPE]))
    ours, theirs = (free.at(one.mass, one.parameters).afresh().adapted(3).solution.log_evidence for one in (free, held))
    return free if ours > theirs + _WORTH_AN_EXTREME else held


def _with_slope_width(model: Model, width: float) -> Model:
    widths = model.mass.width.clone()
    widths[0, macro.SLOPE] = width
    return model.at(replace(model.mass, width=widths), model.parameters)


def _refined(
    best: Hypothesis, lead: int, sortings: Sequence[Sorting], satellite: complex | None, config: ModelSettings
) -> Model:
    effort, first = EFFORTS[config.effort], best.model
    sortings = [
        best.sorting if band == lead else one.by_ring(first.centre, best.ring.radius)
        for band, one in enumerate(sortings)
    ]
    views = [one.applied(one.blind, first.centre, best.ring.radius) for one in sortings]
    views[lead] = first.views[0]
    mass, parameters = _completed(first, views, config.multipoles)
    old = [first.sources[0] if band == lead else None for band in range(len(views))]
    model = Model.laid(views, mass, parameters, effort.medium, old=old).adapted(1, PATIENCE)
    if len(views) > 1:
        model = model.optimised(4).adapted()
    pairs = enumerate(zip(sortings, model.with_arcs(), strict=True))
    views = [one.by_model(model, band).applied(view, model.centre, best.ring.radius) for band, (one, view) in pairs]
    model = model.recut([without_specks(refitted(view)) for view in views]).adapted().optimised(4)
    model = _with_companions(model, lead, satellite)
    model = freed(_with_fitted_psfs(model), config).adapted()
    fine = replace(effort.fine, regularisation=config.regularisation)
    sizes = sorted(config.source_pixels or [fine.nodes])
    model = model.recut([without_specks(refitted(view)) for view in model.with_arcs()], replace(fine, nodes=sizes[0]))
    model = model.adapted().optimised(3)
    for size in sizes[1:]:
        finer = model.recut(model.views, replace(fine, nodes=size), same_cells=True).adapted(2)
        if not finer.solution.log_posterior > model.adapted().solution.log_posterior + _WORTH_MORE_NODES:
            break
        model = finer
    model = freed(model, config).adapted()
    views = tolerant(model)
    if any(view.tolerance for view in views):
        model = model.recut(views).adapted()
    return model.optimised(5)


def refitted(view: View) -> View:
    """With its foreground fitted to what its arcs leave."""
    return replace(view, band=view.band.refitted(view.band.arcs, (0.01, 0.005)))


def _completed(model: Model, views: Sequence[View], multipoles: float) -> tuple[MassModel, torch.Tensor]:
    """The mass model with waves and bands' offsets, and the parameters in its terms."""
    mass, view, bands = model.mass, views[0], len(views)
    offset = (_OFFSET if all(one.band.has_galaxy for one in views) else 3 * _OFFSET) * view.arcsec
    offsets = [width for one in views[1:] for width in (offset, offset, one.turn_error)]
    widths = view.tensor([[*freedoms.least_widths(multipoles)[freedoms.GROUPS], *offsets]])
    mean, width, parameters = (
        torch.cat([values[:, macro.MAIN], extra, values[:, macro.EXTRA]], 1)
        for values, extra in ((mass.mean, 0 * widths), (mass.width, widths), (model.parameters, 0 * widths))
    )
    return MassModel(mean, width, len(freedoms.GROUPS), bands, mass.clumps), parameters


def freed(model: Model, config: ModelSettings, may_ripple: bool = True) -> Model:
    """With the departures from an ellipse that the evidence asks for."""
    if not config.multipoles:
        return model
    widths = freedoms.preferred(model, config.multipoles, may_ripple)
    return model if np.allclose(widths, freedoms.widths_of(model)) else freedoms.with_widths(model, widths).optimised(4)


def _with_fitted_psfs(model: Model) -> Model:
    """Each band's PSF is widened for as long as the evidence gains. Resampling often blurs more than is stated."""

    def tried(views: Sequence[View]) -> tuple[Model, np.ndarray]:
        trial = model.recut(views).adapted()
        parts = (one.inversion.log_occam_factor() - one.solved[1].square().sum() / 2 for one in trial.solution.lensed)
        return trial, torch.cat(list(parts)).cpu().numpy()

    (best, evidence), gains = tried(model.views), np.ones(len(model.views), bool)
    for variance in _WIDENINGS:
        side = np.array([variance / 2, 1 - variance, variance / 2])
        kernel = np.outer(side, side)
        wider = [
            replace(view, band=view.band.with_psf(ndimage.correlate(view.band.psf, kernel))) for view in model.views
        ]
        trial, score = tried(wider)
        gains &= score > evidence + _WORTH_A_WIDER_PSF
        if not gains.any():
            break
        views = [new if gain else old for new, old, gain in zip(trial.views, best.views, gains, strict=True)]
        best, evidence = trial if gains.all() else best.recut(views), score
    return best


def _with_companions(model: Model, lead: int, satellite: complex | None) -> Model:
    view, arcsec = model.views[lead], 1 / model.pixel_scale
    places = view.to_frame(view.band.neighbours[:, 0] + 1j * view.band.neighbours[:, 1])
    places = places[abs(places - model.centre) < _COMPANION_REACH * model.radius]
    for place in ([] if satellite is None else [satellite]) + sorted(places, key=lambda one: abs(one - model.centre)):
        known = [complex(*values[0, 1:].tolist()) for _, values in model.mass.each_clump(model.parameters)]
        if any(abs(place - other) < 0.3 * arcsec for other in known):
            continue
        found, expected = map(float, scanned(model, Companion().deflection, view.tensor([[1, place.real, place.imag]])))
        if place == satellite or found > _COMPANION_SIGMA:
            widths = view.tensor([0.15 * model.radius, _LUMINOUS * arcsec, _LUMINOUS * arcsec])
            mass = model.mass.with_clump(Companion(), view.tensor([0, place.real, place.imag]), widths)
            radius = np.clip(found / expected / 2, 0.005 * model.radius, 0.05 * model.radius)
            start = view.tensor([[radius, place.real, place.imag]])
            model = model.at(mass, torch.cat([model.parameters, start], 1)).optimised().adapted().optimised(4)
    return model


def tolerant(model: Model) -> list[View]:
    """The views, with the fractional error that brings the misfit of their arcs down to the noise."""
    return [
        replace(view, tolerance=_tolerance(one)) for view, one in zip(model.views, model.solution.lensed, strict=True)
    ]


def _tolerance(lensed: Lensed) -> float:
    arcs, left = (values[0, : lensed.inversion.cells].cpu().numpy() for values in (lensed.model, lensed.solved[1]))
    arcs, left = arcs[arcs > 5], left[arcs > 5]

    def excess(tolerance: float) -> float:
        return float((left**2 / (1 + (tolerance * arcs) ** 2)).mean()) - 1

    if len(arcs) < 20 or excess(0) < _ROUGH - 1 + 2 * np.sqrt(2 / len(arcs)):
        return 0.0
    return brentq(excess, 0, MOST_TOLERANCE) if excess(MOST_TOLERANCE) < 0 else MOST_TOLERANCE
