"""Writes a small file of every format of release 0d65715, and the numbers that the release gets from them.

Run it with that release installed, from an empty folder. It fills `files/`, which is then never edited: those files
stand for the ones that users have kept.
"""

import json
import lzma
import shutil
from dataclasses import asdict
from pathlib import Path

from astropy.table import Table

import simlens as sl
from detector.detect import detect
from detector.detection_table import read_verdicts
from detector.neural.detector import NeuralDetector
from detector.neural.train import train
from inference.commands import posterior
from inference.forecast import forecast
from sensitivity.commands import excess
from sensitivity.imaging import imaging
from sensitivity.maps import read_maps
from simlens.commands import mock
from simlens.lens_table import read_lens_table, write_lens_table
from simlens.sources.library import SourceLibrary

SKY = {"size": 80, "sources": "sources.h5"}
BRIGHT = {"einstein_radius": [0.9, 1.2], "signal_to_noise": [400, 600]}
"""Lenses so sensitive that four of them give detections, and a posterior that differs from the prior."""


def write() -> None:
    whole = sl.load_library(None)
    rows = [int(row) for split in ("train", "validation", "test") for row in whole.indices(split)[3:5]]
    labels = [tuple(column[row] for row in rows) for column in (whole.names, whole.splits)]
    SourceLibrary(whole.stamps[rows], whole.half_light_radius[rows], *labels).save("sources.h5")

    catalogue = mock(n=8, f_sub=0.05, population=BRIGHT, out="mock", **SKY)
    detect(input=catalogue, false_positive_rate=0.01, out="detect")
    experiments = {"f_sub": 0.05, "trials": 300, "half_mode_masses": [9, 10], "cutoffs": [9, 10]}
    excess(input=catalogue, lenses=4, calls=60, false_positive_rate=0.01, **experiments, out="excess")
    inputs = {"sensitivity": "excess/sensitivity.fits", "detections": "detect/detections.csv"}
    posterior(**inputs, excess="excess/excess.csv", out="posterior")
    posterior(
        **inputs, f_sub=0.05, pseudo_mass_function="excess/pseudo_mass_function.json", out="posterior_pseudo_mass"
    )
    posterior(**inputs, f_sub=0.05, score_model="excess/score_model.json", out="posterior_scores")
    forecast(results="excess", lenses=30, out="forecast")

    images = {"training": 64, "validation": 16, "calibration": 40, "real_calibration": 40}
    recipe = {"start_from": "start.pt", "detector": {"width": 1}, "trainer": {"max_epochs": 5, "batch_size": 16}}
    shutil.copy(NeuralDetector("m1").path, "start.pt")
    train(images=images, **recipe, **SKY, out="train")

    lens = sl.Lens.of(einstein_radius=1.1, axis_ratio=0.75, position_angle=0.4, shear_1=0.03)
    source = sl.Source.of(whole, galaxy=12, half_light_radius=0.15, flux=15, x=0.05)
    scene = sl.Scene(lens, source, sl.distances().geometry(0.3, 1.2), sl.Subhaloes.of(2e10, 0.8, -0.8))
    observation = sl.Renderer(sl.load_instrument("hst_acs")).observe(scene, seeds=0)
    exported = write_lens_table("cutouts", observation.cropped(80), ["Ring α"])
    table = Table.read(exported, encoding="utf-8")
    table["log_stellar_mass"], table["r_eff_kpc"] = 11.0, 5.0
    table.write("cutouts/with_stars.csv", overwrite=True)
    found = imaging(input="cutouts/with_stars.csv", source_pixels=[300], out="imaging")
    posterior(sensitivity="imaging/sensitivity.fits", detections=found, mass_function="power_law", out="power_law")


def sums(parts: dict) -> dict[str, float]:
    return {name: float(values.double().sum()) for name, values in parts.items() if hasattr(values, "double")}


def read() -> dict:
    library, catalogue = sl.load_library("sources.h5"), sl.Catalogue("mock/catalogue.h5")
    observation, scene = catalogue.observation(range(8)), catalogue.scene(range(8))
    rendered = catalogue.renderer("cpu").image(scene)
    numbers = {
        "sources": {"names": library.names, "splits": library.splits, "sums": sums(vars(library))},
        "catalogue": {
            "names": catalogue.names(range(8)),
            "config": asdict(catalogue.config),
            "observation": sums(vars(observation)),
            "scene": {part: sums(vars(getattr(scene, part))) for part in ("lens", "source", "geometry", "subhaloes")},
            "rendered_flux": rendered.sum((1, 2)).tolist(),
            "rendered_peak": rendered.amax((1, 2)).tolist(),
        },
        "cutout": sums(vars(read_lens_table("cutouts/lenses.csv")[0].load())),
        "model": {},
    }
    del numbers["catalogue"]["config"]["instrument"]["psf"]
    for conditions in ("ideal", "real"):
        detector = NeuralDetector("train/model.pt", conditions=conditions)
        numbers["model"][conditions] = detector.summary() | {"scores": detector(observation).score.tolist()}
    for run, table in (("excess", "detect/detections.csv"), ("imaging", "imaging/imaging.csv")):
        numbers[run] = {
            "maps": [
                {"name": one.name, "expected": one.expected(sl.MassFunction(0.01)), "header": dict(one.header)}
                | {key: getattr(one, key) for key in ("pixel_scale", "einstein_radius", "host_mass")}
                for one in read_maps(f"{run}/sensitivity.fits")
            ],
            "verdicts": [[one.name, one.status, one.detected, one.fingerprint] for one in read_verdicts(table)],
        }
    return numbers


def keep(folder: Path) -> None:
    """All but figures and work in progress. Large files are compressed, and no folder of this machine is named."""
    left_out = shutil.ignore_patterns(".*", "*.png", "shards", "lenses", "resnet", "start.pt")
    shutil.copytree(".", folder, ignore=left_out)
    for record in folder.glob("*/config.yaml"):
        text = record.read_text().replace(str(Path(sl.__file__).parents[1]), "site-packages")
        record.write_text(text.replace(f"{Path.cwd()}/", ""))
    for file in [file for file in folder.rglob("*.*") if file.stat().st_size > 50_000]:
        file.with_name(file.name + ".xz").write_bytes(lzma.compress(file.read_bytes()))
        file.unlink()


if __name__ == "__main__":
    write()
    Path("numbers.json").write_text(json.dumps(read(), indent=1) + "\n")
    keep(Path(__file__).parent / "files")
