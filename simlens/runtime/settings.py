"""Frozen dataclasses that check their own values, from Python and from the command line alike."""

from collections.abc import Mapping, Sequence
from dataclasses import field, fields
from pathlib import Path
from typing import Annotated, Any, TypeVar, dataclass_transform

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import ErrorDetails

from simlens.runtime.errors import InputError
from simlens.runtime.user_parts import UserPart

T = TypeVar("T")
MAX_IMAGE_SIZE = 2048
"""Pixels on a side. Galaxy-scale cutouts are ten times smaller."""


def _ordered(limits: tuple[float, float]) -> tuple[float, float]:
    if limits[0] > limits[1]:
        raise ValueError("the lower limit comes first")
    return limits


Range = Annotated[tuple[T, T], AfterValidator(_ordered)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
LogMass = Annotated[float, Field(ge=0, le=15)]
PathText = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path | int) else value)]


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
def settings[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen, keyword-only dataclass that refuses unknown keys and values out of range."""
    config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True, validate_default=True)
    return pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=config)  # type: ignore[return-value]


def parse[T](cls: type[T], values: Mapping[str, Any], origin: str = "") -> T:
    """Build `cls` from nested plain values. An error names each bad key, after `origin`."""
    try:
        return cls(**values)
    except pydantic.ValidationError as error:
        raise InputError(origin + "; ".join(_faults(error.errors(), values))) from None


def _faults(errors: Sequence[ErrorDetails], value: Any, key: str = "") -> list[str]:
    """What is wrong with the `value` of `key`. Of a key's several forms, only the one that the user meant speaks.

    pydantic reports a failure for each form, and puts the forms' own names among the keys of an error's location.
    """
    faults, label = [], f"{key}: " if key else ""
    inner: dict[str | int, list[ErrorDetails]] = {}
    forms: dict[str | int, list[ErrorDetails]] = {}
    for error in errors:
        if not error["loc"]:
            text = error["msg"].removeprefix("Value error, ").replace("Unexpected keyword argument", "no such key")
            faults.append(label + text)
            continue
        first, *rest = error["loc"]
        given = isinstance(first, int) or not key or (isinstance(value, Mapping) and first in value)
        group = inner if given or (error["type"] == "missing" and not rest) else forms
        group.setdefault(first, []).append(error | {"loc": tuple(rest)})
    for name, group_errors in inner.items():
        part = value.get(name) if isinstance(value, Mapping) else None
        faults += _faults(group_errors, part, f"{key}.{name}".removeprefix("."))
    for form in forms.values():
        if form[0]["loc"] or not form[0]["type"].endswith(("_type", "_parsing")):
            return faults + _faults(form, value, key)
    if kinds := [form[0]["msg"].removeprefix("Input should be ").partition(",")[0] for form in forms.values()]:
        faults.append(f"{label}Input should be {' or '.join(kinds)}")
    return faults


def fields_of(config: object, cls: type) -> dict[str, Any]:
    """The values in `config` of the fields that it shares with the dataclass `cls`."""
    return {name: getattr(config, name) for name in cls.__dataclass_fields__ if hasattr(config, name)}  # type: ignore[attr-defined]


def plain(value: Any) -> Any:
    """Settings as JSON values. A user's own part is recorded by its name and fingerprint."""
    if isinstance(value, UserPart):
        return {"name": value.name, "fingerprint": value.fingerprint}
    if pydantic.dataclasses.is_pydantic_dataclass(type(value)):
        return {one.name: plain(getattr(value, one.name)) for one in fields(value)}
    return [plain(one) for one in value] if isinstance(value, list | tuple) else value
