"""`tiles=True`: lossless images and masks as tiles. Any other file of the field stays as it is."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, ClassVar

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.image import ImageCodec, PictureCodec
from forebay.data.codecs.mask import MaskCodec
from forebay.data.codecs.preparing import turn_to_decode
from forebay.data.codecs.protocol import CropBox, Region
from forebay.data.codecs.record import Record
from forebay.data.codecs.stored import Bounds, Exported, Files, Refetch, Rows
from forebay.data.codecs.tiles import TILE_PARTS, TileCodec
from forebay.data.spec import Field
from forebay.media.crops import FieldFiles
from forebay.media.images import MOST_PIXELS, StoredImage
from forebay.media.tiles import pictures
from forebay.media.tiles.decode import interleave
from forebay.media.tiles.grid import Grid

_PALETTE_SUFFIX = "fbpalette"


class TiledPictureCodec(TileCodec):
    """Tiles for the samples that suit them. Those have a palette, often empty, for a file."""

    untiled: ClassVar[type[PictureCodec]]
    parts = (*PictureCodec.parts, *TILE_PARTS)
    least_version = 0

    def __init__(self, field: Field, columns: dict[str, Array], refetch: Refetch) -> None:
        super().__init__(field, columns, refetch)
        self._files = self.untiled(field, columns, refetch)
        self._has_files = not self._column["tile_version"].all()

    @classmethod
    def describe(cls, field: Field) -> str:
        return f"{cls.name} as tiles"

    @classmethod
    def most_pixels(cls, field: Field) -> int:
        return MOST_PIXELS

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield from cls.untiled.bounds(field, rows)
        yield from super().bounds(field, rows)

    @classmethod
    def _read(cls, field: Field, data: bytes) -> pictures.Picture | None:
        raise NotImplementedError

    @classmethod
    def add_file(
        cls, record: Record, field: Field, suffix: str, image: StoredImage, prefix: str = ""
    ) -> None:
        with turn_to_decode(image.data):
            if picture := cls._read(field, image.data):
                pixels, palette = picture
                cls.add_tiles(record, field, pixels.shape, pixels.dtype, [pixels])
                image = StoredImage(palette, image.height, image.width, b"", _PALETTE_SUFFIX)
            else:
                cut = Grid.of(image.height, image.width, 1, np.dtype(np.uint8))
                cls._set_columns(record, field, cut, 0, [0])
        cls.untiled.add_file(record, field, suffix, image, prefix)

    def member(self, index: int, record: Bytes) -> Bytes:
        """The sample as a file: the one that was kept, or a new one with the tiles' pixels."""
        stored = self._files.member(index, record)
        if not self.is_tiled(index):
            return stored
        picture = pictures.Picture(self.planes(index, record).transpose(1, 2, 0), stored.tobytes())
        return np.frombuffer(pictures.as_file(picture), np.uint8)

    def members(self, indices: Array | slice) -> FieldFiles | None:
        """A sample with tiles gives the kernel an empty file, which it leaves pending."""
        if not (self._has_files and (files := self._files.members(indices))):
            return None
        is_file = self._take(indices, "tile_version") == 0
        return files._replace(places=files.places * is_file)

    def regions(self, index: int, record: Bytes, box: CropBox, scratch: Bytes) -> Iterator[Region]:
        if not self.is_tiled(index):
            return self._files.regions(index, record, box, scratch)
        return super().regions(index, record, box, scratch)

    def value(self, index: int, record: Bytes) -> Any:
        if not self.is_tiled(index):
            return self._files.value(index, record)
        return self._whole(self.planes(index, record))

    def _whole(self, planes: Array) -> Array:
        raise NotImplementedError

    def _converted_bytes(self, indices: Array | slice) -> Array | int:
        """The bytes of a pixel in the copy that `_region` makes of the decoded planes."""
        raise NotImplementedError

    def region_bytes(self, indices: Array | slice, sizes: Array, sides: Array) -> Array:
        tiles = super().region_bytes(indices, sizes, sides)
        tiles += self._converted_bytes(indices) * sides.prod(axis=1)
        if not self._has_files:
            return tiles
        files = self._files.scratch_bytes(indices, sizes)
        return np.where(self._column["tile_version"][indices], tiles, files)

    def speed(self) -> tuple[bool, str]:
        is_file = self._column["tile_version"] == 0
        files, (fast, how) = np.count_nonzero(is_file), super().speed()
        if files == len(is_file):
            return self._files.speed()
        return fast, f"{how}, but for {files:,} of {len(is_file):,} kept as files" if files else how

    def export(self, sample: Exported) -> Files:
        if not self.is_tiled(sample.index):
            yield from self._files.export(sample)
            return
        content = self.member(sample.index, sample.with_tiles).tobytes()
        name = sample.key if sample.had_files else f"{sample.key}.{self.field.name}"
        ending = pictures.ending_of(content)
        is_named = sample.had_files and PurePosixPath(name).suffix.lower() == ending
        yield name if is_named else name + ending, content


