"""The paper's brute-force map: 21 masses at every pixel."""

from functools import partial

import numpy as np

from detector.detections import Detector
from sensitivity.maps.labels import MeasuredMap, map_grid
from sensitivity.samples.sample import LensSample, noise_seeds
from simlens.runtime.seeds import Stream
from simlens.runtime.shards import Arrays, Shards

LADDER, STEP = np.linspace(7, 11, 21, retstep=True)
_PIXELS_PER_SHARD = 10


def climb(sample: LensSample, lens: int, detector: Detector, x: np.ndarray, y: np.ndarray, pixels: range) -> Arrays:
    """The verdicts, [pixels, masses], on one image of each mass at each of these places."""
    random = np.random.default_rng(sample.key(Stream.LADDER, lens, pixels.start))
    x, y = (axis[pixels].repeat(len(LADDER)) for axis in (x, y))
    scene = sample.one_halo_each(lens, np.tile(LADDER, len(pixels)), x, y, random)
    return {
        "detected": sample.judge(detector, scene, noise_seeds(random, len(scene))).detected.reshape(len(pixels), -1)
    }


def lightest(detected: np.ndarray) -> np.ndarray:
    """The log mass that is found half the time, from verdicts [pixels, masses]; +inf where none is found.

    The lightest detection would be too light, by a lucky image, or too heavy, by half a step. Counting the
    detections has neither bias. Everything above two detections in a row counts as found.
    """
    settled = np.pad(detected[:, 1:] & detected[:, :-1], [(0, 0), (1, 0)]).cumsum(1) > 0
    count = (detected | settled).sum(1)
    return np.where(count > 0, LADDER[-1] + STEP * (0.5 - count), np.inf)


def measure_ladder(shards: Shards, sample: LensSample, lens: int, detector: Detector) -> MeasuredMap:
    """The counterpart of `sensitivity.maps.adaptive.measure_maps`."""
    x, y, inside = map_grid(sample.host(lens), sample.pixel_scale(lens))
    job = partial(climb, sample, lens, detector, x[inside], y[inside])
    detected = shards.gather(f"ladder-{lens}", int(inside.sum()), _PIXELS_PER_SHARD, job)["detected"]
    log_mass = np.full(inside.shape, np.nan)
    log_mass[inside] = lightest(detected)
    return MeasuredMap(log_mass, calls=detected.size)
