import csv
import json

import numpy as np
import pytest
import torch
from torch import nn

from detector.neural.detector import NeuralDetector
from detector.neural.train.command import Training, train
from detector.neural.train.module import Stored, Task, TrainerSettings
from detector.neural.train.settings import parse_recipe
from detector.neural.train.trainer import NetworkTrainer
from simlens import Catalogue, InputError, MockGenerator
from simlens.commands import mock
from simlens.runtime.runs import Run
from simlens.runtime.shards import Shards

TINY = {
    "images": {"finder": 64, "training": 24, "validation": 16, "calibration": 20, "real_calibration": 16},
    "trainer": {"max_epochs": 1, "batch_size": 8},
}


class Line(nn.Sequential):
    """Learns y = 3|x|, which a mirroring leaves true, and can break down at a given step."""

    def __init__(self, stop_at):
        torch.manual_seed(0)
        super().__init__(nn.Linear(1, 16), nn.ReLU(), nn.Linear(16, 1))
        self.steps, self.stop_at = 0, stop_at


def line_loss(network, batch):
    network.steps += network.training
    if network.steps == network.stop_at:
        raise MemoryError
    return (network(batch["x"]) - batch["y"]).square().mean()


def flat_loss(network, batch):
    """It trains, but its validation loss never moves."""
    loss = line_loss(network, batch)
    return loss if network.training else torch.ones_like(loss)


def line_mirror(batch, diagonal):
    return batch | {"x": -batch["x"]}


def line_fit(folder, device, stop_at=None, loss=line_loss, **keys):
    x = np.random.default_rng(0).normal(size=(256, 1)).astype(np.float32)
    examples, network = Stored({"x": x, "y": 3 * np.abs(x)}), Line(stop_at)
    config = TrainerSettings(**{"max_epochs": 6, "batch_size": 16, "learning_rate": 0.1, "precision": "32-true"} | keys)
    error = NetworkTrainer(Run(folder, "test", Shards(folder)), device, 0).learn(
        Task("line", network, loss, line_mirror), lambda: (examples, examples), config
    )
    return error, network.state_dict(), network.steps


def logged(folder, column):
    with next(folder.rglob("metrics.csv")).open() as file:
        return [float(row[column]) for row in csv.DictReader(file) if row[column]]


def test_training_learns_and_resumes_exactly(device, tmp_path):
    error, weights, steps = line_fit(tmp_path / "whole", device)
    with pytest.raises(MemoryError):
        line_fit(tmp_path / "broken", device, stop_at=40)
    _, resumed, remaining = line_fit(tmp_path / "broken", device)
    assert error < 0.01
    assert (steps, remaining) == (96, 64)
    torch.testing.assert_close(resumed, weights, atol=0, rtol=0)
    assert len(logged(tmp_path / "whole", "validation_loss")) == 6


def test_mixed_precision_learns(device, tmp_path):
    assert line_fit(tmp_path, device, precision="bf16-mixed")[0] < 0.02


def test_two_processes_learn_what_one_does(tmp_path):
    (error, weights, _), (shared_error, shared, own_steps) = (
        line_fit(tmp_path / str(devices), torch.device("cpu"), devices=devices) for devices in (1, 2)
    )
    assert own_steps == 0, "the other processes did the work"
    assert shared_error == pytest.approx(error, rel=0.01)
    torch.testing.assert_close(shared, weights, atol=1e-3, rtol=0)


def test_the_rate_decays_on_a_plateau_and_three_idle_decays_end_the_run(device, tmp_path):
    keys = {"loss": flat_loss, "schedule": "plateau", "patience": 2, "max_epochs": 100, "batch_size": 128}
    _, weights, steps = line_fit(tmp_path / "whole", device, **keys)
    decays = np.array([0, 0, 0, 1, 1, 2, 2, 3, 3])
    np.testing.assert_allclose(logged(tmp_path / "whole", "learning_rate"), 0.1 * 10 ** (-0.25 * decays), rtol=1e-5)
    assert steps == 2 * len(decays)

    with pytest.raises(MemoryError):
        line_fit(tmp_path / "broken", device, stop_at=11, **keys)
    (tmp_path / "whole" / "line" / "trained.pt").unlink()
    for folder in ("broken", "whole"):
        torch.testing.assert_close(line_fit(tmp_path / folder, device, **keys)[1], weights, atol=0, rtol=0)


def test_the_sweep_picks_the_rate_that_learns_best(device, tmp_path):
    line_fit(tmp_path, device, learning_rate=None, schedule="plateau", max_epochs=1)
    losses = {
        float(path.parent.name.removeprefix("line-sweep-")): torch.load(path)["loss"]
        for path in tmp_path.glob("line-*/trained.pt")
    }
    assert len(losses) == 5
    assert logged(tmp_path / "line", "learning_rate") == [pytest.approx(min(losses, key=losses.get))]


