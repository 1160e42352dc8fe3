"""One Lightning loop for every network: stored examples in, trained weights out, resumable by epoch."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, Literal

import lightning
import numpy as np
import torch
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from torch import Tensor, nn

from simlens.runs import Arrays, Run
from simlens.settings import Count, NonNegative, Positive, settings

Examples = dict[str, Tensor]


@settings
class TrainerSettings:
    """The optimiser: AdamW with one cycle of learning rate."""

    max_epochs: Count = 8
    batch_size: Count = 128
    learning_rate: Positive = 3e-3
    weight_decay: NonNegative = 0.05
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] = "32-true"


@dataclass(frozen=True)
class Task:
    """What to learn."""

    name: str
    network: nn.Module
    loss: Callable[[nn.Module, Examples], Tensor]
    mirror: Callable[[Examples, bool], Examples]
    """The examples, labels included, mirrored in the diagonal (True) or in the y axis (False)."""


def learn(
    task: Task,
    examples: tuple[Arrays, Arrays],
    config: TrainerSettings,
    run: Run,
    device: torch.device,
    seed: int,
    logger: Literal["csv", "wandb"],
) -> float:
    """Train `task.network` in place on (training, validation) `examples`, and give its validation loss."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    folder = run.path / task.name
    loggers: list[Logger] = [CSVLogger(folder, name="metrics")]
    if logger == "wandb":
        loggers.append(_wandb_logger(run, task.name))
    module = _Module(task, config, *examples, seed)
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=[device.index or 0] if device.type == "cuda" else 1,
        precision=config.precision,
        max_epochs=config.max_epochs,
        logger=loggers,
        callbacks=[
            ModelCheckpoint(folder, "last", enable_version_counter=False),
            TQDMProgressBar(refresh_rate=20),
        ],
        gradient_clip_val=2.0,
        num_sanity_val_steps=0,
        log_every_n_steps=min(50, len(module.train_dataloader())),
        reload_dataloaders_every_n_epochs=1,
        enable_model_summary=False,
    )
    checkpoint = folder / "last.ckpt"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*exists and is not empty|.*LeafSpec|.*wandb run already in progress")
        trainer.fit(module, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
        loss = trainer.validate(module, verbose=False)[0]["validation_loss"]
    task.network.to(device).eval()
    return float(loss)


def _wandb_logger(run: Run, prefix: str) -> WandbLogger:
    """Named after the run, so that repeating a command continues its curves. Offline when there is no key."""
    import wandb

    offline = wandb.setup().settings.mode == "offline" or not wandb.login(prompt=False, verify=False)
    config = yaml.safe_load((run.path / "config.yaml").read_bytes())["config"]
    return WandbLogger(
        run.name, run.path, id=run.name, offline=offline, project="simlens", prefix=prefix, config=config
    )


@dataclass(frozen=True)
class _Batches:
    examples: Arrays
    rows: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Examples]:
        for rows in self.rows:
            yield {key: torch.from_numpy(values[rows]).float() for key, values in self.examples.items()}


class _Module(lightning.LightningModule):
    """Order and mirrorings depend only on the seed and the step, so a resumed run equals an unbroken one."""

    def __init__(self, task: Task, config: TrainerSettings, training: Arrays, validation: Arrays, seed: int) -> None:
        super().__init__()
        self.task, self.network, self.config, self.seed = task, task.network.train(), config, seed
        self.training_set, self.validation_set = training, validation

    def train_dataloader(self) -> _Batches:
        order = np.random.default_rng([self.seed, self.current_epoch]).permutation(_length(self.training_set))
        return _Batches(self.training_set, np.array_split(order, max(1, len(order) // self.config.batch_size)))

    def val_dataloader(self) -> _Batches:
        count = _length(self.validation_set)
        return _Batches(self.validation_set, np.array_split(np.arange(count), count // 256 + 1))

    def training_step(self, batch: Examples) -> Tensor:
        # Alternating the two mirrors runs through all eight symmetries of the square.
        for turn in range(self.global_step % 8):
            batch = self.task.mirror(batch, turn % 2 == 1)
        loss = self.task.loss(self.network, batch)
        self.log("training_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Examples) -> None:
        self.log("validation_loss", self.task.loss(self.network, batch), prog_bar=True, batch_size=_length(batch))

    def configure_optimizers(self) -> Any:
        optimiser = torch.optim.AdamW(self.parameters(), weight_decay=self.config.weight_decay)
        steps = self.config.max_epochs * len(self.train_dataloader())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimiser, self.config.learning_rate, steps + 10, pct_start=0.15)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


def _length(examples: Mapping[str, Sized]) -> int:
    return len(next(iter(examples.values())))
