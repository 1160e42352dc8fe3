"""The neural detector: a model with a threshold."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from scipy.interpolate import interpn

from detector.calibration import HIGHEST_RATE, Conditions, nominal_logit
from detector.detections import OK, Detections, Detector
from detector.fit.matched_filter import SIZE, SPACING, Frame, matched_filter
from detector.fit.smooth import SmoothFit
from detector.neural.candidates import plot_candidates
from detector.neural.model import Model, model_path
from detector.prepare.pixels import Pixels
from simlens.lensing.grid import to_pixel
from simlens.observing.observation import Observation
from simlens.runtime.devices import choose_device, full_precision
from simlens.runtime.results import Figure
from simlens.runtime.settings import Positive, parse, settings

_POOR_FIT = 15.0
"""Above this misfit the residuals could hide a subhalo, so a low score is not a non-detection."""
_PREDICTION_PROBES = 64
_PREDICTED_SCALES = tuple(np.geomspace(0.01, 8, 10).tolist())


@settings
class ThresholdSettings:
    """Where a model's threshold lies."""

    false_positive_rate: Annotated[float, Field(gt=0, le=HIGHEST_RATE)] = 1e-4
    sigma: Positive | None = None
    """The paper's nominal nσ, in place of `false_positive_rate`."""
    conditions: Conditions | None = None
    """Which calibration sets the threshold. By default `real`, unless the input is known to be ideal mocks."""


class NeuralDetector(Detector):
    """Scores images with a trained model: `m1`, `m2`, `m3`, `euclid_m2`, or a file from `simlens train`.

    Further keywords are `false_positive_rate`, `sigma` and `conditions`: see `ThresholdSettings`.
    """

    def __init__(self, model: str | Path = "m2", *, device: str | torch.device | None = None, **keys: Any) -> None:
        config = parse(ThresholdSettings, keys)
        self.device, self.conditions = choose_device(device), config.conditions or "real"
        self._name, self.path, self.model = str(model), model_path(model), Model.load(model, self.device)
        calibration = self.model.calibration[config.conditions or "real"]
        self.threshold = (
            calibration.threshold(config.false_positive_rate) if config.sigma is None else nominal_logit(config.sigma)
        )
        self.false_positive_rate = (
            config.false_positive_rate if config.sigma is None else calibration.rate(self.threshold)
        )
        self.multipoles = self.model.fit.multipoles
        digest = hashlib.sha256(f"{self.model.digest()} {self.threshold:.6f}".encode())
        self.fingerprint = "nn-" + digest.hexdigest()[:12]

    @property
    def name(self) -> str:
        return self._name

    def plot_candidates(self, candidates: Sequence[tuple[str, Observation]]) -> Figure:
        return plot_candidates([(title, *self.fit(observation)) for title, observation in candidates])

    @torch.no_grad()
    @full_precision()
    def fit(self, observation: Observation) -> tuple[Pixels, SmoothFit]:
        """The blind smooth fits that the scores rest on."""
        return self.model.fitter.refit(observation.to(self.device, torch.float32))

    def __call__(self, observation: Observation) -> Detections:
        observation = observation.to(self.device, torch.float32)
        score, status, fits = self.model.score(observation)
        features, detected = fits.features, score > self.threshold
        status = np.where((status == OK) & ~detected & (features.misfit.cpu().numpy() > _POOR_FIT), "poor_fit", status)
        (height, width), (x, y) = observation.image.shape[1:], features.peak.mT.cpu().numpy()
        numbers = score, to_pixel(x, width, 1.0), to_pixel(y, height, 1.0)
        score, x, y = (np.where(status == OK, values, np.nan) for values in numbers)
        return Detections(score, detected, status, x, y)

    @torch.no_grad()
    @full_precision()
    def predict(
        self, smooth: Observation, x: np.ndarray, y: np.ndarray, mass: np.ndarray, scale: np.ndarray
    ) -> np.ndarray:
        """The matched filter's linear response, for `Detector.predict`."""
        pixels, fit = self.fit(smooth)
        reach = matched_filter(fit, Frame.of(fit), _PREDICTED_SCALES, _PREDICTION_PROBES)[1].log().cpu().numpy()
        axis = (np.arange(SIZE) - (SIZE - 1) / 2) * SPACING
        axes, estimates = (np.log(_PREDICTED_SCALES), axis, axis), []
        lenses = torch.column_stack([fit.lens.einstein_radius, fit.lens.centre]) * pixels.pixel_scale[:, None]
        for log_reach, (radius, centre_x, centre_y) in zip(reach, lenses.tolist(), strict=True):
            points = np.log(scale / radius)[:, None], (y - centre_y) / radius, (x - centre_x) / radius
            inside = np.broadcast_arrays(
                *(point.clip(ticks[0], ticks[-1]) for point, ticks in zip(points, axes, strict=True))
            )
            at_points = interpn(axes, log_reach, np.stack(inside, -1), bounds_error=False)
            estimates.append(np.exp(at_points) * mass[:, None] / radius**2)
        usable = [estimate for estimate in estimates if np.isfinite(estimate).all()]
        return np.median(usable, 0) if usable else np.zeros((len(mass), len(x)))
