"""Measuring a sensitivity map with a few hundred detector calls.

Rounds of real verdicts, each placed near a plausible 50% mass, fit a `Completeness`. So the detector's cheap
prediction only shapes the map between verdicts; the verdicts set its level.
"""

import math
from collections.abc import Sequence

import numpy as np

from detector.detections import Detector
from sensitivity.maps.completeness import LOG_MASSES, Completeness
from sensitivity.maps.labels import MeasuredMap, map_grid
from sensitivity.maps.layers import MapLayers
from sensitivity.samples.sample import LensSample, noise_seeds
from simlens.dark_matter.mass_function import MassFunction
from simlens.dark_matter.subhaloes import radii
from simlens.lensing.scene import Scene
from simlens.profiles.haloes import R_MAX_PER_SCALE
from simlens.runtime.seeds import Stream

_ROUND, _FEWEST_ROUNDS = 40, 4
_DRAWS, _FINAL_DRAWS = 32, 128
_VARIANCE_PER_COUNT = 2e-4
"""A map is finished once the variance of its CDM count, at f_sub = 0.01, is under this times the count.

That spends calls in proportion to each lens's count, which gives the sample's total the smallest error.
"""
_PREDICTION_IMAGES = _SMOOTH_IMAGES = 5
_TYPICAL_SIGNIFICANCE = 7.0
_EXTRAPOLATION = 0.5
"""How far a map may reach below the lightest halo that was found, in dex.

A nearly blind lens leaves the trend with mass open, and a flat trend would make haloes of any mass detectable.
"""
_COLD = MassFunction()
_BLIND = LOG_MASSES[-1] + 0.1


