"""Curves and example images in Weights & Biases, with one W&B run for each output folder."""

import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from simlens.runtime.runs import Run
from simlens.runtime.storage import atomic

if TYPE_CHECKING:
    import wandb

_STEP = "trainer/global_step"


@contextmanager
def wandb_run(run: Run, config: dict[str, Any]) -> Iterator["wandb.Run"]:
    """A W&B run apart from any other in this process. A resumed folder continues its own. Offline without a key."""
    import wandb

    id_file = run.path / "wandb" / "run-id"
    if not (id_file.exists() and id_file.read_bytes().isalnum()):
        with atomic(id_file) as scratch:
            scratch.write_text(secrets.token_hex(8), encoding="ascii")
    mode: Any = wandb.setup().settings.mode
    if mode == "online":  # `login` refuses to answer while the user's own run is open.
        has_key = wandb.login(prompt=False, verify=False) if wandb.run is None else not wandb.run.offline
        mode = "online" if has_key else "offline"
    with wandb.init(
        project="simlens",
        name=run.name,
        id=id_file.read_text(encoding="ascii"),
        dir=run.path,
        config=config,
        mode=mode,
        resume="allow" if mode == "online" else None,
        reinit="create_new",
        settings=wandb.Settings(silent=True),
    ) as opened:
        opened.define_metric("*", step_metric=_STEP)
        print(f"Weights & Biases logs go to {opened.url if mode == 'online' else id_file.parent}", file=sys.stderr)
        yield opened


class WandbLogger(Logger):
    """Logs one network into an open run. Lightning's own logger makes wandb warn when it is sent to another process."""

    name, version = "wandb", 0

    def __init__(self, run: "wandb.Run", network: str) -> None:
        super().__init__()
        self._run, self._network = run, network

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._run.log({f"{self._network}-{name}": value for name, value in metrics.items()} | {_STEP: step})

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The run already has the whole config."""

    def log_images(self, images: Tensor) -> None:
        """Show [B, H, W] images, each on its own scale."""
        import wandb

        scaled = [255 * (one - one.min()) / (one.max() - one.min() + 1e-6) for one in images.float().cpu()]
        self._run.log({f"{self._network}-examples": [wandb.Image(one.byte().numpy()[..., None]) for one in scaled]})
