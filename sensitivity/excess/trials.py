"""Population trials: which images to show the detector, and the weight of each verdict.

Few populations hold anything detectable, so plain trials waste most calls. A halo's *margin* is its log mass
less the map's value at its place. Populations are sorted into strata by their largest margin. The Poisson
process gives each stratum's probability exactly, and a population within one can be drawn directly, so the
calls can go to the strata and lenses in doubt and the weighted sum stays unbiased, whatever the map's own errors.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, Self

import numpy as np

from detector.detections import OK, Detector
from sensitivity.excess.cells import LayerCells, Pixels
from sensitivity.maps.map import SensitivityMap
from sensitivity.samples.sample import LensSample, noise_seeds
from simlens.dark_matter.halo_list import HaloList
from simlens.dark_matter.mass_function import MassFunction
from simlens.dark_matter.subhaloes import mean_population
from simlens.runtime.seeds import Stream
from simlens.runtime.shards import Arrays

Kind = Literal["mass_function", "cutoff", "single_halo_control", "smooth_control", "no_subhaloes"]
BLOCK = 100
"""Trials that share a stream of noise seeds. A shard holds whole blocks, so its size changes no trial."""
_EDGES = (-1.2, -0.6, -0.25, 0.1, np.inf)
"""Of margin. Lone haloes below the first are taken to act as no halo does."""
_CHANCES = np.array([0.0005, 0.04, 0.35, 0.85])
"""Rough detection chances of the strata. They only share out the calls."""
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
    kept: np.ndarray
    """False where the selection of lenses would drop the image. It applies only if haloes hold galaxies."""

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, **{column.name: getattr(self, column.name)[rows] for column in fields(self)[1:]})

    def among_kept(self) -> tuple[float, float]:
        """`count`, for as many lenses that pass the selection: the data hold no others."""
        (detected, error), lenses = self.count(), float(self.weight.mean())
        if self.kept.all():
            return detected, error
        dropped, dropped_error = replace(self, detected=~self.kept).count()
        share = max(1 - dropped / lenses, 0.01)
        return detected / share, math.hypot(error, detected / share * dropped_error / lenses) / share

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
            "log_mass": np.log10([(row.mass if isinstance(row, HaloList) else row[0]).max(initial=1) for row in rows]),
            "kept": (found.status == OK) | (not self.sample.haloes.light),
        }

    def draw(self, stratum: int, lens: int, random: np.random.Generator) -> np.ndarray | HaloList:
        """The haloes of one image, as `LensSample.populated` takes them.

        A lens with an obvious satellite never enters the data, so none is drawn.
        """
        kind, function, sample = self.experiment.kind, self.experiment.mass_function, self.sample
        if kind == "no_subhaloes":
            return np.empty((4, 0))
        if kind == "smooth_control":
            return mean_population(sample.host(lens), sample.haloes, function)
        if kind == "single_halo_control":
            parts = [self._haloes(lens, _EDGES[stratum], _EDGES[stratum + 1], "one", random)]
        elif not self._has_strata:
            parts = [sample.population(lens, function, random)]
        else:
            parts = [self._haloes(lens, -np.inf, _EDGES[max(stratum, 1)], "any", random)]
            parts += [self._haloes(lens, _EDGES[stratum], _EDGES[stratum + 1], "some", random)] if stratum else []
        if isinstance(parts[0], HaloList):
            return HaloList.join(parts).without_satellites(sample.sightlines[[lens]], sample.dark_matter)
        return np.hstack(parts)

    @property
    def _has_strata(self) -> bool:
        return self.experiment.stratified and self.experiment.kind not in ("smooth_control", "no_subhaloes")

    @cached_property
    def _above_edges(self) -> np.ndarray:
        every = map(self._cells, range(len(self.maps)))
        return np.array([[cells.louder(edge).sum() for edge in _EDGES] for cells in every]).T

    @cached_property
    def _cells(self) -> Callable[[int], Pixels | LayerCells]:
        @lru_cache(maxsize=128)
        def of(lens: int) -> Pixels | LayerCells:
            one, host, function = self.maps[lens], self.sample.host(lens), self.experiment.mass_function
            return (
                LayerCells(one.layers, host, function)
                if one.layers
                else Pixels(one, host, self.sample.haloes, function)
            )

        return of

    def _random(self, stream: Stream, *indices: int) -> np.random.Generator:
        return np.random.default_rng(self.sample.key(stream, zlib.crc32(self.experiment.name.encode()), *indices))

    def _haloes(
        self,
        lens: int,
        low: float,
        high: float,
        how_many: Literal["one", "some", "any"],
        random: np.random.Generator,
    ) -> Any:
        """Haloes with margins between `low` and `high`. "some" is a Poisson number given that it is not 0."""
        cells = self._cells(lens)
        floor = cells.louder(high)
        counts = cells.louder(low) - floor
        mean = counts.sum()
        if how_many == "some":
            # The first arrival, given that there is one, and then whatever follows it.
            count = 1 + random.poisson(max(0, mean + np.log1p(random.random() * np.expm1(-mean))))
        else:
            count = 1 if how_many == "one" else random.poisson(mean)
        cell = counts.cumsum().searchsorted(random.random(count) * mean, "right").clip(max=len(counts) - 1)
        return cells.drawn(cell, floor[cell] + counts[cell] * random.random(count), random)
