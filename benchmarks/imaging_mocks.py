"""Gravitational imaging on mocks that it has never seen.

screen   200 smooth lenses, through the detector.
command  10 smooth and 10 injected raw cutouts, through `simlens imaging`, and through the network.
refits   A subhalo at the linear limit, at random places, then a blind refit: Δln E should come out at the threshold.
"""

import argparse
from functools import partial

import numpy as np
import torch
from records import FOLDER, record, scratch

from detector.detect import detect
from detector.imaging.detector import ImagingDetector
from detector.imaging.mass import KINDS
from detector.imaging.result import SHORTFALL
from sensitivity.imaging import imaging
from sensitivity.maps.labels import map_grid
from sensitivity.samples.sample import LensSample
from simlens.lens_table import write_lens_table
from simlens.mocks.populations import Population
from simlens.mocks.settings import SkySettings
from simlens.observing.observation import Observation
from simlens.observing.render import Systematics
from simlens.runtime.tables import read_table, write_table

BRIGHT = Population(signal_to_noise=(150, 400), z_lens=(0.15, 0.4))
"""Like the SLACS lenses that have been searched."""


def screen(seed, lenses=200):
    sample, detector = LensSample.drawn(SkySettings(seed=seed), lenses), ImagingDetector()

    def one(lens):
        result = detector.analyse(sample.observe(sample.scene[lens.start], [(seed, lens.start)]))
        delta = result.candidate.best.delta_log_evidence if result.candidate else np.nan
        values = result.status, delta, result.detected, result.lens.einstein_radius if result.smooth else np.nan
        return {
            key: np.array([value]) for key, value in zip(("status", "delta", "detected", "radius"), values, strict=True)
        }

    found = scratch(f"screen-{seed}").gather("lenses", len(sample), 1, one)
    ok = found["status"] == "ok"
    error = np.abs(found["radius"] / sample.scene.lens.einstein_radius.numpy() - 1)[ok]
    print(*zip(*np.unique(found["status"], return_counts=True), strict=True))
    values = {"lenses": len(ok), "with_verdict": ok.sum(), "detections": found["detected"].sum()}
    values |= {
        "median_delta": np.median(found["delta"][ok]).round(1),
        "largest_delta": found["delta"][ok].max().round(1),
    }
    record("imaging_screen", {"seed": seed}, values | {"radius_within_3_percent": (error < 0.03).sum()})


def command(seed):
    """Each subhalo has twice the mass of the linear limit at its place."""
    systematics = Systematics(noise_correlation=0.2, psf_variation=0.05, psf_error=0.02, galaxy_structure=0.05)
    sky = SkySettings(
        seed=seed,
        dark_matter="paper",
        population=BRIGHT,
        lens_light="present",
        systematics=systematics,
        haloes=KINDS["pseudo_jaffe"],
    )
    sample, random, images, truth = LensSample.drawn(sky, 20), np.random.default_rng(seed), [], []
    for lens in range(20):
        scene, row = (
            sample.scene[lens],
            {"name": sample.lenses[lens].name, "true_log_mass": None, "true_x": None, "true_y": None},
        )
        if lens >= 10:
            log_mass, x, y = _places(sample, lens, random, 1)[0] + [0.3, 0, 0]
            scene = sample.one_halo_each(lens, *np.array([[log_mass], [x], [y]]), random)
            row |= {
                "true_log_mass": round(log_mass, 3),
                "true_x": round(63.5 + 20 * x, 1),
                "true_y": round(63.5 + 20 * y, 1),
            }
        images.append(sample.observe(scene, [(seed, lens)]))
        truth.append(row)
    table = write_lens_table(scratch(f"cutouts-{seed}").folder, Observation.join(images), sample.names)
    results = (
        read_table(job(input=table, out=scratch(f"{job.__name__}-{seed}").folder), []) for job in (imaging, detect)
    )
    for row, ours, network in zip(truth, *results, strict=True):
        columns = (
            "status",
            "detected",
            "delta_log_evidence",
            "profile",
            "log_subhalo_mass_pseudo_jaffe",
            "x_pixel",
            "y_pixel",
            "failed_criteria",
        )
        row |= {column: ours.label(column) for column in columns}
        row |= {f"network_{column}": network.label(column) for column in ("status", "detected", "score")}
        print(*row.values())
    write_table(FOLDER / "imaging_injections.csv", list(truth[0]), truth)


def refits(seed):
    sample = LensSample.drawn(
        SkySettings(seed=seed, dark_matter="paper", population=BRIGHT, haloes=KINDS["pseudo_jaffe"]), 4
    )
    parts = scratch(f"refits-{seed}").gather("lenses", len(sample), 1, partial(_refit, sample))
    rows = [dict(zip(parts, values, strict=True)) for values in zip(*parts.values(), strict=True)]
    print(*rows, sep="\n")
    write_table(FOLDER / "imaging_refits.csv", list(parts), rows)


def _places(sample, lens, random, count):
    """[count, 3] the linear limit's log mass, x and y, at random among its most sensitive quarter."""
    x, y, inside = map_grid(sample.host(lens), sample.pixel_scale(lens))
    log_mass = np.where(inside, sample.limits(lens, ImagingDetector(), x, y), np.nan)
    pixels = random.choice(np.argwhere(log_mass < np.percentile(log_mass[np.isfinite(log_mass)], 25)), count).T
    return np.column_stack([log_mass[*pixels] - SHORTFALL, x[*pixels], y[*pixels]])


def _refit(sample, lenses):
    lens, random, rows = lenses.start, np.random.default_rng(lenses.start), []
    for turn, place in enumerate(_places(sample, lens, random, 4), 1):
        scene = sample.one_halo_each(lens, *place[:, None], random)
        found = ImagingDetector()(sample.observe(scene, [(sample.seed, lens, turn)]))
        rows.append((lens, *place, found.score.item(), found.detected.item()))
    return dict(zip(("lens", "log_mass", "x", "y", "delta_log_evidence", "detected"), np.round(rows, 2).T, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("screen", "command", "refits"))
    parser.add_argument("--seed", type=int, default=32)
    parser.add_argument("--lenses", type=int, default=200, help="for screen")
    options = parser.parse_args()
    with torch.no_grad():
        globals()[options.part](options.seed, *[options.lenses] * (options.part == "screen"))
