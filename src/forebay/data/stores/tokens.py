"""Files of tokens, read in place. A record is one window and the token after it.

Window i of a file starts at its token i × length, so neighbours share one token. The files have no
checksums, and are not mixed on disk as a pack is.
"""

import json
from collections.abc import Iterator

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import leaf
from forebay._system.reading import PAGE, File
from forebay._system.remote import Location, RemoteFile, Url
from forebay._system.sizes import MIB, round_up
from forebay.data.codecs.row import TokenCodec
from forebay.data.format.manifest import digest
from forebay.data.format.token_file import TokenFile
from forebay.data.spec import Spec
from forebay.data.stores.protocol import Extents, Readable
from forebay.data.stores.rows import Rows

# Preloading more would delay the first batch, and unlike the hot set, each rank would hold a copy.
_MOST_HELD_BYTES = 256 * MIB
_SCANNED_BYTES = 4 * MIB


class Tokens(Rows):
    """A store of token windows. The `files` have one dtype, and each has at least one window."""

    is_packed = False

    def __init__(self, path: Location, files: list[TokenFile], length: int) -> None:
        self.path, self._files, self._length, self._dtype = path, files, length, files[0].dtype
        x, y = (TokenCodec.new_field(name, dtype="int64", shape=(length,)) for name in "xy")
        self.spec, self.classes = Spec((x, y)), []
        self.codecs = [TokenCodec(x, self._dtype, 0), TokenCodec(y, self._dtype, 1)]
        self.window_tokens = length
        self._step = length * self._dtype.itemsize
        self.longest_record = self._step + self._dtype.itemsize
        self.file_sizes = np.array([file.nbytes for file in files], np.int64)
        self.nbytes = int(self.file_sizes.sum())
        self._starts = np.array([file.start for file in files], np.int64)
        self._firsts = np.cumsum([0, *((file.tokens - 1) // length for file in files)])
        self._held_at = np.cumsum([0, *(round_up(file.nbytes, PAGE) for file in files)])
        self.index_bytes = self._starts.nbytes + self._firsts.nbytes + self._held_at.nbytes
        content = [(file.tokens, file.fingerprint) for file in files]
        self.identity = digest(json.dumps(["tokens", self._dtype.str, length, content]).encode())

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def is_remote(self) -> bool:
        return any(isinstance(file.path, Url) for file in self._files)

    def describe_sample(self, index: int) -> str:
        number = self.extents(np.array([index])).files.item()
        first = (index - self._firsts.item(number)) * self._length
        return f"Window {index}, from token {first:,} of {self._files[number].path},"

    def extents(self, indices: Array) -> Extents:
        files = np.searchsorted(self._firsts, indices, "right") - 1
        offsets = self._starts[files] + (indices - self._firsts[files]) * self._step
        return Extents(files, offsets, np.full(len(indices), self.longest_record))

    def open_file(self, number: int) -> Readable:
        path, size = self._files[number].path, self._files[number].nbytes
        return RemoteFile(path, size) if isinstance(path, Url) else File(path)

    @property
    def held_bytes(self) -> int:
        return nbytes if (nbytes := int(self._held_at[-1])) <= _MOST_HELD_BYTES else 0

    def read_all(self, memory: Bytes) -> Iterator[tuple[int, Array]]:
        for number, file in enumerate(self._files):
            pages = memory[self._held_at[number] : self._held_at[number + 1]].data
            (first, stop), done = self._firsts[number : number + 2].tolist(), 0
            try:
                opened = self.open_file(number)
                for offset in range(0, file.nbytes, _SCANNED_BYTES):
                    yield min(first + offset // self._step, stop - 1), np.empty(0, np.int64)
                    wanted = min(_SCANNED_BYTES, file.nbytes - offset)
                    # Bypass the page cache, which would hold a second copy.
                    done += opened.read_uncached(offset, wanted, pages[offset:])
                    if done < offset + wanted:
                        break
            except OSError:
                pass  # Each missing window is reported when a batch needs it.
            complete = max(done - file.start - self._dtype.itemsize, 0) // self._step
            yield stop - 1, np.arange(first + complete, stop)

    def held_starts(self, indices: Array) -> Array:
        files, offsets, _ = self.extents(indices)
        return self._held_at[files] + offsets  # type: ignore[no-any-return]

    def fill(
        self, memory: Bytes, starts: Array, indices: Array, out: list[Array], intact: Array
    ) -> None:
        native, size = self._dtype.newbyteorder("="), self._dtype.itemsize
        _widen(memory[: len(memory) // size * size].view(native), starts // size, *out)
        if not self._dtype.isnative:
            for field in out:
                field[:] = field.astype(native).view(self._dtype)


@leaf
def _widen(tokens: Array, starts: Array, x: Array, y: Array) -> None:
    length = x.shape[1]
    for row in range(len(starts)):
        for ahead, out in enumerate((x[row], y[row])):
            window = tokens[starts[row] + ahead :]
            for at in range(length):
                out[at] = window[at]
