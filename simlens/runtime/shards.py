"""The one runner of long jobs. It works in pieces, called shards, and keeps finished ones so that a job resumes."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout
from numpy.lib.npyio import NpzFile
from tqdm import tqdm

from simlens.runtime.storage import atomic

Arrays = dict[str, np.ndarray]
_ABSENT_OR_DAMAGED = OSError, BadZipFile, EOFError, ValueError


class MergedElsewhere(Exception):
    """Another worker has finished the run."""


@dataclass(frozen=True)
class Shards:
    """Where the finished shards of a job are kept."""

    folder: Path | None = None
    """Of the run. With None, nothing is kept and no file is touched."""
    shared_lock: BaseFileLock | None = None
    """The folder's lock, if this is one worker of several. Each gives it up while it computes shards."""

    def stream(self, name: str, count: int, size: int, compute: Callable[[range], Arrays]) -> Iterator[Arrays]:
        """`compute` over items 0 … count − 1, `size` at a time. Finished shards are read back, not redone."""

        def spans() -> Iterator[tuple[str, range]]:
            for start in range(0, count, size):
                items = range(start, min(start + size, count))
                yield f"{name}-{items.start}-{items.stop}", items

        if self.folder is not None and self.shared_lock is not None:
            self._share(self.folder, self.shared_lock, spans, compute)

        def results() -> Iterator[Arrays]:
            hidden = False if self.folder else None  # None shows the bar on a terminal only.
            with tqdm(total=count, desc=name, unit="", smoothing=0.1, disable=hidden) as progress:
                for shard, items in spans():
                    arrays = self.cached(shard, partial(compute, items))
                    progress.update(len(items))
                    yield arrays

        return results()

    def gather(self, name: str, count: int, size: int, compute: Callable[[range], Arrays]) -> Arrays:
        """All of `stream`, joined along the first axis."""
        parts = list(self.stream(name, count, size, compute))
        return {key: np.concatenate([part.pop(key) for part in parts]) for key in list(parts[0])}

    def cached(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """One shard: read back if it is finished and passes its checksums, and otherwise computed and stored."""
        if self.folder is None:
            return compute()
        path = _path(self.folder, name)
        with suppress(*_ABSENT_OR_DAMAGED), path.open("rb") as file, NpzFile(file) as stored:
            return dict(stored)
        arrays = compute()
        with atomic(path) as scratch:
            np.savez(scratch, allow_pickle=False, **arrays)
        return arrays

    def discard(self) -> None:
        """Free their space, once the result that they make up is stored."""
        if self.folder is not None:
            shutil.rmtree(self.folder / "shards", ignore_errors=True)

    def _share(
        self,
        folder: Path,
        lock: BaseFileLock,
        spans: Callable[[], Iterator[tuple[str, range]]],
        compute: Callable[[range], Arrays],
    ) -> None:
        """Take every shard that no other worker has, then wait for theirs, and take over any whose worker died."""
        summary = folder / "summary.json"
        lock.release()
        for wait in (False, True):
            for number, (shard, items) in enumerate(spans()):
                if not (path := _path(folder, shard)).exists():
                    with suppress(Timeout), file_lock(folder / ".claims" / f"{number}").acquire(blocking=wait):
                        if not (path.exists() or summary.exists()):
                            self.cached(shard, partial(compute, items))
        lock.acquire()
        if summary.exists():
            raise MergedElsewhere


IN_MEMORY = Shards()
"""For calls from Python, which keep nothing."""


def file_lock(path: Path) -> BaseFileLock:
    """A lock that ends with its holder. filelock's fallback, a marker file, outlives a job on another host."""
    return FileLock(path, fallback_to_soft=False)


def _path(folder: Path, name: str) -> Path:
    return folder / "shards" / f"{name}.npz"
