"""A lens's identity: a short text that maps and verdicts record, so that only those of one lens are ever joined."""

import hashlib
import math
from typing import Literal

from simlens.runtime.errors import InputError


def identity(kind: Literal["mock", "image"], z_lens: float, z_source: float, content: bytes) -> str:
    """`content` is the smooth truth of a mock, or the pixels of a cutout."""
    return f"{kind}:{z_lens:.4f}:{z_source:.4f}:{hashlib.sha256(content).hexdigest()[:16]}"


def content_of(identity: str) -> str:
    """The part that is the same for one image, whatever redshifts it is given."""
    return identity.rpartition(":")[2]


def same_lens(first: str, second: str) -> bool:
    """A mock and a cutout, which may have been exported from it, can be compared by their redshifts alone."""
    try:
        (kind, *redshifts, digest), (other_kind, *others, other_digest) = first.split(":"), second.split(":")
        close = all(math.isclose(float(a), float(b), abs_tol=2e-4) for a, b in zip(redshifts, others, strict=True))
    except ValueError:
        raise InputError(f"{first!r} and {second!r} are not both identities that simlens wrote.") from None
    return close and (kind != other_kind or digest == other_digest)
