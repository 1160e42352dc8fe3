"""How far a lens may depart from an ellipse: as little as its evidence allows."""

import itertools
from dataclasses import replace

import numpy as np

from detector.fit import ripples
from detector.fit.mass import MULTIPOLES, RIPPLES
from detector.fit.model import Model

_OFF = 1e-5
_RIPPLES = np.array([{(1, 2): 2, (2, 2): 2}.get(mode, 3) for mode in ripples.MODES] * 2)
GROUPS = np.concatenate([[0, 1, 1] * 2, _RIPPLES])
"""Of the waves."""
NAMES = ("lopsided", "multipoles", "twist", "ripples")
_LEVELS = ((0.02, 0.06), (0.015, 0.04), (0.1, 0.3), (0.02, 0.06))
"""The prior widths that each group may be given, besides its least."""
TYPICAL = np.array([0.03, 0.007, 0.1, 0.005])
"""The widths among real lenses."""
_COSTS = np.array([1.0, 2.0, 2.0, 4.0])
"""In log evidence, of each level. The rarer a trouble is, the more it costs."""


def least_widths(multipoles: float) -> np.ndarray:
    """Of each group, where multipoles of up to `multipoles` are always allowed."""
    return np.array([multipoles / 2] * 2 + [0] * 2).clip(min=_OFF)


def with_widths(model: Model, widths: np.ndarray) -> Model:
    """With these prior `widths` of the groups."""
    width, waves = model.mass.width.clone(), slice(MULTIPOLES.start, RIPPLES.stop)
    width[0, waves] = width.new_tensor(widths[GROUPS])
    parameters = model.parameters.clone()
    parameters[0, waves] *= width[0, waves] > 2 * _OFF
    return model.at(replace(model.mass, width=width), parameters)


def widths_of(model: Model) -> np.ndarray:
    return model.mass.width[0, MULTIPOLES.start + np.unique(GROUPS, return_index=True)[1]].cpu().numpy()


def cost_of(model: Model, multipoles: float) -> float:
    """In log evidence, of the freedom that `model` has been given."""
    levels, widths = np.array(_LEVELS), widths_of(model)[:, None]
    return float(((levels > least_widths(multipoles)[:, None]) & (levels < 1.01 * widths)).sum(1) @ _COSTS)


def preferred(model: Model, multipoles: float, may_ripple: bool) -> np.ndarray:
    """The widths with the most evidence, judged by the linear model about `model`."""
    least, linear = least_widths(multipoles), model.solution.tight
    offset = np.pad(model.solution.offset[0].cpu().numpy(), (0, linear.pull.shape[1] - model.parameters.shape[1]))
    directions = linear.directions[0].double()
    precision = (directions @ directions.mT).cpu().numpy()
    pull = linear.pull[0].cpu().numpy() + offset + precision @ offset
    options = [[low, *(level for level in levels if level > low)] for low, levels in zip(least, _LEVELS, strict=True)]
    options[NAMES.index("ripples")][1:] *= may_ripple
    choices = np.array(list(itertools.product(*(range(len(some)) for some in options))))
    widths = np.array([[some[level] for some, level in zip(options, choice, strict=True)] for choice in choices])
    scales = np.ones((len(choices), len(pull)))
    scales[:, MULTIPOLES.start : RIPPLES.stop] = (widths / widths_of(model))[:, GROUPS]
    curvature, pulls = precision * scales[:, None] * scales[..., None] + np.eye(len(pull)), pull * scales
    gains = (pulls * np.linalg.solve(curvature, pulls[..., None])[..., 0]).sum(1) - np.linalg.slogdet(curvature)[1]
    return widths[(gains / 2 - choices @ _COSTS).argmax()]
