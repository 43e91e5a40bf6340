"""Decode and transform the pictures of one chunk of records.

Every field with pixels goes the same way, whatever else the sample holds. JPEGs with a crop index
and PNG masks take one call for a whole chunk. Anything else is decoded by its codec, one at a time.
"""

import contextlib
import functools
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
from forebay.media.crops import fill_crops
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
        self._pieces, self._records = chunk.records, chunk.records.first_pieces()
        self._indices = chunk.indices.tolist()
        self._values: list[dict[Path, Any]] = [{} for _ in self._indices]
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
        return {
            path: [values.get(path, none) for values in self._values] for path, _ in layout.points
        }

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
        chunk, targets = self._chunk, np.zeros((len(self._chunk), len(picture.slots)), np.int64)
        good = np.array([row for row in rows if row not in chunk.failures], np.intp)
        results = np.maximum(program.results[self._first + good], 1)  # A mask has one channel.
        for view, slot in enumerate(picture.slots):
            if slot is None:
                targets[good, view] = self._allocate(
                    picture, program, view, good.tolist(), results[:, view]
                )
                continue
            array = chunk.arrays[slot.array]
            nbytes = array[0].nbytes // slot.views
            # No assert, which `python -O` drops: the kernels would write outside the batch.
            if (results[:, view].prod(axis=1) * picture.lengths[view] != nbytes).any():
                raise RuntimeError(
                    f"One of {self._layout.heads[view]} changes the size, the channels or the "
                    "dtype, and its `_result` does not say so."
                )
            first = array.ctypes.data + slot.position * nbytes
            targets[good, view] = first + array.strides[0] * good
        return targets

    def _length(self, picture: PixelField, view: int, row: int) -> int:
        video, indices = cast(TimedCodec, picture.codec), self._chunk.indices[row : row + 1]
        return picture.lengths[view] or int(video.frame_counts(indices)[0])

    def _allocate(
        self, picture: PixelField, program: Program, view: int, rows: list[int], results: Array
    ) -> list[int]:
        """Make results of no fixed shape, all in one block. Returns their addresses."""
        lengths = [self._length(picture, view, row) for row in rows]
        sizes = (results.prod(axis=1) * np.array(lengths, np.int64)).tolist()
        *starts, total = np.cumsum([0, *(round_up(size, ALIGNMENT) for size in sizes)]).tolist()
        if not self._layout.has_tail:
            self._chunk.expect(rows, sizes)
        block = (np.empty if self._layout.has_tail else self._chunk.allocate)((total,), np.uint8)
        for at, (value_bytes, *shape) in enumerate(results.tolist()):
            values = block[starts[at] : starts[at] + sizes[at]].view(program.dtype(value_bytes))
            shaped = self._layout.heads[view].layout(picture.field, lengths[at], shape)
            self._pixels[rows[at]][picture.path][view] = values.reshape(shaped)
        address = block.ctypes.data
        return [address + start for start in starts]

    def _decode(self, picture: PixelField, program: Program, rows: range) -> None:
        chunk, part = self._chunk, slice(rows.start, rows.stop)
        files, is_mask = picture.codec.members(chunk.indices[part]), picture.field.role is Role.MASK
        pending = np.array([row not in chunk.failures for row in rows])
        targets = self._targets(picture, program, rows) if files or not is_mask else pending
        if files:
            chunk.worker.begin("decode", self._indices[rows.start])
            drawn = slice(self._first + rows.start, self._first + rows.stop)
            records = self._records.memory, self._records.starts[part], files
            fill_crops(
                *records, program, drawn, targets[part], chunk.scratch.thread_buffer(), pending
            )
        for view, head in enumerate(self._layout.heads if files and is_mask else ()):
            for row in (row for row in rows if head.mask_dtype and row not in chunk.failures):
                masks = self._pixels[row][picture.path]
                masks[view] = masks[view].astype(head.mask_dtype)
        decode_pixels = self._decode_clips if picture.field.timed else self._decode_one
        decode = self._decode_mask if is_mask else functools.partial(decode_pixels, targets)
        left = (rows.start + np.flatnonzero(pending)).tolist()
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
        for path, field, codec in layout.fields:
            if field.role is Role.PLAIN and path not in layout.columns:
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
