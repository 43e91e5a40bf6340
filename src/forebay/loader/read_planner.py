"""Turn the coming positions into reads, as far ahead as the pipeline asks.

The samples of one rank are looked up a *run* at a time. A run is cut into *read groups*, whose
records share a piece of the read-ahead ring. Within a group, records are read in the order of the
disk, and neighbours in one read. Under `shuffle="blocks"` a group is a whole window if the ring
allows, which is what makes those reads large; a smaller ring changes only their size. A video is
read in pieces, one for each frame of its clip.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import kernel
from forebay._system.reading import PAGE
from forebay._system.sizes import KIB, MIB, round_up
from forebay.data.stores.protocol import Extents
from forebay.loader.producers.protocol import PIECE_GAP, Producer, Records
from forebay.loader.sampling.batching import Batching, StepGroups
from forebay.loader.sampling.grouped_batches import GroupedBatches, Placed
from forebay.loader.sampling.order import Order
from forebay.media.images import BadMediaError

# Waking a reader costs more, with the GIL held, than several reads.
_CHUNKS_A_GROUP = 2
_BYTES_A_READ = 8 * MIB
_REMOTE_PIECE_GAP = 64 * KIB


@dataclass(frozen=True, eq=False)
class SampleRun:
    """Consecutive samples of one rank, whose indices are looked up together."""

    epoch: int
    step_groups: StepGroups
    first_batch: int
    """The pipeline's number for the first of `step_groups`. It counts on through the epochs."""
    first_sample: int
    positions: Array
    indices: Array
    """Indices in the store. `reported` has those in the dataset, which may be a subset."""
    reported: Array
    placed: Placed | None
    """If samples are grouped by size, what else the lookup found, for laying out their batches."""


Spans: TypeAlias = Array
"""A row for each read of adjacent records into whole pages of a group's memory: the file, offset
and length, the start and stop of those pages, and the first of its samples, by which to name it.
Here a page is the group's `alignment`."""


@dataclass(eq=False)
class ReadGroup:
    """Samples `start` to `stop` of a run, and their bytes."""

    run: SampleRun
    start: int
    stop: int
    alignment: int = PAGE
    """What each span's place in `memory` is a multiple of."""
    nbytes: int = 0
    reads: list[Spans] = field(default_factory=list)
    starts: Array = field(init=False)
    stops: Array = field(init=False)
    """Where in `memory` each sample's record lies, or each of its pieces, if `nbytes` > 0."""
    memory: Bytes | None = None
    reads_left: int = 0
    samples_left: int = 0
    failures: list[tuple[int, int, BadMediaError]] = field(default_factory=list)
    """The parts of `memory` that could not be read, and why."""

    def records(self, start: int, count: int) -> Records | None:
        rows = slice(start, start + count)
        return (
            None
            if self.memory is None
            else Records(self.memory, self.starts[rows], self.stops[rows])
        )

    def failure(self, at: int) -> BadMediaError | None:
        """Why a sample's record could not be read."""
        for start, stop, problem in self.failures:
            if np.any((start <= self.stops[at]) & (self.starts[at] < stop)):
                return problem
        return None


