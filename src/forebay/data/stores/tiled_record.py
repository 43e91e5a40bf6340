"""A record with tiles, which may be far too large to read whole."""

from collections.abc import Iterable

import numpy as np

from forebay._system.arrays import Bytes
from forebay.data.stores.protocol import Store, unreadable


class TiledRecord:
    """A record, sliced as if it were whole. What was not read ahead is read from the store.

    Each of `pieces` is a start and a stop in the record, and where those bytes are in `memory`.
    """

    def __init__(
        self, store: Store, index: int, memory: Bytes, pieces: Iterable[tuple[int, int, int]] = ()
    ) -> None:
        self._store, self._index, self._memory, self._pieces = store, index, memory, list(pieces)

    def __getitem__(self, part: slice) -> Bytes:
        for start, stop, place in self._pieces:
            if start <= part.start and part.stop <= stop:
                return self._memory[place + part.start - start : place + part.stop - start]
        number, offset, _ = (row.item() for row in self._store.extents(np.array([self._index])))
        try:
            file = self._store.open_file(number)
        except OSError as error:
            raise unreadable(error) from None
        file.stop_read_ahead()
        data = self._store.fetch(number, offset + part.start, part.stop - part.start, file)
        file.drop(offset + part.start, offset + part.stop)  # The budget has no room to cache it.
        return data
