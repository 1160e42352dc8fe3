"""A fitted model as plain numbers and pictures, in the pixels and units of the user's image."""

import math
from typing import Any

import numpy as np
import torch

from detector.fit import macro
from detector.imaging.cutout import Cutout
from detector.imaging.evidence import Solution
from simlens.lensing.grid import to_pixel
from simlens.observing.observation import Observation

_STAMP = 128


def pixel_columns(position: list[float], observation: Observation, prefix: str) -> dict[str, float]:
    sides = observation.image.shape[:0:-1]
    return {
        f"{prefix}{axis}_pixel": to_pixel(at, side, 1.0) for axis, at, side in zip("xy", position, sides, strict=True)
    }


def describe_lens(solution: Solution, observation: Observation) -> dict[str, Any]:
    lens, names = (
        macro.as_lens(solution.parameters[None]),
        ("axis_ratio", "slope", "position_angle", "shear_1", "shear_2"),
    )
    return {
        "einstein_radius": lens.einstein_radius.item() * solution.cutout.pixel_scale,
        **{name: getattr(lens, name).item() for name in names},
        **pixel_columns(solution.parameters[4:6].tolist(), observation, "lens_"),
        "centre": solution.parameters[4:6].cpu().numpy() * solution.cutout.pixel_scale,
    }


def describe(smooth: Solution, observation: Observation) -> dict[str, Any]:
    """The smooth model. Pictures are in the observation's unit, and cover the fitted part of it."""
    cutout, scale = smooth.cutout, smooth.cutout.pixel_scale
    unit, satellites = float(cutout.pixels.unit), smooth.parameters[smooth.mass.smooth_count :: 3]
    image = cutout.observation.image[0].cpu().numpy()
    return {
        **describe_lens(smooth, observation),
        "log_satellite_mass": math.log10((10**satellites).sum()) if len(satellites) else math.nan,
        "source_pixels": smooth.plane.mesh.nodes,
        "regularisation": smooth.plane.form,
        "chi_squared_per_cell": smooth.misfit,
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
        **describe_source(smooth),
    }


def _noise_factor(cutout: Cutout) -> float:
    """The measured noise over the stated one."""
    stated = cutout.observation.noise.masked_fill(cutout.observation.mask, torch.nan).nanmedian()
    return float(cutout.pixels.scatter * cutout.pixels.unit / stated)


def describe_source(smooth: Solution) -> dict[str, Any]:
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
