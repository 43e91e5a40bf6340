from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.reading import Readable as Readable
from forebay._system.remote import Location, Url
from forebay.data.codecs.record import mismatch as mismatch
from forebay.data.codecs.stored import StoredCodec
from forebay.data.skip_policy import bad_sample
from forebay.data.spec import Spec
from forebay.errors import DataError
from forebay.media.images import BadMediaError


class Extents(NamedTuple):
    """The file number, offset and length of each of some samples."""

    files: Array
    offsets: Array
    lengths: Array


class Store(Protocol):
    """What a dataset and the loader need of the storage under them.

    A sample's bytes are its *record*, which is a part of one of the store's numbered files. The
    defaults suit a store with no labels, keys or checksums.
    """

    path: Location
    spec: Spec
    codecs: Sequence[StoredCodec]
    """One for each field."""
    classes: list[str]
    identity: str
    """Equal for two stores that hold the same samples in the same order."""
    is_packed: bool
    file_sizes: Array
    nbytes: int
    index_bytes: int
    """The memory that the index takes."""
    longest_record: int
    disk_cache_bytes: int = 0
    """How much of a remote store is kept on this machine."""
    is_sparse: bool = False
    """Whether its samples may use only some of the records in its files."""
    has_heads: bool = False
    """Whether records have fields with no time axis, their *head*, before their videos."""
    window_tokens: int = 0
    """If the samples are consecutive windows of one text, the tokens in each window."""

    def __len__(self) -> int: ...

    @property
    def labels(self) -> Array:
        """Each sample's class number, or -1."""
        return np.broadcast_to(np.int64(-1), (len(self),))

    def key(self, index: int) -> str:
        return str(index)

    def describe_sample(self, index: int) -> str:
        """Name the sample and its file, for an error message."""

    def extents(self, indices: Array) -> Extents: ...

    def open_file(self, number: int) -> Readable: ...

    def check(self, index: int, record: Bytes) -> None:
        """Repair a record that the disk cache has damaged. Raise for any other damage."""
        return

    def match_checksums(self, memory: Bytes, starts: Array, indices: Array) -> Array:
        """Whether the records at `starts` match their checksums. It does not hold the GIL."""
        return np.ones(len(indices), bool)

    def head_lengths(self, indices: Array) -> Array:
        return np.zeros(len(indices), np.int64)

    def check_head(self, index: int, head: Bytes) -> bool:
        """Check a record's head as `check` does. Return whether it needed no repair."""
        return not len(head)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, Url)

    @property
    def origin(self) -> str:
        """A phrase that says where the samples are from, to end a sentence with."""
        return f"at {str(self.path)!r}"

    def fetch(self, number: int, offset: int, length: int, file: Readable | None = None) -> Bytes:
        """Read part of a file. Raises `BadMediaError`, as do `check`, `read` and `sample`."""
        data = np.empty(length, np.uint8)
        try:
            if (file or self.open_file(number)).read(offset, data.data) < length:
                raise cut_short()
        except OSError as error:
            raise unreadable(error) from None
        return data

    def read(self, index: int) -> Bytes:
        """Read and check one record."""
        number, offset, length = (column.item() for column in self.extents(np.array([index])))
        self.check(index, record := self.fetch(number, offset, length))
        return record

    def sample(self, index: int, record: Bytes) -> Any:
        """The sample as `data[index]` gives it, sharing no memory with the record."""
        return self.spec.sample([codec.value(index, record) for codec in self.codecs])

    def bad(self, index: int, problem: BadMediaError) -> DataError:
        if problem.of_transform:
            remedy = "Change the transform"
        else:
            remedy = "Run `forebay verify` on the pack" if self.is_packed else "Replace the file"
        return bad_sample(self.describe_sample(index), problem, remedy)


def unreadable(error: OSError) -> BadMediaError:
    return BadMediaError(f"cannot be read: {error.strerror}")


def cut_short() -> BadMediaError:
    return BadMediaError("is cut short: the file has shrunk since it was opened")
