"""m1's fast maps and trials, against the paper's brute force. Run hidden_population.py m1 first.

ladder         All 21 masses at 200 random sensitive pixels of 3 lenses.
plain          Plain CDM trials on the 2 most sensitive lenses, beside stratified ones.
concentration  Maps of 10 lenses at 3 concentrations.
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
from records import record, scratch
from scipy.special import log_expit

from detector.neural.detector import NeuralDetector
from sensitivity.commands import sensitivity
from sensitivity.experiments import collect
from sensitivity.ladder import LADDER, climb, lightest, settled
from sensitivity.mapping import map_grid
from sensitivity.maps import reach, read_maps
from sensitivity.sample import LensSample
from sensitivity.trials import Experiment
from simlens import MassFunction
from simlens.generator import SkySettings

PIXELS, COLD = 200, MassFunction()


def benchmark_sample():
    maps = list(read_maps(scratch("excess-m1").path / "sensitivity.fits"))
    return LensSample.drawn(SkySettings(), 100), NeuralDetector("m1", conditions="ideal"), maps


def ladder():
    sample, detector, maps = benchmark_sample()
    for lens in [i for i, one in enumerate(maps) if np.isfinite(one.log_mass).sum() >= PIXELS][:3]:
        one, (x, y, _) = maps[lens], map_grid(sample.hosts[lens], maps[lens].pixel_scale)
        pixels = np.random.default_rng(lens).choice(np.flatnonzero(np.isfinite(one.log_mass)), PIXELS, replace=False)
        job = partial(climb, sample, lens, detector, x.flat[pixels], y.flat[pixels])
        detected = scratch("ladder").gather(str(lens), PIXELS, 10, job)["detected"]
        slow = COLD.above(lightest(detected))
        fast = COLD.above(one.log_mass.flat[pixels])
        error = np.hypot((fast - slow).std() / slow.mean() / np.sqrt(PIXELS), one.header["MUERROR"])
        values = {
            "calls": one.header["CALLS"],
            "fast_over_ladder": round(fast.sum() / slow.sum(), 3),
            "error": round(error, 3),
        }
        record("map_ladder", {"lens": lens}, values | {"ladder_bias": round(slow.mean() / deconvolved(detected), 2)})


def deconvolved(detected):
    """The mean count per pixel, from the likeliest distribution of thresholds and width of the completeness curve."""
    detected, grid, fits = settled(detected), np.linspace(8, 11.6, 73), []
    for width in np.arange(0.04, 0.2, 0.01):
        logit, shares = (LADDER[:, None] - grid) / width, np.full(len(grid), 1 / len(grid))
        likelihood = np.exp(detected @ log_expit(logit) + ~detected @ log_expit(-logit))
        for _ in range(100):
            shares = shares * (likelihood / (likelihood @ shares)[:, None]).mean(0)
        fits.append((np.log(likelihood @ shares).sum(), shares @ COLD.above(grid)))
    return max(fits)[1]


def plain():
    sample, detector, maps = benchmark_sample()
    for lens in np.argsort([-one.expected(COLD) for one in maps])[:2].tolist():
        alone = replace(sample, names=[sample.names[lens]], scene=sample.scene[lens], hosts=[sample.hosts[lens]])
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
            "haloes": {"concentration_factor": factor},
            "out": scratch(f"concentration-{factor}").path,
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
