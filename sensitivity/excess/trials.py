"""Population trials: which images to show the detector, and the weight of each verdict.

Few populations hold anything detectable, so plain trials waste most calls. A halo's *margin* is its log mass
less the map's value at its place. Populations are sorted into strata by their largest margin. The Poisson
process gives each stratum's probability exactly, and a population within one can be drawn directly, so the
calls can go to the strata and lenses in doubt and the weighted sum stays unbiased, whatever the map's own errors.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from detector.detections import Detector
from sensitivity.maps.labels import map_grid
from sensitivity.maps.map import SensitivityMap
from sensitivity.samples.sample import LensSample, noise_seeds
from simlens.dark_matter.mass_function import LOG_MASS_RANGE, MassFunction
from simlens.dark_matter.subhaloes import draw_population, mean_population, radii
from simlens.runtime.seeds import Stream
from simlens.runtime.shards import Arrays

Kind = Literal["mass_function", "cutoff", "single_halo_control", "smooth_control", "no_subhaloes"]
BLOCK = 100
"""Trials that share a stream of noise seeds. A shard holds whole blocks, so its size changes no trial."""
_EDGES = (-1.2, -0.6, -0.25, 0.1, np.inf)
"""Of margin. Lone haloes below the first are taken to act as no halo does."""
_CHANCES = np.array([0.0005, 0.04, 0.35, 0.85])
"""Rough detection chances of the strata. They only share out the calls."""
_BLIND = LOG_MASS_RANGE[1] + 0.3
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Experiment:
    """One kind of image, with one mass function."""

    kind: Kind
    mass_function: MassFunction
    trials: int
    stratified: bool = True
    """If false, every lens gets as many populations as the next, drawn as they come."""

    @property
    def name(self) -> str:
        function = self.mass_function
        values = function.f_sub, function.log_m_hm, function.log_m_cutoff
        return "_".join([self.kind, *(f"{value:.12g}" for value in values if value is not None)])


@dataclass(frozen=True)
class Trials:
    """The outcomes of one experiment. The mean of `weight` × `detected` estimates the sample's count."""

    experiment: Experiment
    stratum: np.ndarray
    lens: np.ndarray
    weight: np.ndarray
    score: np.ndarray
    detected: np.ndarray
    log_mass: np.ndarray
    """Of the heaviest halo."""

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, **{column.name: getattr(self, column.name)[rows] for column in fields(self)[1:]})

    def count(self, factor: np.ndarray | float = 1.0) -> tuple[float, float]:
        """The weighted sum of verdicts times `factor`, and its error.

        Half a detection and half a miss are added to each stratum for the error alone, so that a stratum in which
        every trial agreed still counts as uncertain.
        """
        weight, variance = self.weight * factor / len(self.weight), 0.0
        for stratum in np.unique(self.stratum):
            chosen = self.stratum == stratum
            values = np.append((weight * self.detected)[chosen], [0, weight[chosen].mean()])
            counts = np.append(np.ones(chosen.sum()), [0.5, 0.5])
            variance += chosen.sum() * np.cov(values, aweights=counts, ddof=0)
        return float(weight @ self.detected), math.sqrt(variance)


