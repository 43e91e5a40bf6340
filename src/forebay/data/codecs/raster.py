import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.record import Record
from forebay.data.codecs.stored import Bounds, Exported, Files, Rows
from forebay.data.codecs.tiles import TileCodec
from forebay.data.spec import Field, Role
from forebay.media.images import BadMediaError
from forebay.media.rasters.reader import DTYPES, RasterReader
from forebay.media.tiles import grid

# The column `nodata` has this plus the bits of a float32, or 0 for a sample without gaps.
_HAS_GAPS = 1 << 32


class RasterCodec(TileCodec):
    """A raster as tiles. All samples have the field's dtype and number of bands."""

    name, role = "raster", Role.RASTER
    parts = (*TileCodec.parts, "nodata")

    def __init__(self, field: Field, *arguments: Any, **options: Any) -> None:
        super().__init__(field, *arguments, **options)
        self.channels, self.dtype = field.shape[0], np.dtype(field.dtype).type

    @classmethod
    def field_for(cls, name: str, raster: RasterReader) -> Field:
        return cls.new_field(name, dtype=raster.dtype.name, shape=raster.shape[2:])

    @classmethod
    def accepts(cls, field: Field) -> bool:
        has_bands = len(field.shape) == 1 and 0 < field.shape[0] <= grid.MOST_BANDS
        return has_bands and field.dtype in DTYPES

    @classmethod
    def describe(cls, field: Field) -> str:
        return f"a raster of {field.shape[0]} × {field.dtype}"

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield from super().bounds(field, rows)
        dtype = grid.DTYPES.index(np.dtype(field.dtype))
        yield field.column("bands"), field.shape[0], field.shape[0]
        yield field.column("tile_dtype"), dtype, dtype
        yield field.column("nodata"), 0, 2 * _HAS_GAPS - 1

    @classmethod
    def add(cls, record: Record, field: Field, raster: RasterReader) -> None:
        found = cls.field_for(field.name, raster)
        if (found.dtype, found.shape) != (field.dtype, field.shape):
            raise BadMediaError(
                f"is {cls.describe(found)}, where other samples have {cls.describe(field)}"
            )
        code = 0

        def strips() -> Iterator[Array]:
            nonlocal code
            for strip in raster.strips():
                if not code and raster.has_gaps(strip):
                    code = _HAS_GAPS + int(np.float32(raster.nodata).view(np.uint32))
                yield strip

        cls.add_tiles(record, field, raster.shape, raster.dtype, strips())
        record.columns[field.column("nodata")] = code

    def nodata(self) -> float | None:
        codes = self._column["nodata"]
        code = codes.item((codes > 0).argmax())
        return float(np.uint32(code % _HAS_GAPS).view(np.float32)) if code else None

    def value(self, index: int, record: Bytes) -> Array:
        """H×W×C, or H×W for one band."""
        planes = self.planes(index, record)
        return planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)

    def export(self, sample: Exported) -> Files:
        name = sample.key if sample.had_files else f"{sample.key}.{self.field.name}"
        yield f"{name}.npy", self._npy_parts(sample.index, sample.with_tiles)

    def _npy_parts(self, index: int, record: Bytes) -> Iterator[bytes]:
        """The file that holds `value`, with one row of tiles in each part."""
        height, width, bands, dtype, side = self.grid(index)
        shape = (height, width, bands) if bands > 1 else (height, width)
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(start := io.BytesIO(), header)
        yield start.getvalue()
        for top in range(0, height, side):
            strip = self.planes(index, record, (top, 0, min(top + side, height), width))
            yield strip.transpose(1, 2, 0).tobytes()
