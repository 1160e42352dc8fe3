"""The distribution of the detector's score, learned from population trials.

The score's range is cut into levels. Each level has its own Poisson process of events that would lift the score to
it, and the highest event sets the score. A level's rate is a non-negative sum of: a background that depends on the
lens's sensitivity; the expected haloes in each band of margin above or below its map; and the square of those
below, which is how they act together. Field haloes have such terms of their own. So one fit serves every mass
function and lens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from sensitivity.excess.trials import Trials
from sensitivity.maps.map import Exposure
from simlens.dark_matter.mass_function import MassFunction
from simlens.runtime.storage import read_json, write_json

KIND, FORMAT_VERSION = "simlens score model", 2
_MARGINS = np.array([-2, -1.4, -0.9, -0.5, -0.15, 0.2, 0.6, 1.1, np.inf])
_LOUDNESS = np.array([0.005, 0.03, 0.15, 0.5, 0, 0, 0, 0])
"""The squared signal of a halo in each band below the map, relative to one at the threshold."""
_KNOTS = np.log([1e-4, 3e-3, 2e-2, 0.2])
"""Of the background, in the lens's μ_sub for CDM at f_sub = 0.01."""
_LEVELS, _REFITS, _STEPS, _LEAST_RATE = 7, 12, 400, 1e-5


@dataclass(frozen=True)
class ScoreModel:
    """Refits to resampled trials, whose spread is the model's own error."""

    edges: np.ndarray
    """[levels] the score at which each level begins."""
    weights: np.ndarray
    """[refits, levels, features]."""
    fingerprint: str
    dark_matter: str = "paper"

    @classmethod
    def learn(cls, results: Sequence[Trials], exposure: Exposure, fingerprint: str) -> Self:
        """From whole populations, CDM first, and lenses without subhaloes."""
        cold, random = results[0], np.random.default_rng(0)
        found = np.clip(cold.weight @ cold.detected / cold.weight.sum(), 0.003, 0.15)
        shares = 1 - np.geomspace(4 * found, found / 6, _LEVELS)
        edges = np.quantile(_ranked(cold.score), shares, weights=cold.weight * cold.kept, method="inverted_cdf")

        features, counts, lenses = [], [], len(exposure.names)
        for trials in results:
            kind, function = trials.experiment.kind, trials.experiment.mass_function
            if kind in ("single_halo_control", "smooth_control"):
                continue
            features.append(np.hstack([term[0] for term in _terms(exposure, [function])]))
            features[-1][:, len(_KNOTS) :] *= kind != "no_subhaloes"
            cell, weight = (
                trials.lens * (_LEVELS + 1) + edges.searchsorted(_ranked(trials.score)),
                trials.weight * trials.kept / lenses,
            )
            resampled = weight * random.exponential(size=(_REFITS, len(weight)))
            counts.append([np.bincount(cell, row, lenses * (_LEVELS + 1)).reshape(lenses, -1) for row in resampled])
        weights = _fit(np.vstack(features), np.concatenate(counts, 1).swapaxes(1, 2))
        return cls(edges, weights, fingerprint, exposure.dark_matter)

    def level(self, score: np.ndarray) -> np.ndarray:
        """How many of `edges` each score exceeds."""
        return self.edges.searchsorted(_ranked(score))

    def rates(
        self, exposure: Exposure, mass_functions: Sequence[MassFunction], level: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rate at each lens's `level`, and that of all higher ones, each [3, refits, mass functions, lenses].

        The three parts go with the powers 0, 1 and 2 of a factor on the mass functions' f_sub.
        """
        terms, padded = _terms(exposure, mass_functions), np.pad(self.weights, [(0, 0), (1, 0), (0, 0)])
        higher = padded.sum(1, keepdims=True) - padded.cumsum(1)
        splits = np.cumsum([term.shape[-1] for term in terms[:-1]])

        def summed(weights: np.ndarray) -> np.ndarray:
            parts = zip(terms, np.split(weights[:, level], splits, -1), strict=True)
            return np.stack([np.einsum("mlj,rlj->rml", term, part, optimize=True) for term, part in parts])

        return summed(padded), summed(higher)

    def save(self, path: str | Path) -> None:
        write_json(path, KIND, FORMAT_VERSION, vars(self))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        stored = read_json(path, KIND, FORMAT_VERSION)
        return cls(
            np.array(stored["edges"]),
            np.array(stored["weights"]),
            stored["fingerprint"],
            stored.get("dark_matter", "paper"),
        )


def _ranked(score: np.ndarray) -> np.ndarray:
    """An image without a score counts as the lowest."""
    return np.where(np.isnan(score), -1e30, score)


def _terms(exposure: Exposure, mass_functions: Sequence[MassFunction]) -> list[np.ndarray]:
    """What goes with the powers 0, 1 and 2 of f_sub, each [mass functions, lenses, features]."""
    haloes, outside = -np.diff(exposure.above(mass_functions, _MARGINS))
    place = np.log(exposure.expected([MassFunction()])[0] + 1e-9)
    hats = np.stack([np.interp(place, _KNOTS, peak) for peak in np.eye(len(_KNOTS))], 1)
    background, own, others = (
        np.broadcast_to(hats, (len(haloes), *hats.shape)),
        *((some @ _LOUDNESS)[..., None] for some in (haloes, outside)),
    )
    if exposure.layers is None:
        return [background, haloes, own**2]
    return [np.dstack([background, outside, others**2]), np.dstack([haloes, own * others]), own**2]


def _fit(features: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Expectation–maximisation on `features` [rows, F] and weighted `counts` [refits, levels + 1, rows].

    Each level is its own concave problem: of the images that went no higher, which reached it?
    """
    reached, exposed = counts[:, 1:], counts.cumsum(1)[:, 1:] @ features + 1e-9
    weights = np.broadcast_to(1e-3 / (features.mean(0) + 1e-3), exposed.shape).copy()
    for _ in range(_STEPS):
        weights *= (reached / -np.expm1(-weights @ features.T - _LEAST_RATE)) @ features / exposed
    weights[..., : len(_KNOTS)] += _LEAST_RATE
    return weights.round(9)
