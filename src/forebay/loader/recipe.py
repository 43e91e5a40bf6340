"""What the pipeline needs to know of a kind of data, and what it gives a thread to work with."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.stores.protocol import Extents
from forebay.media.images import BadMediaError
from forebay.transforms._plan import Plans


@dataclass(frozen=True, eq=False)
class Records:
    """The bytes that were read for some samples."""

    memory: Bytes
    starts: Array
    stops: Array

    def __getitem__(self, at: int) -> Bytes:
        return self.memory[self.starts[at] : self.stops[at]]


@dataclass(frozen=True)
class Slot:
    """The shape of one field of a sample, where that is known before any is read."""

    shape: tuple[int, ...]
    dtype: type

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize


class Worker:
    """One thread's scratch memory, and what it is doing, for a timeout to name."""

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self.scratch: Bytes | None = None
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
    """A fault of one sample, which `on_error="skip"` may pass over. `error` is what to raise."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Recipe(Protocol):
    plans: Plans
    slots: tuple[Slot, ...]
    """If there are any, samples are written straight into the batch: to an array for each."""
    chunk_samples: int
    """The most that a thread should take at once."""
    runs_user_code: bool
    bundles: bool
    """Whether samples are so cheap that several steps' batches should be made as one."""

    def place(self, index: int) -> str:
        """The sample, as a message names it."""

    def bad(self, index: int, problem: BadMediaError) -> BadSampleError:
        """The error for a sample that cannot be read or used."""

    def extents(self, indices: Array, keys: Array) -> Extents | None:
        """What to read ahead for these samples, if the data is ours to read."""

    def prepare(self, indices: Array, keys: Array) -> Any:
        """All that can be worked out for many samples at once: a *sheet*."""

    def load(
        self, sheet: Any, at: int, record: Bytes | None, out: list[Array] | None, worker: Worker
    ) -> Any:
        """Sample `at` of a sheet. Runs on many threads."""

    def load_many(
        self, sheet: Any, part: slice, records: Records | None, out: list[Array], worker: Worker
    ) -> Iterable[int]:
        """Fill what rows of `out` one call can, and return the others, which go to `load`."""

    def read(self, indices: Array, keys: Array) -> Bytes | None:
        """The bytes that `extents` names for one sample, read at once."""

    def complete(self, loaded: Any, indices: Array) -> Any:
        """The batch, from the arrays of its slots or else its samples collated."""
