"""Running a lesson with Lightning: on one device or several, logged, and resumable."""

import copy
import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import lightning
import numpy as np
import torch
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger

from detector.neural.networks import Examples
from detector.neural.train.module import Dataset, Task, TrainerSettings, TrainingModule
from simlens.runtime.errors import InputError
from simlens.runtime.runs import Run
from simlens.runtime.storage import atomic

_SWEPT_RATES, _SWEEP_STEPS = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2), 200


@dataclass(frozen=True)
class NetworkTrainer:
    """Trains networks within one run."""

    run: Run
    device: torch.device
    seed: int
    logger: Literal["csv", "wandb"] = "csv"

    def learn(self, task: Task, examples: Callable[[], tuple[Dataset, Dataset]], config: TrainerSettings) -> float:
        """Train `task.network` in place on (training, validation) `examples`, and give its validation loss."""
        path = self.run.path / task.name / "trained.pt"
        if not path.exists():
            training, validation = examples()
            if config.learning_rate is None:
                config = replace(config, learning_rate=self._sweep(task, training, validation, config))
            loss = self._fit(TrainingModule(task, config, training, validation, self.seed))
            with atomic(path) as scratch:
                torch.save({"weights": task.network.state_dict(), "loss": loss}, scratch)
        trained = torch.load(path, map_location="cpu", weights_only=True)
        task.network.to(self.device).eval().load_state_dict(trained["weights"])
        return trained["loss"]

    def _sweep(self, task: Task, training: Dataset, validation: Dataset, config: TrainerSettings) -> float:
        rows = _SWEEP_STEPS * config.batch_size
        few = _First(training, rows), _First(validation, rows // 10)

        def loss_at(rate: float) -> float:
            trial = replace(task, name=f"{task.name}-sweep-{rate:g}", network=copy.deepcopy(task.network))
            loss = self.learn(trial, lambda: few, replace(config, learning_rate=rate, max_epochs=1))
            return loss if math.isfinite(loss) else math.inf

        return min(_SWEPT_RATES, key=loss_at)

    def _fit(self, module: TrainingModule) -> float:
        logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
        config, folder, cuda = module.config, self.run.path / module.task.name, self.device.type == "cuda"
        loggers: list[Logger] = [CSVLogger(folder, name="metrics")]
        if self.logger == "wandb":
            loggers.append(_wandb_logger(self.run, module))
        first = self.device.index or 0
        keys: dict[str, Any] = {
            "accelerator": self.device.type,
            "precision": config.precision
            or ("bf16-mixed" if cuda and torch.cuda.is_bf16_supported(False) else "32-true"),
            "enable_model_summary": False,
            "use_distributed_sampler": False,
        }
        trainer = lightning.Trainer(
            devices=list(range(first, first + config.devices)) if cuda else config.devices,
            strategy="ddp_spawn" if config.devices > 1 else "auto",
            max_epochs=config.max_epochs,
            logger=loggers,
            callbacks=[ModelCheckpoint(folder, "last", enable_version_counter=False), TQDMProgressBar(refresh_rate=20)],
            gradient_clip_val=2.0,
            num_sanity_val_steps=0,
            log_every_n_steps=min(50, module.steps),
            reload_dataloaders_every_n_epochs=1,
            **keys,
        )
        checkpoint: Path = folder / "last.ckpt"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*exists and is not empty|.*LeafSpec|.*wandb run already in progress")
            trainer.fit(module, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
            judge = lightning.Trainer(devices=[first] if cuda else 1, logger=False, enable_progress_bar=False, **keys)
            return float(judge.validate(module, verbose=False)[0]["validation_loss"])


def check_devices(config: TrainerSettings, device: torch.device) -> None:
    """Refuse, before any work, a number of devices that cannot be used."""
    present = torch.cuda.device_count() - (device.index or 0) if device.type == "cuda" else config.devices
    if config.devices > min(present, config.batch_size // 2):
        raise InputError(f"trainer.devices={config.devices} needs as many devices, and two images a batch for each.")


def _wandb_logger(run: Run, module: TrainingModule) -> WandbLogger:
    """Named after the run, so that repeating a command continues its curves. Offline when there is no key."""
    import wandb

    offline = wandb.setup().settings.mode == "offline" or not wandb.login(prompt=False, verify=False)
    config, task = yaml.safe_load((run.path / "config.yaml").read_bytes())["config"], module.task
    logger = WandbLogger(
        run.name, run.path, id=run.name, offline=offline, project="simlens", prefix=task.name, config=config
    )
    if task.picture is not None:
        examples = module.training_set.batch(np.arange(min(64, len(module.training_set))), torch.device("cpu"))
        pictures = [(one - one.min()) / (one.max() - one.min() + 1e-6) for one in examples[task.picture][:8, 0].float()]
        logger.log_image("examples", [(255 * one).byte().numpy() for one in pictures])
    return logger


@dataclass(frozen=True)
class _First:
    examples: Dataset
    count: int

    def __len__(self) -> int:
        return min(self.count, len(self.examples))

    def batch(self, rows: np.ndarray, device: torch.device) -> Examples:
        return self.examples.batch(rows, device)
