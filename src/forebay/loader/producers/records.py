"""Samples of a pack or a folder: draw, decode just what the draw needs, and run its program."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay.data.spec import Path
from forebay.data.stores.protocol import Extents, Store
from forebay.data.stores.sizes import picture_sizes
from forebay.loader.collate import collate
from forebay.loader.forms import ComingBatch, Stacked
from forebay.loader.memory import Allocate
from forebay.loader.producers.clips import ChosenFrames, Clips
from forebay.loader.producers.decoding import ChunkDecoder, passing_bytes
from forebay.loader.producers.layout import USUAL_SIZE, BatchLayout
from forebay.loader.producers.protocol import BatchChunk, Records
from forebay.loader.producers.tiles import TileReads, sides_of
from forebay.loader.sizing import Needs
from forebay.media.crops import FieldFiles
from forebay.media.images import BadMediaError
from forebay.transforms._buckets import BucketSizes, nearest_bucket
from forebay.transforms._draws import DrawnViews
from forebay.transforms._plan import Plan

_TRIAL_DRAWS = 32
# Drawing for any number of samples takes hundreds of numpy's calls, which all hold the GIL.
_MOST_PREPARED = 4096


@dataclass(frozen=True, eq=False)
class _Prepared:
    """The random parameters and the clips that were drawn ahead for some samples."""

    draws: DrawnViews | None
    """`None` if the files must be measured first."""
    clips: ChosenFrames | None
    files: dict[Path, FieldFiles | None]
    """Where each picture's files are in the records, if one kernel can decode many of them."""


def _trial_sizes(largest: Array, buckets: BucketSizes) -> Array:
    """The largest image's size, and sizes of its area with the aspect ratio of each bucket."""
    shapes = np.array([largest, *buckets], np.float64)
    scales = np.sqrt(shapes[0].prod() / np.maximum(shapes.prod(axis=1, keepdims=True), 1))
    sizes = np.maximum(np.rint(shapes * scales), 1).astype(np.int64)
    return np.resize(sizes, (max(_TRIAL_DRAWS, len(sizes)), 2))


