"""From the raw images of a lens to its best smooth model, with nothing known beforehand."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from detector.fit import status
from detector.fit.description import described
from detector.fit.foreign import Sorting
from detector.fit.hypotheses import Clues, Hypothesis, hypotheses_for, lead_of
from detector.fit.model import Model
from detector.fit.refinement import refined
from detector.fit.result import LensFit
from detector.fit.settings import EFFORTS, ModelSettings
from detector.fit.view import View
from detector.prepare.band import Band
from detector.prepare.cutouts import Hints, Place
from simlens.observing.observation import Observation
from simlens.runtime.devices import full_precision

Image = tuple[Observation, Hints]
"""A batch of one, and what is known of it."""
_SMALLEST = 32
"""Pixels on a side."""


@dataclass(frozen=True)
class Fitted:
    """A model as the fit left it, if it got that far."""

    status: str
    model: Model | None = None
    hypotheses: Sequence[Hypothesis] = ()


@torch.no_grad()
@full_precision()
def fit_lens(images: Sequence[Image], config: ModelSettings) -> LensFit:
    """One mass model for all the bands of a lens, with a source and a galaxy for each."""
    fitted = fit_model(images, config)
    return LensFit(fitted.status) if fitted.model is None else described(fitted.model, fitted.status, config)


def fit_model(images: Sequence[Image], config: ModelSettings) -> Fitted:
    """`fit_lens`, for those who go on from the model."""
    if min(min(observation.image.shape[1:]) for observation, _ in images) < _SMALLEST:
        return Fitted("image_too_small")
    try:
        bands = [Band.of(*image) for image in images]
        if fault := status.of_bands(bands):
            return Fitted(fault)
        hints = [hints for _, hints in images]
        views = [View.of(band, bands[0], _turn(one, hints[0])) for band, one in zip(bands, hints, strict=True)]

        def in_frame(places: Sequence[Sequence[Place | None]]) -> np.ndarray:
            """Of the first band for which any are given."""
            given = (
                view.to_frame(view.band.in_window(some)) for view, some in zip(views, places, strict=True) if any(some)
            )
            return next(given, np.zeros(0, complex))

        satellite, neighbours = (
            in_frame([[one.satellite] for one in hints]),
            in_frame([one.neighbours for one in hints]),
        )
        radius = next((one.einstein_radius for one in hints if one.einstein_radius), None)
        clues, stated = (
            Clues(radius, in_frame([one.images for one in hints]).tolist()),
            np.append(satellite, neighbours),
        )
        leads = [lead_of(Sorting.of(view, view.from_frame(stated)), clues) for view in views]
        lead = int(np.argmax([one.score for one in leads]))
        if not (hypotheses := hypotheses_for(leads[lead], clues, EFFORTS[config.effort])):
            return Fitted("signal_to_noise_too_low")
        model = refined(hypotheses[0], lead, [one.sorting for one in leads], next(iter(satellite), None), config)
        if not model.solution.log_evidence.isfinite():
            return Fitted("fit_failed")
        return Fitted(status.of_model(model, hypotheses), model, hypotheses)
    except (torch.linalg.LinAlgError, np.linalg.LinAlgError):
        return Fitted("fit_failed")


def _turn(hints: Hints, first: Hints) -> np.ndarray:
    if hints.sky_axes is None or first.sky_axes is None:
        return np.eye(2)
    return np.linalg.solve(first.sky_axes, hints.sky_axes)
