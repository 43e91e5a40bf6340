"""The `Producer` interface, and the values that the pipeline passes to a producer."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.reading import PAGE
from forebay.data.stores.protocol import Extents, Store
from forebay.errors import BudgetError, ForebayError
from forebay.loader.containers import batch_bytes
from forebay.loader.forms import BatchForm
from forebay.loader.forms import FixedShape as FixedShape
from forebay.loader.memory import Allocate, Scratch
from forebay.loader.sizing import Needs
from forebay.media.images import BadMediaError
from forebay.transforms._plan import Plan

PIECE_GAP = 2 * PAGE
"""Pieces that are no further apart are read as one. A read is padded by less than this, so a sample
takes no more memory than its whole record would, or than its pieces with this much for each."""

_MOST_UNCHARGED_BYTES = 4 * PAGE


@dataclass(frozen=True, eq=False)
class Records:
    """The bytes that were read for some samples."""

    memory: Bytes
    starts: Array
    stops: Array
    """Offsets in `memory`: N for whole records, or N×K for their pieces."""

    def __getitem__(self, at: int) -> Bytes:
        return self.memory[self.starts[at] : self.stops[at]]

    def each(self) -> list[Bytes]:
        """Every whole record, which is quicker than indexing for each."""
        edges = zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        return [self.memory[start:stop] for start, stop in edges]

    def first_pieces(self) -> "Records":
        if self.starts.ndim == 1:
            return self
        return Records(self.memory, self.starts[:, 0].copy(), self.stops[:, 0])


class Worker:
    """A thread's current stage and sample, for timeouts and timing."""

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self.stage: str | None = None
        self.index = 0
        self.since = 0.0
        self.seconds: dict[str, float] = defaultdict(float)
        """By stage, since the pipeline last collected them."""

    def begin(self, stage: str | None, index: int = 0) -> None:
        now = time.monotonic()
        if self.stage:
            self.seconds[self.stage] += now - self.since
        self.since, self.stage, self.index = now, stage, index


