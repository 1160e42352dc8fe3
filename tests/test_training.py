import json

import numpy as np
import pytest
import torch
from torch import nn

from detector.neural.detector import NeuralDetector
from detector.neural.lightning_fit import Task, TrainerSettings, learn
from detector.neural.train import train
from simlens import MockGenerator
from simlens.runs import Run

TINY = {
    "images": {"guess": 64, "training": 32, "validation": 16, "calibration": 24, "real_calibration": 24},
    "trainer": {"max_epochs": 1, "batch_size": 8},
}


def line_fit(folder, device, stop_at=None, **keys):
    """Learn y = 3|x| from (x, y) pairs, which a mirroring leaves true."""
    x = np.random.default_rng(0).normal(size=(256, 1)).astype(np.float32)
    examples, steps = {"x": x, "y": 3 * np.abs(x)}, []
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(1, 16), nn.ReLU(), nn.Linear(16, 1))

    def loss(network, batch):
        steps.append(network.training)
        if sum(steps) == stop_at:
            raise MemoryError
        return (network(batch["x"]) - batch["y"]).square().mean()

    task = Task("line", network, loss, lambda batch, diagonal: batch | {"x": -batch["x"]})
    config = TrainerSettings(max_epochs=6, batch_size=16, learning_rate=0.1, **keys)
    error = learn(task, (examples, examples), config, Run(folder, "test"), device, 0, "csv")
    return error, network.state_dict(), sum(steps)


def test_training_learns_and_resumes_exactly(device, tmp_path):
    error, weights, steps = line_fit(tmp_path / "whole", device)
    with pytest.raises(MemoryError):
        line_fit(tmp_path / "broken", device, stop_at=40)
    _, resumed, remaining = line_fit(tmp_path / "broken", device)
    assert error < 0.01
    assert (steps, remaining) == (96, 64)
    torch.testing.assert_close(resumed, weights, atol=0, rtol=0)
    assert "validation_loss" in next((tmp_path / "whole").rglob("metrics.csv")).read_text()


def test_mixed_precision_learns(device, tmp_path):
    assert line_fit(tmp_path, device, precision="bf16-mixed")[0] < 0.02


def test_a_trained_model_opens_safely_and_scores_as_it_was_calibrated(device, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    path = train(out=tmp_path, device=str(device), start_from="m1", multipoles=0.01, logger="wandb", **TINY)
    assert torch.load(path, weights_only=True)["format_version"] == 1
    assert json.loads((tmp_path / "summary.json").read_text())["calibration"]["ideal"]["lenses"] == 24
    assert list(tmp_path.glob("wandb/offline-run-*/*.wandb"))

    detector = NeuralDetector(path, device="cpu")
    generator = MockGenerator(split="validation", subhaloes="none", multipoles=0.01, population={"model": "wide"})
    scores = detector.model.score(generator(range(2 * 10**8, 2 * 10**8 + 24)).observation.to("cpu"))[0]
    assert detector.model.fit.multipoles == 0.01
    assert np.nanmax(scores) == pytest.approx(detector.model.calibration["ideal"].top_scores[0], abs=0.15)
    modified = path.stat().st_mtime_ns
    assert train(out=tmp_path, start_from="m1", multipoles=0.01, **TINY).stat().st_mtime_ns == modified


def test_training_from_nothing_never_draws_a_test_galaxy(tmp_path, monkeypatch):
    drawn, call = set(), MockGenerator.__call__

    def spy(generator, indices):
        mocks = call(generator, indices)
        drawn.update(generator.library.splits[i] for i in mocks.scene.source.galaxy)
        return mocks

    monkeypatch.setattr(MockGenerator, "__call__", spy)
    narrow = {
        "model": "wide",
        "einstein_radius": (1.0, 1.2),
        "source_radius": (0.15, 0.3),
        "axis_ratio": (0.9, 1),
        "signal_to_noise": (50, 80),
        "centre_offset": (0, 0),
    }
    path = train(
        out=tmp_path,
        guess_epochs=2,
        detector={"width": 2},
        population=narrow,
        **TINY | {"images": TINY["images"] | {"guess": 160, "calibration": 60, "real_calibration": 60}},
    )
    assert drawn == {"train", "validation"}
    assert np.isfinite(NeuralDetector(path).threshold)
