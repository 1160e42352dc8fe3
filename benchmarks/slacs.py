"""The 11 lenses of Vegetti et al., and a second reduction of J0946+1006. SIMLENS_DATA names the folder with both.

run      `simlens run`, which includes gravitational imaging of every image.
second   `simlens imaging` of the second reduction.
nested   J0946+1006 with evidence=nested.
"""

import argparse
import gzip
import os
import shutil
from pathlib import Path

from records import FOLDER, scratch

from inference.chain import run
from sensitivity.imaging import imaging
from simlens.runtime.tables import write_table

DATA = Path(os.environ["SIMLENS_DATA"]).absolute()
SLACS = DATA / "slacs" / "lenses.csv"
ROOT = Path(__file__).parents[1]


def table(name, *rows):
    write_table(path := scratch("slacs-tables").folder / f"{name}.csv", list(rows[0]), rows)
    return path


def chain(worker):
    folder = run(input=SLACS, dark_matter="paper", out=scratch("slacs-run").folder, worker=worker).parent
    for name in ("detections.csv", "imaging.csv", "summary.json"):
        shutil.copy(folder / name, FOLDER / f"slacs_{name}")
    shutil.copy(next(folder.glob("lenses/*J0946*")), ROOT / "docs" / "figures" / "j0946.png")
    reference = ROOT / "inference" / "reference" / "slacs" / "sensitivity.fits.gz"
    reference.parent.mkdir(exist_ok=True)
    reference.write_bytes(gzip.compress((folder / "sensitivity.fits").read_bytes(), mtime=0))


def second(worker):
    files = {"file": "data", "noise": "noise_map", "psf": "psf", "mask": "mask_extra_galaxies"}
    row = {column: DATA / "j0946_second_reduction" / f"{stem}.fits" for column, stem in files.items()}
    row |= {"name": "J0946+1006", "z_lens": 0.222, "z_source": 0.609, "pixel_scale": 0.05}
    # Each is a lens of its own, so that neither is checked against the other.
    results = [
        imaging(input=table(name, row | keys), out=scratch(f"slacs-{name}").folder).read_text().splitlines(True)
        for name, keys in (("own", {"band": "its own mask"}), ("automatic", {"band": "automatic mask", "mask": None}))
    ]
    (FOLDER / "j0946_second.csv").write_text("".join(results[0] + results[1][1:]))


def nested(worker):
    """Without multipoles, whose six more parameters would make the sampling far slower."""
    row = {"name": "J0946+1006", "file": SLACS.with_name("J0946+1006_F814W.fits"), "z_lens": 0.222, "z_source": 0.609}
    result = imaging(input=table("nested", row), evidence="nested", multipoles=0, out=scratch("slacs-nested").folder)
    shutil.copy(result, FOLDER / "j0946_nested.csv")


if __name__ == "__main__":
    parts = {"run": chain, "second": second, "nested": nested}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--worker", type=int)
    options = parser.parse_args()
    parts[options.part](options.worker)
