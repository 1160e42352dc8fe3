"""How Lightning is set up here: it starts its own processes, writes checkpoints whole, and keeps quiet."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from detector.neural.train.settings import TrainerSettings
from simlens.runtime.errors import InputError
from simlens.runtime.storage import atomic

_LOGS = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
_UNFOUNDED_WARNINGS = (
    r".*LeafSpec.* is deprecated",  # Lightning's own use of torch.
    r"The `srun` command is available",  # It asks for a launcher that it has been told not to use.
    r"GPU available but not used",  # The user chose the CPU, or the GPU is one that simlens cannot use.
)


def check_devices(config: TrainerSettings, device: torch.device) -> None:
    """Refuse, before any work, a number of devices that cannot be used."""
    present = torch.cuda.device_count() - (device.index or 0) if device.type == "cuda" else config.devices
    if config.devices > min(present, config.batch_size // 2):
        raise InputError(f"trainer.devices={config.devices} needs as many devices, and two images a batch for each.")


def new_trainer(config: TrainerSettings, device: torch.device, folder: Path, **keys: Any) -> lightning.Trainer:
    """A trainer on `config.devices` devices from `device` on. `keys` go to Lightning."""
    cuda, first = device.type == "cuda", device.index or 0
    precision = config.precision or ("bf16-mixed" if cuda and torch.cuda.is_bf16_supported(False) else "32-true")
    # Left to itself, Lightning would take the tasks of a SLURM job for its own processes, and their rank for its own.
    environment = LightningEnvironment()
    environment.set_global_rank(0)
    return lightning.Trainer(
        accelerator=device.type,
        devices=list(range(first, first + config.devices)) if cuda else config.devices,
        strategy=_QuietDDP(start_method="spawn") if config.devices > 1 else "auto",
        precision="bf16-mixed" if precision == "16-mixed" and not cuda else precision,
        plugins=[environment, _AtomicCheckpoints()],
        default_root_dir=folder,
        enable_checkpointing=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        **keys,
    )


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Without Lightning's banners and tips, or the warnings that no user could act on."""
    levels = [log.level for log in _LOGS]
    try:
        with warnings.catch_warnings():
            _silence()
            yield
    finally:
        for log, level in zip(_LOGS, levels, strict=True):
            log.setLevel(level)


def _silence() -> None:
    for log in _LOGS:
        log.setLevel(logging.WARNING)
    for message in _UNFOUNDED_WARNINGS:
        warnings.filterwarnings("ignore", message, module=r"lightning\.")


class _QuietDDP(DDPStrategy):
    """Spawned processes inherit neither log levels nor warning filters."""

    def setup_environment(self) -> None:
        _silence()
        super().setup_environment()


class _AtomicCheckpoints(TorchCheckpointIO):
    """Lightning's own are copied from the temporary folder, so a kill can truncate one on another file system."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        with atomic(path) as scratch:
            torch.save(checkpoint, scratch)
