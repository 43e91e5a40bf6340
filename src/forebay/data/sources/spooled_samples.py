import pickle
from typing import Any

from forebay.data.files.spool import Spool
from forebay.data.sources.options import Options

_KEPT_FOR_ESTIMATES = 48


class Samples:
    """Keeps the samples of a read-once source until they are packed. Each can be taken once."""

    def __init__(self, options: Options) -> None:
        self._spool = None if options.only_listing else Spool(options.scratch)
        self._first: list[Any] = []
        self._count = 0
        # An update builds a sample to compare it with the pack, and again if it has changed.
        self._is_taken_twice = bool(options.finished_fields)

    @property
    def at_hand(self) -> int | None:
        """How many leading samples are kept if no pack will be written, or else `None`."""
        return None if self._spool else len(self._first)

    def append(self, sample: Any) -> None:
        if self._spool:
            self._spool.add(str(self._count), [pickle.dumps(sample, pickle.HIGHEST_PROTOCOL)])
        elif self._count < _KEPT_FOR_ESTIMATES:
            self._first.append(sample)
        self._count += 1

    def take(self, index: int) -> Any:
        if not self._spool:
            return self._first[index]
        return pickle.loads((self._spool.peek if self._is_taken_twice else self._spool.take)(index))
