"""The neural detector: a model with a threshold."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from scipy.interpolate import interpn

from detector.detections import OK, Detections
from detector.fit.matched_filter import SIZE, SPACING, Frame, matched_filter
from detector.fit.smooth import SmoothFit
from detector.neural.calibration import HIGHEST_RATE, Conditions, nominal_logit
from detector.neural.model import Model, model_path
from detector.prepare.pixels import Pixels
from simlens.lensing.grid import to_pixel
from simlens.observing.observation import Observation
from simlens.profiles.haloes import NFW
from simlens.runtime.devices import choose_device
from simlens.runtime.settings import PathText, Positive, parse, settings

REAL_MULTIPOLES = 0.01
"""What real lenses are taken to have."""
_POOR_FIT = 15.0
"""Above this misfit the residuals could hide a subhalo, so a low score is not a non-detection."""
_PREDICTION_PROBES = 64
_PREDICTED_SCALES = tuple(np.geomspace(0.01, 8, 10).tolist())


@settings
class ThresholdSettings:
    """Which model, and where its threshold lies."""

    model: PathText | None = None
    """A shipped model or a file. By default the shipped one that suits the images: see `suited_model`."""
    false_positive_rate: Annotated[float, Field(gt=0, le=HIGHEST_RATE)] = 1e-4
    sigma: Positive | None = None
    """The paper's nominal nσ, in place of `false_positive_rate`."""
    conditions: Conditions | None = None
    """Which calibration sets the threshold. By default `real`, unless the input is known to be ideal mocks."""


def suited_model(pixel_scale: float, multipoles: float) -> str:
    """The most sensitive shipped model that allows `multipoles`, for the nearer of Hubble's and Euclid's pixels."""
    if pixel_scale > 0.07:
        return "euclid_m2"
    return "m1" if multipoles == 0 else "m2" if multipoles <= REAL_MULTIPOLES else "m3"


class NeuralDetector:
    """Scores observations with a trained model. Keywords are the fields of `ThresholdSettings`."""

    mass_definition = NFW.mass_definition

    def __init__(self, model: str | Path = "m2", *, device: str | torch.device | None = None, **keys: Any) -> None:
        config = parse(ThresholdSettings, {"model": model, **keys})
        self.device, self.conditions = choose_device(device), config.conditions or "real"
        self.name, self.path, self.model = str(model), model_path(model), Model.load(model, self.device)
        calibration = self.model.calibration[self.conditions]
        self.threshold = (
            calibration.threshold(config.false_positive_rate) if config.sigma is None else nominal_logit(config.sigma)
        )
        self.false_positive_rate = (
            config.false_positive_rate if config.sigma is None else calibration.rate(self.threshold)
        )

    @classmethod
    def of(cls, config: ThresholdSettings, device: str | None, ideal: bool, suited: str) -> "NeuralDetector":
        """What `config` asks for, given whether the images are `ideal` mocks, and the model `suited` to them."""
        return cls(
            config.model or suited,
            device=device,
            false_positive_rate=config.false_positive_rate,
            sigma=config.sigma,
            conditions=config.conditions or ("ideal" if ideal else "real"),
        )

    @cached_property
    def fingerprint(self) -> str:
        return "nn-" + hashlib.sha256(f"{self.model.digest()} {self.threshold:.6f}".encode()).hexdigest()[:12]

    def summary(self) -> dict[str, Any]:
        """What a result needs to say about this detector."""
        names = "fingerprint", "conditions", "threshold", "false_positive_rate"
        return {"model": self.name} | {name: getattr(self, name) for name in names}

    @torch.no_grad()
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
    def predict(
        self, smooth: Observation, x: np.ndarray, y: np.ndarray, mass: np.ndarray, scale: np.ndarray
    ) -> np.ndarray:
        """The matched filter's linear response, as `detector.detections.Predictor` describes."""
        pixels, fit = self.fit(smooth)
        reach = matched_filter(fit, Frame.of(fit), _PREDICTED_SCALES, _PREDICTION_PROBES)[1].log().cpu().numpy()
        axis = (np.arange(SIZE) - (SIZE - 1) / 2) * SPACING
        axes, estimates = (np.log(_PREDICTED_SCALES), axis, axis), []
        for log_reach, lens, pixel in zip(reach, fit.parameters.tolist(), pixels.pixel_scale.tolist(), strict=True):
            radius = np.exp(lens[0]) * pixel
            points = (
                np.log(scale / radius)[:, None],
                (y - lens[5] * pixel) / radius,
                (x - lens[4] * pixel) / radius,
            )
            inside = np.broadcast_arrays(
                *(point.clip(ticks[0], ticks[-1]) for point, ticks in zip(points, axes, strict=True))
            )
            at_points = interpn(axes, log_reach, np.stack(inside, -1), bounds_error=False)
            estimates.append(np.exp(at_points) * mass[:, None] / radius**2)
        usable = [estimate for estimate in estimates if np.isfinite(estimate).all()]
        return np.median(usable, 0) if usable else np.zeros((len(mass), len(x)))
