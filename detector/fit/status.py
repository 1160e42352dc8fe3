"""Whether a model can be believed. `detector.statuses` says what to do where it cannot."""

from collections.abc import Sequence

import numpy as np

from detector.fit.hypotheses import Hypothesis
from detector.fit.model import Model
from detector.prepare.band import Band


def of_bands(bands: Sequence[Band]) -> str | None:
    return None


def of_model(model: Model, hypotheses: Sequence[Hypothesis]) -> str:
    return "ok"


def misfit(model: Model, band: int) -> float:
    """χ² per cell."""
    lensed = model.solution.lensed[band]
    return float(lensed.solved[1].square().sum() / (lensed.cells.root_weight > 0).sum().clamp(min=1))


def signal_to_noise(model: Model) -> float:
    """Of all the lensed light."""
    return float(np.sqrt(sum(float(one.model.clamp(min=0).square().sum()) for one in model.solution.lensed)))
