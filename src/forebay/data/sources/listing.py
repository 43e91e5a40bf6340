"""The protocols that the packer needs a source to implement."""

from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import numpy as np

from forebay._system.arrays import Array
from forebay._system.remote import Location, open_file
from forebay.data.codecs.record import MOST_FILE_BYTES, Record, check_size
from forebay.data.spec import Spec
from forebay.data.strings import Strings
from forebay.media.images import BadMediaError


@dataclass(frozen=True, eq=False)
class Listing:
    """What is known of a source's samples without reading them, in the order of `data[i]`."""

    keys: Strings
    sizes: Array
    stamps: Array
    """For each sample, a number that changes when it does, such as a modification time."""
    labels: Array
    classes: list[str]
    growth: int = 1
    """Roughly how many times larger than its `sizes` a record may be."""
    root: Location | None = None
    """Set only for a pack in place: the folder under which the pack names the source's files."""
    places: Array | None = None
    """For a pack in place whose samples share files, numbers that sort them as they lie there."""
    is_positional: bool = False
    """Whether keys are just row numbers. Stamps are then digests, which alone identify samples."""
    could_stay_in_place: bool = False
    """For a copy, whether it stores the bytes of `sizes` unchanged and `copy=False` would work."""

    @property
    def in_place(self) -> bool:
        return self.root is not None

    def only(self, samples: Array) -> "Listing":
        columns = self.sizes[samples], self.stamps[samples], self.labels[samples]
        root = self.root and self.root.absolute()
        places = None if self.places is None else self.places[samples]
        part = Listing(self.keys.only(samples), *columns, [], self.growth, root, places)
        return replace(part, could_stay_in_place=self.could_stay_in_place)


@runtime_checkable
class RowSource(Protocol):
    """A source whose fields all have a fixed size."""

    kind: str
    spec: Spec
    samples: int
    labels: Array | None
    classes: list[str]
    slice_bytes: int
    """How much of the source to ask for at once."""

    def fingerprint(self) -> str:
        """A digest of all samples."""

    def rows(self, indices: Array) -> list[Array]:
        """For each field, its values for these samples."""


@runtime_checkable
class Source(Protocol):
    """A source whose samples are stored as records of varying size."""

    kind: str
    spec: Spec
    listing: Listing

    def describe_sample(self, index: int) -> str:
        """Describe where the sample is, for error messages."""

    def build(self, index: int, record: Record) -> None:
        """Read the sample into the record, or raise `BadMediaError`. Runs on many threads."""

    def only(self, samples: Array) -> "Source":
        """A source of just these samples, small enough to be sent to another machine."""


@runtime_checkable
class BatchSource(Protocol):
    """A `Source` that builds many records faster than it builds each alone."""

    def build_batch(self, indices: list[int], records: list[Record]) -> list[BadMediaError | None]:
        """Read each sample into its record, and return what is wrong with each, if anything."""


def read_source(path: Location, offset: int = 0, size: int | None = None) -> memoryview:
    """Read a file, or `size` bytes of it. Any failure is raised as `BadMediaError`."""
    try:
        file = open_file(path)
        size = file.size if size is None else size
        check_size(size, MOST_FILE_BYTES)
        data = np.empty(size, np.uint8)
        if file.read(offset, data.data) < size:
            raise BadMediaError("has shrunk since it was listed")
    except OSError as error:
        raise BadMediaError(f"cannot be read: {error.strerror}") from None
    return data.data
