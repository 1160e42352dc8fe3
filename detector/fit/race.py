"""The race: many quick fits from one rough lens, of which the best by evidence go on to finer ones.

The evidence of a compact source has narrow valleys and many false minima, so no single start will do.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from detector.fit import macro
from detector.fit.cells import Cells
from detector.fit.mass import MassModel
from detector.fit.rings import Ring
from detector.fit.settings import Detail
from detector.fit.smooth import Estimate, Stage, descended
from detector.fit.view import View

_ROUNDS = (Detail(15, (120, 60, 36), 10**2), 0.1), (Detail(24, (230, 100, 70), 15**2), 0.03)
"""Of the race, each with the fraction by which a model of the arcs may be wrong."""
_STEPS, _LEASH = 4, 0.06
"""In each round, and the prior width of ln θ_E there: a coarse source draws a lens towards less magnification."""
_DISTINCT = 0.7
"""Prior widths between lenses that count as different."""


def starts_about(ring: Ring, mass: MassModel, count: int) -> Tensor:
    """[count, K]: the likeliest shapes, that of the prior, and others of all kinds, in several sizes."""
    starts, turns = mass.mean.repeat(count, 1), np.arange(count)
    shapes = np.where(
        turns % 2, 0.17 * np.exp(2j * np.pi * 0.382 * (turns // 2)), ring.shapes[turns // 2 % len(ring.shapes)]
    )
    shapes[1] = complex(*mass.mean[0, macro.ELLIPTICITY].tolist())
    sizes = np.array([0, -0.03, -0.07, 0.02, 0.04, -0.09])[turns % 6]
    starts[:, macro.LOG_RADIUS] += starts.new_tensor(sizes)
    starts[:, macro.ELLIPTICITY] = starts.new_tensor(np.column_stack([shapes.real, shapes.imag]))
    return starts


def raced(
    view: View, centre: complex, radius: float, mass: MassModel, starts: Tensor, finalists: int
) -> tuple[Tensor, Tensor]:
    """The best few distinct lenses from `starts`, best first, and their log evidence. Cells follow the given ring."""
    estimate = Estimate(starts, torch.full_like(starts[:, 0], 20.0))
    mass = replace(mass, width=mass.width.index_fill(1, torch.tensor(macro.LOG_RADIUS, device=starts.device), _LEASH))
    for (detail, tolerance), survivors in zip(_ROUNDS, (min(max(4, len(starts) // 4), 12), finalists), strict=True):
        cells = _shared(view.cells(centre, radius, detail, tolerance), len(estimate))
        stage = Stage(cells=detail.cells, source_size=math.isqrt(detail.nodes), steps=_STEPS, loosening=1)
        fit = descended(cells, mass, estimate, stage)
        evidence = fit.log_evidence()
        evidence = evidence.where(evidence.isfinite() & fit.parameters.isfinite().all(1), -torch.inf)
        order = evidence.argsort(descending=True, stable=True)
        lenses = (fit.parameters / mass.width)[order].nan_to_num()
        apart = torch.cdist(lenses, lenses) > _DISTINCT
        distinct = (apart | ~torch.ones_like(apart).tril(-1)).all(1) & evidence[order].isfinite()
        order = order[distinct][:survivors]
        if not len(order):
            raise torch.linalg.LinAlgError("No start gave a finite evidence.")
        estimate, mass = fit.estimate[order], replace(mass, mean=mass.mean.expand(len(evidence), -1)[order])
    return estimate.parameters, evidence[order]


def _shared(cells: Cells, count: int) -> Cells:
    """For so many starts. They fit only the broad errors of the foreground."""
    cells = replace(cells, galaxy_errors=cells.galaxy_errors[:, :26])
    return cells.map(lambda values: values.expand(count, *values.shape[1:]))
