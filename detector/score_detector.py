"""A detector made from any function that scores images."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike

from detector.calibration import HIGHEST_RATE, Calibration
from detector.detections import OK, Detections, Detector
from simlens.mocks.result import Mocks
from simlens.observing.observation import Observation
from simlens.runtime.errors import InputError
from simlens.runtime.user_parts import fingerprint_of

_BATCH = 256


class ScoreDetector(Detector):
    """Turns your own function or network into a detector, with a threshold measured on mocks.

    `score` takes an `Observation` and gives one number for each image: higher for a subhalo, or NaN for no verdict.
    `smooth` are mocks without subhaloes, observed as your lenses are. The threshold is the score that a share
    `false_positive_rate` of them exceed, so there must be at least 1 / `false_positive_rate` of them.
    """

    def __init__(
        self, score: Callable[[Observation], ArrayLike | torch.Tensor], smooth: Mocks, false_positive_rate: float = 0.01
    ) -> None:
        if smooth.config.subhaloes != "none":
            raise InputError("A threshold is set on lenses without subhaloes: draw them with subhaloes='none'.")
        if not 1 / len(smooth) <= false_positive_rate <= HIGHEST_RATE:
            raise InputError(
                f"{len(smooth):,} mocks can measure a false_positive_rate from 1/{len(smooth):,} to {HIGHEST_RATE}."
            )
        self.score, self.false_positive_rate = score, false_positive_rate
        scores = self._scores(smooth.observation)
        self.threshold = Calibration.of(scores).threshold(false_positive_rate)
        # Few digits of few numbers, so that a GPU's rounding leaves it the same.
        numbers = self.threshold, np.nanmedian(scores), np.nanstd(scores), false_positive_rate
        self.fingerprint = "own-" + fingerprint_of([abs(float(f"{number:.3g}")) for number in numbers])

    def __call__(self, observation: Observation) -> Detections:
        score = self._scores(observation)
        x, y = np.full((2, len(score)), np.nan)
        return Detections(score, score > self.threshold, np.where(np.isnan(score), "no_score", OK), x, y)

    @torch.no_grad()
    def _scores(self, observation: Observation) -> np.ndarray:
        parts = [torch.as_tensor(self.score(some)).flatten() for some in observation.split(_BATCH)]
        scores = torch.cat(parts).double().cpu().numpy()
        if len(scores) != len(observation):
            raise InputError(f"The scoring function gave {len(scores):,} numbers for {len(observation):,} images.")
        return scores
