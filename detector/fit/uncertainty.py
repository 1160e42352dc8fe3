"""The errors of a fitted power law."""

import numpy as np

from detector.fit import freedoms, macro
from detector.fit.mass import MULTIPOLES, RIPPLES
from detector.fit.model import Model
from detector.fit.settings import ModelSettings

_UNSEEN = (0.005, 0.085, 0, 0, 0, 0, 0, 0)
"""The error that a fit cannot see in itself, from the galaxy, the PSF and the source's prior. With these, 68% intervals
hold the truth that often in mocks of training galaxies, under `conditions=real` and without dark haloes."""


def covariance_of(model: Model, config: ModelSettings) -> np.ndarray:
    """[8, 8] of the vector of `detector.fit.macro`."""
    return fitted_covariance(model, config) + np.diag(np.square(_UNSEEN))


def fitted_covariance(model: Model, config: ModelSettings) -> np.ndarray:
    """From the fit alone.

    A twist or a multipole that the evidence does not ask for may be there all the same, and would move the power law.
    So the errors allow for those that real lenses typically have.
    """
    directions, widths = model.solution.tight.directions[0].double(), freedoms.widths_of(model)
    scales = np.ones(len(directions))
    if config.multipoles:
        scales[MULTIPOLES.start : RIPPLES.stop] = np.maximum(1, freedoms.TYPICAL / widths)[freedoms.GROUPS]
    curvature = (directions @ directions.mT).cpu().numpy() * np.outer(scales, scales) + np.eye(len(scales))
    width = model.mass.width[0, macro.MAIN].cpu().numpy()
    return np.linalg.inv(curvature)[macro.MAIN, macro.MAIN] * np.outer(width, width)
