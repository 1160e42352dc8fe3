"""How fast one device makes mocks, verdicts and maps, and trains. `make gpu` runs this.

Each figure is timed after a warm-up, and includes waiting for the device. Results stay on the device, for simlens and
for paltax alike. On a CPU the same steps run at small sizes.
"""

import argparse
import cProfile
import importlib.util
import itertools
import os
import platform
import pstats
import statistics
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import torch
from mock_speed import for_peers, make_scenes
from peers import batched_paltax

from detector.neural.detector import NeuralDetector
from detector.neural.train import train
from sensitivity.commands import sensitivity
from simlens import MockGenerator
from simlens.runtime.devices import batch_size, choose_device
from simlens.runtime.tables import read_table, write_table

COLUMNS = ["device", "cores", "torch", "benchmark", "case", "count", "value", "unit"]
F_SUB_FOR_750 = 0.0227
"""The default lenses hold 750 subhaloes on average at this f_sub."""


class Stopwatch:
    """Times calls on one device."""

    def __init__(self, device, profile):
        self.device, self.profile, self.size = device, profile, partial(batch_size, device)

    def once(self, call):
        start = time.perf_counter()
        call()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter() - start

    def typical(self, call):
        """The median seconds of the calls that follow a warm-up: at least three, and a second's worth."""
        self.once(call)
        times = []
        while len(times) < 3 or sum(times) < 1:
            times.append(self.once(call))
        if self.profile:
            with cProfile.Profile() as host:
                self.once(call)
            pstats.Stats(host).strip_dirs().sort_stats("cumulative").print_stats(45)
            with torch.profiler.profile() as operations:
                self.once(call)
            print(operations.key_averages().table(sort_by="self_device_time_total", row_limit=40))
        return statistics.median(times)


def mocks(watch):
    """Whole mocks: lenses, haloes, S/N, lens light and noise. No call repeats a mock."""
    cases = {
        "no subhaloes": {"subhaloes": "none"},
        "750 subhaloes on average": {"f_sub": F_SUB_FOR_750, "dark_matter": "paper"},
        "dark_matter=standard": {},
    }
    for case, keys in cases.items():
        generator, index = MockGenerator(device=watch.device, **keys), itertools.count()
        for count in (watch.size(cpu=4, gpu=256), watch.size(cpu=16, gpu=8192)):
            seconds = watch.typical(lambda: generator(itertools.islice(index, count)))  # noqa: B023
            yield case, count, count / seconds, "mocks/s"


def verdicts(watch):
    detector, counts = NeuralDetector("m1", device=watch.device), (watch.size(2, 64), watch.size(8, 4096))
    observation = MockGenerator(device=watch.device, dark_matter="paper")(counts[1]).observation
    for count in counts:
        yield "m1", count, count / watch.typical(partial(detector, observation[:count])), "verdicts/s"


def maps(watch):
    """The whole command, with its files and figures."""
    count, calls = watch.size(cpu=1, gpu=16), watch.size(cpu=40, gpu=600)
    watch.once(partial(command, sensitivity, watch, lenses=1, calls=10, dark_matter="paper"))
    seconds = watch.once(partial(command, sensitivity, watch, lenses=count, calls=calls, dark_matter="paper"))
    yield f"m1, at most {calls} verdicts a map", count, seconds / count, "s/map"


def training(watch):
    """The whole command for one epoch: its mocks, any fits, and the smallest validation and calibration."""
    for recipe, count in (("residuals", watch.size(16, 8192)), ("paper", watch.size(16, 32768))):
        trainer = {"max_epochs": 1, "batch_size": watch.size(8, 256), "learning_rate": 1e-3}
        for images in (2 * trainer["batch_size"], count):  # The first is the warm-up.
            counts = {"training": images, "validation": 16, "calibration": 16, "real_calibration": 16}
            keys = {"detector": recipe, "start_from": "m1", "images": counts, "trainer": trainer}
            seconds = watch.once(partial(command, train, watch, **keys))
        yield f"detector={recipe}", count, count / seconds, "images/s"


def rendering(watch):
    """The same given scenes from simlens and, where it is installed, from paltax."""
    generator = MockGenerator(subhaloes="none", lens_light="none", device=watch.device)
    cases = {haloes: make_scenes(generator, watch.size(cpu=2, gpu=2048), haloes) for haloes in (0, 750)}
    for haloes, scene in cases.items():
        seconds = watch.typical(partial(generator.renderer.observe, scene))
        yield f"simlens, {haloes} subhaloes", len(scene), len(scene) / seconds, "images/s"
    if importlib.util.find_spec("paltax") is None:
        return
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if watch.device.type == "cuda":
        torch.cuda.empty_cache()
    for haloes, scene in cases.items():
        scene = scene[: watch.size(cpu=2, gpu=256)]
        theirs = for_peers(scene, generator.instrument)
        tunings = [
            batched_paltax(theirs, str(watch.device), *tuning) for tuning in ((1, 1), (1, 10), (25, 1), (150, 1))
        ]
        ours = generator.renderer.image(scene).cpu().numpy()
        if not np.abs(np.asarray(tunings[0](noise=False)) - ours).sum() < 0.02 * ours.sum():
            raise RuntimeError("paltax's images differ from ours, so the two cannot be compared.")
        seconds = min(map(watch.typical, tunings if haloes and watch.device.type != "cpu" else tunings[:1]))
        yield f"paltax, {haloes} subhaloes", len(scene), len(scene) / seconds, "images/s"


def command(function, watch, **keys):
    with tempfile.TemporaryDirectory() as out:
        function(device=str(watch.device), out=out, **keys)


def record(path, row):
    """Put `row` into the table, in place of the same measurement on the same kind of device."""
    print(*row.values(), sep="\t", flush=True)
    rows = [{key: old.text(key) for key in COLUMNS} for old in read_table(path, COLUMNS)] if path.exists() else []
    kept = [old for old in rows if any(old[key] != row[key] for key in ("device", "benchmark", "case", "count"))]
    write_table(path, COLUMNS, [*kept, row])


if __name__ == "__main__":
    benchmarks = {one.__name__: one for one in (mocks, verdicts, maps, training, rendering)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", default=list(benchmarks), choices=list(benchmarks))
    parser.add_argument("--profile", action="store_true", help="also print where the host and the device spend time")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "gpu.csv")
    options = parser.parse_args()
    device, failed = choose_device(options.device), []
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"
    for benchmark in options.only:
        try:
            for case, count, value, unit in benchmarks[benchmark](Stopwatch(device, options.profile)):
                values = name, torch.get_num_threads(), torch.__version__, benchmark, case, count
                cells = map(str, (*values, f"{float(f'{value:.3g}'):g}", unit))
                record(options.out, dict(zip(COLUMNS, cells, strict=True)))
        except Exception:  # The other benchmarks are still worth having.
            traceback.print_exc()
            failed.append(benchmark)
    if options.out.exists():
        print(options.out.read_text())
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)
