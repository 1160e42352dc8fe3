"""A command's output folder: locked, resumable, and tied to the settings that made it."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import yaml
from filelock import FileLock, Timeout
from pydantic import Field

from simlens import __version__
from simlens.runtime.errors import InputError
from simlens.runtime.settings import PathText, plain, settings
from simlens.runtime.shards import MergedElsewhere, Shards
from simlens.runtime.storage import atomic

if TYPE_CHECKING:
    from simlens.runtime.results import Figure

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


@dataclass(frozen=True)
class Run:
    """The open, locked folder of one run."""

    path: Path
    name: str
    """The command and a hash of everything that decides its result."""
    shards: Shards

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
    with held, suppress(MergedElsewhere):
        if record.exists():
            if changed := _differences(yaml.safe_load(record.read_bytes()), identity):
                raise InputError(f"out={path} holds a different run ({changed[0]}): choose another out.")
            for leftover in [*path.glob(".partial-*"), *([] if shared else path.glob("shards/.partial-*"))]:
                leftover.unlink()
        else:
            with atomic(record) as scratch:
                scratch.write_text(yaml.safe_dump(identity, sort_keys=False), encoding="utf-8")
        yield Run(path, name, Shards(path, lock if shared else None))


def recorded_config(config: Any) -> dict[str, Any]:
    """The keys of the dataclass `config` that bear on its result, as plain JSON values."""
    return {key: value for key, value in plain(config).items() if key not in _INCIDENTAL}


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
