"""Objects of the user's own that stand in for built-in parts, such as a halo profile or a detector."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import PlainValidator

from simlens.runtime.errors import InputError


@dataclass(frozen=True)
class UserPart:
    """A user's object, to which calls and attributes are passed on. Two parts are equal if they compute the same.

    A file records only the name and the fingerprint, so that opening one never runs code that it names.
    """

    name: str = field(compare=False)
    fingerprint: str
    part: Any = field(default=None, compare=False, repr=False)
    """None where the part was read from a file."""

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(self._present, attribute)

    def __call__(self, *arguments: Any) -> Any:
        return self._present(*arguments)

    def __str__(self) -> str:
        return f"{self.name} {self.fingerprint}"

    @property
    def _present(self) -> Any:
        if self.part is None:
            raise InputError(f"This file was made with your own {self.name}: give it again, under the same key.")
        return self.part


def user_part(names: Sequence[str], needs: str, fingerprint: Callable[[Any], str]) -> PlainValidator:
    """Checks a setting that is one of the built-in `names`, or an object. `needs` says what such an object must be."""

    def checked(value: Any) -> Any:
        if isinstance(value, UserPart) or (isinstance(value, str) and value in names):
            return value
        if isinstance(value, Mapping) and value.keys() == {"name", "fingerprint"}:
            return UserPart(**value)
        expected = f"give one of {', '.join(names)}, or {needs}"
        if isinstance(value, str | Mapping | type | None):
            raise ValueError(expected)
        try:
            return UserPart(getattr(value, "__name__", type(value).__name__), fingerprint(value), value)
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{expected} ({error})") from error

    return PlainValidator(checked)


def fingerprint_of(values: ArrayLike) -> str:
    """A hash of what a part computes, to five digits, so that a change to its code or parameters shows."""
    values = np.ravel(values)
    if not (np.isfinite(values) & (values >= 0)).all() or not values.any():
        raise ValueError("its values must be finite and positive")
    return hashlib.sha256(" ".join(f"{value:.4e}" for value in values).encode()).hexdigest()[:8]
