from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from forebay._system.arrays import Array
from forebay.data.tables import cells


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive rows of a table as named columns, with the location of each row."""

    columns: dict[str, Any]
    marks: dict[str, str | None]
    source: str
    places: Array
    """Each row's line in a text file, and otherwise its number."""
    line: Callable[[int], list[str]] | None = None
    """For text files, returns all the cells on a line, including those not in `columns`."""

    def __len__(self) -> int:
        return len(self.places)

    def describe_row(self, row: int) -> str:
        return f"{self.source} {self.places[row]:,}"

    def text(self, name: str, row: int) -> str:
        return str(cells.as_text(self.columns[name][row : row + 1])[0].as_py())

    def cell(self, name: str, row: int) -> str:
        """Describe a cell and its location, for an error message."""
        return f"{self.describe_row(row)}, column {name}: {self.text(name, row)!r:.60}"

    def row(self, row: int) -> list[str]:
        if self.line:
            return self.line(int(self.places[row]))
        return [self.text(name, row) for name in self.columns]

    def numbers(self, name: str) -> Array:
        return cells.as_numbers(self.columns[name], self.marks.get(name))

    def only(self, kept: Array) -> "Chunk":
        if kept.all():
            return self
        columns = {name: column.filter(kept) for name, column in self.columns.items()}
        return replace(self, columns=columns, places=self.places[kept])
