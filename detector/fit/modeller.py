"""From the raw images of a lens to its best smooth model, with nothing known beforehand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from detector.detections import OK
from detector.fit import macro
from detector.fit.alignment import turn_between
from detector.fit.description import described
from detector.fit.foreign import Sorting
from detector.fit.hypotheses import Hypothesis, hypotheses_for
from detector.fit.leads import Clues, lead_of
from detector.fit.model import Model
from detector.fit.refinement import refined
from detector.fit.result import LensFit
from detector.fit.settings import EFFORTS, ModelSettings
from detector.fit.status import status_of
from detector.fit.uncertainty import fitted_covariance
from detector.fit.view import View
from detector.prepare.band import Band
from detector.prepare.cutouts import Hints, Place
from simlens.observing.observation import Observation
from simlens.runtime.devices import full_precision

Image = tuple[Observation, Hints]
"""A batch of one, and what is known of it."""
_SMALLEST = 32
"""Pixels on a side."""
_STRAY, _FAINT_GALAXY = 0.4, 2.0
"""A lens galaxy is doubted if it is so many arcsec from where it was expected, or peaks under so many σ."""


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
    if any(observation.mask.all() for observation, _ in images):
        return Fitted("signal_to_noise_too_low")
    try:
        return _fitted([_band(*image) for image in images], images, config)
    except (torch.linalg.LinAlgError, np.linalg.LinAlgError):
        return Fitted("fit_failed")


def _fitted(bands: Sequence[Band], images: Sequence[Image], config: ModelSettings) -> Fitted:
    hints = [hints for _, hints in images]
    turns = (turn_between(band, one, bands[0], hints[0]) for band, one in zip(bands, hints, strict=True))
    views = [View.of(band, bands[0], *turn, config.supersampling) for band, turn in zip(bands, turns, strict=True)]

    def in_frame(places: Sequence[Sequence[Place | None]]) -> np.ndarray:
        """Of the first band for which any are given."""
        given = (
            view.to_frame(view.band.in_window(some)) for view, some in zip(views, places, strict=True) if any(some)
        )
        return next(given, np.zeros(0, complex))

    satellite = in_frame([[one.satellite] for one in hints])
    radius = next((one.einstein_radius for one in hints if one.einstein_radius), None)
    clues = Clues(radius, in_frame([one.images for one in hints]).tolist())
    leads = [lead_of(Sorting.of(view, view.from_frame(satellite)), clues) for view in views]
    lead = int(np.argmax([one.score for one in leads]))
    if not (hypotheses := hypotheses_for(leads[lead], clues, EFFORTS[config.effort])):
        return Fitted("signal_to_noise_too_low")
    model = refined(hypotheses[0], lead, [one.sorting for one in leads], next(iter(satellite), None), config)
    if not model.solution.log_evidence.isfinite():
        return Fitted("fit_failed")
    verdict = status_of(model, hypotheses, float(fitted_covariance(model, config).diagonal()[macro.LOG_RADIUS]) ** 0.5)
    is_missing = all(one.has_lens_light for one, _ in images) and all(band.foreground.sign != 1 for band in bands)
    return Fitted("no_lens_galaxy" if is_missing and verdict == OK else verdict, model, hypotheses)


def _band(observation: Observation, hints: Hints) -> Band:
    """Where the lens galaxy is too faint to find, or is not there, the brightest arc would be taken for it."""
    band = Band.of(observation, hints)
    strays = np.hypot(*band.foreground.centre - band.expected) * band.pixel_scale > _STRAY
    if not band.has_galaxy or not (strays or band.foreground.galaxy.max() < _FAINT_GALAXY):
        return band
    bare = Band.of(replace(observation, has_lens_light=~observation.has_lens_light), hints)
    lit, dark = (lead_of(Sorting.of(View.of(one, one, np.eye(2)), np.zeros(0)), Clues()).score for one in (band, bare))
    return bare if dark > 1.5 * max(lit, 0) + 3 else band
