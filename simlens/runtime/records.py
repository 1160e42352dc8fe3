"""Typed results as flat sets of arrays, which is how shards and .npz files hold them."""

from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import torch

from simlens.runtime.shards import Arrays


def flattened(record: Any, prefix: str = "") -> Arrays:
    """The fields of a dataclass by their dotted names. Those that are None are left out.

    The members of a tuple of dataclasses are named by their number.
    """
    arrays: Arrays = {}
    for field in fields(record):
        name, value = prefix + field.name, getattr(record, field.name)
        if is_dataclass(value):
            arrays |= flattened(value, f"{name}.")
        elif isinstance(value, tuple) and all(map(is_dataclass, value)):
            for number, member in enumerate(value):
                arrays |= flattened(member, f"{name}.{number}.")
        elif value is not None:
            arrays[name] = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
    return arrays


def rebuilt[Record](cls: type[Record], arrays: Arrays, prefix: str = "") -> Record:
    """The inverse of `flattened`."""
    values: dict[str, Any] = {}
    for field, hint in get_type_hints(cls).items():
        kind = next(one for one in get_args(hint) if one is not NoneType) if isinstance(hint, UnionType) else hint
        if (name := prefix + field) in arrays:
            array = arrays[name]
            values[field] = torch.from_numpy(array) if kind is torch.Tensor else array if array.ndim else array.item()
        elif get_origin(kind) is tuple:
            count = len({key.removeprefix(name).split(".")[1] for key in arrays if key.startswith(f"{name}.")})
            values[field] = tuple(rebuilt(get_args(kind)[0], arrays, f"{name}.{number}.") for number in range(count))
        elif any(key.startswith(f"{name}.") for key in arrays):
            values[field] = rebuilt(kind, arrays, f"{name}.")
    return cls(**values)
