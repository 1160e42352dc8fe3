"""What a network is to learn, and the Lightning module that teaches it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol

import lightning
import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from detector.neural.networks import Examples
from simlens.runtime.settings import Count, NonNegative, Positive, settings
from simlens.runtime.shards import Arrays

_DECAY, _IDLE_DECAYS = 10**-0.25, 3


@settings
class TrainerSettings:
    """The optimiser is AdamW."""

    max_epochs: Count = 8
    batch_size: Annotated[int, Field(ge=2)] = 256
    """Over all devices together."""
    learning_rate: Positive | None = 3e-3
    """None takes the best of a short sweep."""
    weight_decay: NonNegative = 0.05
    schedule: Literal["one_cycle", "plateau"] = "one_cycle"
    """`plateau` decays the rate after `patience` epochs without a new best loss, and stops after 3 idle decays."""
    patience: Count = 10
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] | None = None
    """By default `bf16-mixed` on a GPU that has it, else `32-true`."""
    devices: Count = 1
    """GPUs, or CPU processes. More than one train by DDP."""


class Dataset(Protocol):
    """Examples by row number."""

    def __len__(self) -> int: ...

    def batch(self, rows: np.ndarray, device: torch.device) -> Examples: ...


@dataclass(frozen=True)
class Stored:
    """Examples in memory."""

    arrays: Arrays

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def batch(self, rows: np.ndarray, device: torch.device) -> Examples:
        return {key: torch.from_numpy(values[rows]).to(device, torch.float32) for key, values in self.arrays.items()}


@dataclass(frozen=True)
class Task:
    """What to learn. Its functions are a module's own, so that other processes can import them."""

    name: str
    network: nn.Module
    loss: Callable[[Any, Examples], Tensor]
    """Of `network` on a batch."""
    mirror: Callable[[Examples, bool], Examples]
    """The examples, labels included, mirrored in the diagonal (True) or in the y axis (False)."""
    picture: str | None = None
    """Which of an example's tensors is an image, to be shown in the logger."""


@dataclass(frozen=True)
class _Batches:
    rows: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.rows)


class TrainingModule(lightning.LightningModule):
    """Order, mirrorings and dropout depend only on the seed and the step, so a resumed run equals an unbroken one."""

    best_loss: Tensor
    flat_epochs: Tensor

    def __init__(self, task: Task, config: TrainerSettings, training: Dataset, validation: Dataset, seed: int) -> None:
        super().__init__()
        self.task, self.network, self.config, self.seed = task, task.network.train(), config, seed
        self.training_set, self.validation_set = training, validation
        self.steps = max(1, len(training) // config.batch_size)
        self.register_buffer("best_loss", torch.tensor(math.inf))
        self.register_buffer("flat_epochs", torch.tensor(0))

    def train_dataloader(self) -> _Batches:
        order = np.random.default_rng([self.seed, self.current_epoch]).permutation(len(self.training_set))
        return self._own_share(np.array_split(order, self.steps))

    def val_dataloader(self) -> _Batches:
        count = len(self.validation_set)
        return self._own_share(np.array_split(np.arange(count), max(1, count // self.config.batch_size)))

    def training_step(self, rows: np.ndarray) -> Tensor:
        batch = self._fetch(self.training_set, rows)
        torch.manual_seed(hash((self.seed, self.global_step, self.global_rank)) % 2**32)
        # Alternating the two mirrors runs through all eight symmetries of the square.
        for turn in range(self.global_step % 8):
            batch = self.task.mirror(batch, turn % 2 == 1)
        loss = self.task.loss(self.network, batch)
        self.log("training_loss", loss, prog_bar=True, batch_size=len(rows))
        return loss

    def validation_step(self, rows: np.ndarray) -> None:
        loss = self.task.loss(self.network, self._fetch(self.validation_set, rows))
        self.log("validation_loss", loss, prog_bar=True, batch_size=len(rows), sync_dist=True)

    def on_train_epoch_end(self) -> None:
        """The plateau rule. Lightning's own scheduler steps after the checkpoint, and so would not resume exactly."""
        group = self.trainer.optimizers[0].param_groups[0]
        self.log("learning_rate", group["lr"], batch_size=1, sync_dist=True)
        if self.config.schedule == "plateau" and not self._converged():
            loss = self.trainer.callback_metrics["validation_loss"]
            self.flat_epochs.add_(1).mul_(~(loss < self.best_loss))
            self.best_loss.copy_(min(loss, self.best_loss))
            if self.flat_epochs and self.flat_epochs % self.config.patience == 0:
                group["lr"] *= _DECAY
        self.trainer.should_stop = self._converged()

    def on_train_batch_start(self, *_: Any) -> int | None:
        """A run that was killed just after it converged takes no further step."""
        return -1 if self._converged() else None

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

    def _own_share(self, batches: list[np.ndarray]) -> _Batches:
        return _Batches([rows[self.global_rank :: self.trainer.world_size] for rows in batches])

    def _fetch(self, examples: Dataset, rows: np.ndarray) -> Examples:
        with torch.autocast(self.device.type, enabled=False):  # Mocks are rendered in full precision.
            return examples.batch(rows, self.device)
