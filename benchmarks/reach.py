"""The share of the area within 2θ_E of the benchmark sample where a subhalo is found at least half the time.

Places are sorted into strata by the linear limit's significance, and a random sample of each stratum is observed
again and again with fresh noise, until detections lead or trail by 3. A failed fit is a miss. A score far below the
threshold ends the count at once as a loss, which can only lower the result.
"""

import argparse
from functools import partial

import numpy as np
import torch
from linear_limit import significance
from records import record, scratch

from detector.neural.detector import NeuralDetector
from detector.neural.train.images import real_conditions
from simlens import MockGenerator, Subhaloes
from simlens.observing.render import Systematics

LENSES, PLACES, MASSES, LEVELS = 100, 300, (1e9, 1e10), (0.0, 0.01, 0.03)
EDGES, CHANCES = (2.5, 4, 5.5, 7.5, 11), np.array([0.0003, 0.02, 0.15, 0.5, 0.5, 0.15])
"""Strata of significance, and rough chances of a minority verdict in each, which only share out the sample."""
LEAD, MOST_CALLS, HOPELESS, SHARD = 3, 9, 2.5, 50


def limits(generator, lens):
    area, turn = np.random.default_rng(lens.start).random((2, PLACES))
    place = torch.view_as_real(torch.from_numpy(2 * np.sqrt(area) * np.exp(2j * np.pi * turn))).float()
    values = significance(generator(lens), generator.instrument, place, MASSES, LEVELS)
    return {"place": place[None].numpy(), "significance": values[None].numpy()}


def contest(detector, scene, mass, lenses, places, rows):
    """Whether the subhalo at each place is found more often than not."""
    keys = {}
    if detector.conditions == "real":
        keys = real_conditions(Systematics(**detector.model.config["systematics"]), rows.start // SHARD)
    renderer = MockGenerator(**keys).renderer
    scene, place = scene[lenses[rows].tolist()], torch.from_numpy(places[rows])
    x, y = torch.stack([scene.lens.x, scene.lens.y]) + scene.lens.einstein_radius * place.mT
    scene, lead = scene.with_subhaloes(Subhaloes.of(mass, x[:, None], y[:, None])), np.zeros(len(rows), int)
    for call in range(MOST_CALLS):
        if open_ := np.flatnonzero(np.abs(lead) < LEAD).tolist():
            found = detector(renderer.observe(scene[open_], [(7, rows[i], call) for i in open_]))
            lead[open_] = np.where(
                found.score < detector.threshold - HOPELESS, -LEAD, lead[open_] + 2 * found.detected - 1
            )
    return {"found": lead > 0}


def measure(name, conditions, mass, count):
    detector = NeuralDetector(name, conditions=conditions)
    level, smooth = detector.model.fit.multipoles, partial(MockGenerator, subhaloes="none")
    linear = scratch("linear-limit").gather("lenses", LENSES, 1, partial(limits, smooth(device="cpu")))
    strength = linear["significance"][:, LEVELS.index(level), MASSES.index(mass)].ravel()
    scene = smooth(multipoles=level)(LENSES).scene
    weight = np.repeat(scene.lens.einstein_radius.numpy() ** 2, PLACES)
    weight, stratum = weight / weight.sum(), np.digitize(strength, EDGES)

    share, random = np.bincount(stratum, weight, len(CHANCES)), np.random.default_rng(0)
    effort = share * np.sqrt(CHANCES)
    sizes = np.where(share > 0, np.ceil(count * effort / effort.sum()).clip(min=8), 0).astype(int)
    drawn = [random.choice(len(weight), n, p=weight * (stratum == i) / share[i]) for i, n in enumerate(sizes) if n]
    chosen = random.permutation(np.concatenate(drawn))
    job = partial(contest, detector, scene, mass, chosen // PLACES, linear["place"].reshape(-1, 2)[chosen])
    found = scratch(detector.fingerprint).gather(f"reach-{mass:g}-{count}", len(chosen), SHARD, job)["found"]

    wins, sizes = np.bincount(stratum[chosen], found, len(CHANCES)), sizes.clip(min=1)
    softened = (wins + CHANCES) / (sizes + 1)
    record(
        "reach",
        {"model": name, "conditions": conditions, "log_mass": round(np.log10(mass))},
        {
            "reach_percent": round(100 * float(share @ (wins / sizes)), 3),
            "error_percent": round(100 * float(np.sqrt(share**2 @ (softened * (1 - softened) / sizes))), 3),
            "linear_limit_percent": round(100 * float(weight[strength**2 > 40].sum()), 3),
            "places": len(chosen),
            "fingerprint": detector.fingerprint,
        },
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--conditions", choices=("ideal", "real"), default="ideal")
    parser.add_argument("--mass", type=float, choices=MASSES, default=1e10)
    parser.add_argument("--places", type=int, default=300)
    options = parser.parse_args()
    measure(options.model, options.conditions, options.mass, options.places)
