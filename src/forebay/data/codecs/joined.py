import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.attached import AttachedCodec
from forebay.data.codecs.pieces import Pieces
from forebay.data.codecs.protocol import CropBox, PixelCodec, Region, TimedCodec
from forebay.data.codecs.stored import StoredCodec
from forebay.data.spec import Field
from forebay.media.crops import FieldFiles
from forebay.media.program import PlainCrop

_LONG_SLICE = 4096


class Numbering:
    """Maps a sample's index in a concatenation to its part and its index in that part's store.

    A part has `rows` if it is a subset of its store.
    """

    def __init__(self, sizes: Sequence[int], rows: Sequence[Array | None]) -> None:
        self.starts, self._rows = [0, *itertools.accumulate(sizes)], rows
        self._stops = np.array(self.starts[1:], np.int64)

    def one(self, index: int) -> tuple[int, int]:
        part = bisect.bisect_right(self.starts, index) - 1
        at, rows = int(index) - self.starts[part], self._rows[part]
        return part, at if rows is None else rows.item(at)

    def many(self, indices: Array) -> Iterator[tuple[int, Array, Array]]:
        """Yield each part that is needed, its samples' slots in `indices`, and their local
        indices."""
        for part, slots in self._slots_by_part(indices):
            local, rows = indices[slots] - self.starts[part], self._rows[part]
            yield part, slots, local if rows is None else rows[local]

    def _slots_by_part(self, indices: Array) -> Iterator[tuple[int, Array]]:
        if len(indices) >= _LONG_SLICE:  # A pass over an index mostly stays within one part.
            first, last = self._stops.searchsorted([indices.min(), indices.max()], "right").tolist()
            if first == last:
                yield first, np.arange(len(indices))
                return
        owners = self._stops.searchsorted(indices, "right")
        for part in np.flatnonzero(np.bincount(owners)).tolist():
            yield part, np.flatnonzero(owners == part)

    def _runs(self, indices: range) -> Iterator[tuple[int, slice, Array | slice]]:
        """As `many`, for consecutive indices. A slice is read much faster than an array."""
        at = indices.start
        while at < indices.stop:
            part = bisect.bisect_right(self.starts, at) - 1
            stop, first = min(self.starts[part + 1], indices.stop), self.starts[part]
            slots = slice(at - indices.start, stop - indices.start)
            local, rows = slice(at - first, stop - first), self._rows[part]
            yield part, slots, local if rows is None else rows[local]
            at = stop

    def collect(
        self, indices: Array | slice, ask: Callable[[int, Any, Any], Any], *shape: int
    ) -> Array:
        """Gather integers of `shape` for each sample, by calling `ask` with each item of `many`.

        For a slice, `ask` may get slices in place of the arrays.
        """
        parts: Iterator[tuple[int, Array | slice, Array | slice]]
        if isinstance(indices, slice):
            run = range(self.starts[-1])[indices]
            length = len(run)
            parts = self._runs(run) if run.step == 1 else self.many(np.array(run, np.int64))
        else:
            length, parts = len(indices), self.many(indices)
        values = np.empty((length, *shape), np.int64)
        for part, slots, local in parts:
            values[slots] = ask(part, slots, local)
        return values


class JoinedCodec(StoredCodec):
    """One field of concatenated stores. Each sample is decoded by its own part's codec.

    For labels, `renumbered` has each part's class numbers in the merged list, followed by -1.
    """

    def __init__(
        self,
        field: Field,
        numbering: Numbering,
        codecs: Sequence[StoredCodec],
        renumbered: Sequence[Array] = (),
    ) -> None:
        self.field, self._numbering = field, numbering
        self._codecs, self._renumbered = codecs, renumbered

    def value(self, index: int, record: Bytes) -> Any:
        part, local = self._numbering.one(index)
        value = self._codecs[part].value(local, record)
        if not self._renumbered:
            return value
        numbers = self._renumbered[part]
        return numbers.item(value) if self.field.is_label else numbers[value]


class JoinedAttachedCodec(JoinedCodec):
    """An attached field of concatenated stores."""

    def take(self, indices: Array) -> Array:
        rows = np.empty((len(indices), *self.field.shape), self.field.dtype)
        for part, slots, local in self._numbering.many(indices):
            rows[slots] = cast(AttachedCodec, self._codecs[part]).take(local)
        return rows


