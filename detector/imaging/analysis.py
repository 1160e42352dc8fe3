"""All of gravitational imaging for one image, as plain numbers and pictures that can be stored."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field

from detector.detections import OK
from detector.fit import macro
from detector.imaging.corrections import Corrections
from detector.imaging.cutout import Cutout
from detector.imaging.evidence import LOG_STRENGTHS, Solution
from detector.imaging.mass import KINDS, SLOPES, deprojected
from detector.imaging.nested import Cache, confirm
from detector.imaging.scan import THRESHOLD, Scan, region
from detector.imaging.search import ODD_LENS, WORTH_CHECKING, Comparison, search
from detector.imaging.smooth import Hints, ModelSettings, fit_cutout
from simlens.grid import to_pixel
from simlens.observation import Observation
from simlens.runs import Arrays
from simlens.settings import settings

Depth = Literal["model", "scan", "search"]
_SMALLEST, _LEAST_AREA = 32, 0.5
"""Pixels on a side, and arcsec² of the searched region."""
_POOR_FIT, _MOST_STRAIN, _LARGEST_SOURCE = 1.6, 80.0, 0.7
"""χ² per cell; χ² of the lens under its prior; rms size in Einstein radii."""
_CLEAR_CLUMP, _SAME_PLACE, _SAME_MASS = 2.0, 0.5, 4.0
"""σ, arcsec, and a factor."""
_MULTIPOLES, _STAMP = 0.01, 128


@settings
class AnalysisSettings(ModelSettings):
    """The smooth model, and how a candidate is confirmed."""

    evidence: Literal["laplace", "nested"] = "laplace"
    live_points: Annotated[int, Field(ge=50, le=5000)] = 200


@torch.no_grad()
def analyse(
    observation: Observation,
    config: AnalysisSettings,
    hints: Hints | None = None,
    until: Depth = "search",
    seed: int = 0,
    cache: Cache = lambda name, compute: compute(),
) -> Arrays:
    """For a batch of one. docs/imaging.md lists the numbers. Unless `status` is "ok", some or all are absent."""
    if min(observation.image.shape[1:]) < _SMALLEST:
        return {"status": np.array("image_too_small")}
    try:
        smooth, first = fit_cutout(observation, hints or Hints(), config)
        searched = region(smooth)
        found = _describe(smooth, observation) | {"region": searched, "status": _status(smooth, searched)}
        if until != "model" and found["status"] in (OK, "poor_fit"):
            scans = [Scan.of(smooth, kind, searched) for kind in KINDS.values()]
            found |= {f"scan_{scan.profile}": np.stack([scan.found, scan.expected]) for scan in scans}
            if until == "search":
                found |= _judge(search(smooth, scans), first, searched, observation, config, seed, cache)
    except (torch.linalg.LinAlgError, np.linalg.LinAlgError):
        return {"status": np.array("fit_failed")}
    return {key: np.asarray(value) for key, value in found.items()}


def _status(solution: Solution, searched: np.ndarray) -> str:
    plane = solution.plane
    offset = plane.reference - (plane.reference @ plane.share)[:, None]
    faults = {
        "fit_failed": not math.isfinite(solution.log_evidence),
        "signal_to_noise_too_low": searched.sum() * solution.cutout.pixel_scale**2 < _LEAST_AREA,
        "regularisation_at_limit": min(abs(solution.log_strength - limit) for limit in LOG_STRENGTHS) < 0.5,
        "not_a_lens": solution.strain > _MOST_STRAIN
        or (offset.square().sum(0) @ plane.share).sqrt() > _LARGEST_SOURCE * solution.parameters[0].exp(),
        "poor_fit": _misfit(solution) > _POOR_FIT,
    }
    return next((name for name, fault in faults.items() if fault), OK)


def _misfit(solution: Solution) -> float:
    return float(solution.projection.residual.square().sum() / len(solution.plane.share))


def _pixel(position: list[float], observation: Observation, prefix: str) -> dict[str, float]:
    sides = observation.image.shape[:0:-1]
    return {
        f"{prefix}{axis}_pixel": to_pixel(at, side, 1.0) for axis, at, side in zip("xy", position, sides, strict=True)
    }


def _lens(solution: Solution, observation: Observation) -> dict[str, Any]:
    lens, names = (
        macro.as_lens(solution.parameters[None]),
        ("axis_ratio", "slope", "position_angle", "shear_1", "shear_2"),
    )
    return {
        "einstein_radius": lens.einstein_radius.item() * solution.cutout.pixel_scale,
        **{name: getattr(lens, name).item() for name in names},
        **_pixel(solution.parameters[4:6].tolist(), observation, "lens_"),
        "centre": solution.parameters[4:6].cpu().numpy() * solution.cutout.pixel_scale,
    }


def _describe(smooth: Solution, observation: Observation) -> dict[str, Any]:
    """The smooth model. Pictures are in the observation's unit, and cover the fitted part of it."""
    cutout, scale = smooth.cutout, smooth.cutout.pixel_scale
    unit, satellites = float(cutout.pixels.unit), smooth.parameters[smooth.mass.smooth_count :: 3]
    image = cutout.observation.image[0].cpu().numpy()
    return {
        **_lens(smooth, observation),
        "log_satellite_mass": math.log10((10**satellites).sum()) if len(satellites) else math.nan,
        "source_pixels": smooth.plane.mesh.nodes,
        "regularisation": smooth.plane.form,
        "chi_squared_per_cell": _misfit(smooth),
        "noise_correlation": float(cutout.pixels.correlation),
        "pixel_scale": scale,
        "z_lens": float(observation.z_lens),
        "z_source": float(observation.z_source),
        "psf": observation.psf[0].cpu().numpy(),
        "image": image,
        "corner": np.subtract(observation.image.shape[1:], image.shape)[::-1] // 2,
        "noise": cutout.observation.noise[0].cpu().numpy() * _noise_factor(cutout),
        "mask": cutout.observation.mask[0].cpu().numpy(),
        "galaxy": cutout.background + unit * smooth.galaxy_change[0].cpu().numpy(),
        "arcs": unit * smooth.arcs[0].cpu().numpy(),
        **_source_stamp(smooth),
    }