@dataclass(frozen=True)
class ReadPlanner:
    """Plans the reads for a rank's coming samples."""

    order: Order
    batching: Batching
    producer: Producer
    chunk_samples: int
    group_bytes: int
    """The most bytes in a group, unless it is a single record."""
    steps_together: int
    most_prepared: int
    """How many samples there is memory to prepare at once."""
    gap: int
    """Records with no more than this between them are read as one."""
    windows: int
    """Under `shuffle="blocks"`, how many are planned and read together."""
    is_remote: bool
    spans_a_read: int
    """The most spans of local files that a reader takes at once."""
    alignment: Callable[[], int]
    """Returns the alignment for the next group, which depends on the hot set."""
    crosses_epochs: bool
    """Whether batches of the next epoch may be made before its loop has begun."""

    @property
    def prepared_samples(self) -> int:
        """How many samples are prepared together: whole chunks, and as many as memory allows."""
        return self.chunk_samples * max(self.most_prepared // self.chunk_samples, 1)

    def step_groups(self, epoch: int, position: int) -> StepGroups:
        sampler = self.order.sampler(self.batching, epoch, position)
        return StepGroups(sampler, self.steps_together)

    def groups(self, epoch: int, position: int) -> Iterator[ReadGroup]:
        """Every group from this point on, through all later epochs."""
        first_batch = 0
        while True:
            step_groups = self.step_groups(epoch, position)
            for run in self._runs(epoch, step_groups, first_batch):
                count = len(run.indices)
                extents = self.producer.extents(run.indices, self.keys(run))
                size = count if self.order.blocks else self._group_samples(extents)
                for start in range(0, count, size):
                    yield from self._split_to_fit(run, extents, start, min(start + size, count))
            if not (position or step_groups.steps.samples):
                return  # This rank never gets a sample.
            epoch, position = epoch + 1, 0
            first_batch += len(step_groups)

    def _group_samples(self, extents: Extents | None) -> int:
        """Take fewer chunks if most groups would be laid out only to be split."""
        most = _CHUNKS_A_GROUP * self.chunk_samples
        if extents is None or extents.lengths.ndim > 1:
            return most
        return most if extents.lengths.mean() * most <= self.group_bytes else self.chunk_samples

    def keys(self, run: SampleRun, part: slice = slice(None)) -> Array:
        return self.order.keys(run.epoch, run.positions[part] % self.order.size)

    def _runs(self, epoch: int, step_groups: StepGroups, first_batch: int) -> Iterator[SampleRun]:
        order, steps, sample = self.order, step_groups.steps, 0
        while sample < steps.samples:
            placed = None
            if isinstance(steps, GroupedBatches):
                positions = steps.positions(sample, self._end_of_run(step_groups, sample))
                placed = steps.place(positions)
            elif order.blocks:
                most = self.windows * order.blocks.window * order.repeats
                positions = steps.positions(sample, sample + most)
                positions = order.in_same_windows(epoch, positions, self.windows)
            else:
                positions = steps.positions(sample, sample + self.prepared_samples)
            indices = placed.indices if placed else order.indices(epoch, positions % order.size)
            rows = indices if order.rows is None else order.rows[indices]
            samples = positions, rows, indices, placed
            yield SampleRun(epoch, step_groups, first_batch, sample, *samples)
            sample += len(positions)

    def _end_of_run(self, step_groups: StepGroups, start: int) -> int:
        """End a run between batches if possible, because a batch in two runs is looked up again."""
        if (stop := start + self.prepared_samples) >= step_groups.steps.samples:
            return stop
        between = stop - step_groups.locate(stop)[1]
        return between if between > start else stop

    def _split_to_fit(
        self, run: SampleRun, extents: Extents | None, start: int, stop: int
    ) -> Iterator[ReadGroup]:
        group = ReadGroup(run, start, stop, self.alignment(), samples_left=stop - start)
        if extents is not None:
            selected = Extents(*(column[start:stop] for column in extents))
            most_spans, gap = 1 if self.is_remote else self.spans_a_read, self.gap
            if in_pieces := selected.offsets.ndim > 1:
                gap = max(gap, _REMOTE_PIECE_GAP if self.is_remote else PIECE_GAP)
            _lay_out(group, gap, most_spans, selected)
            if in_pieces and stop - start == 1 and group.nbytes > self.group_bytes:
                _lay_out(group, PIECE_GAP, most_spans, selected)
        if group.nbytes <= self.group_bytes or stop - start == 1:
            yield group
            return
        del group
        middle = (start + stop) // 2
        yield from self._split_to_fit(run, extents, start, middle)
        yield from self._split_to_fit(run, extents, middle, stop)


def _lay_out(group: ReadGroup, gap: int, most_spans: int, extents: Extents) -> None:
    shape = extents.offsets.shape
    files, offsets, lengths = (column.ravel() for column in extents)
    indices = group.run.indices[group.start : group.stop].repeat(len(files) // shape[0])
    starts, stops, spans = _spans(
        np.lexsort((offsets, files)), files, offsets, lengths, indices, group.alignment, gap
    )
    group.starts, group.stops = starts.reshape(shape), stops.reshape(shape)
    group.nbytes = round_up(spans.item(-1, 4), PAGE)  # The next group may need whole pages.
    per_read = max(min(most_spans, len(spans) * _BYTES_A_READ // group.nbytes), 1)
    group.reads = [spans[at : at + per_read] for at in range(0, len(spans), per_read)]
    group.reads_left = len(group.reads)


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
            span[0] = files[at]
            span[1] = offsets[at]
            span[2] = 0
            span[3] = used
            span[5] = indices[at]
            end = 0
            count, shift = count + 1, used - offsets[at] // page * page
        file, end = files[at], max(end, offsets[at] + lengths[at])
        starts[at], stops[at] = offsets[at] + shift, offsets[at] + lengths[at] + shift
        used = max(-(-(end + shift) // page) * page, spans[count - 1, 3] + page)
        spans[count - 1, 2] = end - spans[count - 1, 1]
        spans[count - 1, 4] = used
    return starts, stops, spans[:count]
