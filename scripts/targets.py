"""Hydra's `_target_`, by which a command line or a config file names a user's own class or function."""

import re
import sys
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from hydra.utils import instantiate

from simlens.runtime.errors import InputError


def allowing_targets(arguments: list[str]) -> list[str]:
    """The arguments, with `++` before those that describe a user's part, since no config can know its keys."""
    named = (re.match(r"\+*(\w[\w.]*?)(\._target_=|=\s*\{.*_target_)", argument) for argument in arguments)
    parts = tuple(match[1] + after for match in named if match for after in ".=")
    return [f"++{one.lstrip('+')}" if one.lstrip("+").startswith(parts) else one for one in arguments]


def with_parts(value: Any, key: str = "") -> Any:
    """A config's `value`, with each mapping that has a `_target_` replaced by the object that it describes."""
    if isinstance(value, list):
        return [with_parts(one, key) for one in value]
    if not isinstance(value, dict):
        return value
    keys = {name: with_parts(one, f"{key}.{name}".removeprefix(".")) for name, one in value.items()}
    if not (key and "_target_" in keys):
        return keys
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # Last, so that no file here hides a library.
    try:
        return _made(keys)
    except Exception as error:  # The user's code may raise anything.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = " ".join(str(cause).split("\n\n")[0].split()).rstrip(".")
        raise InputError(
            f"{key}._target_={value['_target_']} cannot be used ({type(cause).__name__}: {reason})."
        ) from error


def _made(keys: dict[str, Any]) -> Any:
    """A class is called with the other keys. A function stands for itself, unless `_partial_` is false."""
    target, deferred = keys.pop("_target_"), keys.pop("_partial_", None)
    if not isinstance(target, str) or "." not in target:
        raise ValueError("a target is written as module.name")
    found = instantiate({"_target_": target, "_partial_": True}, _execution_whitelist_=[target])
    if deferred is False or (deferred is None and isinstance(found.func, type)):
        return found(*keys.pop("_args_", ()), **keys)
    return update_wrapper(partial(found.func, **keys), found.func) if keys else found.func
