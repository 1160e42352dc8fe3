"""Composes a command's config with Hydra and hands it to the command's Python function."""

import dataclasses
import difflib
import os
import sys
from importlib import import_module
from typing import Any

import hydra
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from submitit.core.utils import UncompletedJobError

from simlens.runtime.errors import InputError
from simlens.runtime.settings import plain

from .targets import allowing_targets, with_parts


def launch(command: str, module_name: str, settings_name: str, arguments: list[str]) -> None:
    """Run `command` with Hydra's `arguments`, and print the path of each result."""
    defaults = _defaults(getattr(import_module(module_name), settings_name))
    ConfigStore.instance().store(name="settings", node=defaults, replace=True)
    gpus, failures = _visible_gpus(), []

    # submitit runs a copy of this function in each job's own process.
    @hydra.main(config_path="pkg://simlens.conf", config_name=command)
    def task(config: DictConfig) -> None:
        job = HydraConfig.get()
        if job.runtime.choices["hydra/launcher"] == "submitit_local" and job.mode == RunMode.MULTIRUN:
            # submitit hides every GPU unless some are asked for, and then gives each job the same ones.
            first = job.job.num % len(gpus) if gpus and config.device is None else 0
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join([*gpus[first:], *gpus[:first]][: job.launcher.gpus_per_node])
        try:
            if missing := sorted(OmegaConf.missing_keys(config)):
                raise InputError(f"give {' and '.join(f'{key}=' for key in missing)}. See `simlens {command} --help`.")
            keys = with_parts(OmegaConf.to_container(config, resolve=True))
            print(getattr(import_module(module_name), command)(**keys))
        except (InputError, OSError) as error:
            if job.mode == RunMode.MULTIRUN:
                raise  # Hydra adds a line that says which job it was, which a single run does not need.
            failures.append(_sentence(error))  # Dropping the error itself closes any progress bar.

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors instead of printing them.
    sys.argv = [f"simlens {command}", *allowing_targets(arguments)]
    try:
        task()
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_explained(error, arguments, defaults)) from None
    except OSError as error:
        raise InputError(_sentence(error)) from None
    except UncompletedJobError as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".:")
        raise InputError(f"a job was refused or died ({reason}). Its log, if any, is in runs/sweeps.") from None
    except RuntimeError as error:
        if 'Could not detect "srun"' not in str(error):
            raise
        raise InputError("this machine has no SLURM: hydra/launcher=submitit_local runs the jobs here.") from None
    if failures:
        raise InputError(failures[0])


def _sentence(error: Exception) -> str:
    """The system's errors come without their number."""
    if isinstance(error, OSError) and error.errno:
        return f"{error.filename}: {os.strerror(error.errno)}.".removeprefix("None: ")
    return str(error)


def _visible_gpus() -> list[str]:
    """The GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    every = ",".join(map(str, range(torch.cuda.device_count())))
    return [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",") if gpu]


def _defaults(settings: Any) -> dict[str, Any]:
    """Every key of a settings class with its default, so that Hydra refuses any other key.

    Tuples become lists, since OmegaConf lets nothing but a tuple replace a tuple.
    """
    values = {}
    for field in dataclasses.fields(settings):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        values[field.name] = MISSING if value is dataclasses.MISSING else plain(value)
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
