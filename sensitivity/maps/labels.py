"""The grid that maps are measured on, and all that a map must say of its lens and its detector."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from detector.detections import Detector
from sensitivity.maps.layers import MapLayers
from sensitivity.maps.map import SensitivityMap
from sensitivity.samples.sample import LensSample
from simlens.dark_matter.subhaloes import Host
from simlens.lensing.ray_tracing import de_vaucouleurs
from simlens.profiles import power_law


@dataclass(frozen=True)
class MeasuredMap:
    """A map on `map_grid`, before it is labelled."""

    log_mass: np.ndarray
    error: float = 0.0
    """Relative, of its count in CDM."""
    calls: int = 0
    searched: np.ndarray | None = None
    """Where the detector looks, if that is not everywhere."""
    layers: MapLayers | None = None
    false_positive_rate: float | None = None
    """If it is far above the detector's own on this lens."""


def map_grid(host: Host, pixel_scale: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x and y of a map's pixels in the image's frame, and which of them lie within 2θ_E."""
    half = math.ceil(2 * host.einstein_radius / pixel_scale)
    x, y = np.meshgrid(*[np.arange(-half, half + 1) * pixel_scale] * 2)
    return host.x + x, host.y + y, np.hypot(x, y) <= 2 * host.einstein_radius


def labelled(sample: LensSample, lens: int, detector: Detector, measured: MeasuredMap) -> SensitivityMap:
    """With its header and WCS."""
    one, haloes, geometry, scale = sample.lenses[lens], sample.haloes, sample.scene.geometry, sample.pixel_scale(lens)
    relation, host = "tidal" if haloes.profile == "pseudo_jaffe" else haloes.relation, one.host
    header = {
        "BAND": one.band,
        "IDENTITY": one.identity,
        "IMAGES": sample.conditions,
        "ZLENS": float(geometry.z_lens[lens]),
        "ZSOURCE": float(geometry.z_source[lens]),
        "XCENTRE": host.x,
        "YCENTRE": host.y,
        "MASSDEF": haloes.shape.mass_definition,
        "CONCREL": f"{relation} x{haloes.concentration_factor:g}, scatter {haloes.scatter:g}",
        "DARKMAT": sample.dark_matter.label,
        "COSMO": sample.cosmology.encode("ascii", "backslashreplace").decode(),
        "DETECTOR": detector.fingerprint,
        "FPRATE": measured.false_positive_rate or detector.false_positive_rate,
        "MUERROR": measured.error,
        "CALLS": measured.calls,
    }
    if measured.searched is not None:
        header["AREA"] = float(measured.searched.sum() * scale**2)
        if (dark := _dark_mass(sample, lens, measured.searched)) > 0:
            header["MASSDARK"] = dark
    wcs = sample.wcs(lens)
    wcs.wcs.crpix += len(measured.log_mass) // 2 - np.array([host.x, host.y]) / scale
    cards = {key: value for key, value in wcs.to_header().items() if not key.startswith(("WCSAXES", "MJD", "DATE"))}
    return SensitivityMap(
        one.name,
        measured.log_mass.astype(float),
        scale,
        host.einstein_radius,
        host.mass,
        header,
        cards,
        measured.layers,
    )


def _dark_mass(sample: LensSample, lens: int, searched: np.ndarray) -> float:
    """The lens model's mass less the stars', to which Vegetti et al.'s f refers (§6.2). NaN if they are unknown."""
    host, scale, model = sample.host(lens), sample.pixel_scale(lens), sample.scene.lens[lens]
    (stellar_mass, r_eff_kpc), (x, y, _) = sample.stars(lens), map_grid(host, scale)
    across, up = torch.tensor(np.array([x[searched] - host.x, y[searched] - host.y]))
    shape = host.einstein_radius, float(model.slope), float(model.axis_ratio), float(model.position_angle)
    total, radius = host.critical_density * power_law.convergence(across, up, *shape), r_eff_kpc / host.kpc_per_arcsec
    stars = stellar_mass / radius**2 * de_vaucouleurs((across**2 + up**2) / radius**2 + 1e-6)
    return float((total - stars).sum()) * scale**2
