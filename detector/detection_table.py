"""`detections.csv`: written by any detector, and read back from ours or from another code's."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from detector.detections import OK, Detector
from simlens.runtime.errors import InputError
from simlens.runtime.shards import Arrays
from simlens.runtime.tables import Row, read_table, write_table

KIND, FORMAT_VERSION = "simlens detection table", 1
_COLUMNS = (
    "name",
    "band",
    "score",
    "detected",
    "status",
    "x_pixel",
    "y_pixel",
    "fingerprint",
    "format_version",
)
_DECIMALS = {"score": 3, "x_pixel": 1, "y_pixel": 1}


@dataclass(frozen=True)
class Verdict:
    """One lens's first row."""

    name: str
    status: str
    detected: bool
    fingerprint: str | None = None
    score: float = math.nan
    row: Row | None = None
    """For any further columns."""


def write_detections(path: Path, shards: Iterable[Arrays], detector: Detector) -> None:
    """Stream shards that hold the fields of `Detections`, `name` and perhaps `band`."""

    def rows() -> Iterator[dict[str, object]]:
        constants = {"fingerprint": detector.fingerprint, "format_version": FORMAT_VERSION}
        for shard in shards:
            shard = shard | {key: shard[key].astype(float).round(decimals) for key, decimals in _DECIMALS.items()}
            for values in zip(*(column.tolist() for column in shard.values()), strict=True):
                yield dict(zip(shard, values, strict=True)) | constants

    write_table(path, _COLUMNS, rows())


def read_verdicts(path: str | Path) -> list[Verdict]:
    """A verdict for each lens. One with several bands speaks through its first row."""
    first: dict[str, Row] = {}
    for row in read_table(path, ["name", "detected"]):
        row.check_format(KIND, FORMAT_VERSION)
        earlier = first.setdefault(row.text("name"), row)
        if row is not earlier and row.label("band") == earlier.label("band") and row.text("status", OK) == OK:
            raise InputError(f"{row.where} repeats {row.text('name')} of row {earlier.position}, in the same band.")
    verdicts = []
    for name, row in first.items():
        status = row.text("status", OK)
        status = OK if status.casefold() == OK else status
        detected, score = (
            (row.boolean("detected"), row.number("score", math.nan)) if status == OK else (False, math.nan)
        )
        verdicts.append(Verdict(name, status, detected, row.text("fingerprint", None), score, row))
    return verdicts
