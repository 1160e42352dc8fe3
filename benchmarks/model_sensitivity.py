"""How much of a halo's significance the modeller keeps, beside the fine fit of the network `m2`.

The same halo's effect is added to each real image, and both fit it blind, with and without. A fit's sensitivity is
by how much the halo raises the significance of its own template. SIMLENS_DATA names the folder with slacs_wide/.
"""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from records import record

from detector.fit import halo_scan
from detector.fit.matched_filter import templates
from detector.fit.modeller import fit_model
from detector.fit.settings import ModelSettings
from detector.neural.detector import NeuralDetector
from detector.neural.staged_fit import StagedFitter
from detector.prepare.cutouts import Hints, prepare
from simlens.lens_table import read_lens_table

SIGMA, HEAVIEST = 6.0, 0.006
"""A halo has the mass that the modeller's linear response expects at this significance, unless that is over this share
of the mass within the Einstein radius: about 2e9 M☉. A heavier one moves arcs too far for either fit's filter."""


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
    image[0, bottom : bottom + len(change), left : left + change.shape[1]] += torch.from_numpy(view.band.blur(change) * view.band.unit)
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


@torch.no_grad()
def main(names, per_lens, keep):
    network, pairs = NeuralDetector("m2", device="cpu").model, []
    fitter, random = StagedFitter(network.finder, network.fit), np.random.default_rng(0)
    for row in read_lens_table(Path(os.environ["SIMLENS_DATA"], "slacs_wide", "lenses.csv")):
        if names and row.name not in names:
            continue
        observation = row.load()
        if (fitted := fit_model([(observation, Hints())], ModelSettings())).status != "ok":
            continue
        model, masked = fitted.model, prepare(observation).masked
        places, found, expected = halo_scan.null_test(model)
        origin = complex(*model.views[0].band.origin)
        for index in random.choice(np.argsort(-expected)[: len(places) // 4], per_lens, replace=False):
            place = places[index]
            clump = model.parameters.new_tensor([min(SIGMA / expected[index], HEAVIEST), place.real, place.imag])
            clumpy = injected(observation, model, halo_scan.ring_halo(model.radius), clump)
            after, before = (by_network(fitter, masked, one, place + origin, model.radius) for one in (clumpy, observation))
            gains = by_modeller(clumpy, place, model.radius) - found[index], after[0] - before[0]
            pairs.append((*gains, *float(clump[0]) * np.array([expected[index], before[1]])))
            print(row.name, np.round(pairs[-1], 1), flush=True)
    pairs = np.array(pairs)
    resampled = pairs[random.integers(len(pairs), size=(1000, len(pairs)))].mean(1)
    values = {"haloes": len(pairs), "modeller_sigma": pairs[:, 0].mean(), "network_fit_sigma": pairs[:, 1].mean()}
    values |= {"ratio": np.divide(*pairs.mean(0)[:2]), "ratio_error": np.divide(*resampled.T[:2]).std()}
    values["linear_ratio"] = np.median(pairs[:, 2] / pairs[:, 3])
    (record if keep else print)("model_sensitivity", {"sample": "slacs_wide"}, {key: round(value, 2) for key, value in values.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="only these lenses, and the result is not recorded")
    parser.add_argument("--per-lens", type=int, default=2)
    options = parser.parse_args()
    main(options.names, options.per_lens, not options.names)
