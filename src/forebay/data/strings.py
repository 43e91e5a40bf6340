import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array, Bytes


def encode(name: str) -> bytes:
    """UTF-8, or the original bytes of a file name that was not."""
    return name.encode("utf-8", "surrogateescape")


@dataclass(frozen=True, eq=False)
class Strings:
    """Many file names in two flat arrays, in Arrow's layout, with no Python object for each."""

    offsets: Array
    data: Bytes

    @staticmethod
    def of(texts: Iterable[str]) -> "Strings":
        builder = StringsBuilder()
        for text in texts:
            builder.append(text)
        return builder.finish()

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def raw(self, index: int) -> bytes:
        return self.data[self.offsets[index] : self.offsets[index + 1]].tobytes()

    def __getitem__(self, index: int) -> str:
        return self.raw(index).decode("utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def only(self, indices: Array) -> "Strings":
        return Strings.of(self[index] for index in indices.tolist())

    def where(self, kept: Array) -> "Strings":
        """The strings at which a boolean mask is true."""
        lengths = np.diff(self.offsets)
        offsets = np.concatenate([[0], np.cumsum(lengths[kept])])
        return Strings(offsets, self.data[np.repeat(kept, lengths)])


class StringsBuilder:
    """Builds `Strings` by appending one string at a time."""

    def __init__(self) -> None:
        self._offsets = array.array("q", [0])
        self._data = bytearray()

    def append(self, text: str) -> None:
        self._data += encode(text)
        self._offsets.append(len(self._data))

    def finish(self) -> Strings:
        return Strings(np.frombuffer(self._offsets, np.int64), np.frombuffer(self._data, np.uint8))