class MapSearch:
    """The map of one lens in the making: `propose` gives a round of haloes, and `learn` takes their verdicts."""

    variance_per_count = _VARIANCE_PER_COUNT

    def __init__(self, sample: LensSample, lens: int, detector: Detector, calls: int) -> None:
        self.sample, self.lens, self.host = sample, lens, sample.host(lens)
        self.random = np.random.default_rng(sample.key(Stream.MAP, lens))
        x, y, self.inside = map_grid(self.host, sample.pixel_scale(lens))
        self.x, self.y = x[self.inside], y[self.inside]
        self.place = ((self.x - self.host.x) + 1j * (self.y - self.host.y)) / self.host.einstein_radius
        self.model = self._completeness(detector)
        self.draws = self.model.draw(_DRAWS, self.random)
        calls -= _SMOOTH_IMAGES
        self.rounds = list(map(len, np.array_split(range(calls), max(_FEWEST_ROUNDS, math.ceil(calls / _ROUND)))))
        # Where the detector mostly fires without a halo, a detection says nothing. Such a map stays blind.
        seeds = noise_seeds(np.random.default_rng(sample.key(Stream.NOISE, lens, 1)), _SMOOTH_IMAGES)
        self.fired = float(sample.judge(detector, sample.scene[[lens] * _SMOOTH_IMAGES], seeds).detected.sum())
        self.turn, self.finished = 0, self.fired > _SMOOTH_IMAGES / 2

    def propose(self) -> tuple[Scene, np.ndarray]:
        """Scenes with one halo each, and the seeds of their noise."""
        random, count, ladder = self.random, self.rounds[self.turn], self.model.log_masses
        limits = self.draws.clip(max=ladder[-1] + 0.1)
        self.site = random.choice(limits.shape[1], count, p=self._shares(limits - 0.2))
        log_mass = np.quantile(limits[:, self.site], 0.35, axis=0) + random.normal(0, 0.1, count)
        self.step = np.interp(log_mass, ladder, np.arange(len(ladder))).round().astype(int)
        return self._scene(), noise_seeds(random, count)

    def learn(self, detected: np.ndarray) -> None:
        self.model.update(self.step, self.site, detected)
        self.draws, self.turn = self.model.draw(_DRAWS, self.random), self.turn + 1
        totals = self._counts(self.draws).sum(1)
        is_precise = bool(totals.var() <= self.variance_per_count * max(totals.mean(), 1e-3))
        self.finished = self.turn == len(self.rounds) or (self.turn >= _FEWEST_ROUNDS and is_precise)

    def result(self) -> MeasuredMap:
        draws = self.model.draw(_FINAL_DRAWS, self.random).clip(min=self.model.lightest_found - _EXTRAPOLATION)
        log_mass, totals = np.full(self.inside.shape, np.nan, np.float32), self._counts(draws).sum(1)
        of_pixels = draws[:, : len(self.x)]
        log_mass[self.inside] = representative(np.where(of_pixels > LOG_MASSES[-1], np.inf, of_pixels))
        error = float(totals.std() / (totals.mean() or 1))
        own_rate = None if self.turn else self.fired / (_SMOOTH_IMAGES + 1)
        return MeasuredMap(log_mass, error, len(self.model.found) + _SMOOTH_IMAGES, None, self._layers(draws), own_rate)

    def _completeness(self, detector: Detector) -> Completeness:
        mass, host = 10**LOG_MASSES, self.host
        scale = radii(mass, host, self.sample.haloes) / R_MAX_PER_SCALE / host.kpc_per_arcsec
        significance = self._predicted(detector, mass / (math.pi * host.critical_density), scale)
        if significance is None:
            return Completeness(np.outer(LOG_MASSES - 10, np.ones_like(self.x)), self.place)
        return Completeness(log_prediction(significance), self.place)

    def _predicted(self, detector: Detector, strength: np.ndarray, scale: np.ndarray) -> np.ndarray | None:
        seed, copies = int(self.random.integers(2**63)), self.sample.scene[[self.lens] * _PREDICTION_IMAGES]
        smooth = self.sample.observe(copies, [(seed, i) for i in range(_PREDICTION_IMAGES)])
        return detector.predict(smooth, self.x, self.y, strength, scale)

    def _counts(self, limits: np.ndarray) -> np.ndarray:
        """The haloes above `limits` [draws, sites], in CDM at f_sub = 0.01."""
        return self.host.mass / len(self.x) * _COLD.above(limits)

    def _shares(self, limits: np.ndarray) -> np.ndarray:
        """Most calls go where the counts may come from. The rest keep the whole area honest."""
        counts = self._counts(limits).mean(0)
        return 0.85 * counts / counts.sum() + 0.15 / len(counts)

    def _scene(self) -> Scene:
        return self.sample.one_halo_each(
            self.lens, LOG_MASSES[self.step], self.x[self.site], self.y[self.site], self.random
        )

    def _layers(self, draws: np.ndarray) -> MapLayers | None:
        return None


def measure_maps(searches: Sequence[MapSearch], detector: Detector) -> list[MeasuredMap]:
    """Finish searches of one sample. Their rounds are judged together, since one lens's would leave a GPU idle."""
    while active := [search for search in searches if not search.finished]:
        scenes, seeds = zip(*(search.propose() for search in active), strict=True)
        detected = active[0].sample.judge(detector, Scene.join(scenes), np.concatenate(seeds)).detected
        for search, own in zip(active, np.split(detected, np.cumsum([len(one) for one in seeds])), strict=False):
            search.learn(own)
    return [search.result() for search in searches]


def representative(draws: np.ndarray, blind: float = _BLIND) -> np.ndarray:
    """One map for `draws` [draws, pixels], with as much area below each mass as they have on average.

    Their mean would be smoother than any of them. Light haloes are so much commoner than heavy ones that a smoothed
    map expects too few. Here the pixels take the draws' pooled quantiles, in the order of their mean.
    """
    pooled = np.sort(draws, None)[len(draws) // 2 :: len(draws)]
    return pooled[draws.clip(max=blind).mean(0).argsort(stable=True).argsort()]


def log_prediction(significance: np.ndarray) -> np.ndarray:
    """About zero at the threshold."""
    return np.log(significance / _TYPICAL_SIGNIFICANCE + 1e-3)
