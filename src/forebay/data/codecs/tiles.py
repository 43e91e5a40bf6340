"""Pixels as lossless tiles, which lie after the record's head and are read only where needed."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.protocol import CropBox, PixelCodec, Region
from forebay.data.codecs.record import TILES_SUFFIX, Record
from forebay.data.codecs.stored import Bounds, Rows
from forebay.data.spec import Field
from forebay.media.images import BadMediaError
from forebay.media.tiles import decode, grid
from forebay.media.tiles.encode import encode
from forebay.media.tiles.grid import Grid

TILE_PARTS = "tile_version", "tile_start", "tile_side", "bands", "tile_dtype", "edges"
MOST_TILED_PIXELS = 1 << 36

_VALUE_BYTES = np.array([dtype.itemsize for dtype in grid.DTYPES])


class TileCodec(PixelCodec):
    """A picture of any bands as tiles. Regions are C×h×w, in the dtype that was stored.

    A subclass gives `name`, `role`, `value` and `export`. A sample whose `tile_version` is 0 has no
    tiles, and the subclass stores it in some other way.
    """

    parts: ClassVar[tuple[str, ...]] = ("height", "width", *TILE_PARTS)
    frame_parts = ("edge_offset",)
    has_tiles = True
    least_version: ClassVar[int] = 1

    @classmethod
    def new_field(cls, name: str, **details: Any) -> Field:
        return super().new_field(name, **details | {"tiled": True})

    @classmethod
    def most_pixels(cls, field: Field) -> int:
        return MOST_TILED_PIXELS

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield from super().bounds(field, rows)
        yield field.column("tile_version"), cls.least_version, grid.VERSION
        yield field.column("tile_start"), 0, rows("length")
        yield field.column("tile_side"), grid.SMALLEST_SIDE, grid.LARGEST_SIDE
        yield field.column("bands"), 1, grid.MOST_BANDS
        yield field.column("tile_dtype"), 0, len(grid.DTYPES) - 1
        version, side, height, width = (
            rows(field.column(part)) for part in ("tile_version", "tile_side", "height", "width")
        )
        edges = 1 + (version > 0) * -(-height // side) * -(-width // side)
        yield field.column("edges"), edges, edges

    @classmethod
    def lists_fit(cls, field: Field, columns: dict[str, Array]) -> bool:
        offsets, counts = (columns[field.column(part)] for part in ("edge_offset", "edges"))
        lasts = np.cumsum(counts, dtype=np.int64) - 1
        rises = offsets[1:] > offsets[:-1]
        rises[lasts[:-1]] = True
        room = columns["length"].astype(np.int64) - columns[field.column("tile_start")]
        return bool(rises.all() and offsets.min() >= 0 and (offsets[lasts] <= room).all())

    @classmethod
    def add_tiles(
        cls,
        record: Record,
        field: Field,
        shape: tuple[int, ...],
        dtype: Any,
        strips: Iterable[Array],
    ) -> None:
        """Add a picture of H×W or H×W×C, from strips of its rows. Few are held at a time."""
        height, width, bands = (*shape, 1)[:3]
        if not (0 < height * width <= cls.most_pixels(field) and 0 < bands <= grid.MOST_BANDS):
            raise BadMediaError(
                f"has {width:,}×{height:,} pixels of {bands:,} bands, and the limits are 1 to "
                f"{cls.most_pixels(field):,} pixels and 1 to {grid.MOST_BANDS:,} bands"
            )
        cut = Grid.of(height, width, bands, np.dtype(np.dtype(dtype).name))
        suffix, start = f"{field.name}.{TILES_SUFFIX}", field.column("tile_start")
        edges = record.add_last(suffix, encode(cut, strips), start)
        cls._set_columns(record, field, cut, grid.VERSION, edges)

    @classmethod
    def _set_columns(
        cls, record: Record, field: Field, cut: Grid, version: int, edges: list[int]
    ) -> None:
        row = version, 0, cut.side, cut.bands, grid.DTYPES.index(cut.dtype), len(edges)
        names = map(field.column, ("height", "width", *TILE_PARTS))
        record.columns.update(zip(names, (cut.height, cut.width, *row), strict=True))
        record.lists[field.column("edge_offset")] = edges

    @functools.cached_property
    def _first_edges(self) -> Array:
        counts = self._column["edges"].astype(np.int64)
        firsts: Array = np.cumsum(counts) - counts
        return firsts

    def is_tiled(self, index: int) -> bool:
        return bool(self._column["tile_version"].item(index))

    def grid(self, index: int) -> Grid:
        bands, dtype, side = (
            self._column[part].item(index) for part in ("bands", "tile_dtype", "tile_side")
        )
        return Grid(*self._size(index), bands, grid.DTYPES[dtype], side)

    def planes(
        self, index: int, record: Bytes, box: CropBox | None = None, scratch: Bytes | None = None
    ) -> Array:
        """Decode a box, or else the whole picture, as C×h×w at the start of any `scratch`."""
        cut, base = self.grid(index), self._column["tile_start"].item(index)
        top, left, bottom, right = box or (0, 0, cut.height, cut.width)
        out: Array = np.ndarray((cut.bands, bottom - top, right - left), cut.dtype, scratch)
        edges = self._column["edge_offset"][self._first_edges.item(index) :]

        def read(start: int, stop: int) -> Bytes:
            return record[base + start : base + stop]

        def read_again(start: int, stop: int) -> Bytes:
            self._refetch(index, base + start, data := read(start, stop).copy())
            return data

        with contextlib.suppress(BadMediaError):
            decode.decode_box(cut, edges, read, top, left, out)
            return out
        decode.decode_box(cut, edges, read_again, top, left, out)  # A disk cache may be at fault.
        return out

    def _region(self, index: int, record: Bytes, box: CropBox, scratch: Bytes) -> Region:
        return Region(self.planes(index, record, box, scratch), box[0], box[1])

    def scratch_bytes(self, indices: Array | slice, sizes: Array) -> Array:
        return self.region_bytes(indices, sizes, sizes)

    def region_bytes(self, indices: Array | slice, sizes: Array, sides: Array) -> Array:
        bands, dtypes, side = self._take(indices, "bands", "tile_dtype", "tile_side").T
        pixel = bands * _VALUE_BYTES[dtypes]
        working = decode.working_bytes(side * side * pixel, sizes.prod(axis=1) * pixel)
        needs: Array = sides.prod(axis=1) * pixel + working
        return needs

    def tile_extents(self, indices: Array, boxes: Array, count: int) -> Array:
        height, width, side, base, version = self._take(
            indices, "height", "width", "tile_side", "tile_start", "tile_version"
        ).T[:, :, None]
        top, left, bottom, right = boxes.T[:, :, None]
        top, left = np.clip(top, 0, height - 1) // side, np.clip(left, 0, width - 1) // side
        bottom = np.clip((bottom - 1) // side, top, (height - 1) // side)
        right = np.clip((right - 1) // side, left, (width - 1) // side)
        across, first_rows = -(-width // side), top + np.arange(count)
        last_rows = np.hstack([first_rows[:, :-1], bottom])
        is_needed = (first_rows <= bottom) & (version > 0)
        tiles = np.stack([first_rows * across + left, last_rows * across + right + 1]) * is_needed
        offsets = self._column["edge_offset"][self._first_edges[indices, None] + tiles]
        extents: Array = ((base + offsets.astype(np.int64)) * is_needed).transpose(1, 0, 2)
        return extents

    def longest_tile_rows(self, height: int, width: int) -> tuple[int, int]:
        offsets, side = self._column["edge_offset"], int(self._column["tile_side"].min())
        steps = offsets[1:] - offsets[:-1]
        longest = int(steps.max(initial=0, where=offsets[1:] > offsets[:-1]))
        rows, columns = ((length + side - 2) // side + 1 for length in (height, width))
        return rows, columns * longest

    def speed(self) -> tuple[bool, str]:
        return True, "only the crop's tiles are read and decoded"
