"""Frozen dataclasses that check their own values, from Python and from the command line alike."""

from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, TypeVar, dataclass_transform

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from simlens.runtime.errors import InputError

T = TypeVar("T")


def _ordered(limits: tuple[float, float]) -> tuple[float, float]:
    if limits[0] > limits[1]:
        raise ValueError("the lower limit comes first")
    return limits


Range = Annotated[tuple[T, T], AfterValidator(_ordered)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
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
        faults = [
            f"{'.'.join(map(str, fault['loc']))}: ".removeprefix(": ")
            + fault["msg"].removeprefix("Value error, ").replace("Unexpected keyword argument", "no such key")
            for fault in error.errors()
        ]
        raise InputError(origin + "; ".join(faults)) from None
