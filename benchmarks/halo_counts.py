"""Do maps and trials predict what whole `standard` populations give, once lenses with satellites are dropped?

A few lenses are mapped and given stratified trials, as `simlens excess` does. The same lenses are then observed with
plain populations from other seeds, which pass the selection that real lenses pass. Those are the data. They are
set beside three models: the maps alone, the maps with the trials, and the same with every halo dark and none dropped.
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
from records import record, scratch

import simlens as sl
from detector.detections import OK
from inference.likelihoods.models import model_index
from inference.likelihoods.rate_factor import RateFactor
from sensitivity.excess.experiments import TrialSettings, collect
from sensitivity.excess.measurement import Excess
from sensitivity.maps import Exposure
from sensitivity.samples.sample import LensSample, noise_seeds


def observed(sample, detector, function, rows):
    random, lenses = np.random.default_rng([5, rows.start]), [row % len(sample) for row in rows]
    scene = sample.populated(lenses, [sample.population(lens, function, random) for lens in lenses], function)
    found = sample.judge(detector, scene, noise_seeds(random, len(lenses)))
    return {"lens": np.array(lenses), "detected": found.detected, "kept": found.status == OK}


def without_light(sample, maps):
    """Maps are measured with dark haloes, so only their counts change."""
    dark = replace(sample, dark_matter=replace(sample.dark_matter, haloes=replace(sample.haloes, light=False)))
    return dark, [replace(one, layers=replace(one.layers, satellite_radius=0 * one.layers.radius)) for one in maps]


def main(name, lenses, trials, images):
    population = {"signal_to_noise": (150, 300), "z_lens": (0.15, 0.7)}
    sample = LensSample.of(
        [sl.MockGenerator(dark_matter=name, subhaloes="none", seed=41, population=population)(lenses)]
    )
    detector, run = sl.NeuralDetector("m1", conditions="ideal"), f"counts-{name}-{lenses}"
    maps, models = sl.map_sensitivity(sample, detector, shards=scratch(run)), {}
    for label, (these, own) in {"lit": (sample, maps), "dark": without_light(sample, maps)}.items():
        settings, exposure = TrialSettings(trials=trials, half_mode_masses=[9], cutoffs=[]), Exposure.of(own)
        results = collect(scratch(f"{run}-{label}-{trials}"), settings.experiments(), these, detector, own)
        models[label] = exposure, Excess.of(results, exposure, "")

    for log_m_hm in None, 9.0:
        function, exposure = sl.MassFunction(0.01, log_m_hm), models["lit"][0]
        data = scratch(f"{run}-{log_m_hm}").gather("images", images, 100, partial(observed, sample, detector, function))
        lens, mu = data["lens"][data["kept"]], exposure.expected([function])[0]
        values = {"images": images, "kept": len(lens), "detected": data["detected"].sum()}
        values["maps"] = _measured(
            -np.expm1(-mu[lens]).sum(), np.linalg.norm(mu * exposure.column("MUERROR")) / mu.sum()
        )
        values["field_share"] = round(exposure.expected([replace(function, f_sub=0)]).sum() / mu.sum(), 2)
        for label, (own, excess) in models.items():
            factor, row = RateFactor.of(excess), 0 if log_m_hm is None else model_index(log_m_hm)
            predicted = -np.expm1(-factor.mean[row] * own.expected([function])[0][lens]).sum()
            values[label] = _measured(predicted, factor.error[row] / factor.mean[row])
            (alone,) = excess.of_kind("single_halo_control")
            values[f"{label}_control"] = "" if log_m_hm else f"{alone.excess:.2f} ± {alone.excess_error:.2f}"
        record("halo_counts", {"dark_matter": name, "log_m_hm": log_m_hm or "cold", "lenses": lenses}, values)


def _measured(value, relative_error):
    return f"{value:.0f} ± {value * relative_error:.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dark-matter", default="standard", choices=("standard", "sidm"))
    parser.add_argument("--lenses", type=int, default=8)
    parser.add_argument("--trials", type=int, default=5000)
    parser.add_argument("--images", type=int, default=5000)
    options = parser.parse_args()
    main(options.dark_matter, options.lenses, options.trials, options.images)
