"""All of gravitational imaging for one image."""

import math
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field

from detector.detections import OK
from detector.imaging.corrections import Corrections
from detector.imaging.evidence import LOG_STRENGTHS, Solution
from detector.imaging.models import SmoothModel
from detector.imaging.nested import Cache, confirm
from detector.imaging.result import ImageAnalysis
from detector.imaging.scan import Scan, region
from detector.imaging.search import search
from detector.imaging.smooth import ModelSettings, fit_cutout
from detector.imaging.verdict import POOR_FIT, judge
from detector.prepare.cutouts import Hints, prepare
from simlens.observing.observation import Observation
from simlens.runtime.devices import full_precision
from simlens.runtime.settings import settings

_SMALLEST, _LEAST_AREA = 32, 0.5
"""Pixels on a side, and arcsec² of the searched region."""
_MOST_PRIOR_CHI_SQUARED, _LARGEST_SOURCE = 80.0, 0.7
"""χ² of the lens under its prior, and the source's rms size in Einstein radii."""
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
    result = ImageAnalysis("image_too_small", np.array(observation.image.shape[1:]))
    if min(result.shape) < _SMALLEST:
        return result
    try:
        smooth, first = fit_cutout(observation, hints, config)
        if hints.einstein_radius is None and _is_no_lens(smooth):
            # Too small a lens leaves a ring for its source, so the arcs' own radius is the next thing to try.
            smooth, first = fit_cutout(observation, replace(hints, einstein_radius=_arc_radius(smooth)), config)
        searched = region(smooth)
        model = SmoothModel.of(smooth, prepare(observation, [hints]), searched)
        result = replace(result, status=_status(smooth, searched), smooth=model)
        # A subhalo can be what spoils the smooth model, so the search has the last word on these two faults.
        if result.status not in (OK, "slope_at_limit", "poor_fit"):
            return result
        scans = [Scan.of(smooth, profile, searched) for profile in ("pseudo_jaffe", "nfw")]
        result = replace(result, pseudo_jaffe_scan=scans[0], nfw_scan=scans[1])
        if not search_subhaloes:
            return result
        sample = partial(confirm, live_points=config.live_points, seed=seed, cache=cache)
        convergence = Corrections.over(smooth, searched).convergence()
        searches, chosen = search(smooth, scans, convergence), sample if config.evidence == "nested" else None
        candidate, fault = judge(searches, first, searched, convergence, config.multipoles, chosen)
        return replace(result, status=fault or OK, candidate=candidate)
    except (torch.linalg.LinAlgError, np.linalg.LinAlgError):
        return replace(result, status="fit_failed")


def _is_no_lens(solution: Solution) -> bool:
    plane = solution.plane
    offset = plane.reference - (plane.reference @ plane.share)[:, None]
    size = (offset.square().sum(0) @ plane.share).sqrt() / solution.lens.einstein_radius
    return solution.prior_chi_squared > _MOST_PRIOR_CHI_SQUARED or bool(size > _LARGEST_SOURCE)


def _arc_radius(solution: Solution) -> float:
    cells, (x, y) = solution.cutout.cells, solution.lens.centre
    return float((cells.x - x).hypot(cells.y - y)[0] @ solution.plane.share) * solution.cutout.pixel_scale


def _status(solution: Solution, searched: np.ndarray) -> str:
    faults = {
        "fit_failed": not math.isfinite(solution.log_evidence),
        "signal_to_noise_too_low": searched.sum() * solution.cutout.pixel_scale**2 < _LEAST_AREA,
        "regularisation_at_limit": min(abs(solution.log_strength - limit) for limit in LOG_STRENGTHS) < 0.5,
        "not_a_lens": _is_no_lens(solution),
        "slope_at_limit": solution.slope_at_limit,
        "poor_fit": solution.misfit > POOR_FIT,
    }
    return next((name for name, fault in faults.items() if fault), OK)
