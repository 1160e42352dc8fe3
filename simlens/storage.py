"""Rules that every stored file follows: it appears whole or not at all, and it carries a version."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from simlens.errors import InputError


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which takes the final name only if the block completes."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def check_format(path: str | Path, kind: str, version: int, found_kind: object, found_version: object) -> None:
    """Refuse a file that is not a `kind` of format `version`."""
    if found_kind != kind:
        raise InputError(f"{path} is not a {kind}.")
    if found_version != version:
        raise InputError(
            f"{path} is a {kind} of format {found_version}, and this simlens reads format {version}. Upgrade simlens."
        )
