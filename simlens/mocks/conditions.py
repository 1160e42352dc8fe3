"""Named sets of mock keys. They are Hydra's group `conditions`, which Python reads from the same files."""

from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from simlens.runtime.errors import InputError


def under_conditions(keys: Mapping[str, Any]) -> dict[str, Any]:
    """`keys`, with the keys that `conditions` stands for in its place. A given key wins, also within a group."""
    given = dict(keys)
    if (name := given.pop("conditions", None)) is None:
        return given
    files = {Path(file.name).stem: file for file in (resources.files("simlens.conf") / "conditions").iterdir()}
    if str(name) not in files:
        raise InputError(f"conditions={name} is not one of {', '.join(sorted(files))}.")
    preset = yaml.safe_load(files[name].read_bytes())
    groups = [key for key in preset if isinstance(preset[key], dict) and isinstance(given.get(key), Mapping)]
    return preset | given | {key: {**preset[key], **given[key]} for key in groups}
