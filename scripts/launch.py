"""Composes a command's config with Hydra and hands it to the command's Python function."""

import dataclasses
import difflib
import os
import sys
from importlib import import_module
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, OverrideParseException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from simlens.runtime.errors import InputError


def launch(command: str, module_name: str, settings_name: str, arguments: list[str]) -> None:
    """Run `command` with Hydra's `arguments`, and print the path of each result."""
    module = import_module(module_name)
    defaults = _defaults(getattr(module, settings_name))
    ConfigStore.instance().store(name="settings", node=defaults)

    @hydra.main(config_path="pkg://simlens.conf", config_name=command, version_base="1.3")
    def task(config: DictConfig) -> None:
        if missing := sorted(OmegaConf.missing_keys(config)):
            raise InputError(f"give {' and '.join(f'{key}=' for key in missing)}. See `simlens {command} --help`.")
        print(getattr(module, command)(**OmegaConf.to_container(config, resolve=True)))  # type: ignore[arg-type]

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors instead of printing them.
    sys.argv = [
        f"simlens {command}",
        *sorted(arguments, key=lambda argument: argument not in ("-m", "--multirun")),
    ]
    try:
        task()
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_explained(error, arguments, defaults)) from None


def _defaults(settings: Any) -> dict[str, Any]:
    """Every key of a settings class with its default, so that Hydra refuses any other key."""
    values = {}
    for field in dataclasses.fields(settings):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = dataclasses.asdict(value)
        values[field.name] = MISSING if value is dataclasses.MISSING else value
    return values


def _explained(error: Exception, arguments: list[str], defaults: dict[str, Any]) -> str:
    first_line = str(error).splitlines()[0]
    if isinstance(error, OverrideParseException) or first_line.startswith("Ambiguous value"):
        return (
            f"{first_line}\nArguments are key=value. Quote a value that holds =, commas or brackets twice, as in "
            "\"out='a=b,c'\". For several values, add --multirun."
        )
    keys = [
        *defaults,
        *(f"{key}.{inner}" for key, value in defaults.items() if isinstance(value, dict) for inner in value),
    ]
    for key in (argument.partition("=")[0] for argument in arguments):
        if first_line == f"Could not override '{key}'.":
            close = difflib.get_close_matches(key, keys, 1)
            return f"there is no key {key}." + (f" Did you mean {close[0]}?" if close else "")
    return str(error).partition("\nConfig search path")[0].strip()
