"""Turn the coming positions into reads, as far ahead as the pipeline asks.

A *stretch* is a run of one rank's slots whose samples are looked up together. It is cut into
*loads*, whose records share a piece of the read-ahead ring. Within a load, records are read in the
order of the disk, and neighbours in one read. Under `shuffle="blocks"` a load is a whole window if
the ring allows, which is what makes those reads large; a smaller ring changes only their size.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from forebay._system.arrays import Array, Bytes, round_up
from forebay._system.reading import PAGE
from forebay._system.sizes import MIB
from forebay.loader.order import Order
from forebay.loader.recipe import Extents, Recipe
from forebay.loader.steps import Cut, Steps

STRETCH_SLOTS = 256

_SPANS_A_READ = 16
_BYTES_A_READ = 2 * MIB


@dataclass(frozen=True, eq=False)
class Stretch:
    epoch: int
    steps: Steps
    first_batch: int
    """The pipeline's number for the first of `steps`. It counts on through the epochs."""
    first_slot: int
    positions: Array
    indices: Array


class Span(NamedTuple):
    """One read of adjacent records, into whole pages of a load's memory."""

    file: int
    offset: int
    length: int
    start: int
    stop: int
    sample: int
    """The first that it holds, by which to name it."""


@dataclass(eq=False)
class Load:
    """Samples `start` to `stop` of a stretch, and their bytes."""

    stretch: Stretch
    start: int
    stop: int
    nbytes: int = 0
    reads: list[list[Span]] = field(default_factory=list)
    starts: Array | None = None
    stops: Array | None = None
    """Where in `memory` each sample's record lies."""
    memory: Bytes | None = None
    reads_left: int = 0
    samples_left: int = 0
    failures: list[tuple[int, int, Exception]] = field(default_factory=list)
    """The parts of `memory` that could not be read, and why."""


@dataclass(frozen=True)
class Schedule:
    order: Order
    cut: Cut
    recipe: Recipe
    load_samples: int
    load_bytes: int
    """What a load may hold. One record alone may be larger, and a window has any count."""

    def steps(self, position: int = 0) -> Steps:
        return Steps(self.cut, position, self.order.size)

    def loads(self, epoch: int, position: int) -> Iterator[Load]:
        """Every load from this point on, through all later epochs."""
        first_batch = 0
        while True:
            steps = self.steps(position)
            for stretch in self._stretches(epoch, steps, first_batch):
                count = len(stretch.indices)
                extents = self.recipe.extents(stretch.indices, self.keys(stretch))
                size = count if self.order.blocks else self.load_samples
                for start in range(0, count, size):
                    yield from self._fitted(stretch, extents, start, min(start + size, count))
            if not (position or steps.slots):
                return  # This rank never gets a sample.
            epoch, position, first_batch = epoch + 1, 0, first_batch + len(steps)

    def keys(self, stretch: Stretch, part: slice = slice(None)) -> Array:
        return self.order.keys(stretch.epoch, stretch.positions[part] % self.order.size)

    def _stretches(self, epoch: int, steps: Steps, first_batch: int) -> Iterator[Stretch]:
        order, slot = self.order, 0
        while slot < steps.slots:
            if order.blocks:
                positions = steps.positions(slot, slot + order.blocks.window)
                positions = positions[positions < order.window_end(epoch, int(positions[0]))]
            else:
                positions = steps.positions(slot, slot + max(STRETCH_SLOTS, self.load_samples))
            indices = order.indices(epoch, positions % order.size)
            yield Stretch(epoch, steps, first_batch, slot, positions, indices)
            slot += len(positions)

    def _fitted(
        self, stretch: Stretch, extents: Extents | None, start: int, stop: int
    ) -> Iterator[Load]:
        load = Load(stretch, start, stop, samples_left=stop - start)
        if extents is not None:
            _lay_out(load, *(column[start:stop] for column in extents))
        if load.nbytes <= self.load_bytes or stop - start == 1:
            yield load
            return
        del load
        middle = (start + stop) // 2
        yield from self._fitted(stretch, extents, start, middle)
        yield from self._fitted(stretch, extents, middle, stop)


def _lay_out(load: Load, files: Array, offsets: Array, lengths: Array) -> None:
    """Join adjacent records into spans, and give each span whole pages, as direct reads need."""
    on_disk = np.lexsort((offsets, files))
    indices = load.stretch.indices[load.start + on_disk]
    spans: list[list[int]] = []
    places = []
    file_before = end_before = shift = -1
    columns = (
        column.tolist() for column in (files[on_disk], offsets[on_disk], lengths[on_disk], indices)
    )
    for file, offset, length, index in zip(*columns, strict=True):
        if file != file_before or offset != end_before:
            spans.append([file, offset, 0, load.nbytes, 0, index])
            shift = load.nbytes - offset // PAGE * PAGE
        file_before, end_before = file, offset + length
        places.append(offset + shift)
        load.nbytes = max(round_up(end_before + shift, PAGE), spans[-1][3] + PAGE)
        spans[-1][2] += length
        spans[-1][4] = load.nbytes
    load.starts = np.empty(len(places), np.int64)
    load.starts[on_disk] = places
    load.stops = load.starts + lengths
    for span in map(Span._make, spans):
        read = load.reads[-1] if load.reads else None
        if read and len(read) < _SPANS_A_READ and span.stop - read[0].start <= _BYTES_A_READ:
            read.append(span)
        else:
            load.reads.append([span])
    load.reads_left = len(load.reads)
