import bisect

from forebay._system.arrays import Array, Bytes


class Pieces:
    """The parts of a record that were read for a clip, sliced as the whole record would be.

    A slice must lie within one piece. The piece at `offsets[n]` of the record is at `starts[n]` of
    `memory`. Pieces that overlap in the record overlap in the same way in memory.
    """

    def __init__(self, memory: Bytes, offsets: Array, starts: Array) -> None:
        order = offsets.argsort()
        self._memory, self._offsets = memory, offsets[order].tolist()
        self._shifts: list[int] = (starts - offsets)[order].tolist()

    def __getitem__(self, part: slice) -> Bytes:
        shift = self._shifts[bisect.bisect_right(self._offsets, part.start) - 1]
        return self._memory[part.start + shift : part.stop + shift]
