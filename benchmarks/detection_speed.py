"""Time from image to verdict, fits included, over that of a bare forward pass of torchvision's ResNet-50 at 128²."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torchvision
from records import record

from detector.neural.detector import NeuralDetector
from simlens import MockGenerator
from simlens.commands import mock

HEAVY = {"share": 1, "count": (1, 1), "v_max": (90, 130), "r_max": (3, 8), "distance": (0.8, 1.2)}
CASES = {
    "CDM populations": ("m1", 256, {}),
    "CDM populations, one image": ("m1", 1, {}),
    "CDM populations, with lens galaxy": ("m2", 128, {"multipoles": 0.01, "lens_light": "present"}),
    "CDM populations, 256 pixels": ("m1", 64, {"size": 256}),
    "a heavy subhalo in each": ("m1", 64, {"subhaloes": "training", "training": HEAVY}),
}


def seconds(function, repeats):
    times = []
    for _ in range(repeats):
        begun = time.perf_counter()
        function()
        times.append(time.perf_counter() - begun)
    return min(times)


def report(case, each, bare):
    record(
        "detection_speed", {"case": case}, {"ms": round(1000 * each, 1), "over_bare_resnet50": round(each / bare, 2)}
    )


if __name__ == "__main__":
    device = NeuralDetector().device
    network = torchvision.models.resnet50().eval().to(device, memory_format=torch.channels_last)
    images = torch.rand(32, 3, 128, 128, device=device).contiguous(memory_format=torch.channels_last)
    with torch.inference_mode():
        bare = seconds(lambda: network(images).cpu(), 4) / len(images)
    report("bare ResNet-50", bare, bare)
    for case, (model, count, keys) in CASES.items():
        score = partial(NeuralDetector(model), MockGenerator(seed=102, dark_matter="paper", **keys)(count).observation)
        report(case, seconds(score, 2) / count, bare)
    with tempfile.TemporaryDirectory() as folder:
        catalogue = mock(n=1000, seed=102, dark_matter="paper", out=Path(folder, "mock"))
        command = [sys.executable, "-m", "simlens.scripts.cli", "detect", f"input={catalogue}", f"out={folder}/found"]
        report("simlens detect, 1,000 images", seconds(partial(subprocess.run, command, check=True), 1) / 1000, bare)
