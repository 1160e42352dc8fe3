"""Time and peak memory of every command, on a usual input and a larger one. Each runs in a fresh process.

The Python call's time is that of the command's function within the same process.
"""

import argparse
import io
import shlex
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

from astropy.io import fits
from records import record, scratch

from inference.forecast import Results
from sensitivity.maps.file import read_maps, save_maps
from simlens import MockGenerator
from simlens.lens_table import write_lens_table

TIMED = """
import importlib, resource, sys, time
from simlens.scripts.cli import COMMANDS, main
module = importlib.import_module(COMMANDS[sys.argv[1]][0])
function = getattr(module, sys.argv[1])
def timed(**keys):
    begun = time.perf_counter()
    function(**keys)
    return f"{time.perf_counter() - begun} {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}"
setattr(module, sys.argv[1], timed)
main()
"""
CAMERA = """pixel_scale: 0.08
size: 80
exposure: 3000
zero_point: 26.2
sky: 22.0
read_noise: 10
psf: {diameter: 2.4, obscuration: 0.33, wavelength: 1.2, blur: 0.06}
"""
CASES = {
    "sources": "sources",
    "mock-small": "mock dark_matter=paper n=100",
    "mock-large": "mock dark_matter=paper n=10000",
    "detect-small": "detect input=mock-small/catalogue.h5",
    "detect-large": "detect input=mock-large/catalogue.h5",
    "sensitivity-small": "sensitivity dark_matter=paper lenses=1",
    "sensitivity-large": "sensitivity dark_matter=paper lenses=10",
    "excess-small": "excess dark_matter=paper lenses=1 trials=200",
    "posterior-small": "posterior sensitivity=maps-100.fits detections=found-100.csv",
    "posterior-large": "posterior sensitivity=maps-100000.fits detections=found-100000.csv",
    "imaging-small": "imaging input=cutouts/lenses.csv",
    "forecast-small": "forecast lenses=100",
    "forecast-large": "forecast lenses=100000",
    "run": "run dark_matter=paper",
    "train": "train start_from=m2 instrument=camera.yaml multipoles=0.01 images.training=2000 images.validation=300 "
    "images.calibration=2000 images.real_calibration=1000",
}


def write_inputs(folder):
    """The posterior's maps are the Euclid reference's, repeated under new names."""
    (folder / "camera.yaml").write_text(CAMERA)
    write_lens_table(folder / "cutouts", MockGenerator(seed=102, lens_light="present")(1).observation, ["mock"])
    blocks = []
    for one in islice(read_maps(Results.shipped("euclid_m2").sensitivity), 100):
        save_maps(folder / "one.fits", [replace(one, name="XXXXXXXX")])
        blocks.append((folder / "one.fits").read_bytes()[2880:])
    fits.PrimaryHDU().writeto(primary := io.BytesIO())
    for count in (100, 100_000):
        with (folder / f"maps-{count}.fits").open("wb") as file:
            file.write(primary.getvalue())
            file.writelines(blocks[i % 100].replace(b"XXXXXXXX", b"L%07d" % i) for i in range(count))
        rows = (f"L{i:07d},{i % 97 == 0}\n" for i in range(count))
        (folder / f"found-{count}.csv").write_text("name,detected\n" + "".join(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    (folder := scratch("commands").folder).mkdir(parents=True, exist_ok=True)
    if not Path(folder, "found-100000.csv").exists():
        write_inputs(folder)
    for case in parser.parse_args().cases:
        shutil.rmtree(folder / case, ignore_errors=True)
        begun, command = time.perf_counter(), [sys.executable, "-c", TIMED, *shlex.split(CASES[case]), f"out={case}"]
        call, memory = map(float, subprocess.check_output(command, cwd=folder).split()[-2:])
        values = {
            "command_s": round(time.perf_counter() - begun, 1),
            "python_s": round(call, 1),
            "peak_gb": round(memory, 2),
        }
        record("commands", {"command": CASES[case]}, values)
