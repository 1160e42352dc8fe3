"""Each sharded command as two jobs on a real SLURM, beside one process. One job of `excess` is killed on the way."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

from interruptions import contents
from records import record, scratch

from detector.detect import detect
from sensitivity.commands import excess, sensitivity
from simlens.commands import mock

LAUNCHER = "--multirun", "hydra/launcher=submitit_slurm", "hydra.launcher.cpus_per_task=1", "worker=range(2)"

if __name__ == "__main__":
    shutil.rmtree(folder := scratch("cluster").folder.absolute(), ignore_errors=True)
    cases = {
        mock: {"n": 300},
        detect: {"input": folder / "mock-one" / "catalogue.h5"},
        sensitivity: {"lenses": 3, "calls": 40},
        excess: {"lenses": 3, "calls": 40, "trials": 300},
    }
    for command, keys in cases.items():
        name, arguments = command.__name__, [f"{key}={value}" for key, value in keys.items()]
        single = command(**keys, out=folder / f"{name}-one")
        process = subprocess.Popen(
            [Path(sys.executable).with_name("simlens"), name, *arguments, f"out={name}", *LAUNCHER], cwd=folder
        )
        if command is excess:
            while not list(folder.glob("excess/shards/maps-*")):
                time.sleep(0.1)
            jobs = subprocess.check_output(["squeue", "--me", "--noheader", "--format=%i %Z"], text=True).splitlines()
            subprocess.run(
                ["scancel", "--signal=KILL", next(job for job in jobs if str(folder) in job).split()[0]], check=True
            )
        process.wait()
        while not (folder / name / "summary.json").exists():
            time.sleep(1)
        record("cluster", {"command": name}, {"identical": contents(folder / name / single.name) == contents(single)})