@dataclass(frozen=True)
class Design:
    """The trials of one experiment on a sample of lenses. A trial is the same however many follow it."""

    experiment: Experiment
    sample: LensSample
    maps: Sequence[SensitivityMap]

    @cached_property
    def weights(self) -> np.ndarray:
        """[strata, lenses]: probabilities of each stratum, or for lone haloes their expected numbers."""
        if self.experiment.kind == "single_halo_control":
            return -np.diff(self._above_edges, axis=0)
        if not self._has_strata:
            return np.ones((1, len(self.maps)))
        return np.diff(np.exp(-self._above_edges[1:]), axis=0, prepend=0)

    @cached_property
    def shares(self) -> np.ndarray:
        """[strata, lenses] of the calls, by Neyman's rule."""
        chance = _CHANCES[: len(self.weights), None]
        if self._has_strata and self.experiment.kind != "single_halo_control":
            faint = self._above_edges[0] - self._above_edges[1]
            chance = chance + (1 - chance) * np.minimum(0.02 * faint * (1 + faint), 0.3)
        spread = self.weights * np.sqrt(chance * (1 - chance))
        return spread / spread.sum()

    @property
    def foreseen_error(self) -> float:
        """Roughly the error that `Trials.count` will give."""
        chance, total = _CHANCES[: len(self.weights)], self.weights.sum(1)
        calls = np.maximum(self.experiment.trials * self.shares.sum(1), 1)
        return math.sqrt(total**2 @ (chance * (1 - chance) / calls + 0.5 / calls**2))

    def run(self, detector: Detector, trials: range) -> Arrays:
        """The columns of `Trials` for these trials."""
        # A golden-ratio sequence gives each stratum and lens its share almost exactly, at any length.
        place = (self._random(Stream.CHAIN).random() + _GOLDEN * np.array(trials)) % 1
        cumulative = self.shares.cumsum()
        strata, lenses = np.divmod(cumulative.searchsorted(place * cumulative[-1], "right"), len(self.maps))
        rows = [self.draw(s, i, self._random(Stream.TRIAL, t)) for s, i, t in zip(strata, lenses, trials, strict=True)]
        is_population = self.experiment.kind not in ("single_halo_control", "no_subhaloes")
        scene = self.sample.populated(lenses.tolist(), rows, self.experiment.mass_function if is_population else None)
        blocks = (trials[start : start + BLOCK] for start in range(0, len(trials), BLOCK))
        seeds = np.concatenate([noise_seeds(self._random(Stream.NOISE, block.start), len(block)) for block in blocks])
        # Without a random halo, a real lens's observed image would give the same verdict every time.
        found = self.sample.judge(detector, scene, seeds, self.experiment.kind in ("smooth_control", "no_subhaloes"))
        return {
            "stratum": strata,
            "lens": lenses,
            "weight": self.weights[strata, lenses] / self.shares[strata, lenses],
            "score": found.score,
            "detected": found.detected,
            "log_mass": np.log10([row[0].max(initial=1) for row in rows]),
        }

    def draw(self, stratum: int, lens: int, random: np.random.Generator) -> np.ndarray:
        """[4, n] haloes for one image."""
        kind, population = self.experiment.kind, (self.sample.host(lens), self.sample.haloes)
        if kind == "no_subhaloes":
            return np.empty((4, 0))
        if kind == "smooth_control":
            return mean_population(*population, self.experiment.mass_function)
        if kind == "single_halo_control":
            return self._haloes(lens, _EDGES[stratum], _EDGES[stratum + 1], "one", random)
        if not self._has_strata:
            return draw_population(random, *population, self.experiment.mass_function)
        parts = [self._haloes(lens, -np.inf, _EDGES[max(stratum, 1)], "any", random)]
        if stratum:
            parts.append(self._haloes(lens, _EDGES[stratum], _EDGES[stratum + 1], "some", random))
        return np.hstack(parts)

    @property
    def _has_strata(self) -> bool:
        return self.experiment.stratified and self.experiment.kind not in ("smooth_control", "no_subhaloes")

    @cached_property
    def _above_edges(self) -> np.ndarray:
        return np.array([[self._louder(lens, edge).sum() for lens in range(len(self.maps))] for edge in _EDGES])

    def _random(self, stream: Stream, *indices: int) -> np.random.Generator:
        return np.random.default_rng(self.sample.key(stream, zlib.crc32(self.experiment.name.encode()), *indices))

    def _louder(self, lens: int, margin: float) -> np.ndarray:
        """Expected haloes above `margin` in each pixel within 2θ_E."""
        log_mass = self.maps[lens].log_mass
        threshold = np.minimum(log_mass[~np.isnan(log_mass)], _BLIND)
        return self.maps[lens].pixel_mass * self.experiment.mass_function.above(threshold + margin)

    def _haloes(
        self,
        lens: int,
        low: float,
        high: float,
        how_many: Literal["one", "some", "any"],
        random: np.random.Generator,
    ) -> np.ndarray:
        """[4, n] haloes with margins between `low` and `high`. "some" is a Poisson number given that it is not 0."""
        one, host, mass_function = self.maps[lens], self.sample.host(lens), self.experiment.mass_function
        floor = self._louder(lens, high)
        counts = self._louder(lens, low) - floor
        mean = counts.sum()
        if how_many == "some":
            # The first arrival, given that there is one, and then whatever follows it.
            count = 1 + random.poisson(max(0, mean + np.log1p(random.random() * np.expm1(-mean))))
        else:
            count = 1 if how_many == "one" else random.poisson(mean)
        pixel = counts.cumsum().searchsorted(random.random(count) * mean, "right").clip(max=len(counts) - 1)
        mass = 10 ** mass_function.log_mass_at((floor[pixel] + counts[pixel] * random.random(count)) / one.pixel_mass)
        x, y, inside = map_grid(host, one.pixel_scale)
        position = (
            np.stack([x[inside][pixel], y[inside][pixel]]) + random.uniform(-0.5, 0.5, (2, count)) * one.pixel_scale
        )
        return np.stack([mass, radii(mass, host, self.sample.haloes, mass_function.log_m_hm, random), *position])
