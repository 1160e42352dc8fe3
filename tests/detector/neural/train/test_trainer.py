import csv
import logging
import sys
import threading

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from detector.neural.train.example_sets import ArrayExamples, PrefetchedBatches
from detector.neural.train.module import Objective
from detector.neural.train.settings import TrainerSettings
from detector.neural.train.subhalo_examples import mirror
from detector.neural.train.trainer import NetworkTrainer
from detector.neural.train.wandb_logger import wandb_run
from simlens.runtime.runs import Run
from simlens.runtime.shards import Shards

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CPU = torch.device("cpu")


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


def line_fit(folder, device, stop_at=None, loss=line_loss, wandb=None, **keys):
    x = np.random.default_rng(0).normal(size=(256, 1)).astype(np.float32)
    examples, network = ArrayExamples({"x": x, "y": 3 * np.abs(x)}), Line(stop_at)
    config = TrainerSettings(**{"max_epochs": 6, "batch_size": 16, "learning_rate": 0.1, "precision": "32-true"} | keys)
    error = NetworkTrainer(Run(folder, "test", Shards(folder)), device, 0, wandb).train(
        Objective("line", network, loss, line_mirror), lambda: (examples, examples), config
    )
    return error, network.state_dict(), network.steps


def logged(folder, column):
    with next(folder.rglob("metrics.csv")).open() as file:
        return [float(row[column]) for row in csv.DictReader(file) if row[column]]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return line_fit(tmp_path_factory.mktemp("unbroken"), CPU)


@pytest.fixture
def slurm_task(monkeypatch):
    """The third task of `srun --ntasks=4`, as Lightning would have found it when it was imported."""
    job = {"JOB_ID": 7, "JOB_NAME": "train", "NTASKS": 4, "NTASKS_PER_NODE": 4, "PROCID": 2, "LOCALID": 2, "NODEID": 0}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(rank_zero_only, "rank", 2)


def shaken_loss(network, batch):
    """It draws from torch's global generator, as dropout does."""
    return line_loss(network, batch | {"y": batch["y"] + 0.01 * network.training * torch.randn_like(batch["y"])})


def test_training_learns_and_resumes_exactly(device, tmp_path):
    keys = {"loss": shaken_loss, "batch_size": 17}  # Epochs of 15 steps, so that each begins with another mirroring.
    error, weights, steps = line_fit(tmp_path / "whole", device, **keys)
    with pytest.raises(MemoryError):
        line_fit(tmp_path / "broken", device, stop_at=50, **keys)
    _, resumed, remaining = line_fit(tmp_path / "broken", device, **keys)
    assert error < 0.01
    assert (steps, remaining) == (90, 45)
    torch.testing.assert_close(resumed, weights, atol=0, rtol=0)
    assert len(logged(tmp_path / "whole", "validation_loss")) == 6


@pytest.mark.parametrize(
    ("damaged", "keep", "steps"), [(["trained.pt"], 0.5, 0), (["trained.pt", "last.ckpt"], 0.9, 96), (["*"], 0, 96)]
)
def test_truncated_files_are_named_and_redone(damaged, keep, steps, tmp_path, caplog):
    error, weights, _ = line_fit(tmp_path, CPU)
    paths = [path for name in damaged for path in (tmp_path / "line").glob(name) if path.is_file()]
    for path in paths:
        path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    torch.testing.assert_close(line_fit(tmp_path, CPU), (error, weights, steps), atol=0, rtol=0)
    assert all(f"{path} is damaged" in caplog.text for path in paths)
    assert torch.load(tmp_path / "line" / "trained.pt")["loss"] == error


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_learns(precision, device, tmp_path):
    def half_loss(network, batch):
        assert network(batch["x"]).dtype.itemsize == 2
        return line_loss(network, batch)

    assert line_fit(tmp_path, device, loss=half_loss, precision=precision)[0] < 0.02


def test_any_task_of_a_slurm_job_trains_and_logs(slurm_task, unbroken, tmp_path):
    torch.testing.assert_close(line_fit(tmp_path, CPU), unbroken, atol=0, rtol=0)
    assert len(logged(tmp_path, "validation_loss")) == 6
    assert (tmp_path / "line" / "last.ckpt").exists()


