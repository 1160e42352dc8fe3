"""Whether the best subhalo of a search is a detection (Vegetti et al., §5.2), and what it weighs."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from detector.detections import OK
from detector.imaging.corrections import Corrections
from detector.imaging.cutout import Cutout
from detector.imaging.description import describe_lens, describe_source, pixel_columns
from detector.imaging.mass import deprojected
from detector.imaging.nested import Sampled
from detector.imaging.scan import THRESHOLD
from detector.imaging.search import ODD_LENS, WORTH_CHECKING, Comparison
from detector.imaging.smooth import remeshed
from simlens.observing.observation import Observation

POOR_FIT = 1.6
"""χ² per cell."""
_CLEAR_CLUMP, _SAME_PLACE, _SAME_MASS = 2.0, 0.5, 4.0
"""σ, arcsec, and a factor."""
_MULTIPOLES = 0.01


def judge(
    candidates: dict[str, Comparison],
    first: Cutout,
    searched: np.ndarray,
    observation: Observation,
    sample: Callable[[Comparison], Sampled] | None,
) -> dict[str, Any]:
    """Every criterion but that of the other bands. `first` has the lens galaxy as it was fitted blind."""
    halo, best = candidates["pseudo_jaffe"], max(candidates.values(), key=lambda one: one.delta_log_evidence)
    corrections, is_strong = Corrections.over(halo.smooth, searched), best.delta_log_evidence >= THRESHOLD
    passed = {"evidence": is_strong}
    found = {
        "delta_log_evidence": best.delta_log_evidence,
        **{f"delta_log_evidence_{profile}": one.delta_log_evidence for profile, one in candidates.items()},
        **_measure(halo, first if is_strong else None, observation),
        "log_subhalo_mass_nfw": float(candidates["nfw"].halo[0]),
        "near_neighbour": halo.is_near_neighbour,
    }
    if best.delta_log_evidence > WORTH_CHECKING:
        found["delta_log_evidence_multipoles"] = best.with_multipoles(_MULTIPOLES).delta_log_evidence
    if is_strong:
        plane = halo.smooth.plane
        coarser, turned = halo.host(nodes=plane.mesh.nodes // 2), halo.host(plane.cutout.with_turned_psf())
        clumps = [
            replace(corrections, smooth=one).clump(halo) for one in (halo.host(), coarser, turned, halo.host(first))
        ]
        found["correction_sigma"] = min(clump.significance.min() for clump in clumps)
        passed["corrections"] = found["correction_sigma"] > _CLEAR_CLUMP
        passed["consistency"] = (
            clumps[0].distance[1] < _SAME_PLACE and 1 / _SAME_MASS < clumps[0].mass_ratio[1] < _SAME_MASS
        )
        passed["neighbour"] = not halo.is_near_neighbour
    if is_strong and sample:
        sampled = sample(best)
        found |= {
            "nested_delta_log_evidence": sampled.delta_log_evidence,
            "nested_error": sampled.error,
            "nested_mesh_laplace": sampled.laplace,
            "nested_log_mass": sampled.halo[0, 0],
        }
        log_factor, *shift = sampled.halo[0] - best.halo.cpu().numpy()
        passed["evidence"] = sampled.delta_log_evidence >= THRESHOLD
        passed["consistency"] &= (
            abs(log_factor) < math.log10(_SAME_MASS) and np.hypot(*shift) * first.pixel_scale < _SAME_PLACE
        )
    if is_bent := is_strong and halo.is_bent:
        found |= describe_lens(halo.clumpy, observation) | describe_source(halo.clumpy)
    final = best.clumpy if is_strong else halo.smooth
    faults = {
        "slope_at_limit": final.slope_at_limit,
        "poor_fit": final.misfit > POOR_FIT or (is_bent and final.prior_chi_squared > ODD_LENS),
    }
    return found | {
        "failed_criteria": " ".join(name for name, held in passed.items() if not held),
        "status": next((name for name, fault in faults.items() if fault), OK),
    }


def _measure(halo: Comparison, first: Cutout | None, observation: Observation) -> dict[str, Any]:
    """Mass and place. Given `first`, they are means over refits with other meshes, lens galaxies and PSF.

    On real data those choices move the mass by more than the noise does, so their scatter joins the error.
    """
    fits, cutout = [halo.clumpy], halo.clumpy.cutout
    if first:
        cutouts = cutout, cutout.with_turned_psf(), first, cutout.refitted(halo.clumpy.arcs)
        fits += [remeshed(halo.clumpy, one).optimised() for one in cutouts]
    values = np.stack([fit.parameters.cpu().numpy() for fit in fits])
    log_mass, *place = values[:, -3:].mean(0)
    offset = (place - values[:, 4:6].mean(0)) * cutout.pixel_scale
    low, high = log_mass + np.log10(deprojected(np.hypot(*offset), np.array([0.16, 0.84])))
    return {
        **pixel_columns(place, observation, ""),
        "log_subhalo_mass": log_mass,
        "log_subhalo_mass_error": math.hypot(halo.log_mass_error, values[:, -3].std()),
        "log_deprojected_mass_16": low,
        "log_deprojected_mass_84": high,
        "distance": np.hypot(*offset),
        "offset": offset,
    }
