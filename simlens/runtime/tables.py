"""The one place that reads and writes tables. Every format is read as rows of text, with one set of getters."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from simlens.runtime.errors import InputError
from simlens.runtime.storage import atomic, check_format
from simlens.runtime.table_formats import Record, column_key, records_of

_BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True)
_BOOLEANS |= dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], False)
_NO_VALUE = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "--"}
_DECIMAL = re.compile(r"[+\-−]?\d*([.,])\d+([eE][+\-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+\-−]?[1-9]\d{0,2}([.,])\d{3}")
# An apostrophe shields text that would be run as a formula, skipped as a comment or stripped as padding.
_FRAGILE_START = re.compile(r"'*[=+\-@#\s]")
_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]')

Default = TypeVar("Default")


class _Required(Enum):
    VALUE = 0


@dataclass
class _Layout:
    path: Path
    header: tuple[str, ...]
    positions: dict[str, int]
    decimal_marks: str = "."
    """The marks that are safely read as decimal in a cell such as 1.234 or 1,234."""


@dataclass(slots=True)
class Row:
    """One row. A getter with no `default` raises InputError on an empty cell or an absent column."""

    _layout: _Layout
    _cells: tuple[str, ...]
    position: int
    """From 1: the line of a CSV file, or the data row of a table in another format."""

    @property
    def where(self) -> str:
        return f"{self._layout.path}, row {self.position}"

    @property
    def columns(self) -> tuple[str, ...]:
        """The table's header, as it was typed."""
        return self._layout.header

    def label(self, column: str) -> str:
        """The text of a cell, or "". It never raises, so it can name a row that is faulty."""
        index = self._layout.positions.get(column_key(column), len(self._cells))
        return _unshielded(self._cells[index].strip()) if index < len(self._cells) else ""

    def text(self, column: str, default: Default | _Required = _Required.VALUE) -> str | Default:
        return self._cell(column) or self._default(column, default)

    def number(self, column: str, default: Default | _Required = _Required.VALUE) -> float | Default:
        cell = self._cell(column)
        if cell.casefold() in _NO_VALUE:
            return self._default(column, default)
        grouped = _MAYBE_THOUSANDS.fullmatch(cell)
        if grouped and grouped[1] not in self._layout.decimal_marks:
            decimal, whole = cell.replace(",", "."), cell.replace(grouped[1], "")
            raise self._error(column, f"which could be a decimal or thousands: write {decimal}0 or {whole}")
        try:
            return float(cell.replace(",", ".").replace("−", "-").replace("_", " "))
        except ValueError:
            raise self._error(column, "which is not a number") from None

    def boolean(self, column: str, default: Default | _Required = _Required.VALUE) -> bool | Default:
        cell = self._cell(column).casefold()
        if cell in _NO_VALUE:
            return self._default(column, default)
        if cell not in _BOOLEANS:
            raise self._error(column, "which is neither true nor false")
        return _BOOLEANS[cell]

    def check_format(self, kind: str, version: int) -> None:
        """Refuse a row that simlens wrote in a later format. Other codes' tables need state none."""
        stated = float(self.number("format_version", version))
        if not (stated.is_integer() and stated >= 1):
            raise self._error("format_version", "which is not a version: those are whole numbers from 1")
        check_format(self._layout.path, kind, version, kind, int(stated))

    def _cell(self, column: str) -> str:
        width = len(self.columns)
        if len(self._cells) > width and any(cell.strip() for cell in self._cells[width:]):
            raise InputError(
                f"{self.where}: {len(self._cells)} cells under {width} columns. "
                "Put double quotes round a cell that holds the separator."
            )
        if self._cells[0].startswith("#"):
            raise InputError(
                f"{self.where}: {self._cells[0]!r} could be a comment or a value. "
                "Put a space after the # of a comment, or an apostrophe before the # of a value."
            )
        return self.label(column)

    def _default(self, column: str, default: Default | _Required) -> Default:
        if not isinstance(default, _Required):
            return default
        if column_key(column) not in self._layout.positions:
            raise InputError(f"{self.where}: there is no column {column}.")
        raise self._error(column, "but it needs a value")

    def _error(self, column: str, cause: str) -> InputError:
        cell = self.label(column)
        return InputError(f"{self.where}: {column} is {repr(cell) if cell else 'empty'}, {cause}.")


