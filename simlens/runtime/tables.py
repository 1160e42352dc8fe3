"""The one place that reads and writes tables: CSV as people save it, ECSV and FITS."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from simlens.runtime.errors import InputError
from simlens.runtime.storage import atomic, check_format

MAX_TABLE_ROWS = 2_000_000
MAX_TABLE_BYTES = 512 * 2**20
_MAX_TITLE_LINES = 100

_BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True)
_BOOLEANS |= dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], False)
_NO_VALUE = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "--"}
_DECIMAL = re.compile(r"[+\-−]?\d*([.,])\d+([eE][+\-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+\-−]?[1-9]\d{0,2}([.,])\d{3}")
# An apostrophe shields text that would be run as a formula, skipped as a comment or stripped as padding.
_FRAGILE_START = re.compile(r"'*[=+\-@#\s]")
_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]')

Default = TypeVar("Default")
_Record = tuple[int, Sequence[str]]


class _Required(Enum):
    VALUE = 0


@lru_cache(maxsize=1024)
def column_key(column: str) -> str:
    """What is left of a column's name without case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-#]", "", column).casefold()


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
    """From 1: the line of a CSV file, or the data row of an ECSV or FITS table."""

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
        """Refuse a row that simlens wrote in another format. Other codes' tables need state none."""
        check_format(self._layout.path, kind, version, kind, int(self.number("format_version", version)))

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


def read_table(path: str | Path, required: Sequence[str]) -> list[Row]:
    """The rows of a CSV, ECSV or FITS table that has the `required` columns."""
    path = Path(path)
    try:
        return _rows(path, *_records(path, required), required)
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


def _records(path: Path, required: Sequence[str]) -> tuple[Iterator[_Record], str]:
    """Numbered lists of cells from the header on, and their separator (a comma for typed formats)."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_TABLE_BYTES // 2**20} MiB for a table. Split it.")
    content = path.read_bytes()
    if content.startswith(b"SIMPLE  =") or path.name.lower().endswith((".fits.gz", ".fit.gz")):
        return _fits_records(path), ","
    _check_length(path, max(content.count(b"\n"), content.count(b"\r")) - 1)
    if b"# %ECSV" in content[:16]:
        return _ecsv_records(path), ","
    with path.open(encoding="utf-8-sig", newline="") as file:
        skipped, separator = _find_header(list(islice(file, _MAX_TITLE_LINES + 1)), required)
    return _csv_records(path, skipped, separator), separator


def _check_length(path: Path, rows: int) -> None:
    if rows > MAX_TABLE_ROWS:
        raise InputError(f"{path} has {rows:,} rows, over the limit of {MAX_TABLE_ROWS:,}. Split it.")


def _csv_records(path: Path, skipped: int, separator: str) -> Iterator[_Record]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        # The added blank line comes back as a record of its own, unless an open quote swallows it.
        lines = chain(islice(file, skipped, None), ["\n"])
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        line = skipped + 1
        for cells in reader:
            start, line = line, skipped + reader.line_num + 1
            first = cells[0] if cells else ""
            is_comment = first.startswith("#") and (not first[1:2].strip("# ") or not any(cells[1:]))
            if start == skipped + 1 or not is_comment:
                yield start, cells
        if cells:
            raise InputError(f"{path}, row {start}: a double quote is opened and never closed.")


def _find_header(lines: Sequence[str], required: Sequence[str]) -> tuple[int, str]:
    """The first line that holds the most required columns, and the separator that splits it best."""
    wanted = set(map(column_key, required))

    def merit(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        index, separator = candidate
        cells = next(csv.reader([lines[index]], delimiter=separator, skipinitialspace=True))
        keys = set(map(column_key, cells)) - {""}
        return len(wanted & keys), bool(keys), -index, len(keys)

    candidates = [(index, separator) for index in range(len(lines)) for separator in ",;\t|"]
    return max(candidates, key=merit, default=(0, ","))


def _ecsv_records(path: Path) -> Iterator[_Record]:
    from astropy.table import Table  # Slow to import, and CSV does without.

    lines = path.read_text(encoding="utf-8-sig").split("\n")
    try:
        return _typed_records(Table.read(lines, format="ascii.ecsv"))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path} as ECSV: {error}") from None


def _fits_records(path: Path) -> Iterator[_Record]:
    from astropy.io import fits
    from astropy.table import Table

    from simlens.runtime.fits_images import open_fits

    with open_fits(path) as extensions:
        tables = [unit for unit in extensions if type(unit) in (fits.BinTableHDU, fits.TableHDU)]
        if len(tables) != 1:
            raise InputError(f"{path} must hold one table, and it holds {len(tables)}.")
        _check_length(path, tables[0].header["NAXIS2"])
        if tables[0].size > MAX_TABLE_BYTES:
            raise InputError(f"{path} unpacks to over {MAX_TABLE_BYTES // 2**20} MiB. Split it.")
        return _typed_records(Table.read(tables[0]))


def _typed_records(table: Any) -> Iterator[_Record]:
    """An astropy table as text, so that one set of getters serves every format."""
    columns = [
        np.where(np.ma.getmaskarray(column), "", np.asarray(column).astype(str)).tolist()
        if column.ndim == 1
        else ["an array"] * len(table)
        for column in table.itercols()
    ]
    return enumerate(chain([table.colnames], zip(*columns, strict=True)))


def _rows(path: Path, records: Iterator[_Record], separator: str, required: Sequence[str]) -> list[Row]:
    typed_header = next(records, (0, []))[1]
    header = tuple(cell.strip() for cell in typed_header)
    keys = [column_key(column) for column in header]
    if missing := [column for column in required if column_key(column) not in keys]:
        raise InputError(
            f"{path} has no column {', '.join(missing)}. Its header reads {', '.join(header)[:200]!r}. "
            f"It needs {', '.join(required)}, separated by commas, semicolons or tabs."
        )
    layout = _Layout(path, header, {key: index for index, key in enumerate(keys) if key})
    for index, key in enumerate(keys):
        if key and layout.positions[key] != index:
            raise InputError(f"{path} has two columns named {header[index]}. Remove or rename one.")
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
