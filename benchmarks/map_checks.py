"""m1's fast maps and trials, against the paper's brute force. `plain` needs hidden_population.py m1.

ladder         All 21 masses at 200 random sensitive pixels of 3 lenses, with one image of each and with four.
plain          Plain CDM trials on the 2 most sensitive lenses, beside stratified ones.
concentration  Maps of 10 lenses at 3 concentrations.
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
from records import record, scratch

from detector.neural.detector import NeuralDetector
from sensitivity.commands import sensitivity
from sensitivity.excess.experiments import collect
from sensitivity.excess.trials import Experiment
from sensitivity.maps.adaptive import measure_maps
from sensitivity.maps.file import read_maps
from sensitivity.maps.labels import labelled, map_grid
from sensitivity.maps.ladder import LADDER, STEP, climb, lightest
from sensitivity.maps.map import reach
from sensitivity.maps.survey import MapSettings
from sensitivity.samples.sample import LensSample
from simlens import MassFunction
from simlens.mocks.settings import SkySettings

PIXELS, PASSES, COLD = 200, 4, MassFunction()


def benchmark_sample():
    return LensSample.drawn(SkySettings(dark_matter="paper"), 100), NeuralDetector("m1", conditions="ideal")


def benchmark_maps():
    return list(read_maps(scratch("excess-m1").folder / "sensitivity.fits"))


def ladder():
    sample, detector = benchmark_sample()
    for lens in range(3):
        one = labelled(sample, lens, detector, *measure_maps(sample, [lens], detector, MapSettings().calls))
        x, y, _ = map_grid(sample.host(lens), one.pixel_scale)
        pixels = np.random.default_rng(lens).choice(np.flatnonzero(np.isfinite(one.log_mass)), PIXELS, replace=False)
        job = partial(climb, sample, lens, detector, *(np.tile(axis.flat[pixels], PASSES) for axis in (x, y)))
        passes = scratch("ladder").gather(str(lens), PASSES * PIXELS, 10, job)["detected"].reshape(PASSES, PIXELS, -1)
        fast = COLD.above(one.log_mass.flat[pixels])
        for images in (1, PASSES):
            slow = COLD.above(
                np.mean([lightest(found).clip(max=LADDER[-1] + STEP / 2) for found in passes[:images]], 0)
            )
            error = np.hypot((fast - slow).std() / slow.mean() / np.sqrt(PIXELS), one.header["MUERROR"])
            values = {"fast_over_ladder": round(fast.sum() / slow.sum(), 3), "error": round(error, 3)}
            record("map_ladder", {"lens": lens, "images_per_rung": images}, {"calls": one.header["CALLS"]} | values)


def plain():
    (sample, detector), maps = benchmark_sample(), benchmark_maps()
    for lens in np.argsort([-one.expected(COLD) for one in maps])[:2].tolist():
        alone = sample.select([lens])
        for stratified, trials in ((False, 2000), (True, 1000)):
            experiment, run = (
                Experiment("mass_function", COLD, trials, stratified),
                scratch(f"plain-{lens}-{stratified}"),
            )
            count, error = collect(run, [experiment], replace(alone, seed=1 + stratified), detector, [maps[lens]])[
                0
            ].count()
            values = {"trials": trials, "detected": round(count, 4), "error": round(error, 4)}
            record("plain_trials", {"lens": lens, "sampling": "stratified" if stratified else "plain"}, values)


def concentration():
    for factor in (0.5, 1, 3):
        keys = {
            "lenses": 10,
            "dark_matter": "paper",
            "haloes": {"concentration_factor": factor},
            "out": scratch(f"concentration-{factor}").folder,
        }
        maps = list(read_maps(sensitivity(**keys)))
        counts, errors = np.array([(one.expected(COLD), one.header["MUERROR"]) for one in maps]).T
        values = dict(
            zip(
                ("reach_1e9", "reach_1e10", "reach_1e11"),
                (100 * reach(maps, np.array([9, 10, 11]))).round(2),
                strict=True,
            )
        )
        values |= {"mu_sub": counts.sum().round(3), "error": np.linalg.norm(counts * errors).round(3)}
        record("concentration", {"factor": factor}, values)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("ladder", "plain", "concentration"))
    globals()[parser.parse_args().part]()