def test_a_trained_model_opens_safely_and_scores_as_it_was_calibrated(device, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    path = train(out=tmp_path, device=str(device), start_from="m1", multipoles=0.02, logger="wandb", **TINY)
    assert torch.load(path, weights_only=True)["format_version"] == 1
    assert json.loads((tmp_path / "summary.json").read_text())["calibration"]["ideal"]["lenses"] == 20
    assert list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert list(tmp_path.glob("wandb/offline-run-*/files/media/images/**/*.png"))

    detector = NeuralDetector(path, device="cpu")
    generator = MockGenerator(split="validation", subhaloes="none", multipoles=0.02, population={"model": "wide"})
    scores = detector.model.score(generator(range(2 * 10**9, 2 * 10**9 + 20)).observation.to("cpu"))[0]
    assert detector.model.fit.multipoles == 0.02
    assert np.nanmax(scores) == pytest.approx(detector.model.calibration["ideal"].top_scores[0], abs=0.15)
    modified = path.stat().st_mtime_ns
    assert train(out=tmp_path, start_from="m1", multipoles=0.02, **TINY).stat().st_mtime_ns == modified


def test_training_from_nothing_never_draws_a_test_galaxy_nor_a_mock_twice(tmp_path, monkeypatch):
    splits, drawn, call = set(), [], MockGenerator.__call__

    def spy(generator, indices):
        mocks = call(generator, indices)
        splits.update(generator.library.splits[i] for i in mocks.scene.source.galaxy)
        drawn.extend((generator.config.split, i) for i in mocks.index.tolist())
        return mocks

    monkeypatch.setattr(MockGenerator, "__call__", spy)
    narrow = {
        "einstein_radius": (1.0, 1.2),
        "source_radius": (0.15, 0.3),
        "axis_ratio": (0.9, 1),
        "signal_to_noise": (50, 80),
        "centre_offset": (0, 0),
    }
    images = TINY["images"] | {"finder": 300, "calibration": 40, "real_calibration": 40}
    path = train(out=tmp_path, finder_epochs=6, detector={"width": 2}, population=narrow, **TINY | {"images": images})
    assert splits == {"train", "validation"}
    assert len(set(drawn)) == len(drawn)
    assert np.isfinite(NeuralDetector(path).threshold)


def test_the_papers_recipe_is_the_papers():
    config = parse_recipe({"detector": "paper", "trainer": {"batch_size": 64}})
    assert (config.detector.input, config.detector.width) == ("pixels", 64)
    assert (config.images.training, config.images.validation) == (4e6, 4e5)
    assert (config.trainer.schedule, config.trainer.patience, config.trainer.learning_rate) == ("plateau", 10, None)
    assert config.trainer.batch_size == 64
    with pytest.raises(InputError, match="paper, residuals"):
        parse_recipe({"detector": "papr"})


def test_raw_pixels_train_on_a_catalogue_in_two_processes(tmp_path):
    catalogue = mock(n=16, split="train", subhaloes="training", instrument="euclid_vis", out=tmp_path / "mock")
    keys = TINY | {"detector": {"input": "pixels", "width": 1}, "trainer": TINY["trainer"] | {"devices": 2}}
    detector = NeuralDetector(train(input=catalogue, start_from="m1", device="cpu", out=tmp_path / "model", **keys))
    assert detector.model.config["images"]["training"] == 16
    assert np.isfinite(detector(MockGenerator(instrument="euclid_vis")(4).observation).score).all()
    assert set(detector(MockGenerator(instrument="euclid_vis", size=80)(2).observation).status) == {
        "size_not_validated"
    }


def test_a_catalogue_gives_its_own_images_and_labels_and_no_test_galaxy(tmp_path):
    path = mock(n=16, split="train", subhaloes="training", multipoles=0.02, out=tmp_path / "train")
    training, rows = Training(parse_recipe({"input": path})), np.array([1, 2, 3, 9, 15])
    observation, label = training.images.labelled("train", rows, torch.device("cpu"))
    torch.testing.assert_close(observation.image, Catalogue(path).observation(range(16)).image[rows])
    assert label.tolist() == (Catalogue(path).subhaloes(range(16)).count[rows] > 0).tolist()
    assert training.model.fit.multipoles == 0.02
    with pytest.raises(InputError, match="multipoles cannot be set"):
        train(input=path, multipoles=0.01, out=tmp_path / "clash")
    for keys, message in (({"subhaloes": "training"}, "split=train"), ({"split": "train"}, "subhaloes=training")):
        with pytest.raises(InputError, match=message):
            train(input=mock(n=16, out=tmp_path / message, **keys), out=tmp_path / "refused")
