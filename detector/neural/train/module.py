"""What a network is to learn, and the Lightning module that trains it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from torch import Tensor, nn

from detector.neural.networks import Examples
from detector.neural.train.example_sets import ExampleSet, PrefetchedBatches
from detector.neural.train.settings import TrainerSettings

CHECKPOINT = "last.ckpt"
_DECAY, _IDLE_DECAYS = 10**-0.25, 3


@dataclass(frozen=True)
class Objective:
    """A network and its loss. The functions must be defined at the top of a module, for other processes to import."""

    name: str
    network: nn.Module
    loss: Callable[[Any, Examples], Tensor]
    """Of `network` on a batch."""
    mirror: Callable[[Examples, bool], Examples]
    """The examples, labels included, mirrored in the diagonal (True) or in the y axis (False)."""
    picture: str | None = None
    """Which of an example's tensors is an image, to be shown in the logger."""


class TrainingModule(lightning.LightningModule):
    """Order, mirrorings and dropout depend only on the seed and the step, so a resumed run equals an unbroken one."""

    best_loss: Tensor
    flat_epochs: Tensor

    def __init__(
        self, objective: Objective, config: TrainerSettings, training: ExampleSet, validation: ExampleSet, seed: int
    ) -> None:
        super().__init__()
        self.objective, self.network, self.config, self.seed = objective, objective.network.train(), config, seed
        self.training_set, self.validation_set = training, validation
        self.steps = max(1, len(training) // config.batch_size)
        self.register_buffer("best_loss", torch.tensor(math.inf))
        self.register_buffer("flat_epochs", torch.tensor(0))

    def train_dataloader(self) -> PrefetchedBatches:
        order = np.random.default_rng([self.seed, self.current_epoch]).permutation(len(self.training_set))
        batches, first_step, device = self._own_share(order, self.steps), self.current_epoch * self.steps, self.device

        def prepare(number: int) -> Examples:
            batch = self.training_set.batch(batches[number], device)
            # Alternating the two mirrors runs through all eight symmetries of the square.
            for turn in range((first_step + number) % 8):
                batch = self.objective.mirror(batch, turn % 2 == 1)
            return batch

        return PrefetchedBatches(len(batches), prepare)

    def val_dataloader(self) -> PrefetchedBatches:
        count, device = len(self.validation_set), self.device
        batches = self._own_share(np.arange(count), max(1, count // self.config.batch_size))
        return PrefetchedBatches(len(batches), lambda number: self.validation_set.batch(batches[number], device))

    def training_step(self, batch: Examples) -> Tensor:
        """It reads nothing back from the device. That is why the progress bar shows no training loss."""
        torch.manual_seed(hash((self.seed, self.global_step, self.global_rank)) % 2**32)
        loss = self.objective.loss(self.network, batch)
        self.log("training_loss", loss, batch_size=_size(batch))
        return loss

    def validation_step(self, batch: Examples) -> None:
        loss = self.objective.loss(self.network, batch)
        self.log("validation_loss", loss, prog_bar=True, batch_size=_size(batch), sync_dist=True)

    def on_train_batch_start(self, batch: Examples, batch_idx: int) -> int | None:
        """A run that was killed just after it converged takes no further step."""
        return -1 if batch_idx == 0 and self._converged() else None

    def on_train_epoch_end(self) -> None:
        """The plateau rule, then the checkpoint. Lightning's own scheduler steps too late to resume exactly."""
        group = self.trainer.optimizers[0].param_groups[0]
        self.log("learning_rate", group["lr"], batch_size=1, sync_dist=True)
        if self.config.schedule == "plateau" and not self._converged():
            loss = self.trainer.callback_metrics["validation_loss"]
            self.flat_epochs.add_(1).mul_(~(loss < self.best_loss))
            self.best_loss.copy_(min(loss, self.best_loss))
            if self.flat_epochs and self.flat_epochs % self.config.patience == 0:
                group["lr"] *= _DECAY
        self.trainer.should_stop = self._converged()
        self.trainer.save_checkpoint(Path(self.trainer.default_root_dir, CHECKPOINT), weights_only=False)

    def configure_optimizers(self) -> Any:
        config, rate = self.config, self.config.learning_rate
        assert rate is not None
        optimiser = torch.optim.AdamW(self.parameters(), rate, weight_decay=config.weight_decay)
        if config.schedule == "plateau":
            return optimiser
        cycle = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, rate, config.max_epochs * self.steps + 10, pct_start=0.15
        )
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}

    def _converged(self) -> bool:
        return self.config.schedule == "plateau" and bool(self.flat_epochs >= (_IDLE_DECAYS + 1) * self.config.patience)

    def _own_share(self, rows: np.ndarray, batches: int) -> list[np.ndarray]:
        """This process's rows in each of so many `batches`."""
        return [part[self.global_rank :: self.trainer.world_size] for part in np.array_split(rows, batches)]


def _size(batch: Examples) -> int:
    """The number of examples. Some tensors have rows for only some of them."""
    return max(map(len, batch.values()))
