"""How well a model finds a 1e10 M☉ subhalo on the Einstein ring.

Lenses follow the default population at z_l = 0.3 and z_s = 1.2, with test galaxies. The thresholds come from the
model's own calibration, fixed before this runs. An image that gets a status ranks below every score and is a miss.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from tqdm import trange

from detector.neural.detector import NeuralDetector
from simlens import MockGenerator, Subhaloes

RATES = (1e-4, 5e-4)


def scores(generator, detector, first, count, mass):
    found, galaxies, statuses = [], [], Counter()
    for start in trange(first, first + count, 100, desc=f"M = {mass:g}"):
        mocks = generator(range(start, start + 100))
        lens, observation = mocks.scene.lens, mocks.observation
        if mass:
            angle = torch.from_numpy(np.random.default_rng(start).uniform(0, 2 * np.pi, 100))
            x, y = lens.x + lens.einstein_radius * angle.cos(), lens.y + lens.einstein_radius * angle.sin()
            observation = generator.renderer.observe(
                mocks.scene.with_subhaloes(Subhaloes.of(mass, x[:, None], y[:, None])), start
            )
        verdicts = detector(observation)
        found.append(np.where(verdicts.status == "ok", verdicts.score, -np.inf))
        galaxies.append(mocks.scene.source.galaxy.numpy())
        statuses.update(verdicts.status.tolist())
    return np.concatenate(found), np.concatenate(galaxies), dict(statuses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="m1")
    parser.add_argument("--sources", help="a source library; by default the built-in one")
    parser.add_argument("--smooth", type=int, default=1500)
    parser.add_argument("--clumpy", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=4)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "detection.json")
    options = parser.parse_args()
    detector = NeuralDetector(options.model, conditions="ideal")
    thresholds = [detector.model.calibration["ideal"].threshold(rate) for rate in RATES]
    population = {"z_lens": (0.3, 0.3), "z_source": (1.2, 1.2)}
    generator = MockGenerator(seed=options.seed, sources=options.sources, subhaloes="none", population=population)
    smooth, smooth_galaxy, statuses = scores(generator, detector, 0, options.smooth, 0)
    clumpy, clumpy_galaxy, clumpy_statuses = scores(generator, detector, options.smooth, options.clumpy, 1e10)

    def measures(galaxies):
        negative, positive = (
            np.concatenate([values[of == galaxy] for galaxy in galaxies])
            for values, of in ((smooth, smooth_galaxy), (clumpy, clumpy_galaxy))
        )
        auc = mannwhitneyu(positive, negative).statistic / positive.size / negative.size
        return auc, *((positive > threshold).mean() for threshold in thresholds)

    everyone, random = np.union1d(smooth_galaxy, clumpy_galaxy), np.random.default_rng(0)
    errors = np.std([measures(random.choice(everyone, len(everyone))) for _ in range(300)], 0)
    auc, *shares = np.transpose([measures(everyone), errors]).round(3).tolist()
    result = {
        "fingerprint": detector.fingerprint,
        "test_galaxies": len(everyone),
        "auc": auc,
        "thresholds": [
            {"rate": rate, "score": round(threshold, 2), "found": share, "passed": int((smooth > threshold).sum())}
            for rate, threshold, share in zip(RATES, thresholds, shares, strict=True)
        ],
        "smooth_status": statuses,
        "clumpy_status": clumpy_statuses,
    }
    options.out.write_text(json.dumps(result, indent=2) + "\n")
    print(options.out.read_text())
