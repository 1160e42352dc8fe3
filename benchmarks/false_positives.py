"""How often a model fires, at its default threshold, on fresh smooth lenses with galaxies that it has never seen.

check       30,000 lenses under the conditions of the model's ideal calibration
multipoles  3,000 for each level and shape of multipole
real        2,000 with the systematics, at the real threshold
neighbours  500 of those with a bright galaxy on or near the arcs, which no calibration holds

real_masked and neighbours_masked first mask foreign light, as `simlens detect` does for raw cutouts.
"""

import argparse
from functools import partial

import numpy as np
from records import record, scratch

from detector.neural.detector import NeuralDetector
from detector.neural.train.images import BLOCK, real_conditions, with_neighbours
from detector.prepare.cutouts import prepare
from simlens import MockGenerator, load_library
from simlens.observing.render import Systematics

SEED = 100
CELLS = [(0.0, "circular"), *((level, shape) for level in (0.01, 0.03) for shape in ("circular", "elliptical"))]


def verdicts(detector, sky, case, rows):
    config = detector.model.config
    if detector.conditions == "real":
        sky = sky | real_conditions(Systematics(**config["systematics"]), rows.start // BLOCK)
    generator = MockGenerator(subhaloes="none", instrument=config["instrument"], population=config["population"], **sky)
    mocks = generator(rows)
    observation = (with_neighbours(mocks, generator, 1) if case.startswith("neighbours") else mocks).observation
    found = detector.judge_prepared(prepare(observation)) if case.endswith("_masked") else detector(observation)
    return {"detected": found.detected, "score": found.score, "galaxy": mocks.scene.source.galaxy.numpy()}


def measure(name, library, case, count, multipoles=None, shape="circular"):
    detector = NeuralDetector(name, conditions="ideal" if case in ("check", "multipoles") else "real")
    level = detector.model.fit.multipoles if multipoles is None else multipoles
    sky = {"library": library, "seed": SEED, "multipoles": level, "multipole_shape": shape}
    # The check's first lenses are also the table's cell for the model's own multipoles.
    shards = f"{'ideal' if case in ('check', 'multipoles') else case}-{level}-{shape}"
    size = BLOCK if detector.conditions == "real" else 2 * BLOCK
    found = scratch(f"{detector.fingerprint}-{len(library)}").gather(
        shards, count, size, partial(verdicts, detector, sky, case)
    )

    hits, lenses = (np.bincount(found["galaxy"], weights) for weights in (found["detected"], None))
    resampled = np.random.default_rng(0).choice(np.flatnonzero(lenses), (1000, np.count_nonzero(lenses)))
    record(
        "false_positives",
        {"model": name, "case": case, "multipoles": level, "shape": shape},
        {
            "lenses": count,
            "detected": int(hits.sum()),
            "error": round(float(np.std(hits[resampled].sum(1) / lenses[resampled].sum(1))) * count, 1),
            "without_score": int(np.isnan(found["score"]).sum()),
            "fingerprint": detector.fingerprint,
        },
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--cases", nargs="+", default=["check", "multipoles", "real", "neighbours"])
    parser.add_argument("--sources", help="a source library; by default the built-in one")
    options = parser.parse_args()
    run = partial(measure, options.model, load_library(options.sources))
    for case in options.cases:
        if case == "multipoles":
            for level, shape in CELLS:
                run(case, 3000, level, shape)
        else:
            run(case, {"check": 30_000, "real": 2000, "neighbours": 500}[case.removesuffix("_masked")])
