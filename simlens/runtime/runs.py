"""A command's output folder, and the one resumable shard runner that every long job uses."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import yaml
from filelock import BaseFileLock, FileLock, Timeout
from pydantic import Field
from tqdm import tqdm

from simlens import __version__
from simlens.runtime.errors import InputError
from simlens.runtime.settings import PathText, settings
from simlens.runtime.storage import atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Arrays = dict[str, np.ndarray]
FORMAT_VERSION = 1
_INCIDENTAL = ("out", "device", "logger", "worker")


@settings
class RunSettings:
    """Keys of every command that have no bearing on its result."""

    out: PathText | None = None
    """By default `runs/COMMAND-HASH`, so that repeating a command resumes it."""
    device: str | None = None
    """`cpu`, `cuda` or `cuda:N`; by default the best present."""


@settings
class SharedRunSettings(RunSettings):
    """Keys of a command whose shards several processes can share."""

    worker: Annotated[int, Field(ge=0)] | None = None
    """Any number makes this process one of several that work on the same run."""


class _MergedElsewhere(Exception):
    """Another worker has finished the run."""


@dataclass(frozen=True)
class Run:
    """The open, locked folder of one run."""

    path: Path
    name: str
    """The command and a hash of everything that decides its result."""
    shared_lock: BaseFileLock | None = None
    """The folder's lock, if this is one worker of several. Each gives it up while it computes shards."""

    def shards(self, name: str, count: int, size: int, compute: Callable[[range], Arrays]) -> Iterator[Arrays]:
        """`compute` over items 0 … count − 1, `size` at a time. Finished shards are read back, not redone."""

        def spans() -> Iterator[tuple[str, range]]:
            for start in range(0, count, size):
                items = range(start, min(start + size, count))
                yield f"{name}-{items.start}-{items.stop}", items

        if self.shared_lock is not None:
            self._share(self.shared_lock, spans, compute)

        def stream() -> Iterator[Arrays]:
            with tqdm(total=count, desc=name, unit="", smoothing=0.1) as progress:
                for shard, items in spans():
                    arrays = self.cached(shard, partial(compute, items))
                    progress.update(len(items))
                    yield arrays

        return stream()

    def cached(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """One shard: read back if it is finished, and otherwise computed and stored."""
        path = self._shard_path(name)
        if path.exists():
            with np.load(path) as stored:
                return dict(stored)
        arrays = compute()
        with atomic(path) as scratch:
            np.savez(scratch, allow_pickle=False, **arrays)
        return arrays

    def _shard_path(self, name: str) -> Path:
        return self.path / "shards" / f"{name}.npz"

    def _share(
        self, lock: BaseFileLock, spans: Callable[[], Iterator[tuple[str, range]]], compute: Callable[[range], Arrays]
    ) -> None:
        """Take every shard that no other worker has, then wait for theirs, and take over any whose worker died."""
        summary = self.path / "summary.json"
        lock.release()
        for wait in (False, True):
            for number, (shard, items) in enumerate(spans()):
                if not (path := self._shard_path(shard)).exists():
                    with suppress(Timeout), FileLock(self.path / ".claims" / f"{number}", blocking=wait):
                        if not (path.exists() or summary.exists()):
                            self.cached(shard, partial(compute, items))
        lock.acquire()
        if summary.exists():
            raise _MergedElsewhere

    def gather(self, name: str, count: int, size: int, compute: Callable[[range], Arrays]) -> Arrays:
        """All of `shards`, joined along the first axis."""
        parts = list(self.shards(name, count, size, compute))
        return {key: np.concatenate([part.pop(key) for part in parts]) for key in list(parts[0])}

    def discard_shards(self) -> None:
        """Free their space, once the result that they make up is stored."""
        shutil.rmtree(self.path / "shards", ignore_errors=True)

    def save_figure(self, name: str, figure: "Figure") -> None:
        with atomic(self.path / f"{name}.png") as scratch:
            figure.savefig(scratch, dpi=110)

    def save_summary(self, summary: Mapping[str, Any]) -> None:
        """Write `summary.json`. Commands do this last, so it also marks a finished run."""
        with atomic(self.path / "summary.json") as scratch:
            content = {"format_version": FORMAT_VERSION, **summary}
            scratch.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")

    def finished(self, result: str) -> bool:
        """Whether the run reached its end, and the file `result` is still there."""
        if not (self.path / result).exists():
            (self.path / "summary.json").unlink(missing_ok=True)
        return (self.path / "summary.json").exists()


@contextmanager
def open_run(command: str, config: Any, inputs: Sequence[Path] = ()) -> Iterator[Run]:
    """Create or resume the folder of `command` with the dataclass `config` and these input files."""
    identity = {
        "command": command,
        "simlens": __version__,
        "config": recorded_config(config),
        "inputs": {str(path): file_digest(path) for path in inputs},
    }
    name = f"{command}-{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]}"
    path = Path("runs", name) if config.out is None else Path(config.out)
    record = path / "config.yaml"
    ours = record.is_file() and record.read_bytes().startswith(b"command: ")
    if path.is_file() or (not ours and any(path.glob("[!.]*"))):
        raise InputError(f"out={path} already holds files that are not a simlens run: choose a new or empty folder.")
    path.mkdir(parents=True, exist_ok=True)
    lock, shared = FileLock(path / ".lock"), getattr(config, "worker", None) is not None
    try:
        held = lock.acquire(blocking=shared)
    except Timeout:
        raise InputError(f"Another simlens process is writing to {path}: wait for it, or choose another out.") from None
    with held, suppress(_MergedElsewhere):
        if record.exists():
            if changed := _differences(yaml.safe_load(record.read_bytes()), identity):
                raise InputError(f"out={path} holds a different run ({changed[0]}): choose another out.")
            for leftover in [*path.glob(".partial-*"), *([] if shared else path.glob("shards/.partial-*"))]:
                leftover.unlink()
        else:
            with atomic(record) as scratch:
                scratch.write_text(yaml.safe_dump(identity, sort_keys=False), encoding="utf-8")
        yield Run(path, name, lock if shared else None)


def recorded_config(config: Any) -> dict[str, Any]:
    """The keys of the dataclass `config` that bear on its result, as plain JSON values."""
    return json.loads(json.dumps({key: value for key, value in asdict(config).items() if key not in _INCIDENTAL}))


def file_digest(path: Path) -> str:
    """SHA-256 of a file's contents."""
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _differences(stored: Any, wanted: Any, key: str = "") -> list[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        names = wanted | stored
        return [fault for n in names for fault in _differences(stored.get(n), wanted.get(n), f"{key}.{n}")]
    key = key.removeprefix(".").removeprefix("config.")
    if stored == wanted:
        return []
    return [
        f"{key.removeprefix('inputs.')} has changed"
        if key.startswith("inputs.")
        else f"{key} was {stored}, and is now {wanted}"
    ]
