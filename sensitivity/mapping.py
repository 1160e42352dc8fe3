"""Measuring a sensitivity map with a few hundred detector calls.

The chance of a detection is modelled as a logistic function of the detector's own cheap prediction, plus a
trend with mass and a smooth field over the sky. Rounds of real verdicts, each placed near the current 50%
mass, fit that model. So the prediction only shapes the map between verdicts; the verdicts set its level.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, log_expit

from detector.detections import Detector, Predictor
from sensitivity.maps import SensitivityMap
from sensitivity.sample import LensSample
from simlens.cosmology import Geometry
from simlens.generator import Stream
from simlens.mass_function import MassFunction
from simlens.profiles.haloes import R_MAX_PER_SCALE
from simlens.runs import Arrays
from simlens.subhaloes import HaloSettings, Host, radii

LOG_MASSES = np.linspace(7, 11, 41)
_ROUND = 40
_VARIANCE_PER_COUNT = 6e-4
"""A map is finished once the variance of its CDM count, at f_sub = 0.01, is under this times the count.

That spends calls in proportion to each lens's count, which gives the sample's total the smallest error.
"""
_PREDICTION_IMAGES = 5
_TYPICAL_SIGNIFICANCE = 7.0
_FIELD_SPACING = 0.33
"""In Einstein radii."""


def measure_map(sample: LensSample, lens: int, detector: Detector, calls: int) -> Arrays:
    """The map of one lens and the relative error of its CDM count, as arrays for `as_map`."""
    host, random = sample.hosts[lens], np.random.default_rng(sample.key(Stream.MAP, lens))
    x, y, inside = map_grid(host, sample.pixel_scale(lens))
    x, y = x[inside], y[inside]
    model = _Completeness(_log_prediction(sample, lens, detector, x, y, random), _field_basis(host, x, y))
    cold = MassFunction()
    pixel_mass, spent = host.mass / len(x), 0
    for turn, count in enumerate(map(len, np.array_split(range(calls), max(3, math.ceil(calls / _ROUND))))):
        estimate = model.threshold(model.mean).clip(max=LOG_MASSES[-1] + 0.1)
        # Most calls go where the counts come from. The rest keep the whole area honest.
        counts = cold.above(estimate - 0.3)
        pixel = random.choice(len(x), count, p=0.7 * counts / counts.sum() + 0.3 / len(x))
        log_mass = estimate[pixel] + random.normal(0, 0.15 if turn else 0.35, count)
        step = np.interp(log_mass, LOG_MASSES, np.arange(len(LOG_MASSES))).round().astype(int)
        scene = sample.one_halo_each(lens, LOG_MASSES[step], x[pixel], y[pixel], random)
        model.update(step, pixel, sample.examine(detector, scene, random).detected)
        spent += count
        draws = random.multivariate_normal(model.mean, model.covariance, 32, method="cholesky")
        best, *others = (pixel_mass * cold.above(model.threshold(weights)).sum() for weights in (model.mean, *draws))
        if turn and np.var(others) <= _VARIANCE_PER_COUNT * max(best, 1e-3):
            break

    log_mass = np.full(inside.shape, np.nan, np.float32)
    log_mass[inside] = model.threshold(model.mean)
    return {"log_mass": log_mass, "error": np.array(np.std(others) / best if best else 0.0), "calls": np.array(spent)}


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


def _field_basis(host: Host, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """[pixels, bumps]: overlapping bumps whose squares add up to 1 everywhere."""
    axis = np.arange(-6, 7)
    centres = (axis + 1j * axis[:, None]).ravel()
    place = ((x - host.x) + 1j * (y - host.y)) / (host.einstein_radius * _FIELD_SPACING)
    bumps = np.exp(-(np.abs(place[:, None] - centres[np.abs(centres) < 6.5]) ** 2) / (2 * 0.8**2))
    return bumps / np.linalg.norm(bumps, axis=1, keepdims=True)


@dataclass
class _Completeness:
    """Bayesian logistic regression in the Laplace approximation. Weights: prediction, level, mass trend, field."""

    prediction: np.ndarray
    field: np.ndarray

    def __post_init__(self) -> None:
        bumps = self.field.shape[1]
        self.prior_mean = self.mean = np.concatenate([[6.0, 0, 0], np.zeros(bumps)])
        self.precision = np.concatenate([[2.5, 5, 1.5], np.full(bumps, 1.5)]) ** -2.0
        self.covariance = np.diag(1 / self.precision)
        self.design, self.found = np.empty((0, 3 + bumps)), np.empty(0, bool)

    def update(self, step: np.ndarray, pixel: np.ndarray, found: np.ndarray) -> None:
        """Take in verdicts on haloes of mass `LOG_MASSES[step]` at `pixel`."""
        rows = np.column_stack(
            [self.prediction[step, pixel], np.ones(len(step)), LOG_MASSES[step] - 10, self.field[pixel]]
        )
        self.design, self.found = np.vstack([self.design, rows]), np.append(self.found, found)
        for _ in range(50):
            chance = expit(self.design @ self.mean)
            curvature = (self.design.T * (chance * (1 - chance))) @ self.design + np.diag(self.precision)
            slope = self.design.T @ (self.found - chance) - self.precision * (self.mean - self.prior_mean)
            change = np.linalg.solve(curvature, slope)
            self.mean = max((self.mean + change * 0.5**halvings for halvings in range(8)), key=self._log_posterior)
            if change @ slope < 1e-8:
                break
        self.covariance = np.linalg.inv(curvature)

    def threshold(self, weights: np.ndarray) -> np.ndarray:
        """For each pixel, the log mass at which the chance first crosses 50%, interpolated; +inf if it never does."""
        logit = (
            weights[0] * self.prediction
            + (weights[1] + weights[2] * (LOG_MASSES[:, None] - 10))
            + self.field @ weights[3:]
        )
        first, pixel = (logit > 0).argmax(0), np.arange(logit.shape[1])
        above, below = logit[first, pixel], logit[np.maximum(first - 1, 0), pixel]
        overshoot = np.divide(above, above - below, out=np.zeros_like(above), where=first > 0)
        return np.where(above > 0, LOG_MASSES[first] - overshoot * (LOG_MASSES[1] - LOG_MASSES[0]), np.inf)

    def _log_posterior(self, weights: np.ndarray) -> float:
        likelihood = log_expit(np.where(self.found, 1, -1) * (self.design @ weights)).sum()
        return float(likelihood - self.precision @ (weights - self.prior_mean) ** 2 / 2)
