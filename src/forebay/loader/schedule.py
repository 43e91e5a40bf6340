"""Turn the coming positions into reads, as far ahead as the pipeline asks.

A *stretch* is a run of one rank's slots whose samples are looked up together. It is cut into
*loads*, whose records share a piece of the read-ahead ring. Within a load, records are read in the
order of the disk, and neighbours in one read. Under `shuffle="blocks"` a load is a whole window if
the ring allows, which is what makes those reads large; a smaller ring changes only their size.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import kernel
from forebay._system.reading import PAGE
from forebay._system.sizes import MIB
from forebay.data.stores.protocol import Extents
from forebay.loader.order import Order
from forebay.loader.recipe import Recipe, Records
from forebay.loader.steps import Bundles, Cut, Steps
from forebay.media.images import BadMediaError

# Waking a reader costs more, with the GIL held, than several reads.
_CHUNKS_A_LOAD = 2
_SPANS_A_READ = 64
_BYTES_A_READ = 8 * MIB


@dataclass(frozen=True, eq=False)
class Stretch:
    epoch: int
    bundles: Bundles
    first_batch: int
    """The pipeline's number for the first of `bundles`. It counts on through the epochs."""
    first_slot: int
    positions: Array
    indices: Array
    """In the store. `reported` are those in the data set, which may be a subset."""
    reported: Array


Span: TypeAlias = list[int]
"""One read of adjacent records into whole pages of a load's memory: the file, the offset and the
length, the start and stop of those pages, and the first of its samples, by which to name it."""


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
    failures: list[tuple[int, int, BadMediaError]] = field(default_factory=list)
    """The parts of `memory` that could not be read, and why."""

    def records(self, start: int, count: int) -> Records | None:
        if self.memory is None or self.starts is None or self.stops is None:
            return None
        return Records(
            self.memory, self.starts[start : start + count], self.stops[start : start + count]
        )

    def failure(self, at: int) -> BadMediaError | None:
        """Why a sample's record could not be read."""
        for start, stop, problem in self.failures:
            assert self.starts is not None
            assert self.stops is not None
            if start <= self.stops[at] and self.starts[at] < stop:
                return problem
        return None


@dataclass(frozen=True)
class Schedule:
    order: Order
    cut: Cut
    recipe: Recipe
    chunk_samples: int
    load_bytes: int
    """What a load may hold, unless it is one record."""
    bundle: int
    planned: int
    """How many samples there is memory to plan at once."""
    gap: int
    """Records with no more than this between them are read as one."""
    windows: int
    """Under `shuffle="blocks"`, how many are planned and read together."""
    is_remote: bool

    @property
    def sheet_samples(self) -> int:
        """How many samples are planned together: whole chunks, and enough to repay the calls."""
        return self.chunk_samples * max(self.planned // self.chunk_samples, 1)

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
                size = count if self.order.blocks else _CHUNKS_A_LOAD * self.chunk_samples
                for start in range(0, count, size):
                    yield from self._fitted(stretch, extents, start, min(start + size, count))
            if not (position or steps.slots):
                return  # This rank never gets a sample.
            epoch, position, first_batch = (
                epoch + 1,
                0,
                first_batch + len(Bundles(steps, self.bundle)),
            )

    def keys(self, stretch: Stretch, part: slice = slice(None)) -> Array:
        return self.order.keys(stretch.epoch, stretch.positions[part] % self.order.size)

    def _stretches(self, epoch: int, steps: Steps, first_batch: int) -> Iterator[Stretch]:
        order, slot = self.order, 0
        while slot < steps.slots:
            if order.blocks:
                positions = steps.positions(slot, slot + self.windows * order.blocks.window)
                positions = positions[
                    positions < order.window_end(epoch, int(positions[0]), self.windows)
                ]
            else:
                positions = steps.positions(slot, slot + self.sheet_samples)
            indices = order.indices(epoch, positions % order.size)
            rows = indices if order.rows is None else order.rows[indices]
            yield Stretch(
                epoch, Bundles(steps, self.bundle), first_batch, slot, positions, rows, indices
            )
            slot += len(positions)

    def _fitted(
        self, stretch: Stretch, extents: Extents | None, start: int, stop: int
    ) -> Iterator[Load]:
        load = Load(stretch, start, stop, samples_left=stop - start)
        if extents is not None:
            _lay_out(
                load,
                self.gap,
                1 if self.is_remote else _SPANS_A_READ,
                *(column[start:stop] for column in extents),
            )
        if load.nbytes <= self.load_bytes or stop - start == 1:
            yield load
            return
        del load
        middle = (start + stop) // 2
        yield from self._fitted(stretch, extents, start, middle)
        yield from self._fitted(stretch, extents, middle, stop)


def _lay_out(
    load: Load, gap: int, most_spans: int, files: Array, offsets: Array, lengths: Array
) -> None:
    indices = load.stretch.indices[load.start : load.stop]
    load.starts, load.stops, spans = _spans(
        np.lexsort((offsets, files)), files, offsets, lengths, indices, PAGE, gap
    )
    rows = spans.tolist()
    load.nbytes = rows[-1][4]
    each = max(min(most_spans, len(rows) * _BYTES_A_READ // load.nbytes), 1)
    load.reads = [rows[at : at + each] for at in range(0, len(rows), each)]
    load.reads_left = len(load.reads)


@kernel
def _spans(
    on_disk: Array,
    files: Array,
    offsets: Array,
    lengths: Array,
    indices: Array,
    page: int,
    gap: int,
) -> tuple[Array, Array, Array]:
    """Join adjacent records into spans, and give each span whole pages, as direct reads need."""
    starts, stops = np.empty_like(offsets), np.empty_like(offsets)
    spans = np.empty((len(offsets), 6), np.int64)
    count = used = shift = 0
    file = end = -1
    for at in on_disk:
        if files[at] != file or offsets[at] > end + gap:
            span = spans[count]
            span[0], span[1], span[2], span[3], span[5] = (
                files[at],
                offsets[at],
                0,
                used,
                indices[at],
            )
            end = 0
            count, shift = count + 1, used - offsets[at] // page * page
        file, end = files[at], max(end, offsets[at] + lengths[at])
        starts[at], stops[at] = offsets[at] + shift, offsets[at] + lengths[at] + shift
        used = max(-(-(end + shift) // page) * page, spans[count - 1, 3] + page)
        spans[count - 1, 2] = end - spans[count - 1, 1]
        spans[count - 1, 4] = used
    return starts, stops, spans[:count]