class BadSampleError(Exception):
    """Wraps the `error` of one sample, which `on_error="skip"` may skip."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass(eq=False)
class BatchChunk:
    """Consecutive samples of a batch, which one thread fills."""

    producer: "Producer"
    scratch: Scratch
    allocate: Allocate
    indices: Array
    keys: Array
    prepared: Any
    first: int
    """Where its samples start among those that were prepared together."""
    records: Records | None
    arrays: list[Array]
    """Its part of the batch's arrays, which is its rows if the form is `Stacked`."""
    worker: Worker
    stopped: threading.Event
    charge: Callable[[int, int], None]
    """Reserves more memory for the batch, given the added bytes and the added samples."""
    form: BatchForm | None = None
    in_batch: int = 0
    """Where its samples start among those of the batch."""
    samples: dict[int, Any] = field(default_factory=dict)
    """By row, unless all of a sample goes to `arrays`."""
    _expected: dict[int, int] = field(default_factory=dict, init=False)
    """By row, its bytes outside `arrays`."""
    _uncharged_bytes: int = field(default=0, init=False)
    _charged_rows: int = field(default=0, init=False)
    failures: dict[int, Exception] = field(default_factory=dict)
    """By row: a `BadSampleError`, or an error that cannot be skipped."""
    is_within_sample: bool = False
    """Whether one sample's work goes on through several calls of `for_rows`."""
    send: Callable[[int, Any, bool], None] | None = None
    """If set, it finishes a row from where the user's code starts, in a process or in turn. It
    takes the sample so far, and whether that is the views which the plan's heads have made."""
    wait_for_turn: Callable[[], None] | None = None
    """If set, the dataset is an `ImageFolder` whose transforms must wait for this to return."""

    def __len__(self) -> int:
        return len(self.indices)

    def expect(self, rows: list[int], sizes: list[int]) -> None:
        """Reserve `sizes` more bytes for these rows, before they are allocated."""
        for row, nbytes in zip(rows, sizes, strict=True):
            self._expected[row] = self._expected.get(row, 0) + nbytes
        self._uncharged_bytes += sum(sizes)
        self.charge_kept()

    def keep(self, row: int, sample: Any) -> None:
        """Keep a finished sample. Small ones are charged together, as each charge holds the GIL."""
        nbytes = batch_bytes(sample)
        if (more := nbytes - self._expected.get(row, 0)) > 0:
            self._expected[row] = nbytes
            self._uncharged_bytes += more
            if self._uncharged_bytes > _MOST_UNCHARGED_BYTES:
                self.charge_kept()
        self.samples[row] = sample

    def charge_kept(self) -> None:
        """Reserve the memory of all samples that have been expected or kept."""
        if nbytes := self._uncharged_bytes:
            rows = len(self._expected) - self._charged_rows
            self._uncharged_bytes, self._charged_rows = 0, len(self._expected)
            self.charge(nbytes, rows)

    def transform(self, row: int, sample: Any, is_started: bool, **options: bool) -> None:
        """Run the transforms that remain for a row, and keep the result."""
        self.worker.begin("transform", int(self.indices[row]))
        run = self.producer.plan.finish if is_started else self.producer.plan.apply
        self.keep(row, run(sample, self.keys[row : row + 1], self.scratch.reserve, **options))

    def fail(self, row: int, problem: BadMediaError) -> None:
        self.failures[row] = BadSampleError(self.producer.bad(int(self.indices[row]), problem))

    def for_rows(self, rows: Iterable[int], stage: str, work: Callable[[int], Any]) -> None:
        """Do the work for each row that has not failed. An error makes just that row fail.

        What the work has reserved of the scratch is released after each row.
        """
        for row in rows:
            if self.stopped.is_set():
                return
            if row in self.failures:
                continue
            self.worker.begin(stage, index := int(self.indices[row]))
            try:
                work(row)
            except BadMediaError as problem:
                self.fail(row, problem)
            except BadSampleError as failure:
                self.failures[row] = failure.with_traceback(None)
            except BudgetError:
                raise
            except Exception as error:
                if not isinstance(error, ForebayError):
                    source = self.producer.describe_sample(index)
                    error.add_note(f"Raised while transforming sample {index}, {source}.")
                self.failures[row] = error
            finally:
                if not self.is_within_sample:
                    self.scratch.release()

    def check_records(self, store: Store) -> bool:
        """Whether all records matched their checksums. The store may repair one that did not."""
        records = self.records
        assert records is not None
        self.worker.begin("decode", self.indices[0])
        matches = store.match_checksums(records.memory, records.starts, self.indices)
        damaged = np.flatnonzero(~matches).tolist()
        self.for_rows(damaged, "read", lambda at: store.check(int(self.indices[at]), records[at]))
        return not damaged


class Producer(Protocol):
    """Turns sample indices into the contents of a batch, for one kind of dataset."""

    plan: Plan
    shapes: tuple[FixedShape, ...]
    """The fields that are written straight into the batch, to one array each. A `VaryingProducer`
    gives the largest of each."""
    needs: Needs
    chunk_samples: int
    """The most samples that a thread should take at once."""
    runs_user_code: bool
    draws_from_records: bool
    """Whether `prepare` needs the records, and so takes only samples that have been read."""

    @property
    def store(self) -> Store | None:
        """The store to read ahead from, or `None` if the dataset does its own reading."""

    def describe_sample(self, index: int) -> str:
        """Describe a sample for an error message."""

    def bad(self, index: int, problem: BadMediaError) -> Exception:
        """The error for a sample that cannot be read or used."""

    def extents(self, indices: Array, keys: Array) -> Extents | None:
        """What to read ahead for these samples: N extents, or N×K if each is read in pieces."""

    def prepare(self, indices: Array, keys: Array, records: list[Records]) -> Any:
        """Compute what is cheaper for many samples at once.

        With `draws_from_records`, `records` has theirs in consecutive parts, which are unchecked.
        """

    def fill(self, chunk: BatchChunk) -> None:
        """Load and transform a chunk's samples. Many threads call this at once."""

    def batch(self, arrays: list[Array], samples: list[Any], allocate: Allocate) -> Any:
        """Build a batch from the fixed-shape arrays and the chunks' other values."""

    def speeds(self) -> list[tuple[str, bool, str]]:
        """For `print(loader)`: each field, whether it is on the fast path, and how or why not."""
