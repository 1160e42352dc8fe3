"""Run every `simlens` line of the README and the manual, in order and in one folder, with its sizes cut to the least.

Launcher keys are left out: cluster.py and the tests try those. The tests also run the lines with `_target_`.
"""

import os
import re
import shlex
import shutil
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
from astropy.io import fits
from commands import CAMERA
from records import scratch
from simlens.scripts.cli import COMMANDS, main

from inference.chain.command import run
from simlens import MockGenerator, load_library
from simlens.commands import mock, sources
from simlens.lens_table import write_lens_table

ROOT = Path(__file__).absolute().parents[1]
LEAST = {"n": 16, "lenses": 1, "calls": 20, "trials": 20, "source_pixels": [300], "finder_epochs": 1}
TRAINER = {"max_epochs": 1, "devices": 1, "batch_size": 8}


def shrunk(function):
    def call(**keys):
        keys |= {key: value for key, value in LEAST.items() if key in keys}
        if "images" in keys:
            keys["images"] = dict.fromkeys(keys["images"], 16) | {"finder": 256}
            keys["trainer"] |= TRAINER | {"learning_rate": keys["trainer"]["learning_rate"] or 1e-3}
        return function(**keys)

    return call


def write_inputs():
    for name in ("camera.yaml", "my_camera.yaml"):
        Path(name).write_text(CAMERA)
    table = write_lens_table(".", MockGenerator(subhaloes="none", lens_light="present")(1).observation, ["mine"])
    header, row = table.read_text().splitlines()
    table.write_text(f"{header},log_stellar_mass,r_eff_kpc\n{row},11,5\n")
    stamps = load_library(None).stamps.numpy() + np.random.default_rng(0).normal(0, 1e-6, (1, 96, 96))
    Path("my_stamps").mkdir()
    for path, first in (("stamps.fits", 0), ("my_stamps/more.fits", 3)):
        fits.HDUList([fits.PrimaryHDU(), *map(fits.ImageHDU, stamps[first : first + 3])]).writeto(path)
    fits.writeto("mosaic.fits", np.random.default_rng(1).normal(0, 1e-5, (600, 600)) + np.pad(stamps[9], 252))
    for path in (mock(n=2), sources(), *run(lenses=1, calls=20, trials=20).parent.glob("*.*")):
        shutil.copy(path, ".")


if __name__ == "__main__":
    shutil.rmtree(folder := scratch("manual").folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.chdir(folder)
    write_inputs()
    for command, (name, _) in COMMANDS.items():
        setattr(import_module(name), command, shrunk(getattr(import_module(name), command)))
    text = "\n".join(page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
    lines, failed = re.findall(rf"^simlens (?:{'|'.join(COMMANDS)})\b(?!.*_target_).*", text, re.MULTILINE), []
    for line in lines:
        sys.argv = [word for word in shlex.split(line, comments=True) if not word.startswith(("hydra", "worker"))]
        try:
            main()
        except SystemExit as error:
            failed.append(f"{line}\n    {error}")
    print(f"{len(lines) - len(failed)} of {len(lines)} ran.")
    sys.exit("\n".join(failed) or None)
