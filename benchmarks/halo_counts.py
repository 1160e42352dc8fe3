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
from inference.likelihoods.survey import Survey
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


def main(name, lenses, trials, images, warm):
    population = {"signal_to_noise": (150, 300), "z_lens": (0.15, 0.7)}
    sample = LensSample.of(
        [sl.MockGenerator(dark_matter=name, subhaloes="none", seed=41, population=population)(lenses)]
    )
    detector, run = sl.NeuralDetector("m1", conditions="ideal"), f"counts-{name}-{lenses}"
    maps, models, control = sl.map_sensitivity(sample, detector, shards=scratch(run)), {}, ""
    for label, (these, own) in {"lit": (sample, maps), "dark": without_light(sample, maps)}.items() if trials else ():
        settings, exposure = TrialSettings(trials=trials, half_mode_masses=[9], cutoffs=[]), Exposure.of(own)
        results = collect(scratch(f"{run}-{label}-{trials}"), settings.experiments(), these, detector, own)
        excess = Excess.of(results, exposure, "")
        models[label] = exposure, RateFactor.of(excess)
        if label == "lit":
            (alone,) = excess.of_kind("single_halo_control")
            control = f"{alone.excess:.2f} ± {alone.excess_error:.2f}"

    for log_m_hm in (None, *warm):
        function, exposure = sl.MassFunction(0.01, log_m_hm), Exposure.of(maps)
        data = scratch(f"{run}-{log_m_hm}").gather("images", images, 100, partial(observed, sample, detector, function))
        lens, detected = data["lens"][data["kept"]], data["detected"][data["kept"]]
        mu = exposure.expected([function])[0]
        error = np.linalg.norm(mu * exposure.column("MUERROR")) / mu.sum()
        values = {"images": images, "kept": len(lens), "detected": detected.sum()}
        values |= {"maps": round(-np.expm1(-mu[lens]).sum(), 1), "maps_error": round(error, 2)}
        values["field_share"] = round(exposure.expected([replace(function, f_sub=0)]).sum() / mu.sum(), 2)
        values["lone_haloes_over_maps"] = control
        for label in "lit", "dark":
            values |= dict.fromkeys([label, f"{label}_error", f"{label}_log_m_hm_90"], "")
        for label, (own, factor) in models.items():
            index = 0 if log_m_hm is None else model_index(log_m_hm)
            values[label] = round(-np.expm1(-factor.mean[index] * own.expected([function])[0][lens]).sum(), 1)
            values[f"{label}_error"] = round(factor.error[index] / factor.mean[index], 2)
            cells, copies = np.unique([lens, detected], axis=1, return_counts=True)
            survey = Survey(own.select(cells[0]), cells[1] > 0, copies=copies)
            posterior = sl.Posterior(survey.log_likelihood(0.01, factor))
            values[f"{label}_log_m_hm_90"] = f"{posterior.quantile(0.05):.1f} to {posterior.quantile(0.95):.1f}"
        record("halo_counts", {"dark_matter": name, "log_m_hm": log_m_hm or "cold", "lenses": lenses}, values)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dark-matter", default="standard", choices=("standard", "sidm"))
    parser.add_argument("--lenses", type=int, default=8)
    parser.add_argument("--trials", type=int, default=5000, help="0 compares with the maps alone")
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--warm", type=float, nargs="*", default=[9.0])
    options = parser.parse_args()
    main(options.dark_matter, options.lenses, options.trials, options.images, options.warm)
