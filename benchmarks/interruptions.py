"""Kill each long command at random moments until it ends, and compare its result with an unbroken run's."""

import random
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import h5py
import torch
from records import record, scratch

from simlens import MockGenerator
from simlens.lens_table import write_lens_table

CASES = {
    "catalogue.h5": "mock n=600",
    "detections.csv": "detect input=mock-whole/catalogue.h5 model=m1",
    "posterior.csv": "run lenses=3 calls=40 trials=100",
    "imaging.csv": "imaging input=cutouts/lenses.csv source_pixels=[300]",
    "model.pt": "train start_from=euclid_m2 instrument=euclid_vis trainer.max_epochs=3 images.training=200 "
    "images.validation=50 images.calibration=100 images.real_calibration=50",
}


def contents(path):
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return file["images"][:].tobytes()
    if path.suffix == ".pt":
        return [tensor.numpy().tobytes() for tensor in torch.load(path, weights_only=True)["network"].values()]
    return path.read_bytes()


def attempt(folder, line, out, seconds=None):
    """Gives the seconds from the folder's first use to the end, or None if it was killed after `seconds` of those."""
    (lock := folder / out / ".lock").unlink(missing_ok=True)
    process = subprocess.Popen(
        [Path(sys.executable).with_name("simlens"), *shlex.split(line), f"out={out}"], cwd=folder
    )
    while not lock.exists() and process.poll() is None:
        time.sleep(0.02)
    begun = time.monotonic()
    try:
        assert process.wait(seconds) == 0
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        return None
    return time.monotonic() - begun


if __name__ == "__main__":
    shutil.rmtree(folder := scratch("interruptions").folder, ignore_errors=True)
    write_lens_table(folder / "cutouts", MockGenerator(subhaloes="none", size=80)(3).observation, list("abc"))
    random.seed(0)
    for result, line in CASES.items():
        name, kills = line.split()[0], 0
        whole = attempt(folder, line, f"{name}-whole")
        while attempt(folder, line, name, whole * random.uniform(0.1, 0.5) if kills < 3 else None) is None:
            kills += 1
        same = contents(folder / name / result) == contents(folder / f"{name}-whole" / result)
        record("interruptions", {"command": name}, {"kills": kills, "identical": same})