class RecordProducer:
    """Produces samples by decoding and transforming the records of a store."""

    def __init__(self, store: Store, plan: Plan) -> None:
        self.store, self.plan = store, plan
        self.describe_sample, self.bad = store.describe_sample, store.bad
        self.runs_user_code = plan.has_functions
        self._layout = layout = BatchLayout(store, plan)
        self.template = layout.template
        """The sample that stands for all, if all of their values lie in the batch's arrays."""
        by_array = zip(*layout.shapes, strict=True)
        self.shapes = tuple(max(shapes, key=lambda shape: shape.nbytes) for shapes in by_array)
        self._clips = clips = Clips(store, plan, layout.videos) if layout.videos else None
        self.chunk_samples = (16 if clips else 32) // min(len(plan.chains), 4)
        if not (clips or self.runs_user_code):  # Python then runs once for a chunk, not a sample.
            self.chunk_samples = 64 // min(len(plan.chains), 2)
        self.draws_from_records = any(head.reads_boxes for head in layout.heads)
        scratch, rare, draws, sides = self._measure_work()
        draws += clips.planning_bytes if clips else 0
        self._tiles = None
        if any(picture.codec.has_tiles for picture in layout.pictures):
            self._tiles = tiles = TileReads(store, layout, clips, sides)
            read, draws = tiles.longest_read, draws + tiles.planning_bytes
        else:
            read = clips.longest_read() if clips else store.longest_record
        # Even an empty record takes a page of the ring.
        sizes = max(read, 1), scratch, draws, *layout.guess()
        self.needs = Needs(*sizes, rare_scratch=rare, most_prepared=_MOST_PREPARED)

    def _measure_work(self) -> tuple[int | None, int, int, list[Array]]:
        """`Needs.scratch`, `Needs.rare_scratch`, `Needs.draws`, and each picture's largest crop.

        Intermediate sizes are random, so they are measured on trial draws for the largest image.
        """
        layout, decoding, largest = self._layout, 0, np.array(USUAL_SIZE)
        if not layout.pictures:
            return 0, 0, Needs.draws, []
        for picture in layout.pictures:
            for part, sizes in layout.all_sizes(picture):
                if (needs := picture.codec.scratch_bytes(part, sizes)).max() > decoding:
                    decoding, largest = int(needs.max()), sizes[needs.argmax()]
        sizes = _trial_sizes(largest, self.plan.buckets)
        boxes = [np.array([[0, 0, *size[::-1]]], np.float32) for size in sizes]
        draws = layout.draw(
            derive(0, np.arange(len(sizes))),
            {picture.path: sizes for picture in layout.pictures},
            {path: boxes for path, _ in layout.points},
        )
        programs = [picture.program(draws) for picture in layout.pictures]
        good = np.delete(np.arange(len(sizes)), list(draws.problems))
        sides = [sides_of(program.boxes[good]).max(axis=0, initial=1) for program in programs]
        decoding = max(
            (
                int(picture.codec.region_bytes(part, whole, np.minimum(whole, crop)).max())
                for picture, crop in zip(layout.pictures, sides, strict=True)
                for part, whole in layout.all_sizes(picture)
            ),
            default=0,
        )
        trials = decoding + np.max([program.work_bytes[good] for program in programs], axis=0)
        drawn = sum(program.calls.nbytes + program.parameters.nbytes for program in programs)
        if layout.has_tail:
            results = (np.maximum(program.results[good], 1).prod(axis=2) for program in programs)
            lengths = (np.maximum(picture.lengths, 1) for picture in layout.pictures)
            trials = passing_bytes(trials, sum(map(np.matmul, results, lengths)))
        usual, most = map(int, np.percentile(trials if len(good) else decoding, [75, 100]))
        rare, drawn = 2 * most - usual, max(4 * drawn // len(sizes), Needs.draws)
        return (most, rare, drawn, sides) if layout.knows_sizes else (None, 0, drawn, sides)

    def form(self, batch: ComingBatch) -> Stacked:
        bucket = 0
        if len(self.plan.buckets) > 1:  # All samples of a batch are of one bucket.
            sizes = picture_sizes(self.store, batch.look_up()[:1])
            bucket = int(nearest_bucket(sizes, self.plan.buckets)[0])
        return Stacked(batch.count, self._layout.shapes[bucket])

    def extents(self, indices: Array, keys: Array) -> Extents:
        files, offsets, _ = records = self.store.extents(indices)
        if (chosen := self._pieces(indices, keys)) is None:
            return records
        _, starts, stops = chosen
        files = np.broadcast_to(files[:, None], starts.shape)
        return Extents(files, offsets[:, None] + starts, stops - starts)

    def _pieces(
        self, indices: Array, keys: Array, draws: DrawnViews | None = None
    ) -> ChosenFrames | None:
        """The pieces to read of these samples' records, unless the records are read whole."""
        if self._tiles:
            return self._tiles.choose(indices, keys, draws)
        return self._clips.choose(indices, keys) if self._clips else None

    def prepare(self, indices: Array, keys: Array, records: list[Records]) -> _Prepared:
        draws = self._draw_ahead(indices, keys, records)
        files = {picture.path: picture.codec.members(indices) for picture in self._layout.pictures}
        return _Prepared(draws, self._pieces(indices, keys, draws), files)

    def _draw_ahead(self, indices: Array, keys: Array, records: list[Records]) -> DrawnViews | None:
        layout = self._layout
        if not (layout.pictures and layout.knows_sizes):
            return None
        points = None
        if self.draws_from_records and records:
            heads = (head for part in records for head in part.first_pieces().each())
            samples = list(zip(indices.tolist(), heads, strict=True))
            try:
                points = {path: [c.value(*s) for s in samples] for path, c in layout.points}
            except BadMediaError:  # Each chunk then draws for itself, and names the sample.
                return None
        draws = layout.draw(keys, layout.sizes(indices), points)
        for picture in layout.pictures:
            picture.program(draws)
        return draws

    def fill(self, chunk: BatchChunk) -> None:
        layout, rows = self._layout, range(len(chunk))
        in_pieces = self._clips or self._tiles
        is_intact = self._check_heads(chunk) if in_pieces else chunk.check_records(self.store)
        if self.draws_from_records and not is_intact:  # Discard draws made from a damaged record.
            chunk.prepared = dataclasses.replace(chunk.prepared, draws=None)
        if not layout.pictures:
            chunk.for_rows(rows, "decode", functools.partial(self._load_whole, chunk))
            return
        decoder = ChunkDecoder(layout, self._clips, chunk)
        if layout.has_tail:
            # What a function gets may be a whole image, so only one sample's is held at a time.
            for row in rows:
                with decoder.reserving(row):
                    decoder.fill(range(row, row + 1))
        else:
            decoder.fill(rows)
        for array, take in layout.columns.values():
            chunk.arrays[array][:] = take(chunk.indices)

    def _check_heads(self, chunk: BatchChunk) -> bool:
        """As `check_records`, for the heads. Frames and tiles have their own checksums."""
        if not self.store.has_heads:
            return True
        assert chunk.records is not None
        heads, matches = chunk.records.first_pieces(), []

        def check(row: int) -> None:
            matches.append(self.store.check_head(int(chunk.indices[row]), heads[row]))

        chunk.for_rows(range(len(chunk)), "read", check)
        return sum(matches) == len(chunk)

    def _load_whole(self, chunk: BatchChunk, row: int) -> None:
        assert chunk.records is not None
        sample = self._layout.whole_sample(int(chunk.indices[row]), chunk.records[row])
        (chunk.send or chunk.transform)(row, sample, False)

    def batch(self, arrays: list[Array], samples: list[Any], allocate: Allocate) -> Any:
        return collate(samples, allocate, arrays, copies=self.runs_user_code)

    def speeds(self) -> list[tuple[str, bool, str]]:
        speeds = {picture.path: picture.codec.speed() for picture in self._layout.pictures}
        fields = self._layout.fields
        if path := self._layout.plain_image:
            speeds[path] = False, "a plain array, so samples are decoded whole; pack an fb.Image"
        return [(field.name, *speeds.get(path, (True, ""))) for path, field, _ in fields]
