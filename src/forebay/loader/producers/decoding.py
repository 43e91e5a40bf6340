"""Decode and transform the pictures of one chunk of records.

Every field with pixels goes the same way, whatever else the sample holds. JPEGs with a crop index
and PNG masks take one call for a whole chunk. Anything else is decoded by its codec, one at a time.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.sizes import round_up
from forebay.data.codecs.pieces import Pieces
from forebay.data.codecs.protocol import TimedCodec
from forebay.data.spec import Path, Role
from forebay.data.stores.protocol import Store
from forebay.data.stores.tiled_record import TiledRecord
from forebay.loader.containers import batch_bytes
from forebay.loader.producers.clips import Clips
from forebay.loader.producers.layout import BatchLayout, PixelField
from forebay.loader.producers.protocol import BatchChunk
from forebay.loader.producers.tiles import sides_of
from forebay.media.crops import FieldFiles, fill_crops
from forebay.media.program import ALIGNMENT, Program
from forebay.transforms._draws import DrawnViews

_COPIES = 4
_ALL_VIEWS = slice(None)


def passing_bytes(decoding: Any, passed: Any) -> Any:
    """Pixels passed to a user function exist four times: ours, its input, and two on return."""
    return passed + np.maximum(decoding, _COPIES * passed)


class ChunkDecoder:
    """One thread's work on one chunk. Its sample `row` is `first + row` of the draws."""

    def __init__(self, layout: BatchLayout, clips: Clips | None, chunk: BatchChunk) -> None:
        assert chunk.records is not None
        self._layout, self._clips, self._chunk = layout, clips, chunk
        self._pieces, self._heads = chunk.records, chunk.records.first_pieces()
        self._indices = chunk.indices.tolist()
        self._values: dict[int, dict[Path, Any]] = defaultdict(dict)
        self._pixels: dict[int, dict[Path, list[Any]]] = {}
        self._decoding_bytes: dict[Path, list[int]] = {}
        points, ahead = self._read_points_and_sizes(), chunk.prepared.draws
        for path, rows in points.items():
            layout.check_boxes(path, rows, chunk.indices)
        self._draws: DrawnViews = ahead or layout.draw(chunk.keys, self._sizes, points)
        self._first = chunk.first if ahead else 0
        self._moved = self._draws.moved_points(points, self._first)
        if self._draws.problems or clips:
            chunk.for_rows(range(len(chunk)), "transform", self._check)

    @functools.cached_property
    def _records(self) -> list[Bytes]:
        return self._heads.each()

    @functools.cached_property
    def _sizes(self) -> dict[Path, Array]:
        return self._layout.sizes(self._chunk.indices)

    def _read_points_and_sizes(self) -> dict[Path, list[Array]]:
        layout, chunk = self._layout, self._chunk
        if layout.knows_sizes and not layout.points:
            return {}

        def read(row: int) -> None:
            for path, codec in layout.points:
                self._values[row][path] = codec.value(self._indices[row], self._records[row])
            for picture in () if layout.knows_sizes else layout.pictures:
                size = picture.codec.size(self._indices[row], self._records[row])
                self._sizes[picture.path][row] = size

        chunk.for_rows(range(len(chunk)), "decode", read)
        none = np.empty(0, np.float32)
        by_row = [self._values[row] for row in range(len(chunk))]
        return {path: [values.get(path, none) for values in by_row] for path, _ in layout.points}

    def _check(self, row: int) -> None:
        if self._clips:
            self._clips.check(self._indices[row])
        self._draws.check(self._first + row)

    @contextlib.contextmanager
    def reserving(self, row: int) -> Iterator[None]:
        """Reserve for one sample from its decoding to the end of its functions."""
        chunk, at, decoding, passed = self._chunk, self._first + row, 0, 0
        for picture in self._layout.pictures if row not in chunk.failures else ():
            program = picture.program(self._draws)
            decoding = max(
                decoding, int(program.work_bytes[at]) + self._codec_bytes(picture, program, row)
            )
            lengths = [self._length(picture, view, row) for view in range(len(picture.slots))]
            passed += int(np.maximum(program.results[at], 1).prod(axis=1) @ lengths)
        chunk.scratch.reserve(int(passing_bytes(decoding, passed)))
        chunk.is_within_sample = True
        try:
            yield
        finally:
            chunk.is_within_sample, self._pixels = False, {}
            chunk.scratch.release()

    def fill(self, rows: range) -> None:
        layout, chunk = self._layout, self._chunk
        if chunk.stopped.is_set():  # Not all rows may have been checked.
            return
        if layout.template is None:
            self._pixels = {row: layout.stand_ins() for row in rows}
        for picture in layout.pictures:
            self._decode(picture, picture.program(self._draws), rows)
        chunk.for_rows(self._pixels, "transform", self._finish)

    def _targets(self, picture: PixelField, program: Program, rows: range) -> Array:
        """For each row of the chunk and each view, the address of its result."""
        chunk, results = self._chunk, program.results[self._first : self._first + len(self._chunk)]
        results = np.maximum(results, 1)  # A mask has one channel.
        rooms = [self._room(picture, view) for view in range(len(picture.slots))]
        firsts, strides, frame_bytes = np.array(rooms).T
        targets: Array = firsts + strides * np.arange(len(chunk))[:, None]
        misfits = (results.prod(axis=2) != frame_bytes) & (frame_bytes != 0)
        for row, view in zip(*misfits.nonzero(), strict=True):
            # No assert, which `python -O` drops: the kernels would write outside the batch.
            if row not in chunk.failures:
                raise RuntimeError(
                    f"One of {self._layout.heads[view]} changes the size, the channels or the "
                    "dtype, and its `_result` does not say so."
                )
        for view, slot in enumerate(picture.slots):
            if slot is None:
                good = [row for row in rows if row not in chunk.failures]
                targets[good, view] = self._allocate(picture, program, view, good, results[:, view])
        return targets

    def _room(self, picture: PixelField, view: int) -> tuple[int, int, int]:
        """A view's address in the chunk's first row, the rows' stride, and the bytes of a frame.

        They are zeros if the view has no slot in the batch's arrays.
        """
        if (slot := picture.slots[view]) is None:
            return 0, 0, 0
        array = self._chunk.arrays[slot.array]
        nbytes = array.nbytes // len(array) // slot.views
        first = array.ctypes.data + slot.position * nbytes
        return first, array.strides[0], nbytes // picture.lengths[view]

    def _length(self, picture: PixelField, view: int, row: int) -> int:
        if length := picture.lengths[view]:
            return length
        video = cast(TimedCodec, picture.codec)
        return int(video.frame_counts(self._chunk.indices[row : row + 1])[0])

    def _allocate(
        self, picture: PixelField, program: Program, view: int, rows: list[int], results: Array
    ) -> list[int]:
        """Make results of no fixed shape, all in one block. Returns their addresses."""
        layout, by_row = self._layout, results.tolist()
        head, sizes, places, total = layout.heads[view], [], [], 0
        dtypes = {nbytes: program.dtype(nbytes) for nbytes in {by_row[row][0] for row in rows}}
        for row in rows:
            length, (value_bytes, *frame) = self._length(picture, view, row), by_row[row]
            places.append((head.layout(picture.field, length, frame), dtypes[value_bytes], total))
            sizes.append(size := length * value_bytes * math.prod(frame))
            total += round_up(size, ALIGNMENT)
        if not layout.has_tail:
            self._chunk.expect(rows, sizes)
        block = (np.empty if layout.has_tail else self._chunk.allocate)((total,), np.uint8)
        for row, (shape, dtype, start) in zip(rows, places, strict=True):
            self._pixels[row][picture.path][view] = np.ndarray(shape, dtype, block, start)
        address = block.ctypes.data
        return [address + start for _, _, start in places]

    def _decode(self, picture: PixelField, program: Program, rows: range) -> None:
        chunk, part = self._chunk, slice(rows.start, rows.stop)
        files, is_mask = chunk.prepared.files[picture.path], picture.field.role is Role.MASK
        pending = np.ones(len(rows), bool)
        for row in chunk.failures.keys() & rows if chunk.failures else ():
            pending[row - rows.start] = False
        targets = self._targets(picture, program, rows) if files or not is_mask else pending
        if files:
            chunk.worker.begin("decode", self._indices[rows.start])
            drawn = slice(self._first + rows.start, self._first + rows.stop)
            files = FieldFiles(files.decoder, files.places[chunk.first :][part])
            records = self._heads.memory, self._heads.starts[part], files
            fill_crops(
                *records, program, drawn, targets[part], chunk.scratch.thread_buffer(), pending
            )
        for view, head in enumerate(self._layout.heads if files and is_mask else ()):
            for row in (row for row in rows if head.mask_dtype and row not in chunk.failures):
                masks = self._pixels[row][picture.path]
                masks[view] = masks[view].astype(head.mask_dtype)
        if left := [rows.start + at for at in pending.nonzero()[0].tolist()]:
            decode_pixels = self._decode_clips if picture.field.timed else self._decode_one
            decode = self._decode_mask if is_mask else functools.partial(decode_pixels, targets)
            chunk.for_rows(left, "decode", functools.partial(decode, picture, program))

    def _codec_bytes(self, picture: PixelField, program: Program, row: int) -> int:
        if (path := picture.path) not in self._decoding_bytes:
            sides = sides_of(program.boxes[self._first :][: len(self._chunk)])
            needs = picture.codec.region_bytes(self._chunk.indices, self._sizes[path], sides)
            self._decoding_bytes[path] = needs.tolist()
        return self._decoding_bytes[path][row]

    def _sample(self, picture: PixelField, row: int) -> tuple[int, Bytes]:
        """A row's index, and the record that its picture is decoded from."""
        chunk, index = self._chunk, self._indices[row]
        if not picture.codec.is_tiled(index):
            return index, self._records[row]
        chosen, at = chunk.prepared.clips, chunk.first + row
        pieces = chosen.starts[at], chosen.stops[at], self._pieces.starts[row]
        store, read = cast(Store, chunk.producer.store), np.column_stack(pieces).tolist()
        return index, cast(Bytes, TiledRecord(store, index, self._pieces.memory, read))

    def _scratch(self, picture: PixelField, program: Program, row: int) -> tuple[Bytes, Bytes]:
        """Return scratch memory for the program, and for the codec."""
        work_bytes = int(program.work_bytes[self._first + row])
        scratch = self._chunk.scratch.take(work_bytes + self._codec_bytes(picture, program, row))
        return scratch[:work_bytes], scratch[work_bytes:]

    def _decode_one(self, targets: Array, picture: PixelField, program: Program, row: int) -> None:
        at, sample = self._first + row, self._sample(picture, row)
        work, rest = self._scratch(picture, program, row)
        regions = picture.codec.regions(*sample, program.box(at, _ALL_VIEWS), rest)
        program.run(at, _ALL_VIEWS, regions, targets[row], work)

    def _decode_clips(
        self, targets: Array, picture: PixelField, program: Program, row: int
    ) -> None:
        video, at = cast(TimedCodec, picture.codec), self._first + row
        chosen, prepared_row = self._chunk.prepared.clips, self._chunk.first + row
        pieces = Pieces(self._pieces.memory, chosen.starts[prepared_row], self._pieces.starts[row])
        sample = self._indices[row], pieces
        for views in self._layout.views_by_clip:
            view = views.start
            frames = None if chosen.frames[view] is None else chosen.frames[view][prepared_row]
            if views.stop == view + 1 and (crop := program.plain_crop(at, view)):
                length = self._length(picture, view, row)
                out = program.target(at, view, int(targets[row, view]), length)
                if video.crop_into(*sample, crop, out, frames):
                    continue
            work, rest = self._scratch(picture, program, row)
            regions = video.clip(*sample, program.box(at, views), rest, frames)
            program.run(at, views, regions, targets[row, views], work)
            del work, rest, regions

    def _decode_mask(self, picture: PixelField, program: Program, row: int) -> None:
        """Decode a mask whose dtype and channels are not known in advance."""
        at, sample = self._first + row, self._sample(picture, row)
        scratch, need = self._chunk.scratch, self._codec_bytes(picture, program, row)
        (region,) = picture.codec.regions(*sample, program.box(at, _ALL_VIEWS), scratch.take(need))
        self._pixels[row][picture.path] = masks = self._draws.transform(
            picture.path, at, *region, reserve=lambda nbytes: scratch.reserve(need + nbytes)
        )
        if not self._layout.has_tail:
            self._chunk.expect([row], [batch_bytes(masks)])

    def _finish(self, row: int) -> None:
        layout, values = self._layout, self._values[row]
        for path, codec in layout.plain_values:
            values[path] = codec.value(self._indices[row], self._records[row])
        pixels = self._pixels[row] | layout.move_unmarked(values, self._draws, self._first + row)
        points = {path: rows[row] for path, rows in self._moved[0].items()}
        if (sample := layout.quick_sample(values, pixels, points)) is None:
            views = layout.views(values, pixels)
            for head, view, moved in zip(layout.heads, views, self._moved, strict=True):
                head.set_points(view, moved, row)
            if self._chunk.send:
                self._chunk.send(row, views, True)
                return
            key = self._chunk.keys[row : row + 1]
            sample = layout.plan.finish(views, key, self._chunk.scratch.reserve)
        self._chunk.keep(row, sample)