def _noise_factor(cutout: Cutout) -> float:
    """The measured noise over the stated one."""
    stated = cutout.observation.noise.masked_fill(cutout.observation.mask, torch.nan).nanmedian()
    return float(cutout.pixels.scatter * cutout.pixels.unit / stated)


def _source_stamp(smooth: Solution) -> dict[str, Any]:
    """The source on a square grid that holds nearly all of its light, as flux per grid pixel."""
    cells, share, scale = smooth.cutout.cells, smooth.plane.share, smooth.cutout.pixel_scale
    landing = smooth.mass.landing(smooth.parameters[None], cells.x[0], cells.y[0])[0]
    centre = landing @ share
    reach, order = (landing - centre[:, None]).abs().amax(0).sort()
    spacing = 2.4 * float(reach[share[order].cumsum(0) < 0.98].max().clamp(min=2)) / _STAMP
    axis = (torch.arange(_STAMP, device=centre.device) - (_STAMP - 1) / 2) * spacing
    points = centre[:, None] + torch.cartesian_prod(axis, axis).flip(1).mT
    taper = np.clip(np.minimum(np.arange(_STAMP), np.arange(_STAMP)[::-1]) / (_STAMP / 12), 0, 1)
    stamp = smooth.brightness(points).reshape(_STAMP, _STAMP) * np.outer(taper, taper)
    return {
        "source": stamp * float(smooth.cutout.pixels.unit) * spacing**2,
        "source_centre": centre.cpu().numpy() * scale,
        "source_scale": spacing * scale,
    }


def _judge(
    candidates: dict[str, Comparison],
    first: Cutout,
    searched: np.ndarray,
    observation: Observation,
    config: AnalysisSettings,
    seed: int,
    cache: Cache,
) -> dict[str, Any]:
    """The best subhalo, and the first three criteria of §5.2."""
    halo, best = candidates["pseudo_jaffe"], max(candidates.values(), key=lambda one: one.delta_log_evidence)
    smooth, scale, delta = halo.smooth, halo.smooth.cutout.pixel_scale, best.delta_log_evidence
    log_mass, offset = float(halo.halo[0]), ((halo.halo[1:] - halo.clumpy.parameters[4:6]) * scale).cpu().numpy()
    low, high = log_mass + np.log10(deprojected(np.hypot(*offset), np.array([0.16, 0.84])))
    corrections, passed = Corrections.over(smooth, searched), {"evidence": delta >= THRESHOLD}
    found = {
        "delta_log_evidence": delta,
        **{f"delta_log_evidence_{profile}": one.delta_log_evidence for profile, one in candidates.items()},
        **_pixel(halo.halo[1:].tolist(), observation, ""),
        "log_subhalo_mass": log_mass,
        "log_subhalo_mass_error": halo.log_mass_error,
        "log_deprojected_mass_16": low,
        "log_deprojected_mass_84": high,
        "log_subhalo_mass_nfw": float(candidates["nfw"].halo[0]),
        "distance": np.hypot(*offset),
        "offset": offset,
        "near_neighbour": halo.is_near_neighbour,
        "convergence": corrections.convergence(),
    }
    if delta > WORTH_CHECKING:
        found["delta_log_evidence_multipoles"] = best.with_multipoles(_MULTIPOLES).delta_log_evidence
    if passed["evidence"]:
        variants = (
            halo.host(nodes=smooth.plane.mesh.nodes // 2),
            halo.host(smooth.cutout.with_turned_psf()),
            halo.host(first),
        )
        clump, *others = (replace(corrections, smooth=host).clump(halo) for host in (halo.host(), *variants))
        found["correction_sigma"] = min(one.significance.min() for one in (clump, *others))
        passed["corrections"] = found["correction_sigma"] > _CLEAR_CLUMP
        passed["consistency"] = clump.distance[1] < _SAME_PLACE and 1 / _SAME_MASS < clump.mass_ratio[1] < _SAME_MASS
        passed["neighbour"] = not halo.is_near_neighbour
    if passed["evidence"] and config.evidence == "nested":
        sampled = confirm(best, config.live_points, seed, cache)
        found |= {
            "nested_delta_log_evidence": sampled.delta_log_evidence,
            "nested_error": sampled.error,
            "nested_mesh_laplace": sampled.laplace,
            "nested_log_mass": sampled.halo[0, 0],
        }
        shift = sampled.halo[0] - best.halo.cpu().numpy()
        passed["evidence"] = sampled.delta_log_evidence >= THRESHOLD
        passed["consistency"] &= abs(shift[0]) < math.log10(_SAME_MASS) and np.hypot(*shift[1:]) * scale < _SAME_PLACE
    if passed["evidence"] and halo.is_bent:
        found |= _lens(halo.clumpy, observation) | _source_stamp(halo.clumpy)
    final = best.clumpy if passed["evidence"] else smooth
    faults = {
        "slope_at_limit": not SLOPES[0] + 0.02 < final.parameters[1] < SLOPES[1] - 0.02,
        "poor_fit": _misfit(final) > _POOR_FIT or (passed["evidence"] and halo.is_bent and final.strain > ODD_LENS),
    }
    return found | {
        "failed_criteria": " ".join(name for name, held in passed.items() if not held),
        "status": next((name for name, fault in faults.items() if fault), OK),
    }
