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
_PREDICTION_IMAGES = 5
_TYPICAL_SIGNIFICANCE = 7.0
_EXTRAPOLATION = 0.5
"""How far a map may reach below the lightest halo that was found, in dex.

A nearly blind lens leaves the trend with mass open, and a flat trend would make haloes of any mass detectable.
"""
_COLD = MassFunction()
_BLIND = LOG_MASSES[-1] + 0.1


class MapSearch:
    """The map of one lens in the making: `propose` gives a round of haloes, and `learn` takes their verdicts."""

    def __init__(self, sample: LensSample, lens: int, detector: Detector, calls: int) -> None:
        self.sample, self.lens, host = sample, lens, sample.host(lens)
        self.random = np.random.default_rng(sample.key(Stream.MAP, lens))
        x, y, self.inside = map_grid(host, sample.pixel_scale(lens))
        self.x, self.y = x[self.inside], y[self.inside]
        place = ((self.x - host.x) + 1j * (self.y - host.y)) / host.einstein_radius
        self.model = Completeness(_log_prediction(sample, lens, detector, self.x, self.y, self.random), place)
        self.draws = self.model.draw(_DRAWS, self.random)
        self.rounds = list(map(len, np.array_split(range(calls), max(_FEWEST_ROUNDS, math.ceil(calls / _ROUND)))))
        self.turn, self.finished = 0, False

    def propose(self) -> tuple[Scene, np.ndarray]:
        """Scenes with one halo each, and the seeds of their noise."""
        random, count, limits = self.random, self.rounds[self.turn], self.draws.clip(max=_BLIND)
        # Most calls go where the counts may come from. The rest keep the whole area honest.
        counts = _COLD.above(limits - 0.2).mean(0)
        self.pixel = pixel = random.choice(len(self.x), count, p=0.85 * counts / counts.sum() + 0.15 / len(self.x))
        log_mass = np.quantile(limits[:, pixel], 0.35, axis=0) + random.normal(0, 0.1, count)
        self.step = np.interp(log_mass, LOG_MASSES, np.arange(len(LOG_MASSES))).round().astype(int)
        scene = self.sample.one_halo_each(self.lens, LOG_MASSES[self.step], self.x[pixel], self.y[pixel], random)
        return scene, noise_seeds(random, count)

    def learn(self, detected: np.ndarray) -> None:
        self.model.update(self.step, self.pixel, detected)
        self.draws, self.turn = self.model.draw(_DRAWS, self.random), self.turn + 1
        totals = self.sample.host(self.lens).mass / len(self.x) * _COLD.above(self.draws).sum(1)
        is_precise = bool(totals.var() <= _VARIANCE_PER_COUNT * max(totals.mean(), 1e-3))
        self.finished = self.turn == len(self.rounds) or (self.turn >= _FEWEST_ROUNDS and is_precise)

    def result(self) -> MeasuredMap:
        draws = self.model.draw(_FINAL_DRAWS, self.random).clip(min=self.model.lightest_found - _EXTRAPOLATION)
        log_mass, totals = np.full(self.inside.shape, np.nan, np.float32), _COLD.above(draws).sum(1)
        log_mass[self.inside] = representative(draws)
        return MeasuredMap(log_mass, float(totals.std() / (totals.mean() or 1)), len(self.model.found))


def measure_maps(sample: LensSample, lenses: Sequence[int], detector: Detector, calls: int) -> list[MeasuredMap]:
    """The maps of `lenses`. Their rounds are judged together, since one lens's would leave a GPU idle."""
    searches = [MapSearch(sample, lens, detector, calls) for lens in lenses]
    while active := [search for search in searches if not search.finished]:
        scenes, seeds = zip(*(search.propose() for search in active), strict=True)
        detected = sample.judge(detector, Scene.join(scenes), np.concatenate(seeds)).detected
        for search, own in zip(active, np.split(detected, np.cumsum([len(one) for one in seeds])), strict=False):
            search.learn(own)
    return [search.result() for search in searches]


def representative(draws: np.ndarray) -> np.ndarray:
    """One map for `draws` [draws, pixels], with as much area below each mass as they have on average.

    Their mean would be smoother than any of them. Light haloes are so much commoner than heavy ones that a smoothed
    map expects too few. Here the pixels take the draws' pooled quantiles, in the order of their mean.
    """
    pooled = np.sort(draws, None)[len(draws) // 2 :: len(draws)]
    return pooled[draws.clip(max=_BLIND).mean(0).argsort(stable=True).argsort()]


def _log_prediction(
    sample: LensSample,
    lens: int,
    detector: Detector,
    x: np.ndarray,
    y: np.ndarray,
    random: np.random.Generator,
) -> np.ndarray:
    """[masses, pixels], about zero at the threshold."""
    host, mass = sample.host(lens), 10**LOG_MASSES
    seed = int(random.integers(2**63))
    smooth = sample.observe(sample.scene[[lens] * _PREDICTION_IMAGES], [(seed, i) for i in range(_PREDICTION_IMAGES)])
    scale = radii(mass, host, sample.haloes) / R_MAX_PER_SCALE / host.kpc_per_arcsec
    significance = detector.predict(smooth, x, y, mass / (math.pi * host.critical_density), scale)
    if significance is None:
        return np.outer(LOG_MASSES - 10, np.ones_like(x))
    return np.log(significance / _TYPICAL_SIGNIFICANCE + 1e-3)
