"""Haloes added to the real images of slacs_wide/, which are then fitted blind. SIMLENS_DATA names its folder.

sensitivity   By how much a light halo raises the significance of its own template, in the modeller's fit and in the
              fine fit of the network `m2`.
masses        The mass that gravitational imaging gives a pseudo-Jaffe halo of 1.4 times its map's limit.
"""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from records import FOLDER, record
from scipy import stats

from detector.fit import halo_scan, status
from detector.fit.matched_filter import templates
from detector.fit.modeller import fit_model
from detector.fit.settings import ModelSettings
from detector.imaging.detector import ImagingDetector
from detector.imaging.mass import Halo, host_of
from detector.neural.detector import NeuralDetector
from detector.neural.staged_fit import StagedFitter
from detector.prepare.cutouts import Hints, prepare
from simlens.lens_table import read_lens_table
from simlens.runtime.tables import write_table

SIGMA, HEAVIEST = 6.0, 0.006
"""A halo has the mass that the modeller's linear response expects at this significance, unless that is over this share
of the mass within the Einstein radius: about 2e9 M☉. A heavier one moves arcs too far for either fit's filter."""
BRIGHT, DEEP = 150, 10.05
"""The arcs' S/N, and the log mass that a map must reach, for a lens to get haloes that are weighed."""


def injected(observation, model, deflection, clump):
    """`observation` with the change that one halo makes to the arcs of `model`. `clump` is as `deflection` takes it."""
    view, drawn = model.views[0], model.fitted(0)
    landing = model.landing(0, view.grid[drawn], 2)[0]
    steps = view.tensor([[-1, 1, -1, 1], [-1, -1, 1, 1]])[..., None] / 4
    rays = view.tensor([view.grid[drawn].real, view.grid[drawn].imag])[:, None] + steps
    moved = landing - deflection(clump[None], *rays.flatten(1)[:, None]).view_as(landing)
    before, after = (model.brightness(0, one.flatten(1)).view(4, -1).mean(0).numpy() for one in (landing, moved))
    change = np.zeros_like(view.band.image)
    change[drawn] = after - before
    image, (left, bottom) = observation.image.clone(), view.band.corner
    image[0, bottom : bottom + len(change), left : left + change.shape[1]] += torch.from_numpy(
        view.band.blur(change) * view.band.unit
    )
    return replace(observation, image=image)


def by_modeller(observation, place, radius):
    model = fit_model([(observation, Hints())], ModelSettings()).model
    clump = model.parameters.new_tensor([[1, place.real, place.imag]])
    return float(halo_scan.scanned(model, halo_scan.ring_halo(radius), clump)[0])


def by_network(fitter, masked, observation, place, radius):
    _, fit = fitter.refit(replace(observation, mask=masked.mask))
    offset = (torch.tensor([place.real, place.imag]).float() - fit.lens.centre) / fit.lens.einstein_radius
    found, expected = fit.solution.loose.test(templates(fit, offset[None], 0.1 * radius / fit.lens.einstein_radius))
    return np.array([float(found), float(expected * (radius / fit.lens.einstein_radius) ** 2)])


def lenses():
    """Each row, with its image and its model, if that is ok."""
    for row in read_lens_table(Path(os.environ["SIMLENS_DATA"], "slacs_wide", "lenses.csv")):
        observation = row.load()
        if (fitted := fit_model([(observation, Hints())], ModelSettings())).status == "ok":
            yield row, observation, fitted.model


def sensitivity(per_lens=2):
    network, pairs = NeuralDetector("m2", device="cpu").model, []
    fitter, random = StagedFitter(network.finder, network.fit), np.random.default_rng(1)
    for row, observation, model in lenses():
        masked, origin = prepare(observation).masked, complex(*model.views[0].band.origin)
        places, found, expected = halo_scan.null_test(model)
        for index in random.choice(np.argsort(-expected)[: len(places) // 4], per_lens, replace=False):
            place = places[index]
            clump = model.parameters.new_tensor([min(SIGMA / expected[index], HEAVIEST), place.real, place.imag])
            clumpy = injected(observation, model, halo_scan.ring_halo(model.radius), clump)
            after, before = (
                by_network(fitter, masked, one, place + origin, model.radius) for one in (clumpy, observation)
            )
            gains = by_modeller(clumpy, place, model.radius) - found[index], after[0] - before[0]
            pairs.append((*gains, *float(clump[0]) * np.array([expected[index], before[1]])))
            print(row.name, np.round(pairs[-1], 1), flush=True)
    pairs = np.array(pairs)
    resampled = pairs[random.integers(len(pairs), size=(1000, len(pairs)))].mean(1)
    values = {"haloes": len(pairs), "modeller_sigma": pairs[:, 0].mean(), "network_fit_sigma": pairs[:, 1].mean()}
    values |= {"ratio": np.divide(*pairs.mean(0)[:2]), "ratio_error": np.divide(*resampled.T[:2]).std()}
    values["linear_ratio"] = np.median(pairs[:, 2] / pairs[:, 3])
    record("model_sensitivity", {"sample": "slacs_wide"}, {key: round(value, 2) for key, value in values.items()})


def masses(per_lens=2):
    """In the most sensitive quarter of each map that reaches `DEEP`. J0946+1006 has a halo already."""
    detector, rows = ImagingDetector(), []
    for number, (row, observation, model) in enumerate(lenses()):
        if row.name == "J0946+1006" or status.signal_to_noise(model) < BRIGHT:
            continue
        smooth, view = detector.analyse(observation, search_subhaloes=False), model.views[0]
        places = (view.grid + complex(*view.band.origin)) * model.pixel_scale
        limits = smooth.limits("pseudo_jaffe", places.real, places.imag)
        if not (limits < DEEP).sum() > 100:
            continue
        best = np.flatnonzero(limits < min(DEEP, np.percentile(limits[np.isfinite(limits)], 25)))
        halo = Halo("pseudo_jaffe", host_of(model, "Planck15"), model.pixel_scale, torch.zeros(1, 2))
        for pixel in np.random.default_rng(number).choice(best, per_lens):
            log_mass, place = limits.flat[pixel] + 0.15, view.grid.flat[pixel]
            found = detector.analyse(
                injected(observation, model, halo.deflection, view.tensor([log_mass, place.real, place.imag]))
            )
            rows.append(
                {
                    "name": row.name,
                    "true_log_mass": round(log_mass, 3),
                    "status": found.status,
                    "detected": found.detected,
                }
            )
            if found.candidate is not None:
                fit = found.candidate.pseudo_jaffe
                numbers = {
                    "delta_log_evidence": fit.delta_log_evidence,
                    "log_mass": fit.log_mass,
                    "error": fit.log_mass_error,
                }
                numbers["distance"] = abs(complex(*fit.position) - places.flat[pixel])
                rows[-1] |= {key: round(value, 3) for key, value in numbers.items()} | {
                    "failed": found.candidate.failed_criteria
                }
            print(*rows[-1].values(), flush=True)
    write_table(FOLDER / "imaging_real_injections.csv", list(max(rows, key=len)), rows)
    misses = np.array([row["log_mass"] - row["true_log_mass"] for row in rows if row["detected"]])
    print(
        f"{len(misses)} of {len(rows)} are detected. Their masses are off by",
        f"{misses.mean():+.3f} ± {stats.sem(misses):.3f} dex, with a scatter of {misses.std():.3f}.",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("sensitivity", "masses"))
    with torch.no_grad():
        globals()[parser.parse_args().part]()