class JoinedPixelCodec(JoinedCodec, PixelCodec):
    """An image, mask or flow field of concatenated stores."""

    def __init__(self, field: Field, numbering: Numbering, codecs: Sequence[StoredCodec]) -> None:
        super().__init__(field, numbering, codecs)
        self._pixels = parts = cast(Sequence[PixelCodec], codecs)
        self.channels, self.dtype = parts[0].channels, parts[0].dtype
        self.interleaved = all(codec.interleaved for codec in parts)
        self.has_tiles = any(codec.has_tiles for codec in parts)
        self._knows_sizes = all(codec.sizes(slice(0, 1)) is not None for codec in parts)
        files = [self._members_of(codec, slice(0, 1)) for codec in parts]
        self._decoder = next((members.decoder for members in files if members), None)

    def _members_of(self, codec: PixelCodec, indices: Array | slice) -> FieldFiles | None:
        return codec.members(indices) if codec.interleaved == self.interleaved else None

    def sizes(self, indices: Array | slice) -> Array | None:
        if not self._knows_sizes:
            return None
        return self._numbering.collect(indices, lambda n, _, at: self._pixels[n].sizes(at), 2)

    def size(self, index: int, record: Bytes) -> tuple[int, int]:
        part, local = self._numbering.one(index)
        return self._pixels[part].size(local, record)

    def scratch_bytes(self, indices: Array | slice, sizes: Array) -> Array:
        return self.region_bytes(indices, sizes, sizes)

    def region_bytes(self, indices: Array | slice, sizes: Array, sides: Array) -> Array:
        def ask(part: int, slots: Array, local: Array) -> Array:
            codec = self._pixels[part]
            needs = codec.region_bytes(local, sizes[slots], sides[slots])
            if codec.interleaved == self.interleaved:
                return needs
            return cast(Array, needs + self.channels * sizes[slots].prod(1))  # A transposed copy.

        return self._numbering.collect(indices, ask)

    def nodata(self) -> float | None:
        return next((v for codec in self._pixels if (v := codec.nodata()) is not None), None)

    def is_tiled(self, index: int) -> bool:
        part, local = self._numbering.one(index)
        return self._pixels[part].is_tiled(local)

    def tile_extents(self, indices: Array, boxes: Array, count: int) -> Array:
        def ask(part: int, slots: Array, local: Array) -> Array:
            return self._pixels[part].tile_extents(local, boxes[slots], count)

        return self._numbering.collect(indices, ask, 2, count)

    def longest_tile_rows(self, height: int, width: int) -> tuple[int, int]:
        each = [codec.longest_tile_rows(height, width) for codec in self._pixels]
        return max(rows for rows, _ in each), max(nbytes for _, nbytes in each)

    def members(self, indices: Array | slice) -> FieldFiles | None:
        """A part that the kernel cannot decode gives it empty files, which it leaves pending."""

        def ask(part: int, _: Array, local: Array) -> Array | int:
            files = self._members_of(self._pixels[part], local)
            return files.places if files and files.decoder is self._decoder else 0

        if self._decoder is None:
            return None
        return FieldFiles(self._decoder, self._numbering.collect(indices, ask, 4))

    def regions(self, index: int, record: Bytes, box: CropBox, scratch: Bytes) -> Iterator[Region]:
        part, local = self._numbering.one(index)
        return self._in_common_layout(part, self._pixels[part].regions(local, record, box, scratch))

    def _in_common_layout(self, part: int, regions: Iterator[Region]) -> Iterator[Region]:
        if self._pixels[part].interleaved == self.interleaved:
            return regions
        return (
            Region(pixels.transpose(2, 0, 1).copy(), top, left) for pixels, top, left in regions
        )

    def speed(self) -> tuple[bool, str]:
        speeds = [codec.speed() for codec in self._pixels]
        fast, how = min(speeds, key=lambda speed: speed[0])
        if len(set(speeds)) == 1:
            return fast, how
        return fast, f"in part {speeds.index((fast, how))}, {how}"


class JoinedTimedCodec(JoinedPixelCodec, TimedCodec):
    """A video field of concatenated stores."""

    def _video(self, part: int) -> TimedCodec:
        return cast(TimedCodec, self._codecs[part])

    def frame_counts(self, indices: Array | slice) -> Array:
        return self._numbering.collect(indices, lambda n, _, at: self._video(n).frame_counts(at))

    def extents(self, indices: Array, frames: Array | None) -> tuple[Array, Array]:
        def ask(part: int, slots: Array, local: Array) -> Array:
            wanted = None if frames is None else frames[slots]
            return np.stack(self._video(part).extents(local, wanted), axis=1)

        values = self._numbering.collect(indices, ask, 2, 1 if frames is None else frames.shape[1])
        return values[:, 0], values[:, 1]

    def longest_frame(self) -> int:
        return max(self._video(part).longest_frame() for part in range(len(self._codecs)))

    def clip(
        self, index: int, record: Bytes | Pieces, box: CropBox, scratch: Bytes, frames: Array | None
    ) -> Iterator[Region]:
        part, local = self._numbering.one(index)
        return self._in_common_layout(
            part, self._video(part).clip(local, record, box, scratch, frames)
        )

    def crop_into(
        self, index: int, record: Bytes | Pieces, crop: PlainCrop, out: Array, frames: Array | None
    ) -> bool:
        part, local = self._numbering.one(index)
        return self._video(part).crop_into(local, record, crop, out, frames)
