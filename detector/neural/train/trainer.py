"""Training one network within a run: on one device or several, logged, and resumable."""

import copy
import logging
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger

from detector.neural.train.example_sets import ExampleSet, FirstExamples
from detector.neural.train.lightning_setup import new_trainer, quiet_lightning
from detector.neural.train.module import CHECKPOINT, Objective, TrainingModule
from detector.neural.train.settings import TrainerSettings
from detector.neural.train.wandb_logger import WandbLogger
from simlens.runtime.runs import Run
from simlens.runtime.storage import atomic

if TYPE_CHECKING:
    import wandb

_SWEPT_RATES, _SWEEP_STEPS = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2), 200


@dataclass(frozen=True)
class NetworkTrainer:
    """Trains networks, each in a folder of its own within `run`."""

    run: Run
    device: torch.device
    seed: int
    wandb_run: "wandb.Run | None" = None

    def train(
        self, objective: Objective, examples: Callable[[], tuple[ExampleSet, ExampleSet]], config: TrainerSettings
    ) -> float:
        """Train `objective.network` in place on (training, validation) `examples`, and give its validation loss."""
        path = self.run.path / objective.name / "trained.pt"
        if (trained := _read_if_whole(path, "weights", "loss")) is None:
            training, validation = examples()
            if config.learning_rate is None:
                config = replace(config, learning_rate=self._best_rate(objective, training, validation, config))
            with quiet_lightning():
                loss = self._run_epochs(TrainingModule(objective, config, training, validation, self.seed))
            trained = {"weights": objective.network.state_dict(), "loss": loss}
            with atomic(path) as scratch:
                torch.save(trained, scratch)
        objective.network.to(self.device).eval().load_state_dict(trained["weights"])
        return trained["loss"]

    def _best_rate(
        self, objective: Objective, training: ExampleSet, validation: ExampleSet, config: TrainerSettings
    ) -> float:
        rows = _SWEEP_STEPS * config.batch_size
        few = FirstExamples(training, rows), FirstExamples(validation, rows // 10)

        def loss_at(rate: float) -> float:
            name, network = f"{objective.name}-sweep-{rate:g}", copy.deepcopy(objective.network)
            short = replace(config, learning_rate=rate, max_epochs=1)
            loss = self.train(replace(objective, name=name, network=network), lambda: few, short)
            return loss if math.isfinite(loss) else math.inf

        return min(_SWEPT_RATES, key=loss_at)

    def _run_epochs(self, module: TrainingModule) -> float:
        config, folder = module.config, self.run.path / module.objective.name
        trainer = new_trainer(
            config,
            self.device,
            folder,
            max_epochs=config.max_epochs,
            logger=self._loggers(module, folder),
            callbacks=[TQDMProgressBar(refresh_rate=20)],
            gradient_clip_val=2.0,
            num_sanity_val_steps=0,
            log_every_n_steps=min(50, module.steps),
            reload_dataloaders_every_n_epochs=1,
        )
        for unfinished in folder.glob(".partial-*"):
            unfinished.unlink()
        resumes = _read_if_whole(folder / CHECKPOINT, "state_dict", "optimizer_states") is not None
        trainer.fit(module, ckpt_path=folder / CHECKPOINT if resumes else None, weights_only=True)
        validator = new_trainer(
            replace(config, devices=1), self.device, folder, logger=False, enable_progress_bar=False
        )
        return float(validator.validate(module, verbose=False)[0]["validation_loss"])

    def _loggers(self, module: TrainingModule, folder: Path) -> list[Logger]:
        table = CSVLogger(folder, name="metrics")
        if self.wandb_run is None:
            return [table]
        remote, objective = WandbLogger(self.wandb_run, module.objective.name), module.objective
        if objective.picture is not None:
            examples = module.training_set.batch(np.arange(min(64, len(module.training_set))), self.device)
            remote.log_images(examples[objective.picture][:8, 0])
        return [table, remote]


def _read_if_whole(path: Path, *keys: str) -> dict[str, Any] | None:
    """The contents of a torch file, or None if it is missing or damaged. Training again gives the same contents."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError):
            contents = None
    if isinstance(contents, dict) and contents.keys() >= set(keys):
        return contents
    logging.getLogger("simlens").warning("%s is damaged, so the training that it held is being redone.", path)
    return None
