"""The models of many lenses, and `lens_models.csv` with the folder of files beside it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from detector.detections import OK
from detector.modelling.result import COLUMNS, TEXT, LensModel, table_of
from detector.statuses import advice
from simlens.runtime.errors import InputError
from simlens.runtime.results import Figure, Result
from simlens.runtime.storage import file_stem
from simlens.runtime.tables import Row, read_table, write_table

if TYPE_CHECKING:
    from astropy.table import Table

TABLE = "lens_models.csv"
KIND, FORMAT_VERSION = "simlens table of lens models", 1


@dataclass(frozen=True)
class _Stored:
    """A lens in a table. Its file is read only when it is asked for, since a survey's would not fit in memory."""

    row: Row
    folder: Path

    @property
    def name(self) -> str:
        return self.row.label("name")

    def cells(self) -> dict[str, Any]:
        cells = {key: self.row.label(key) if key in TEXT else self.row.number(key, None) for key in COLUMNS}
        return {key: cell for key, cell in cells.items() if cell is not None}

    def model(self) -> LensModel:
        path = self.folder / self.row.text("model_file")
        if (model := LensModel.load(path)).name != self.name:
            raise InputError(f"{self.row.where}: {path} holds {model.name}, and not {self.name}.")
        return model


@dataclass(frozen=True, repr=False, eq=False)
class LensModels(Result, Sequence[LensModel]):
    """A `LensModel` for each lens. It can be looped over, and indexed by number or by name."""

    _lenses: Sequence[LensModel | _Stored]

    def __len__(self) -> int:
        return len(self._lenses)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return type(self)(self._lenses[index])
        one = self._lenses[self._numbers[index] if isinstance(index, str) else index]
        return one.model() if isinstance(one, _Stored) else one

    def __contains__(self, lens: object) -> bool:
        return (lens.name if isinstance(lens, LensModel) else lens) in self._numbers

    @property
    def names(self) -> list[str]:
        """Of the lenses, in order."""
        return [one.name for one in self._lenses]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    def __str__(self) -> str:
        tally = Tally()
        for one in self._lenses:
            tally.add(one.cells())
        return str(tally)

    def table(self) -> "Table":
        """The columns of `lens_models.csv`. An unknown number is NaN."""
        return table_of([one.cells() for one in self._lenses])

    def plot(self, lens: int | str | None = None) -> Figure:
        """The figure of one lens: by default, of the first that has a model."""
        if lens is None:
            lens = next((number for number, one in enumerate(self._lenses) if one.cells()["bands"]), 0)
        return self[lens].plot()

    def save(self, path: str | Path) -> None:
        """Write the table as the .csv file `path`, or else into the folder `path`, with each lens's FITS file."""
        table = Path(path) if Path(path).suffix.lower() == ".csv" else Path(path, TABLE)
        write_models(table, (store(table, number, model) for number, model in enumerate(self)))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read `lens_models.csv`, or the folder that holds it. Each lens's FITS file is read when it is needed."""
        table = Path(path, TABLE) if Path(path).is_dir() else Path(path)
        if table.suffix.lower() == ".fits":
            return cls([LensModel.load(table)])
        rows = read_table(table, ["name", "status", "model_file"])
        for row in rows:
            row.check_format(KIND, FORMAT_VERSION)
        return cls([_Stored(row, table.absolute().parent) for row in rows])


def store(table: Path, number: int, model: LensModel) -> dict[str, Any]:
    """Write a lens's FITS file into the folder that has the name of `table`, and give its row of that table."""
    file = f"{table.stem}/{file_stem(number, model.name)}.fits"
    model.save(table.parent / file)
    return model.cells() | {"model_file": file, "format_version": FORMAT_VERSION}


def write_models(table: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Stream the rows that `store` gave."""
    write_table(table, [*COLUMNS, "model_file", "format_version"], rows)


class Tally:
    """How the lenses of a table fared, in constant memory."""

    def __init__(self) -> None:
        self.statuses, self.with_band_left_out = Counter[str](), 0
        self._first_fault = self._first_left_out = ""

    def add(self, cells: Mapping[str, Any]) -> Mapping[str, Any]:
        """Count a lens's row, and give it back."""
        status, _, cause = cells["status"].partition(": ")
        self.statuses[status] += 1
        self._first_fault = self._first_fault or cause
        self.with_band_left_out += bool(cells.get("left_out"))
        self._first_left_out = self._first_left_out or cells.get("left_out", "")
        return cells

    def __str__(self) -> str:
        total, good = self.statuses.total(), self.statuses[OK]
        lines = [f"{good:,} of {total:,} lenses have a model with the status ok."]
        for status, count in self.statuses.most_common():
            if status != OK:
                example = f" The first is: {self._first_fault}" if status == "bad_input" else ""
                lines.append(f"{count:,} {'has' if count == 1 else 'have'} {status}. {advice(status)}{example}".strip())
        if count := self.with_band_left_out:
            lines.append(f"A band was left out of {count:,}. The first is {self._first_left_out}")
        return "\n".join(lines)
