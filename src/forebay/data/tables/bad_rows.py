"""Rows of a table that cannot be used: an error that names the first, or a list of them all."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from forebay._system.arrays import Array
from forebay.data.skip_policy import SkipPolicy, reason
from forebay.data.tables.chunk import Chunk
from forebay.errors import DataError

Value = TypeVar("Value")

# Until the rows have been counted, the limit is that of so many.
_MANY_ROWS = 10_000_000
OR_SKIP = 'To leave such rows out, pack or train with on_error="skip".'


class BadRowsError(DataError):
    rows: Array
    explain: Callable[[int], DataError]


def refuse(is_bad: Array, explain: Callable[[int], DataError]) -> None:
    """Raise for the first bad row of a chunk, if it has one."""
    if is_bad.any():
        error = BadRowsError(f"{explain(int(is_bad.argmax()))} {OR_SKIP}")
        error.rows, error.explain = is_bad, explain
        raise error


class Skipped:
    """What one pass over a table has left out, each with its place and its reason."""

    def __init__(self, on_error: str = "raise", max_errors: int | None = None) -> None:
        self._options, self._rows = (on_error, max_errors), 0
        self.is_allowed = self.policy(_MANY_ROWS).skips
        self.found: list[tuple[str, str]] = []

    def policy(self, rows: int) -> SkipPolicy:
        return SkipPolicy(*self._options, rows)

    def restart(self) -> None:
        self.found, self._rows = [], 0

    def add(self, place: str, error: DataError) -> None:
        self.found.append((place, reason(error)))
        self.policy(max(self._rows, _MANY_ROWS)).check(len(self.found), reason(error))

    def finish(self) -> None:
        if self.found:
            self.policy(self._rows + len(self.found)).check(len(self.found), self.found[-1][1])

    def sift(self, chunk: Chunk, work: Callable[[Chunk], Value]) -> tuple[Chunk, Value] | None:
        """The rows that `work` does not refuse, if there are any, with its result for them."""
        while len(chunk):
            try:
                result = work(chunk)
            except BadRowsError as error:
                if not self.is_allowed:
                    raise DataError(str(error)) from None
                for row in np.flatnonzero(error.rows).tolist():
                    self.add(chunk.place(row), error.explain(row))
                chunk = chunk.only(~error.rows)
            else:
                self._rows += len(chunk)
                return chunk, result
        return None
