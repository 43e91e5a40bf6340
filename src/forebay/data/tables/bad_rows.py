"""Handle the unusable rows of a table: raise for the first, or skip and list them all."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from forebay._system.arrays import Array
from forebay.data.skip_policy import SkipPolicy, reason
from forebay.data.tables.chunk import Chunk
from forebay.errors import DataError

Value = TypeVar("Value")

# Until the rows have been counted, the error limit assumes a table of this many rows.
_MANY_ROWS = 10_000_000
OR_SKIP = 'To leave such rows out, pack or train with on_error="skip".'


class BadRowsError(DataError):
    """An error with a mask of a chunk's bad rows, and a function that explains each."""

    rows: Array
    explain: Callable[[int], DataError]


def refuse(is_bad: Array, explain: Callable[[int], DataError]) -> None:
    """Raise for the first bad row of a chunk, if it has one."""
    if is_bad.any():
        error = BadRowsError(f"{explain(int(is_bad.argmax()))} {OR_SKIP}")
        error.rows, error.explain = is_bad, explain
        raise error


class Skipped:
    """The rows that one pass over a table has skipped, each with its location and reason."""

    def __init__(self, on_error: str = "raise", max_errors: int | None = None) -> None:
        self._options, self._rows = (on_error, max_errors), 0
        self.is_allowed = self.policy(_MANY_ROWS).skips
        self.found: list[tuple[str, str]] = []

    def policy(self, rows: int) -> SkipPolicy:
        return SkipPolicy(*self._options, rows)

    def restart(self) -> None:
        self.found, self._rows = [], 0

    def add(self, location: str, error: DataError) -> None:
        self.found.append((location, reason(error)))
        self.policy(max(self._rows, _MANY_ROWS)).check(len(self.found), reason(error))

    def finish(self) -> None:
        if self.found:
            self.policy(self._rows + len(self.found)).check(len(self.found), self.found[-1][1])

    def sift(self, chunk: Chunk, process: Callable[[Chunk], Value]) -> tuple[Chunk, Value] | None:
        """Return the rows that `process` accepts and its result, or `None` if all are bad."""
        while len(chunk):
            try:
                result = process(chunk)
            except BadRowsError as error:
                if not self.is_allowed:
                    raise DataError(str(error)) from None
                for row in np.flatnonzero(error.rows).tolist():
                    self.add(chunk.describe_row(row), error.explain(row))
                chunk = chunk.only(~error.rows)
            else:
                self._rows += len(chunk)
                return chunk, result
        return None