class TiledImageCodec(TiledPictureCodec):
    """Images, with one band if they are grey and otherwise three."""

    name, role, untiled = ImageCodec.name, ImageCodec.role, ImageCodec
    channels = 3

    def __init__(self, field: Field, columns: dict[str, Array], refetch: Refetch) -> None:
        super().__init__(field, columns, refetch)
        self.interleaved = self._has_files  # A field has one layout, and JPEGs are interleaved.

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield from super().bounds(field, rows)
        yield field.column("tile_dtype"), 0, 0
        yield field.column("bands"), *[np.where(rows(field.column("bands")) == 1, 1, 3)] * 2  # type: ignore[misc]

    @classmethod
    def _read(cls, field: Field, data: bytes) -> pictures.Picture | None:
        return pictures.read_image(data, field.exif_rotate)

    def _whole(self, planes: Array, scratch: Bytes | None = None) -> Array:
        interleave(planes, pixels := np.ndarray((*planes.shape[1:], 3), np.uint8, scratch))
        return pixels

    def _converted_bytes(self, indices: Array | slice) -> Array | int:
        return 3 if self.interleaved else 2 * (self._column["bands"][indices] == 1)

    def _region(self, index: int, record: Bytes, box: CropBox, scratch: Bytes) -> Region:
        pixels = planes = self.planes(index, record, box, scratch)
        if self.interleaved:
            pixels = self._whole(planes, scratch[planes.nbytes :])
        elif len(planes) == 1:
            pixels = np.ndarray((3, *planes.shape[1:]), np.uint8, scratch)
            pixels[1:] = planes
        return Region(pixels, box[0], box[1])


class TiledMaskCodec(TiledPictureCodec):
    """Masks, which load as uint8 or int32 just as their files would."""

    name, role, untiled = MaskCodec.name, MaskCodec.role, MaskCodec

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield from super().bounds(field, rows)
        yield field.column("bands"), 1, np.where(rows(field.column("tile_dtype")), 1, 4)

    @classmethod
    def _read(cls, field: Field, data: bytes) -> pictures.Picture | None:
        return pictures.read_mask(data, field.exif_rotate)

    def _whole(self, planes: Array) -> Array:
        return _numbers(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0).copy())

    def _converted_bytes(self, indices: Array | slice) -> Array:
        nbytes: Array = 4 * (self._column["tile_dtype"][indices] > 0)
        return nbytes

    def _region(self, index: int, record: Bytes, box: CropBox, scratch: Bytes) -> Region:
        planes = self.planes(index, record, box, scratch)
        return Region(_numbers(planes[0] if len(planes) == 1 else planes), box[0], box[1])


def _numbers(values: Array) -> Array:
    return values if values.dtype == np.uint8 else values.astype(np.int32, copy=False)
