"""Verdicts on named lenses, and `detections.csv`: written by any detector, and read from ours or another code's."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from detector.detections import OK
from simlens.runtime.errors import InputError
from simlens.runtime.results import Figure, Result
from simlens.runtime.shards import Arrays
from simlens.runtime.tables import Row, read_table, write_table

if TYPE_CHECKING:
    from astropy.table import Table

KIND, FORMAT_VERSION = "simlens detection table", 2
_SHOWN = "name", "band", "score", "detected", "status", "x_pixel", "y_pixel"
_COLUMNS = *_SHOWN, "fingerprint", "identity", "dark_matter", "format_version"
_DECIMALS = {"score": 3, "x_pixel": 1, "y_pixel": 1}
_MASS = "log_subhalo_mass_pseudo_jaffe"
_MEASURED = _MASS, f"{_MASS}_error", "lens_x_pixel", "lens_y_pixel"


@dataclass(frozen=True, slots=True)
class MeasuredHalo:
    """What gravitational imaging adds to a detection, and what the power-law posterior needs."""

    log_mass: float
    """log10 of the pseudo-Jaffe total mass in M☉."""
    log_mass_error: float
    lens_x_pixel: float
    lens_y_pixel: float


@dataclass(frozen=True, slots=True)
class Verdict:
    """What a detector said of one image. The fields are those of `Detections`, with the image's labels."""

    name: str
    status: str
    detected: bool
    fingerprint: str | None = None
    score: float = math.nan
    band: str = ""
    x_pixel: float = math.nan
    y_pixel: float = math.nan
    identity: str | None = None
    halo: MeasuredHalo | None = None
    dark_matter: str | None = None
    """For a mock with a whole population, the label of its model."""


@dataclass(frozen=True, repr=False)
class Verdicts(Result, Sequence[Verdict]):
    """A `Verdict` for each image. It can be indexed and looped over."""

    rows: Sequence[Verdict]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return type(self)(self.rows[index]) if isinstance(index, slice) else self.rows[index]

    @property
    def score(self) -> np.ndarray:
        """Of each image; NaN where it has no verdict."""
        return np.array([one.score for one in self.rows])

    @property
    def detected(self) -> np.ndarray:
        """True for each image in which a subhalo was found."""
        return np.array([one.detected for one in self.rows], bool)

    def __str__(self) -> str:
        judged = sum(one.status == OK for one in self.rows)
        rest = f" The other {len(self) - judged:,} got a status instead." if judged < len(self) else ""
        return f"A subhalo was detected in {self.detected.sum():,} of {judged:,} images with a verdict.{rest}"

    def table(self) -> "Table":
        from astropy.table import Table

        return Table({column: [getattr(one, column) for one in self.rows] for column in _SHOWN})

    def plot(self) -> Figure:
        """The distribution of the scores."""
        figure, score, found = Figure(figsize=(5, 3.5), layout="constrained"), self.score, self.detected
        axes, groups = figure.subplots(), [score[np.isfinite(score) & kind] for kind in (~found, found)]
        axes.hist(groups, 30, stacked=True, label=["Nothing found", "Detected"])
        axes.set(xlabel="Score", ylabel="Images")
        axes.legend()
        return figure

    def save(self, path: str | Path) -> None:
        """Write `detections.csv`."""
        write_verdicts(path, self.rows, measured=any(one.halo for one in self.rows))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a `detections.csv`, an `imaging.csv`, or any table with the columns `name` and `detected`."""
        return cls(read_verdicts(path))


def verdicts_in(shards: Iterable[Arrays], fingerprint: str) -> Iterator[Verdict]:
    """From shards that hold some of the fields of `Verdict` as columns."""
    for shard in shards:
        rounded = shard | {key: shard[key].astype(float).round(decimals) for key, decimals in _DECIMALS.items()}
        columns = {key: values.tolist() for key, values in rounded.items() if key in Verdict.__dataclass_fields__}
        for values in zip(*columns.values(), strict=True):
            yield Verdict(fingerprint=fingerprint, **dict(zip(columns, values, strict=True)))


def write_verdicts(path: str | Path, verdicts: Iterable[Verdict], measured: bool = False) -> None:
    """Stream them to a table. With `measured` it has columns for each one's `halo`."""

    def cells(one: Verdict) -> dict[str, object]:
        row = {column: getattr(one, column, FORMAT_VERSION) for column in _COLUMNS}
        if one.halo is not None:
            row |= dict(zip(_MEASURED, (getattr(one.halo, name) for name in one.halo.__slots__), strict=True))
        return row

    write_table(path, _COLUMNS + _MEASURED * measured, map(cells, verdicts))


def read_verdicts(path: str | Path) -> list[Verdict]:
    """A verdict for each row of a table."""
    verdicts, first = [], dict[tuple[str, str], Row]()
    for row in read_table(path, ["name", "detected"]):
        row.check_format(KIND, FORMAT_VERSION)
        name, band, status = row.text("name"), row.label("band"), row.text("status", OK)
        labels = {column: row.text(column, None) for column in ("fingerprint", "identity", "dark_matter")}
        if status.casefold() != OK:
            verdicts.append(Verdict(name, status, False, band=band, **labels))  # type: ignore[arg-type]
            continue
        if (earlier := first.setdefault((name, band), row)) is not row:
            raise InputError(f"{row.where} repeats {name} of row {earlier.position}, in the same band.")
        numbers = {column: row.number(column, math.nan) for column in _DECIMALS}
        detected = row.boolean("detected")
        halo = _measured(row) if detected else None
        verdicts.append(Verdict(name, OK, detected, band=band, halo=halo, **labels, **numbers))  # type: ignore[arg-type]
    return verdicts


def _measured(row: Row) -> MeasuredHalo | None:
    """In format 1, and in other codes' tables, the one mass is the pseudo-Jaffe one."""
    mass = _MASS if row.label(_MASS) else "log_subhalo_mass"
    numbers = [row.number(column, math.nan) for column in (mass, f"{mass}_error", *_MEASURED[2:])]
    return None if math.isnan(sum(numbers)) else MeasuredHalo(*numbers)
