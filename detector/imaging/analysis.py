"""All of gravitational imaging for one image."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from threadpoolctl import threadpool_limits

from detector.detections import OK
from detector.fit.modeller import Fitted, fit_model
from detector.fit.settings import ModelSettings
from detector.imaging.corrections import Corrections
from detector.imaging.mass import KINDS, Halo, host_of
from detector.imaging.models import SmoothModel
from detector.imaging.nested import Cache, confirm
from detector.imaging.result import ImageAnalysis
from detector.imaging.scan import THRESHOLD, Scan, near_neighbour, region
from detector.imaging.search import plain, search
from detector.imaging.verdict import Sampler, judge
from detector.prepare.cutouts import Hints, prepare
from detector.prepare.pixels import LARGEST
from simlens.observing.observation import Observation
from simlens.runtime.devices import full_precision
from simlens.runtime.settings import settings

_FIELD, _LEAST_AREA = 8.0, 0.5
"""Arcsec on a side to which a cutout is cropped, and arcsec² of the searched region."""
_OPEN_TO_APPEAL = (OK, "slope_at_limit", "poor_fit")
"""A subhalo can be what spoils the smooth model, so the search has the last word on these."""
_NO_HINTS = Hints()


@settings
class AnalysisSettings(ModelSettings):
    """The smooth model, and how a candidate is confirmed."""

    evidence: Literal["laplace", "nested"] = "laplace"
    live_points: Annotated[int, Field(ge=50, le=5000)] = 200


@torch.no_grad()
@full_precision()
def analyse(
    observation: Observation,
    config: AnalysisSettings,
    hints: Hints = _NO_HINTS,
    search_subhaloes: bool = True,
    seed: int = 0,
    cache: Cache = lambda name, compute: compute(),
) -> ImageAnalysis:
    """For a batch of one. Without `search_subhaloes` it stops once it knows what it could have found."""
    with threadpool_limits(1, "blas"):  # NumPy's own threads would spin on the cores that torch needs.
        middle = observation.cropped(min(LARGEST, round(_FIELD / float(observation.pixel_scale))))
        fitted = fit_model([(middle, hints)], config)
        result = ImageAnalysis(fitted.status, np.array(observation.image.shape[1:]))
        if fitted.model is None:
            return result
        searched = region(fitted.model)
        result = replace(result, smooth=SmoothModel.of(fitted.model, prepare(observation, [hints]), searched, config))
        if result.status not in _OPEN_TO_APPEAL:
            return result
        if searched.sum() * fitted.model.pixel_scale**2 < _LEAST_AREA:
            return replace(result, status="signal_to_noise_too_low")
        sample = partial(confirm, live_points=config.live_points, seed=seed, cache=cache)
        try:
            return _searched(result, fitted, config, search_subhaloes, sample if config.evidence == "nested" else None)
        except (torch.linalg.LinAlgError, np.linalg.LinAlgError):
            return replace(result, status="fit_failed")


def _searched(
    result: ImageAnalysis, fitted: Fitted, config: ModelSettings, search_subhaloes: bool, sample: Sampler | None
) -> ImageAnalysis:
    smooth = fitted.model
    assert smooth is not None and result.smooth is not None
    view, searched, host = smooth.views[0], result.smooth.region, host_of(smooth, config.cosmology)
    allowed = view.grid[searched | near_neighbour(smooth, view.grid)]
    places = view.tensor(np.column_stack([allowed.real, allowed.imag]))
    haloes, start = {name: Halo(name, host, smooth.pixel_scale, places) for name in KINDS}, plain(smooth, config)
    scans = {name: Scan.of(start, halo, searched) for name, halo in haloes.items()}
    result = replace(result, pseudo_jaffe_scan=scans["pseudo_jaffe"], nfw_scan=scans["nfw"])
    if not search_subhaloes:
        return result
    convergence = Corrections.over(start, searched).convergence()
    searches = search(smooth, start, haloes, scans, convergence, config)
    candidate, fault = judge(searches, fitted.hypotheses[0].model.views[0], searched, convergence, sample)
    if candidate.best.delta_log_evidence >= THRESHOLD:
        result = replace(result, status=fault or OK)
    return replace(result, candidate=candidate)
