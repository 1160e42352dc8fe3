"""The chance that a halo is detected, over mass and position, as learned from verdicts.

Its logit is linear in the detector's own cheap prediction and in log mass, plus a random field over the sky.
"""

import numpy as np
from scipy.linalg.lapack import dtrtri
from scipy.special import log_expit, softmax

LOG_MASSES = np.linspace(7, 11, 41)
_FIELD = ((0.8, 2.0), (0.4, 1.5), (0.2, 1.2))
"""The spacing of bumps in Einstein radii, and their σ in logits: near the best evidence on ladders of mock lenses."""
_PRIOR_MEAN, _PRIOR_WIDTH = (7.0, 1.0, 0.5), (2.0, 3.0, 2.0)
"""Of the weights on the prediction, on 1 and on log mass."""
_NODES = np.linspace(-5, 5, 61)


class Completeness:
    """Bayesian logistic regression, by expectation propagation.

    Few verdicts fall on any one bump. The Laplace approximation would then flatten the curve in mass.
    """

    def __init__(self, prediction: np.ndarray, place: np.ndarray) -> None:
        """`prediction` is [masses, pixels], about 0 at the threshold. `place` is x + iy in Einstein radii."""
        self.prediction = prediction.astype(np.float32)
        self.field = np.hstack([width * _bumps(place / spacing) for spacing, width in _FIELD])
        bumps = self.field.shape[1]
        self.prior_precision = np.append(_PRIOR_WIDTH, np.ones(bumps)) ** -2.0
        self.prior_mean = self.mean = np.append(_PRIOR_MEAN, np.zeros(bumps))
        self.root = np.diag(self.prior_precision**-0.5)
        """The weights' covariance is rootᵀ root."""
        self.design, self.found = np.empty((0, 3 + bumps)), np.empty(0, bool)
        self.sites = np.empty((2, 0))
        """Each verdict as a Gaussian in its logit: the precision, and that times the mean."""

    def update(self, step: np.ndarray, pixel: np.ndarray, found: np.ndarray) -> None:
        """Take in verdicts on haloes of mass `LOG_MASSES[step]` at `pixel`."""
        rows = self.prediction[step, pixel], np.ones(len(step)), LOG_MASSES[step] - 10, self.field[pixel]
        self.design, self.found = np.vstack([self.design, np.column_stack(rows)]), np.append(self.found, found)
        self.sites = np.pad(self.sites, [(0, 0), (0, len(step))])
        for _ in range(30):
            change = self._matched_sites() - self.sites
            self.sites += 0.7 * change
            precision = (self.design.T * self.sites[0]) @ self.design + np.diag(self.prior_precision)
            self.root = dtrtri(np.linalg.cholesky(precision), lower=True)[0]
            pull = self.sites[1] @ self.design + self.prior_precision * self.prior_mean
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
        trends = weights[:, 1:2] + weights[:, 2:3] * (LOG_MASSES - 10).astype(np.float32)
        parts = zip(weights[:, 0], trends, weights[:, 3:] @ self.field.T, strict=True)
        return np.array([_crossing(slope * self.prediction + trend[:, None] + field) for slope, trend, field in parts])

    def _matched_sites(self) -> np.ndarray:
        """The Gaussians that move each logit as its verdict does, given all the other verdicts."""
        precision = 1 / np.square(self.design @ self.root.T).sum(1)
        others = np.stack([precision, precision * (self.design @ self.mean)]) - self.sites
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


def _crossing(logit: np.ndarray) -> np.ndarray:
    """Where each column of [masses, pixels] first passes 0, interpolated."""
    first, pixel = (logit > 0).argmax(0), np.arange(logit.shape[1])
    above, below = logit[first, pixel], logit[np.maximum(first - 1, 0), pixel]
    overshoot = np.divide(above, above - below, out=np.zeros_like(above), where=first > 0)
    return np.where(above > 0, LOG_MASSES[first] - overshoot * (LOG_MASSES[1] - LOG_MASSES[0]), np.inf)
