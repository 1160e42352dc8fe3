"""A command's output folder: locked, resumable, and tied to the settings that made it."""

import errno
import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import yaml
from filelock import BaseFileLock, Timeout
from pydantic import Field

from simlens import __version__
from simlens.runtime.errors import InputError
from simlens.runtime.settings import PathText, plain, settings
from simlens.runtime.shards import MergedElsewhere, Shards, file_lock
from simlens.runtime.storage import atomic

if TYPE_CHECKING:
    from simlens.runtime.results import Figure

FORMAT_VERSION = 1
_INCIDENTAL = ("out", "device", "logger", "worker")
_SUMMARY, _CHECKSUMS = "summary.json", "checksums.sha256"
_RESULT_SUFFIXES = (".csv", ".fits", ".h5", ".html", ".json", ".png", ".pt")
"""Other files in the folder, such as a log, are the user's."""
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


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
        """Write `summary.json` and the results' checksums. Commands do this last, so it marks a finished run.

        A `message` in it is said now, and again whenever the command is repeated.
        """
        text = (json.dumps({"format_version": FORMAT_VERSION, **summary}, indent=2, allow_nan=False) + "\n").encode()
        (self.path / _SUMMARY).unlink(missing_ok=True)
        results = sorted(file for file in self.path.glob("[!.]*") if file.suffix in _RESULT_SUFFIXES and file.is_file())
        digests = {file.name: file_digest(file) for file in results} | {_SUMMARY: hashlib.sha256(text).hexdigest()}
        with atomic(self.path / _CHECKSUMS) as scratch:
            scratch.write_text("".join(f"{digest}  {name}\n" for name, digest in digests.items()), encoding="utf-8")
        with atomic(self.path / _SUMMARY) as scratch:
            scratch.write_bytes(text)
        _say(summary)

    def finished(self, result: str) -> bool:
        """Whether the run reached its end, and the file `result` and the other results are still there.

        A result that has changed since is refused rather than made again, as the change may be the user's own work.
        """
        checksums = self.path / _CHECKSUMS
        lines = checksums.read_text("utf-8", "replace") if checksums.exists() else ""
        digests = {self.path / name: digest for digest, name in re.findall(r"([0-9a-f]{64})  (.+)\n", lines)}
        for file, digest in digests.items():
            if file.exists() and file_digest(file) != digest:
                raise InputError(
                    f"{file} is damaged, or was changed after its run: move it away to have it made again."
                )
        if self.path / _SUMMARY in digests and all(file.exists() for file in [*digests, self.path / result]):
            _say(json.loads((self.path / _SUMMARY).read_bytes()))
            return True
        with suppress(OSError):  # A folder that cannot be written says so at its first write.
            checksums.unlink(missing_ok=True)
            (self.path / _SUMMARY).unlink()
        return False


def _say(summary: Mapping[str, Any]) -> None:
    if "message" in summary:
        logging.getLogger("simlens").warning(summary["message"])


@contextmanager
def open_run(command: str, config: Any, inputs: Sequence[Path] = (), wait: bool = False) -> Iterator[Run]:
    """Create or resume the folder of `command` with the dataclass `config` and these input files.

    A folder that another process is writing to is refused, unless `wait` is set.
    """
    identity = {
        "command": command,
        "simlens": __version__,
        "config": recorded_config(config),
        "inputs": {str(path): file_digest(path) for path in inputs},
    }
    name = f"{command}-{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]}"
    path = Path("runs", name) if config.out is None else Path(config.out)
    record, text = path / "config.yaml", yaml.safe_dump(identity, sort_keys=False).encode()
    occupied = any(path.glob("[!.]*"))  # Asked first, as another process may be writing the record just now.
    ours = record.is_file() and (record.read_bytes().startswith(b"command: ") or (path / ".lock").exists())
    if path.is_file() or (occupied and not ours):
        raise InputError(f"out={path} already holds files that are not a simlens run: choose a new or empty folder.")
    shared = getattr(config, "worker", None) is not None
    with _locked(path, wait=wait or shared) as lock, suppress(MergedElsewhere):
        if record.exists():
            _check_record(record, text)
        else:
            with atomic(record) as scratch:
                scratch.write_bytes(text)
        if lock is not None:
            for leftover in [*path.glob(".partial-*"), *([] if shared else path.glob("shards/.partial-*"))]:
                leftover.unlink()
        yield Run(path, name, Shards(path, lock if shared else None))


@contextmanager
def _locked(path: Path, wait: bool) -> Iterator[BaseFileLock | None]:
    """Create the folder and hold its lock. A finished run is only read, so it can do without."""
    lock: BaseFileLock | None = file_lock(path / ".lock")
    with ExitStack() as held:
        try:
            path.mkdir(parents=True, exist_ok=True)
            held.enter_context(lock.acquire(blocking=wait))  # type: ignore[union-attr]
        except Timeout:
            raise InputError(
                f"Another simlens process is writing to {path}: wait for it, or choose another out."
            ) from None
        except OSError as error:
            if not (path / _SUMMARY).exists():
                fault = "has no file locks" if error.errno in _NO_LOCKS else f"cannot be written ({error.strerror})"
                raise InputError(f"out={path} {fault}: choose a folder elsewhere.") from None
            lock = None
        yield lock


def _check_record(record: Path, wanted: bytes) -> None:
    """Refuse a folder unless its `config.yaml` says what this run's would."""
    text, stored = record.read_bytes(), None
    if text == wanted:
        return
    with suppress(yaml.YAMLError):
        stored = yaml.safe_load(text)
    if wanted.startswith(text) or not isinstance(stored, dict) or "inputs" not in stored:
        raise InputError(f"{record} is damaged, so its run is unknown: remove {record.parent}, or choose another out.")
    if changed := _differences(stored, yaml.safe_load(wanted)):
        raise InputError(f"out={record.parent} holds a different run ({changed[0]}): choose another out.")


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
