"""The chance that a halo is detected, over mass and position, as learned from verdicts.

Its logit is linear in the detector's own cheap prediction and in log mass, plus a random field over the sky.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dtrtri
from scipy.special import log_expit, softmax

LOG_MASSES = np.linspace(7, 11, 41)
_FIELD = ((0.8, 2.0), (0.4, 1.5), (0.2, 1.2))
"""The spacing of bumps in Einstein radii, and their σ in logits: near the best evidence on ladders of mock lenses."""
_PRIOR_MEAN, _PRIOR_WIDTH = (7.0, 1.0, 0.5), (2.0, 3.0, 2.0)
"""Of the weights on the prediction, on 1 and on log mass."""
_NODES = np.linspace(-5, 5, 61)


@dataclass(frozen=True)
class Sites:
    """Places for haloes that share pixels of the image, but differ in other ways."""

    pixel: np.ndarray
    """Where each one is seen."""
    features: np.ndarray
    """[sites, n] further terms of the logit."""
    mean: tuple[float, ...]
    """Of the prior on each one's weight."""
    width: tuple[float, ...]


class Completeness:
    """Bayesian logistic regression, by expectation propagation.

    Few verdicts fall on any one bump. The Laplace approximation would then flatten the curve in mass.
    """

    def __init__(
        self, prediction: np.ndarray, place: np.ndarray, log_masses: np.ndarray = LOG_MASSES, sites: Sites | None = None
    ) -> None:
        """`prediction` is [masses, sites], about 0 at the threshold. `place` is each pixel's x + iy in Einstein radii.

        By default the sites are the pixels.
        """
        self.prediction, self.log_masses = prediction.astype(np.float32), log_masses
        self.field = np.hstack([width * _bumps(place / spacing) for spacing, width in _FIELD])
        self.where = sites or Sites(np.arange(len(place)), np.empty((len(place), 0), np.float32), (), ())
        bumps = self.field.shape[1] + len(self.where.mean)
        self.prior_precision = np.r_[_PRIOR_WIDTH, np.ones(self.field.shape[1]), self.where.width] ** -2.0
        self.prior_mean = self.mean = np.r_[_PRIOR_MEAN, np.zeros(self.field.shape[1]), self.where.mean]
        self.root = np.diag(self.prior_precision**-0.5)
        """The weights' covariance is rootᵀ root."""
        self.design, self.found = np.empty((0, 3 + bumps)), np.empty(0, bool)
        self.gaussians = np.empty((2, 0))
        """Each verdict as a Gaussian in its logit: the precision, and that times the mean."""

    def update(self, step: np.ndarray, site: np.ndarray, found: np.ndarray) -> None:
        """Take in verdicts on haloes of mass `log_masses[step]` at `site`."""
        place = self.field[self.where.pixel[site]], self.where.features[site]
        rows = self.prediction[step, site], np.ones(len(step)), self.log_masses[step] - 10, *place
        self.design, self.found = np.vstack([self.design, np.column_stack(rows)]), np.append(self.found, found)
        self.gaussians = np.pad(self.gaussians, [(0, 0), (0, len(step))])
        for _ in range(30):
            change = self._matched_gaussians() - self.gaussians
            self.gaussians += 0.7 * change
            precision = (self.design.T * self.gaussians[0]) @ self.design + np.diag(self.prior_precision)
            self.root = dtrtri(np.linalg.cholesky(precision), lower=True)[0]
            pull = self.gaussians[1] @ self.design + self.prior_precision * self.prior_mean
            self.mean = self.root @ pull @ self.root
            if np.abs(change).max() < 0.02:
                break

    @property
    def lightest_found(self) -> float:
        """The log mass of the lightest halo detected so far, or +inf."""
        return 10 + float(self.design[self.found, 2].min(initial=np.inf))

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        """[count, pixels] maps from the posterior, in pairs on either side of its mean."""
        offsets = random.standard_normal((count // 2, len(self.mean))) @ self.root
        return self._thresholds(self.mean + np.vstack([offsets, -offsets]))

    def _thresholds(self, weights: np.ndarray) -> np.ndarray:
        """For each row of `weights`, the log mass at which the chance first crosses 50% in each pixel, or +inf."""
        weights = weights.astype(np.float32)
        trends, last = (
            weights[:, 1:2] + weights[:, 2:3] * (self.log_masses - 10).astype(np.float32),
            3 + self.field.shape[1],
        )
        fields = (weights[:, 3:last] @ self.field.T)[:, self.where.pixel] + weights[:, last:] @ self.where.features.T
        parts = zip(weights[:, 0], trends, fields, strict=True)
        logits = (slope * self.prediction + trend[:, None] + field for slope, trend, field in parts)
        return np.array([_crossing(logit, self.log_masses) for logit in logits])

    def _matched_gaussians(self) -> np.ndarray:
        """The Gaussians that move each logit as its verdict does, given all the other verdicts."""
        precision = 1 / np.square(self.design @ self.root.T).sum(1)
        others = np.stack([precision, precision * (self.design @ self.mean)]) - self.gaussians
        logit = (others[1] / others[0])[:, None] + _NODES * others[0, :, None] ** -0.5
        share = softmax(log_expit(np.where(self.found[:, None], logit, -logit)) - _NODES**2 / 2, 1)
        mean = (share * logit).sum(1)
        variance = (share * (logit - mean[:, None]) ** 2).sum(1)
        return np.stack([1 / variance, mean / variance]) - others


def _bumps(place: np.ndarray) -> np.ndarray:
    """[pixels, bumps] on the unit lattice. They overlap, and their squares add up to 1 everywhere."""
    extent = np.abs(place).max() + 0.5
    axis = np.arange(-int(extent), int(extent) + 1)
    column, row = np.nonzero(np.hypot(axis, axis[:, None]) <= extent)
    across, up = (
        np.exp(-((part[:, None] - axis).clip(-5, 5) ** 2) / (2 * 0.8**2)).astype(np.float32)
        for part in (place.real, place.imag)
    )
    bumps = across[:, column] * up[:, row]
    return bumps / np.linalg.norm(bumps, axis=1, keepdims=True)


def _crossing(logit: np.ndarray, log_masses: np.ndarray) -> np.ndarray:
    """Where each column of [masses, pixels] first passes 0, interpolated."""
    first, pixel = (logit > 0).argmax(0), np.arange(logit.shape[1])
    above, below = logit[first, pixel], logit[np.maximum(first - 1, 0), pixel]
    overshoot = np.divide(above, above - below, out=np.zeros_like(above), where=first > 0)
    return np.where(above > 0, log_masses[first] - overshoot * (log_masses[1] - log_masses[0]), np.inf)
