"""Measuring a sensitivity map with a few hundred detector calls.

Rounds of real verdicts, each placed near a plausible 50% mass, fit a `Completeness`. So the detector's cheap
prediction only shapes the map between verdicts; the verdicts set its level.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from detector.detections import Detector, Predictor
from sensitivity.maps.completeness import LOG_MASSES, Completeness
from sensitivity.maps.map import SensitivityMap
from sensitivity.samples.sample import LensSample
from simlens.dark_matter.mass_function import MassFunction
from simlens.dark_matter.subhaloes import HaloSettings, Host, radii
from simlens.lensing.cosmology import Geometry
from simlens.profiles.haloes import R_MAX_PER_SCALE
from simlens.runtime.seeds import Stream
from simlens.runtime.shards import Arrays

_ROUND, _FEWEST_ROUNDS = 40, 4
_DRAWS, _FINAL_DRAWS = 32, 128
_VARIANCE_PER_COUNT = 2e-4
"""A map is finished once the variance of its CDM count, at f_sub = 0.01, is under this times the count.

That spends calls in proportion to each lens's count, which gives the sample's total the smallest error.
"""
_PREDICTION_IMAGES = 5
_TYPICAL_SIGNIFICANCE = 7.0
_EXTRAPOLATION = 0.5
"""How far a map may reach below the lightest halo that was found, in dex.

A nearly blind lens leaves the trend with mass open, and a flat trend would make haloes of any mass detectable.
"""
_BLIND = LOG_MASSES[-1] + 0.1


def measure_map(sample: LensSample, lens: int, detector: Detector, calls: int) -> Arrays:
    """The map of one lens and the relative error of its CDM count, as arrays for `as_map`."""
    host, random = sample.hosts[lens], np.random.default_rng(sample.key(Stream.MAP, lens))
    x, y, inside = map_grid(host, sample.pixel_scale(lens))
    x, y = x[inside], y[inside]
    place = ((x - host.x) + 1j * (y - host.y)) / host.einstein_radius
    model = Completeness(_log_prediction(sample, lens, detector, x, y, random), place)
    cold, pixel_mass = MassFunction(), host.mass / len(x)
    draws = model.draw(_DRAWS, random)
    rounds = np.array_split(range(calls), max(_FEWEST_ROUNDS, math.ceil(calls / _ROUND)))
    for turn, count in enumerate(map(len, rounds), 1):
        limits = draws.clip(max=_BLIND)
        # Most calls go where the counts may come from. The rest keep the whole area honest.
        counts = cold.above(limits - 0.2).mean(0)
        pixel = random.choice(len(x), count, p=0.85 * counts / counts.sum() + 0.15 / len(x))
        log_mass = np.quantile(limits[:, pixel], 0.35, axis=0) + random.normal(0, 0.1, count)
        step = np.interp(log_mass, LOG_MASSES, np.arange(len(LOG_MASSES))).round().astype(int)
        scene = sample.one_halo_each(lens, LOG_MASSES[step], x[pixel], y[pixel], random)
        model.update(step, pixel, sample.judge(detector, scene, random).detected)
        draws = model.draw(_DRAWS, random)
        totals = pixel_mass * cold.above(draws).sum(1)
        if turn >= _FEWEST_ROUNDS and totals.var() <= _VARIANCE_PER_COUNT * max(totals.mean(), 1e-3):
            break

    draws = model.draw(_FINAL_DRAWS, random).clip(min=model.lightest_found - _EXTRAPOLATION)
    log_mass, totals = np.full(inside.shape, np.nan, np.float32), cold.above(draws).sum(1)
    log_mass[inside] = representative(draws)
    error = totals.std() / (totals.mean() or 1)
    return {"log_mass": log_mass, "error": np.array(error), "calls": np.array(len(model.found))}


def representative(draws: np.ndarray) -> np.ndarray:
    """One map for `draws` [draws, pixels], with as much area below each mass as they have on average.

    Their mean would be smoother than any of them. Light haloes are so much commoner than heavy ones that a smoothed
    map expects too few. Here the pixels take the draws' pooled quantiles, in the order of their mean.
    """
    pooled = np.sort(draws, None)[len(draws) // 2 :: len(draws)]
    return pooled[draws.clip(max=_BLIND).mean(0).argsort(stable=True).argsort()]


def as_map(sample: LensSample, lens: int, detector: Detector, arrays: Arrays) -> SensitivityMap:
    """Label the result of `measure_map`."""
    header = {"MUERROR": float(arrays["error"]), "CALLS": int(arrays["calls"])}
    about = sample.hosts[lens], sample.scene.geometry[lens], sample.haloes, sample.cosmology
    return labelled(sample.names[lens], arrays["log_mass"], sample.pixel_scale(lens), *about, detector, header)


def labelled(
    name: str,
    log_mass: np.ndarray,
    pixel_scale: float,
    host: Host,
    geometry: Geometry,
    haloes: HaloSettings,
    cosmology: str,
    detector: Detector,
    extra: Mapping[str, Any],
) -> SensitivityMap:
    """A map on `map_grid`, with all that its header must say."""
    relation = "tidal" if haloes.profile == "pseudo_jaffe" else haloes.relation
    header = {
        "ZLENS": float(geometry.z_lens),
        "ZSOURCE": float(geometry.z_source),
        "XCENTRE": host.x,
        "YCENTRE": host.y,
        "MASSDEF": haloes.shape.mass_definition,
        "CONCREL": f"{relation} x{haloes.concentration_factor:g}, scatter {haloes.scatter:g}",
        "COSMO": cosmology.encode("ascii", "backslashreplace").decode(),
        "DETECTOR": detector.fingerprint,
        "FPRATE": detector.false_positive_rate,
    }
    return SensitivityMap(
        name, log_mass.astype(float), pixel_scale, host.einstein_radius, host.mass, {**header, **extra}
    )


def map_grid(host: Host, pixel_scale: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x and y of a map's pixels in the image's frame, and which of them lie within 2θ_E."""
    half = math.ceil(2 * host.einstein_radius / pixel_scale)
    x, y = np.meshgrid(*[np.arange(-half, half + 1) * pixel_scale] * 2)
    return host.x + x, host.y + y, np.hypot(x, y) <= 2 * host.einstein_radius


def _log_prediction(
    sample: LensSample,
    lens: int,
    detector: Detector,
    x: np.ndarray,
    y: np.ndarray,
    random: np.random.Generator,
) -> np.ndarray:
    """[masses, pixels], about zero at the threshold."""
    host, mass = sample.hosts[lens], 10**LOG_MASSES
    if not isinstance(detector, Predictor):
        return np.outer(LOG_MASSES - 10, np.ones_like(x))
    seed = int(random.integers(2**63))
    smooth = sample.observe(sample.scene[[lens] * _PREDICTION_IMAGES], [(seed, i) for i in range(_PREDICTION_IMAGES)])
    scale = radii(mass, host, sample.haloes) / R_MAX_PER_SCALE / host.kpc_per_arcsec
    significance = detector.predict(smooth, x, y, mass / (math.pi * host.critical_density), scale)
    return np.log(significance / _TYPICAL_SIGNIFICANCE + 1e-3)
