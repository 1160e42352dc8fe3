"""Whether a model can be believed. `detector.statuses` says what to do where it cannot."""

from collections.abc import Sequence

import numpy as np
import torch

from detector.detections import OK
from detector.fit import macro
from detector.fit.hypotheses import Hypothesis
from detector.fit.mass import SLOPES
from detector.fit.model import Model
from detector.fit.point_sources import is_quasar
from detector.fit.refinement import MOST_TOLERANCE

POOR_FIT = 1.6
"""χ² per cell."""
_FAINTEST, _LEAST_MERIT = 15.0, 8.0
"""The arcs' total S/N, and the log odds of a lens against none."""
_OTHER_RADIUS, _CLEAR_LEAD, _LOOSEST = 0.12, 6.0, 0.04
"""A model whose ln θ_E differs by the first must lose by the second in merit. The third is the largest error of it."""
_MOST_PRIOR_CHI_SQUARED = 80.0


def status_of(model: Model, hypotheses: Sequence[Hypothesis], radius_error: float) -> str:
    """`hypotheses` are those of the search, best first, and `radius_error` is that of ln θ_E."""
    best = hypotheses[0]
    rivals = [one.merit for one in hypotheses if abs(np.log(one.radius / best.radius)) > _OTHER_RADIUS]
    has_strayed = abs(np.log(model.radius / best.model.radius)) > _OTHER_RADIUS and not model.mass.clumps
    has_rival = max(rivals, default=-np.inf) > best.merit - _CLEAR_LEAD
    # Twins share a ring, which fixes only the sum of their radii.
    is_loose = radius_error > _LOOSEST and not best.model.mass.clumps
    faults = {
        "signal_to_noise_too_low": signal_to_noise(model) < _FAINTEST,
        "lensed_quasar": is_quasar(best.sorting),
        "not_a_lens": best.merit < _LEAST_MERIT or prior_chi_squared(model) > _MOST_PRIOR_CHI_SQUARED,
        "uncertain_radius": has_strayed or has_rival or is_loose,
    }
    return next((name for name, fault in faults.items() if fault), None) or fault_of(model) or OK


def fault_of(model: Model) -> str | None:
    """The faults that a subhalo could be the cause of."""
    if not SLOPES[0] + 0.02 < model.solution.lens.slope < SLOPES[1] - 0.02:
        return "slope_at_limit"
    worst = max(misfit(model, band) for band in range(len(model.views)))
    return "poor_fit" if worst > POOR_FIT or max(view.tolerance for view in model.views) >= MOST_TOLERANCE else None


def misfit(model: Model, band: int) -> float:
    """χ² per cell."""
    lensed = model.solution.lensed[band]
    return float(lensed.solved[1].square().sum() / (lensed.cells.root_weight > 0).sum().clamp(min=1))


def prior_chi_squared(model: Model) -> float:
    """χ² of the power law under its prior."""
    return float(model.solution.offset[0, macro.MAIN].square().sum())


def signal_to_noise(model: Model) -> float:
    """Of all the lensed light."""
    return float(torch.cat([one.model for one in model.solution.lensed], 1).clamp(min=0).norm())
