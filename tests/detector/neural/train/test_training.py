import json
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
from filelock import FileLock

from detector.neural.detector import NeuralDetector
from detector.neural.train.command import Training, train
from detector.neural.train.settings import parse_recipe
from simlens import Catalogue, InputError, MockGenerator
from simlens.commands import mock

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CPU = torch.device("cpu")
TINY = {
    "images": {"finder": 64, "training": 24, "validation": 16, "calibration": 20, "real_calibration": 16},
    "trainer": {"max_epochs": 1, "batch_size": 8},
}


def test_a_trained_model_opens_safely_and_scores_as_it_was_calibrated(device, tmp_path):
    path = train(out=tmp_path, device=str(device), start_from="m1", multipoles=0.02, **TINY)
    assert torch.load(path, weights_only=True)["format_version"] == 1
    assert json.loads((tmp_path / "summary.json").read_text())["calibration"]["ideal"]["lenses"] == 20

    detector = NeuralDetector(path, device="cpu")
    generator = MockGenerator(split="validation", subhaloes="none", multipoles=0.02, population={"model": "wide"})
    scores = detector.model.score(generator(range(2 * 10**9, 2 * 10**9 + 20)).observation.to("cpu"))[0]
    assert detector.model.fit.multipoles == 0.02
    assert np.nanmax(scores) == pytest.approx(detector.model.calibration["ideal"].top_scores[0], abs=0.05)
    modified = path.stat().st_mtime_ns
    assert train(out=tmp_path, start_from="m1", multipoles=0.02, **TINY).stat().st_mtime_ns == modified


def test_two_trainings_in_one_process_give_two_wandb_runs(tmp_path):
    pytest.importorskip("wandb")
    keys = TINY | {"detector": {"input": "pixels", "width": 1}, "start_from": "euclid_m2", "instrument": "euclid_vis"}
    for name in "ab":
        train(out=tmp_path / name, logger="wandb", **keys)
    (first,), (second,) = (tmp_path.glob(f"{name}/wandb/offline-run-*/*.wandb") for name in "ab")
    assert first.name != second.name
    for record in (first, second):
        assert b"resnet-validation_loss" in record.read_bytes()
        assert len(list(record.parent.glob("files/media/images/**/*.png"))) == 8


def test_tasks_of_a_slurm_job_that_share_a_folder_wait_for_one_training(tmp_path, monkeypatch):
    trained, complete = [], Training.complete
    monkeypatch.setattr(Training, "complete", lambda *args: trained.append(1) or complete(*args))
    keys = TINY | {"out": tmp_path, "start_from": "euclid_m2", "instrument": "euclid_vis"}
    with ThreadPoolExecutor(2) as job, FileLock(tmp_path / ".lock"):
        monkeypatch.delenv("SLURM_NTASKS", raising=False)
        with pytest.raises(InputError, match="Another simlens process"):
            job.submit(train, **keys).result()
        monkeypatch.setenv("SLURM_NTASKS", "2")
        tasks = [job.submit(train, **keys) for _ in range(2)]
        assert not wait(tasks, timeout=1).done
    assert [task.result() for task in tasks] == 2 * [tmp_path / "model.pt"]
    assert len(trained) == 1


def test_images_do_not_depend_on_the_size_of_a_shard(monkeypatch):
    """Blocks 1 and 3 share the ideal conditions, and block 2 between them has real ones."""
    training, rows = Training(parse_recipe({"instrument": "euclid_vis"})), np.array([150, 250, 251, 350])
    built, build = [], MockGenerator.__init__
    monkeypatch.setattr(MockGenerator, "__init__", lambda *args, **keys: built.append(1) or build(*args, **keys))
    together = training.images.draw("network", "train", rows, CPU)
    apart = [training.images.draw("network", "train", part, CPU) for part in np.split(rows, [1, 3])]
    assert together.index.tolist() == (10**9 + rows).tolist()
    assert together.has_subhalo.tolist() == [bool(label) for part in apart for label in part.has_subhalo]
    images = torch.cat([part.observation.image for part in apart])
    torch.testing.assert_close(together.observation.image, images, rtol=1e-3, atol=1e-5)
    assert len(built) == 2, "one generator for each set of conditions"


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
    observation, label = training.images.labelled("train", rows, CPU)
    torch.testing.assert_close(observation.image, Catalogue(path).observation(range(16)).image[rows])
    assert label.tolist() == (Catalogue(path).subhaloes(range(16)).count[rows] > 0).tolist()
    assert training.model.fit.multipoles == 0.02
    with pytest.raises(InputError, match="multipoles cannot be set"):
        train(input=path, multipoles=0.01, out=tmp_path / "clash")
    for keys, message in (({"subhaloes": "training"}, "split=train"), ({"split": "train"}, "subhaloes=training")):
        with pytest.raises(InputError, match=message):
            train(input=mock(n=16, out=tmp_path / message, **keys), out=tmp_path / "refused")
