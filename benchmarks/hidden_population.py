"""O'Riordan's experiment on the benchmark sample, for one shipped model: `simlens excess preset=full`, and its checks.

The maps and the excess go to inference/reference/, which `simlens forecast` and the notebooks read. Start two with
--worker 0 and --worker 1, on one thread each, to use two cores best.
"""

import argparse
import gzip
import json
import shutil
from dataclasses import replace
from importlib import resources
from pathlib import Path

import numpy as np
import yaml
from records import FOLDER, scratch

from sensitivity.commands import excess
from sensitivity.maps.file import read_maps, save_maps

SKIES = {
    "m1": {"cutoff_trials": 60_000},
    "m2": {"multipoles": 0.01, "trials": 100_000},
    "m3": {"multipoles": 0.03, "trials": 100_000},
    "euclid_m2": {"multipoles": 0.01, "instrument": "euclid_vis", "trials": 4_000},
}
REFERENCE = Path(__file__).parents[1] / "inference" / "reference"


def keys(model):
    return yaml.safe_load((resources.files("simlens.conf") / "preset" / "full.yaml").read_text()) | SKIES[model]


def ship(model, folder):
    """Maps are rounded to 1/32 dex, so that they compress."""
    target = REFERENCE / model
    rounded = (
        replace(one, log_mass=(one.log_mass * 32).round() / 32) for one in read_maps(folder / "sensitivity.fits")
    )
    save_maps(plain := target / "sensitivity.fits", rounded)
    plain.with_suffix(".fits.gz").write_bytes(gzip.compress(plain.read_bytes(), mtime=0))
    plain.unlink()
    for name in ("excess.csv", "score_model.json"):
        shutil.copy(folder / name, target)
    pseudo = json.loads((folder / "pseudo_mass_function.json").read_text())
    pseudo |= {key: np.round(pseudo[key][::4], 6).tolist() for key in ("samples", "extra_detections")}
    (target / "pseudo_mass_function.json").write_text(json.dumps(pseudo))
    summary = json.loads((folder / "summary.json").read_text())
    summary["mean_calls_per_map"] = np.mean([one.header["CALLS"] for one in read_maps(folder / "sensitivity.fits")])
    summary = {key: summary[key] for key in ("reach", "mean_calls_per_map", "pseudo_mass_function")}
    (FOLDER / f"hidden_population_{model}.json").write_text(json.dumps(summary, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SKIES)
    parser.add_argument("--worker", type=int)
    options = parser.parse_args()
    folder = excess(
        **keys(options.model), dark_matter="paper", worker=options.worker, out=scratch(f"excess-{options.model}").folder
    ).parent
    if not options.worker:
        ship(options.model, folder)
