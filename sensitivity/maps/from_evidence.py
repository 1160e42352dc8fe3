"""Sensitivity maps from gravitational imaging, with the dark mass that Vegetti et al.'s f refers to (§6.1–6.2)."""

import math

import numpy as np
import torch
from scipy import ndimage

from detector.imaging.detector import ImagingDetector
from detector.imaging.mass import KINDS
from detector.imaging.scan import Scan
from sensitivity.maps.adaptive import labelled, map_grid
from sensitivity.maps.map import SensitivityMap
from sensitivity.samples.fitted import fitted_scene
from simlens.dark_matter.subhaloes import Host
from simlens.lens_table.rows import LensRow
from simlens.lensing.cosmology import distances
from simlens.lensing.ray_tracing import de_vaucouleurs
from simlens.profiles import power_law
from simlens.runtime.shards import Arrays

SHORTFALL = 0.15
"""Dex from the linear limit to the mass that blind refits detect half the time: see docs/validation.md."""


def imaging_map(name: str, fit: Arrays, profile: str, detector: ImagingDetector, row: LensRow | None) -> SensitivityMap:
    """The map of one analysed image. Without a table's `row`, the lens is a mock and all of its mass is dark."""
    cosmos, scale = distances(detector.config.cosmology), float(fit["pixel_scale"])
    scene = fitted_scene(fit, cosmos)
    (host,) = Host.all_of(scene, cosmos.hubble_constant)
    x, y, inside = map_grid(host, scale)
    lightest = np.where(fit["region"], Scan(profile, *fit[f"scan_{profile}"]).lightest(scale) + SHORTFALL, np.nan)
    places = [axis / scale + (side - 1) / 2 for axis, side in zip((y, x), lightest.shape, strict=True)]
    log_mass = ndimage.map_coordinates(lightest, np.round(places), order=0, cval=np.nan)
    searched = inside & ~np.isnan(log_mass)
    header = {"AREA": float(searched.sum() * scale**2)}
    stars = (0.0, 1.0) if row is None else (row.log_stellar_mass and 10**row.log_stellar_mass, row.r_eff_kpc)
    if stars[0] is not None and stars[1] is not None:
        offsets = torch.tensor(np.array([x[searched] - host.x, y[searched] - host.y]))
        shape = host.einstein_radius, *(float(fit[key]) for key in ("slope", "axis_ratio", "position_angle"))
        total = host.critical_density * power_law.convergence(offsets[0], offsets[1], *shape)
        radius = stars[1] / host.kpc_per_arcsec
        stellar = stars[0] / radius**2 * de_vaucouleurs(offsets.square().sum(0) / radius**2 + 1e-6)
        if (dark := float((total - stellar).sum()) * scale**2) > 0:
            header["MASSDARK"] = dark
    log_mass = np.where(searched, log_mass, np.where(inside, math.inf, math.nan))
    return labelled(name, log_mass, scale, host, scene.geometry, KINDS[profile], cosmos.name, detector, header)
