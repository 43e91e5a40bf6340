from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.record import Record
from forebay.data.codecs.stored import Bounds, Exported, Files, Rows
from forebay.data.codecs.tiles import TileCodec
from forebay.data.spec import Field, Role
from forebay.media.images import BadMediaError
from forebay.media.npy import write_npy
from forebay.media.rasters.reader import DTYPES, RasterReader
from forebay.media.tiles import grid


class RasterCodec(TileCodec):
    """A raster as tiles. All samples have the field's dtype and number of bands."""

    name, role = "raster", Role.RASTER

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

    @classmethod
    def add(cls, record: Record, field: Field, raster: RasterReader) -> None:
        found = cls.field_for(field.name, raster)
        if (found.dtype, found.shape) != (field.dtype, field.shape):
            raise BadMediaError(
                f"is {cls.describe(found)}, where other samples have {cls.describe(field)}"
            )
        cls.add_tiles(record, field, raster.shape, raster.dtype, raster.strips())

    def value(self, index: int, record: Bytes) -> Array:
        """H×W×C, or H×W for one band."""
        planes = self.planes(index, record)
        return planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)

    def export(self, sample: Exported) -> Files:
        name = sample.key if sample.had_files else f"{sample.key}.{self.field.name}"
        yield f"{name}.npy", write_npy(self.value(sample.index, sample.record))