def read_table(
    path: str | Path, required: Sequence[str], aliases: Mapping[str, Sequence[str]] | None = None
) -> list[Row]:
    """The rows of a table that has the `required` columns, in any format that `table_formats` knows.

    `aliases` gives other names for required columns. The first that is present stands in for an absent column.
    """
    path = Path(path)
    spellings = {
        column: [column_key(name) for name in (column, *(aliases or {}).get(column, ()))] for column in required
    }
    try:
        return _rows(path, *records_of(path, list(spellings.values())), spellings)
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8", ECSV or FITS.') from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except csv.Error as error:
        raise InputError(f"Cannot read {path} as CSV: {error}. Is a double quote left open?") from None


def write_table(path: str | Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Stream `rows` to a CSV file that appears whole or not at all. None, NaN and absent keys are empty."""
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(map(_formatted, columns)) + "\n")
        file.writelines(",".join(_formatted(row.get(column)) for column in columns) + "\n" for row in rows)


def write_columns(path: str | Path, columns: Mapping[str, Any], version: int) -> None:
    """`write_table` for arrays of one size, with a `format_version` column."""
    rows = zip(*(np.ravel(values).tolist() for values in columns.values()), strict=True)
    names = [*columns, "format_version"]
    write_table(path, names, (dict(zip(names, (*row, version), strict=True)) for row in rows))


def _rows(path: Path, records: Iterator[Record], separator: str, spellings: Mapping[str, Sequence[str]]) -> list[Row]:
    typed_header = next(records, (0, []))[1]
    header = tuple(cell.strip() for cell in typed_header)
    keys = [column_key(column) for column in header]
    found = {column: next((key for key in names if key in keys), None) for column, names in spellings.items()}
    if missing := [column for column, key in found.items() if key is None]:
        raise InputError(
            f"{path} has no column {', '.join(missing)}. Its header reads {', '.join(header)[:200]!r}. "
            f"It needs {', '.join(spellings)}."
        )
    layout = _Layout(path, header, {key: index for index, key in enumerate(keys) if key})
    for index, key in enumerate(keys):
        if key and layout.positions[key] != index:
            raise InputError(f"{path} has two columns named {header[index]}. Remove or rename one.")
    layout.positions |= {column_key(column): layout.positions[key] for column, key in found.items() if key}
    rows, has_commas = [], False
    for position, cells in records:
        joined = "".join(cells)
        if joined.strip() and cells != typed_header:
            rows.append(Row(layout, tuple(cells), position))
            has_commas |= "," in joined
    if has_commas and _uses_mark(rows, ",") and not _uses_mark(rows, "."):
        layout.decimal_marks = ".," if separator == "," else ","
    return rows


def _uses_mark(rows: Sequence[Row], mark: str) -> bool:
    """Whether `mark` is, beyond doubt, the decimal mark of some cell."""
    cells = (cell.strip() for row in rows for cell in row._cells if mark in cell)
    return any(_DECIMAL.fullmatch(cell) and not _MAYBE_THOUSANDS.fullmatch(cell) for cell in cells)


def _formatted(value: object) -> str:
    if isinstance(value, (float, np.floating)):
        return "" if math.isnan(value) else str(value)
    if isinstance(value, (bool, np.bool_)):
        return "true" if value else "false"
    if isinstance(value, (int, np.integer)):
        return str(value)
    if value is None:
        return ""
    text = _shielded(str(value))
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _shielded(text: str) -> str:
    text = "'" + text if _FRAGILE_START.match(text) else text
    return text + "'" if text.rstrip("'")[-1:].isspace() else text


def _unshielded(text: str) -> str:
    text = text[:-1] if text.endswith("'") and text.rstrip("'")[-1:].isspace() else text
    return text[1:] if text.startswith("'") and _FRAGILE_START.match(text) else text
