"""What every detector returns, and all that later stages may know about one."""

from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

import numpy as np

from simlens.observing.observation import Observation

OK = "ok"


@dataclass(frozen=True)
class Detections:
    """One entry per image. Where `status` is not "ok", the numbers are NaN and `detected` is false."""

    score: np.ndarray
    detected: np.ndarray
    status: np.ndarray
    x_pixel: np.ndarray
    """Of the likeliest subhalo: 0-based, along the last array axis."""
    y_pixel: np.ndarray

    @classmethod
    def refused(cls, status: str) -> Self:
        """For one image that gets no verdict."""
        score, x, y = np.full((3, 1), np.nan)
        return cls(score, np.zeros(1, bool), np.array([status]), x, y)


class Detector(Protocol):
    """Turns observations into detections."""

    @property
    def threshold(self) -> float:
        """The score above which an image is a detection."""

    @property
    def false_positive_rate(self) -> float:
        """The share of smooth lenses that pass `threshold`."""

    @property
    def mass_definition(self) -> str: ...

    @property
    def fingerprint(self) -> str:
        """Changes whenever verdicts could: with the weights, the fit or the threshold."""

    def __call__(self, observation: Observation) -> Detections: ...


@runtime_checkable
class Predictor(Protocol):
    """A detector that can also say, cheaply, how strongly it expects to respond."""

    def predict(
        self, smooth: Observation, x: np.ndarray, y: np.ndarray, mass: np.ndarray, scale: np.ndarray
    ) -> np.ndarray:
        """Expected significance [M, N] of each of M NFW haloes at each of N positions.

        `smooth` holds several noisy images of one lens without subhaloes. `mass` is M_max / (π Σ_crit) in
        arcsec², and `scale`, `x` and `y` are in arcsec. Only the order of the results need be right.
        """
