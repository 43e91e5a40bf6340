"""The codecs of pixels, as the loader uses them. `indices` are samples' numbers in the store."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.pieces import Pieces
from forebay.data.codecs.stored import Bounds, Rows, StoredCodec
from forebay.data.spec import Field
from forebay.media.crops import FieldFiles
from forebay.media.images import MOST_PIXELS, BadMediaError
from forebay.media.program import PlainCrop

CropBox: TypeAlias = Sequence[int]
"""Top, left, bottom and right, in pixels."""


class Region(NamedTuple):
    """Decoded pixels, and the row and column of the picture at which they start."""

    pixels: Array
    top: int
    left: int


class PixelCodec(StoredCodec):
    """A codec for images, masks or flow. Its `parts` include the height and the width.

    A subclass gives `scratch_bytes`, and `_region` or, with a time axis, `clip`.
    """

    channels = 0
    """0 for a mask, whose channels and dtype are known only once it is decoded."""
    dtype: type = np.uint8
    """The dtype of regions: uint8 or float32."""
    interleaved = False
    """Whether regions are h×w×3 uint8. Otherwise they are C×h×w, or h×w for a mask with no
    channels. Either way they are contiguous and writable."""

    def nodata(self) -> float | None:
        """For rasters, the value for "no data" of the first sample that has such pixels."""
        return None

    @classmethod
    def most_pixels(cls, field: Field) -> int:
        return MOST_PIXELS

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield field.column("height"), 1, (most := cls.most_pixels(field))
        yield field.column("width"), 1, most // rows(field.column("height"))

    def sizes(self, indices: Array | slice) -> Array | None:
        """Heights and widths as N×2 int64, if the index has them."""
        return self._take(indices, "height", "width")

    def size(self, index: int, record: Bytes) -> tuple[int, int]:
        """One sample's height and width, from the index or else from its file."""
        return self._size(index)

    def scratch_bytes(self, indices: Array | slice, sizes: Array) -> Array:
        """For each sample, the most memory that decoding takes, in `scratch` or beside it."""
        raise NotImplementedError

    def region_bytes(self, indices: Array | slice, sizes: Array, sides: Array) -> Array:
        """As `scratch_bytes`, to decode just a box with the N×2 heights and widths `sides`."""
        return self.scratch_bytes(indices, sizes)

    def is_tiled(self, index: int) -> bool:
        """Whether `regions` takes only slices of the record, which need not be read as a whole."""
        return False

    def tile_extents(self, indices: Array, boxes: Array, count: int) -> Array:
        """N×2×count starts and stops in the records: a piece for each row of tiles in N×4 `boxes`.

        The last piece takes all the remaining rows, and those that are not needed are empty.
        """
        return np.zeros((len(indices), 2, count), np.int64)

    def longest_tile_rows(self, height: int, width: int) -> tuple[int, int]:
        """The most rows of tiles that a box of this size touches, and the most bytes of each."""
        return 0, 0

    def members(self, indices: Array | slice) -> FieldFiles | None:
        """These samples' files, if one kernel can decode many of them."""
        return None

    def regions(self, index: int, record: Bytes, box: CropBox, scratch: Bytes) -> Iterator[Region]:
        """Decode at least `box` of the picture. The pixels may lie in `scratch`."""
        yield self._region(index, record, box, scratch)

    def speed(self) -> tuple[bool, str]:
        """For `print(loader)`: whether this is the fast path, and a phrase that says how the
        field is decoded. If it is slow, that also says why, and what to change."""
        return True, "only the crop is decoded"

    def _region(self, index: int, record: Bytes, box: CropBox, scratch: Bytes) -> Region:
        raise NotImplementedError

    def _size(self, index: int) -> tuple[int, int]:
        return self._column["height"].item(index), self._column["width"].item(index)

    def _check_size(self, index: int, size: tuple[int, ...]) -> None:
        """Refuse any size but the index's, for which the transforms drew their geometry."""
        if size != self._size(index):
            raise BadMediaError("is damaged: it does not have the size that the index gives")

    def _take(self, indices: Array | slice, *parts: str) -> Array:
        return np.stack([self._column[part][indices].astype(np.int64) for part in parts], axis=1)


class TimedCodec(PixelCodec):
    """A codec for video, which finds frames by the parts `frames`, `frame_start`, `frame_stop`."""

    timed = True

    @classmethod
    def lists_fit(cls, field: Field, columns: dict[str, Array]) -> bool:
        start, stop = (columns[field.column(name)] for name in ("frame_start", "frame_stop"))
        lengths = np.repeat(columns["length"], columns[field.column("frames")].astype(np.int64))
        return not ((start > stop).any() or (stop > lengths).any() or start.min() < 0)

    @functools.cached_property
    def _firsts(self) -> Array:
        return np.concatenate([[0], np.cumsum(self._column["frames"], dtype=np.int64)])

    def frame_counts(self, indices: Array | slice) -> Array:
        return self._column["frames"][indices].astype(np.int64)

    def extents(self, indices: Array, frames: Array | None) -> tuple[Array, Array]:
        """Return the start and stop in the record of N×length `frames`, or N×1 for whole videos."""
        first, last = self._firsts[indices, None], self._firsts[indices + 1, None] - 1
        if frames is not None:
            first = last = first + frames
        starts = self._column["frame_start"][first].astype(np.int64)
        stops = self._column["frame_stop"][last].astype(np.int64)
        return starts, np.maximum(stops, starts)

    def longest_frame(self) -> int:
        """The most bytes that one frame needs, or that lie between its start and the next one's."""
        starts, stops = self._take(slice(None), "frame_start", "frame_stop").T
        return int(max((stops - starts).max(), np.diff(starts).max(initial=0)))

    def clip(
        self, index: int, record: Bytes | Pieces, box: CropBox, scratch: Bytes, frames: Array | None
    ) -> Iterator[Region]:
        """As `regions`, for each of `frames` or for all. Each lasts until the next is asked for.

        What is read of the record is checked here, against checksums of its own.
        """
        raise NotImplementedError

    def crop_into(
        self, index: int, record: Bytes | Pieces, crop: PlainCrop, out: Array, frames: Array | None
    ) -> bool:
        """Decode frames×C×h×w straight into `out`. Return whether the codec can."""
        return False
