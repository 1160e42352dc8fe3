"""What the result of every stage can do: show itself, plot, save and load."""

import html
import io
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Self

from matplotlib import figure

if TYPE_CHECKING:
    from astropy.table import Table


class Figure(figure.Figure):
    """A matplotlib figure that a notebook shows, whether or not pyplot has been set up."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=90)
        return picture.getvalue()


class Result(ABC):
    """The result of a stage. It prints as a sentence, and a notebook shows its table below that."""

    @abstractmethod
    def __str__(self) -> str:
        """What was found, in a sentence or two."""

    @abstractmethod
    def table(self) -> "Table":
        """The main numbers, as an astropy table."""

    @abstractmethod
    def plot(self) -> Figure:
        """The main figure."""

    @abstractmethod
    def save(self, path: str | Path) -> None:
        """Write the file that `load` reads."""

    @classmethod
    @abstractmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file that `save` or a command wrote."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self}>"

    def _repr_html_(self) -> str:
        table = self.table()
        for column in table.itercols():
            if column.dtype.kind == "f":
                column.info.format = ".4g"
        lines = table.pformat(max_lines=20, max_width=-1, html=True, show_dtype=False)
        return "\n".join([f"<p>{html.escape(str(self))}</p>", *lines])
