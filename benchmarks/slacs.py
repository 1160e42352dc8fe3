"""The 11 lenses of Vegetti et al., and a second reduction of J0946+1006. SIMLENS_DATA names the folder with both.

imaging  `simlens imaging`, and the posterior on f and α under our limits and the paper's.
nested   J0946+1006 with evidence=nested.
run      `simlens run`.
"""

import argparse
import json
import os
import shutil
from pathlib import Path

import numpy as np
from records import FOLDER, scratch

from inference.chain.command import run
from inference.commands import posterior
from sensitivity.imaging import imaging
from simlens.runtime.tables import read_table, write_table

DATA = Path(os.environ["SIMLENS_DATA"]).absolute()
SLACS = DATA / "slacs" / "lenses.csv"


def table(name, *rows):
    write_table(path := scratch("slacs-tables").path / f"{name}.csv", list(rows[0]), rows)
    return path


def search(worker):
    folder = imaging(input=SLACS, out=scratch("slacs-imaging").path, worker=worker).parent
    if worker:
        return
    files = {"file": "data", "noise": "noise_map", "psf": "psf", "mask": "mask_extra_galaxies"}
    row = {column: DATA / "j0946_second_reduction" / f"{stem}.fits" for column, stem in files.items()}
    row |= {"z_lens": 0.222, "z_source": 0.609, "pixel_scale": 0.05}
    both = table("second", row | {"name": "its own mask"}, row | {"name": "automatic mask", "mask": None})
    shutil.copy(imaging(input=both, out=scratch("slacs-second").path), FOLDER / "j0946_second.csv")
    shutil.copy(folder / "imaging.csv", FOLDER / "slacs_imaging.csv")

    rows = [{column: row.label(column) for column in row.columns} for row in read_table(folder / "imaging.csv", [])]
    published = {"log_subhalo_mass": np.log10(3.51e9), "log_subhalo_mass_error": 0.15 / 3.51 / np.log(10)}
    papers, results = table("papers", *(row | published for row in rows)), {}
    for name, detections, heaviest in (("ours", folder / "imaging.csv", 4e10), ("paper_limits", papers, 4e9)):
        keys = {"sensitivity": folder / "sensitivity.fits", "detections": detections, "heaviest": heaviest}
        result = posterior(**keys, mass_function="power_law", out=scratch(f"slacs-power-law-{name}").path)
        results[name] = json.loads(result.with_name("summary.json").read_text())
    (FOLDER / "slacs_power_law.json").write_text(json.dumps(results, indent=1) + "\n")


def nested(worker):
    row = {"name": "J0946+1006", "file": SLACS.with_name("J0946+1006_F814W.fits"), "z_lens": 0.222, "z_source": 0.609}
    result = imaging(input=table("nested", row), evidence="nested", out=scratch("slacs-nested").path)
    shutil.copy(result, FOLDER / "j0946_nested.csv")


def chain(worker):
    folder = run(input=SLACS, out=scratch("slacs-run").path, worker=worker).parent
    for name in ("detections.csv", "summary.json"):
        shutil.copy(folder / name, FOLDER / f"slacs_{name}")


if __name__ == "__main__":
    parts = {"imaging": search, "nested": nested, "run": chain}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--worker", type=int)
    options = parser.parse_args()
    parts[options.part](options.worker)
