"""Fits that start with a heavy halo on each bright part of the arcs. No smooth lens comes close to such a one."""

import numpy as np
import torch

from detector.fit import macro
from detector.fit.hypotheses import PATIENCE
from detector.fit.mass import LAST, MassModel
from detector.fit.model import Model
from detector.fit.race import raced
from detector.fit.settings import EFFORTS
from detector.imaging.mass import Halo

_LOG_MASS, _PLACES, _APART = 9.7, 16, 0.25
"""The subhalo that a fit starts from, at so many bright places, so many arcsec apart."""
_SHAPES = np.array([0, 0.12, 0.12j, -0.12, -0.12j])
"""Changes of the ellipticity."""
_FINALISTS, _DETAIL = 3, EFFORTS["normal"].medium


def heavy_halo_fit(smooth: Model, halo: Halo) -> Model:
    """The best of them, on the cells of `smooth`."""
    view, count, places = smooth.views[0], smooth.mass.smooth_count, _bright_places(smooth)
    mean, width, lens = (
        torch.cat([values[:, macro.MAIN], values[:, count:]], 1)
        for values in (smooth.mass.mean, smooth.mass.width, smooth.parameters)
    )
    # With a free slope as well, too many false minima would fit.
    width[:, macro.SLOPE], mean[:, macro.LOG_RADIUS] = 0.01, lens[:, macro.LOG_RADIUS] - 0.02
    starts = mean.repeat(len(_SHAPES) + 1, 1)
    starts[:-1, macro.ELLIPTICITY] += view.tensor(np.column_stack([_SHAPES.real, _SHAPES.imag]))
    starts[-1], starts[-1, macro.SLOPE] = lens[0], 2
    haloes = view.tensor([[_LOG_MASS, place.real, place.imag] for place in places]).repeat_interleave(len(starts), 0)
    widths = view.tensor([0.4, *[0.6 * _APART * view.arcsec] * 2])
    mass = MassModel(mean.expand(len(haloes), -1), width, clumps=smooth.mass.clumps).with_clump(halo, haloes, widths)
    starts = torch.cat([starts.repeat(len(places), 1), haloes], 1)
    cells, fits = [view.cells(smooth.centre, smooth.radius, _DETAIL)], []
    for finalist in raced(view, smooth.centre, smooth.radius, mass, starts, _FINALISTS)[0]:
        host = torch.zeros_like(smooth.parameters)
        host[0, macro.MAIN], host[0, count:] = finalist[macro.MAIN], finalist[macro.COUNT : LAST.start]
        start = halo.put_in(smooth.at(smooth.mass, host), finalist[LAST])
        fit = Model.laid(smooth.views, start.mass, start.parameters, _DETAIL, cells)
        fits.append(fit.adapted(1, PATIENCE).optimised().adapted(1, PATIENCE).optimised(4))
    best = max(fits, key=lambda one: float(one.solution.log_evidence))
    return smooth.at(best.mass, best.parameters).afresh().adapted(2, PATIENCE).optimised(3)


def _bright_places(smooth: Model) -> list[complex]:
    view, places = smooth.views[0], list[complex]()
    light = view.band.blur(smooth.pictures[0]).copy()
    least = 0.1 * light.max()
    while len(places) < _PLACES and (not places or light.max() > least):
        places.append(view.grid.flat[light.argmax()])
        light[abs(view.grid - places[-1]) < _APART * view.arcsec] = -np.inf
    return places
