"""From a table's file to numbered rows of text.

astropy reads the formats of astronomy. Delimited text, as people and spreadsheets save it, goes through the `csv`
module instead, which keeps line numbers and lets one faulty row fail alone.
"""

import csv
import re
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from simlens.runtime.errors import InputError

MAX_TABLE_ROWS = 2_000_000
MAX_TABLE_BYTES = 512 * 2**20
_MAX_TITLE_LINES = 1000
_SIGNATURES = {
    "ECSV": re.compile(r"\A# %ECSV"),
    "VOTable": re.compile(r"\A\s*<(?s:.*?)\bVOTABLE\b"),
    "MRT": re.compile(r"^Byte-by-byte Description", re.MULTILINE | re.IGNORECASE),
    # Keywords, then a header between bars, then data that have none.
    "IPAC": re.compile(r"\A(\\.*\n|\n)*(\|.*\| *\n)+ [^|\n]*$", re.MULTILINE),
}
_RULE = re.compile(r"[\s:]*-{3}[-\s:]*")

Record = tuple[int, Sequence[str]]


@lru_cache(maxsize=1024)
def column_key(column: str) -> str:
    """What is left of a column's name without case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-#]", "", column).casefold()


def records_of(path: Path, wanted: Sequence[Sequence[str]]) -> tuple[Iterator[Record], str]:
    """Numbered lists of cells from the header on, and their separator (a comma for the formats of astropy).

    `wanted` holds the possible keys of each column by which the header is known.
    """
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_TABLE_BYTES // 2**20} MiB for a table. Split it.")
    content = path.read_bytes()
    if content.startswith(b"SIMPLE  =") or path.name.lower().endswith((".fits.gz", ".fit.gz")):
        return _fits_records(path), ","
    _check_length(path, max(content.count(b"\n"), content.count(b"\r")) - 1)
    with path.open(encoding="utf-8-sig") as file:
        top = list(islice(file, _MAX_TITLE_LINES + 1))
    if name := next((name for name, signature in _SIGNATURES.items() if signature.search("".join(top))), None):
        return _astropy_records(path, name), ","
    skipped, separator = _find_header(top, wanted)
    if separator == " ":
        return _astropy_records(path, "columns separated by spaces", skipped), ","
    return _without_rule(_csv_records(path, skipped, separator)), separator


def _check_length(path: Path, rows: int) -> None:
    if rows > MAX_TABLE_ROWS:
        raise InputError(f"{path} has {rows:,} rows, over the limit of {MAX_TABLE_ROWS:,}. Split it.")


def _find_header(lines: Sequence[str], wanted: Sequence[Sequence[str]]) -> tuple[int, str]:
    """The first line that holds the most wanted columns, and the separator that splits it best."""

    def merit(candidate: tuple[int, str]) -> tuple[int, bool, bool, int, int]:
        index, separator = candidate
        line, spaces = lines[index], separator == " "
        cells = line.split() if spaces else next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        keys = set(map(column_key, cells)) - {""}
        found = sum(not keys.isdisjoint(spellings) for spellings in wanted)
        # Any title is words between spaces, so spaces count only where they give the whole header.
        return found if found == len(wanted) or not spaces else -1, not spaces, bool(keys), -index, len(keys)

    candidates = [(index, separator) for index in range(len(lines)) for separator in ",;\t| "]
    return max(candidates, key=merit, default=(0, ","))


def _csv_records(path: Path, skipped: int, separator: str) -> Iterator[Record]:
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


def _without_rule(records: Iterator[Record]) -> Iterator[Record]:
    """Drop a line of dashes under the header, and the line of units that VizieR puts above it."""
    top = list(islice(records, 3))
    for index, (_, cells) in enumerate(top[1:], start=1):
        if _RULE.fullmatch("".join(cells)):
            return chain(top[:1], top[index + 1 :], records)
        if any(re.match(r"\s*[+-]?[\d.,]+\s*$", cell) for cell in cells):  # A number: these are data, not units.
            break
    return chain(top, records)


def _astropy_records(path: Path, name: str, skipped: int = 0) -> Iterator[Record]:
    from astropy.io import ascii  # Slow to import, and CSV does without.
    from astropy.table import Table
    from astropy.units import UnitsWarning

    lines = path.read_text(encoding="utf-8-sig").split("\n")[skipped:]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UnitsWarning)  # No unit is used.
            if name == "VOTable":
                return _as_text(Table.read(path, format="votable", use_names_over_ids=True))
            if name in _SIGNATURES:
                return _as_text(ascii.read(lines, format=name.lower(), guess=False))
            lines[0] = lines[0].replace("#", " ", 1) if lines[0].lstrip().startswith("#") else lines[0]
            ruled = any(map(_RULE.fullmatch, lines[1:2]))
            layout = {"format": "fixed_width_two_line"} if ruled else {"format": "basic", "delimiter": r"\s"}
            return _as_text(ascii.read(lines, guess=False, fast_reader=False, converters={"*": str}, **layout))
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise InputError(f"Cannot read {path} as {name}: {' '.join(str(error).split())[:300]}") from None


def _fits_records(path: Path) -> Iterator[Record]:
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
        return _as_text(Table.read(tables[0]))


def _as_text(table: Any) -> Iterator[Record]:
    columns = [
        np.where(np.ma.getmaskarray(column), "", np.asarray(column).astype(str)).tolist()
        if column.ndim == 1
        else ["an array"] * len(table)
        for column in table.itercols()
    ]
    return enumerate(chain([table.colnames], zip(*columns, strict=True)))
