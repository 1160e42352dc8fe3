"""Rules that every stored file follows: it appears whole or not at all, and it carries a version."""

import errno
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from simlens.runtime.errors import InputError, StorageError


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which takes the final name only if the block completes.

    If the disk refuses the file, any library's error becomes a `StorageError`.
    """
    path = Path(path)
    scratch = path.with_name(f".partial-{os.getpid()}.{path.name}")  # torch refuses a hidden name without a suffix.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except StorageError:
        raise
    except (OSError, RuntimeError) as error:
        if (cause := _refusal(scratch, error)) is None:
            raise
        raise StorageError(f"{path} could not be written: {os.strerror(cause)}.") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def _refusal(scratch: Path, error: Exception) -> int | None:
    """The errno with which the disk refuses `scratch`, if it does. HDF5, torch and astropy each hide it."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return error.errno
    if "Not enough free space" in str(error):  # NumPy asks first for a large array, and so never fills the disk.
        return errno.ENOSPC
    try:
        scratch.parent.mkdir(parents=True, exist_ok=True)
        with scratch.open("ab") as file:
            file.write(os.urandom(2**20))
    except OSError as refused:
        return refused.errno
    return None


def file_stem(index: int, name: str) -> str:
    """A file name for lens `index` that is safe and unique, whatever its `name`."""
    return f"{index:06d}_{re.sub(r'[^A-Za-z0-9+-]+', '_', name)[:60]}"


def read_json(path: str | Path, kind: str, version: int) -> dict[str, Any]:
    """The contents of a JSON file that must be a `kind` of format `version`."""
    try:
        stored = dict(json.loads(Path(path).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise InputError(f"{path} is missing, or is not a {kind}.") from None
    check_format(path, kind, version, stored.get("format"), stored.get("format_version"))
    return stored


def write_json(path: str | Path, kind: str, version: int, contents: dict[str, Any]) -> None:
    """The counterpart of `read_json`. Arrays become lists."""
    labelled = {"format": kind, "format_version": version, **contents}
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(labelled, default=lambda array: array.tolist()), encoding="utf-8")


def check_format(path: str | Path, kind: str, version: int, found_kind: object, found_version: object) -> None:
    """Refuse a file that is not a `kind` of format `version` or an earlier one."""
    if found_kind != kind:
        raise InputError(f"{path} is not a {kind}.")
    if found_version not in range(1, version + 1):
        raise InputError(
            f"{path} is a {kind} of format {found_version}, and this simlens reads up to {version}. Upgrade simlens."
        )
