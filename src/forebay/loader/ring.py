"""The read-ahead buffer: a fixed number of bytes, lent out and taken back in order."""

from collections import deque

from forebay._system.arrays import Bytes, allocate


class Ring:
    def __init__(self, nbytes: int) -> None:
        self._memory = allocate(nbytes)
        self._lent: deque[tuple[int, int]] = deque()

    def take(self, nbytes: int) -> Bytes | None:
        """The next `nbytes`, or `None` until older ones have come back."""
        start, room = 0, len(self._memory)
        if self._lent:
            oldest, (newest, start) = self._lent[0][0], self._lent[-1]
            if newest < oldest:
                room = oldest
            elif start + nbytes > room:
                start, room = 0, oldest
        if start + nbytes > room:
            return None
        self._lent.append((start, start + nbytes))
        return self._memory[start : start + nbytes]

    def give_back_oldest(self) -> None:
        self._lent.popleft()
