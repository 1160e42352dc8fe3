"""The two inputs at equal compute, on an easy set: each gets the same CPU time to draw its examples and learn.

The easy set has round, bright lenses of one size at Euclid's resolution, half with one heavy, compact subhalo on the
ring. Both networks start from random weights, at torchvision's full width. The time is measured, not assumed: choose
the image counts so that the two come out alike.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from records import record
from scipy.stats import mannwhitneyu

from detector.neural.train.command import Training
from detector.neural.train.settings import parse_recipe
from detector.neural.train.trainer import NetworkTrainer
from simlens.runtime.runs import Run
from simlens.runtime.shards import IN_MEMORY

EASY = {
    "instrument": "euclid_vis",
    "population": {
        "z_lens": (0.3, 0.3),
        "z_source": (1.2, 1.2),
        "einstein_radius": (1.2, 1.2),
        "axis_ratio": (0.9, 1),
        "slope": (2, 2),
        "shear": (0, 0.02),
        "centre_offset": (0, 0),
        "source_offset": (0, 0.05),
        "source_radius": (0.08, 0.12),
        "signal_to_noise": (200, 300),
    },
    "training": {"share": 0.5, "count": (1, 1), "v_max": (110, 150), "r_max": (1, 2), "distance": (0.9, 1.1)},
    "learn_systematics": False,
}
TEST_IMAGES = 300

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", choices=("pixels", "residuals"))
    parser.add_argument("--images", type=int, required=True)
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    keys = {
        "start_from": "m1",  # For its lens finder: its ResNet is narrower, and is not used.
        "detector": {"input": options.input, "width": 64},
        "images": {"training": options.images, "validation": 32},
        "trainer": {"max_epochs": options.epochs, "batch_size": 32, "learning_rate": 1e-3},
    }
    training = Training(parse_recipe(EASY | keys))
    model, begun = training.model, time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), "easy", IN_MEMORY)
        training.train_resnet(run, NetworkTrainer(run, training.device, 0))
    seconds = time.process_time() - begun

    observation, label = training.images.labelled("test", np.arange(TEST_IMAGES), training.device)
    logits, label = torch.from_numpy(model.logits(model.fit_inputs(observation)[0])), label.cpu()
    auc = mannwhitneyu(logits[label], logits[~label]).statistic / int(label.sum()) / int((~label).sum())
    values = {
        "images": options.images,
        "epochs": options.epochs,
        "cpu_seconds": round(seconds),
        "auc": round(float(auc), 3),
    }
    record("inputs", {"input": options.input}, values)