def test_two_processes_in_one_slurm_task_quietly_learn_what_one_does(
    slurm_task, unbroken, tmp_path, monkeypatch, capfd
):
    for name, value in {"NTASKS": "1", "NTASKS_PER_NODE": "1", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    error, weights, own_steps = line_fit(tmp_path, CPU, devices=2)
    assert own_steps == 0, "the other processes did the work"
    assert error == pytest.approx(unbroken[0], rel=0.01)
    torch.testing.assert_close(weights, unbroken[1], atol=1e-3, rtol=0)
    assert len(logged(tmp_path, "validation_loss")) == 6
    assert capfd.readouterr().err == ""


def test_lightning_is_quiet_only_meanwhile(tmp_path, monkeypatch):
    """Even on a cluster's node outside any job, where it would ask for `srun`."""
    (tmp_path / "srun").touch(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    log, said = logging.getLogger("lightning.pytorch"), []
    listener = logging.Handler()
    listener.emit = said.append
    monkeypatch.setattr(log, "handlers", [listener])
    line_fit(tmp_path / "run", CPU, max_epochs=1)
    log.info("the user's own")
    assert [record.getMessage() for record in said] == ["the user's own"]


def test_each_folder_has_its_own_wandb_run(tmp_path, capfd):
    wandb = pytest.importorskip("wandb")
    ids = []
    with wandb.init(dir=tmp_path, mode="offline", settings=wandb.Settings(silent=True)) as users:
        for name in ("first", "second", "first"):
            with wandb_run(Run(tmp_path / name, "same-keys", Shards()), {"name": name}) as opened:
                line_fit(tmp_path / name, CPU, wandb=opened, max_epochs=1)
                ids.append(opened.id)
                if len(ids) < 3:
                    assert opened.summary["line-validation_loss"] == logged(tmp_path / name, "validation_loss")[0]
        assert wandb.run is users
        assert "line-validation_loss" not in dict(users.summary)
    assert ids[0] == ids[2] != ids[1]
    assert "wandb: " not in capfd.readouterr().err


def test_batches_are_prepared_ahead_and_come_in_order():
    begun = [threading.Event() for _ in range(6)]
    batches = iter(PrefetchedBatches(6, lambda number: begun[number].set() or number))
    assert next(batches) == 0
    assert begun[2].wait(60)
    assert not begun[3].is_set()
    assert list(batches) == [1, 2, 3, 4, 5]
    with pytest.raises(ZeroDivisionError):
        list(PrefetchedBatches(6, lambda number: 1 / (number - 4)))


def test_further_steps_read_nothing_back_from_the_device(tmp_path):
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__float__, Tensor.cpu):
                # The optimiser keeps its step counts on the host.
                self.count += not sys._getframe(1).f_globals["__name__"].startswith("torch.optim")
            return function(*args, **kwargs or {})

    counts = []
    for size in (128, 8):
        with Reads() as reads:
            line_fit(tmp_path / str(size), CPU, batch_size=size, max_epochs=1, schedule="plateau")
        counts.append(reads.count)
    assert 0 < counts[0] == counts[1]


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


def test_eight_steps_show_all_eight_symmetries_of_an_image(tmp_path):
    image, seen = np.arange(4, dtype=np.float32).reshape(2, 2), set()

    def watching_loss(network, batch):
        if network.training:
            seen.add(tuple(batch["image"][0].flatten().tolist()))
        return network(batch["image"][..., :1]).mean()

    examples = ArrayExamples({"image": np.tile(image, (8, 1, 1, 1))})
    NetworkTrainer(Run(tmp_path, "test", Shards()), CPU, 0).train(
        Objective("line", Line(None), watching_loss, mirror),
        lambda: (examples, examples),
        TrainerSettings(max_epochs=2, batch_size=2),
    )
    assert seen == {tuple(np.rot90(side, turns).flat) for side in (image, image.T) for turns in range(4)}
