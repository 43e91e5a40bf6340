"""Apply `resize=` to a sample's masks, boxes, keypoints, flow and rasters, to follow its image."""

import enum
import io
import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from PIL import Image

from forebay._system.arrays import Array
from forebay._system.sizes import MIB
from forebay.data.codecs.coded_frames import resized_frame
from forebay.data.codecs.preparing import turn_to_decode
from forebay.data.spec import Field, Role
from forebay.media import images
from forebay.media.images import BadMediaError, Resize
from forebay.media.rasters.reader import RasterReader

Size: TypeAlias = tuple[int, int]
_Box: TypeAlias = tuple[float, float, float, float]

_STRIP_BYTES = 16 * MIB


class Measure(enum.Enum):
    """What a plain array measures, if a source knows that it changes with the image's size."""

    AREA = enum.auto()


@dataclass(frozen=True)
class Resizer:
    """Resizes the values of one sample. With no `resize`, it returns each as it is."""

    resize: Resize
    sizes: list[Size]
    """The sizes that the sample's images and rasters had."""

    def mask_file(self, field: Field, file: bytes) -> bytes:
        """Resize an upright mask by its nearest pixels. A palette is kept."""
        if self.resize is None:
            return file
        before = images.measure(images.as_array(file))
        if (after := self._covering(field, before)) == before:
            return file
        with turn_to_decode(file), Image.open(io.BytesIO(file)) as mask:
            return images.as_mask_file(mask.resize(after[::-1], Image.Resampling.NEAREST))

    def array(self, field: Field, values: Array, given: object) -> Array:
        """Resize instance masks, a frame of flow, boxes, keypoints or a `Measure`."""
        if self.resize is None:
            return values
        if field.instances:
            before = values.shape[1:]
            if not len(values):  # No objects, whose size is often given as anything.
                return values.reshape(
                    0, *images.resized_size((*self.sizes, before)[0], self.resize)
                )
            rows, columns = map(_nearest, before, self._covering(field, before))
            return values[:, rows[:, None], columns]
        if field.role is Role.FLOW:
            self._covering(field, values.shape[:2])
            return np.ascontiguousarray(resized_frame(values, field, self.resize))
        if field.role.has_points and values.size:
            factors = np.tile(self._factors(field, given), values.shape[-1] // 2)
            return np.asarray(values * factors, np.float32)
        if given is Measure.AREA:
            return (values * math.prod(self._factors(field, given))).astype(values.dtype)
        return values

    def _covering(self, field: Field, size: tuple[int, ...]) -> Size:
        """The new size of a mask or of flow. Resizing must not hide that it fits no image."""
        if self.sizes and size not in self.sizes:
            raise BadMediaError(
                f"has a height and width of {size} in {field.name}, and of {self.sizes[0]} in its "
                "image; give them one size, or resize in the loader's transform"
            )
        return images.resized_size(size, self.resize)

    def _factors(self, field: Field, given: object) -> tuple[float, float]:
        """The factors for x and y."""
        canvas = getattr(given, "canvas_size", None)
        factors = set()
        for height, width in [tuple(map(int, canvas))] if canvas is not None else self.sizes:
            new_height, new_width = images.resized_size((height, width), self.resize)
            factors.add((new_width / width, new_height / height))
        if len(factors) != 1:
            raise BadMediaError(
                f"has pictures of the sizes {self.sizes}, and {field.name} may lie on any of them; "
                "leave out resize=, and resize in the loader's transform"
            )
        return factors.pop()


def _nearest(before: int, after: int) -> Array:
    """The pixels along one axis that Pillow takes, as it does for a mask in a file."""
    line = Image.fromarray(np.arange(before, dtype=np.int32)[None])
    return np.asarray(line.resize((after, 1), Image.Resampling.NEAREST)).ravel()


def resized_raster(reader: RasterReader, resize: Resize) -> RasterReader:
    """Resize a raster as its rows are read, so that a large one is never held whole."""
    after = images.resized_size(reader.shape[:2], resize)
    if after == reader.shape[:2]:
        return reader
    row_bytes = 4 * reader.shape[1] * reader.shape[2] * reader.shape[0] / after[0]
    step = max(int(_STRIP_BYTES / row_bytes), 1)

    def read(top: int, bottom: int) -> Array:
        starts = range(top, bottom, step)
        return np.concatenate([_strip(reader, after, at, min(at + step, bottom)) for at in starts])

    return RasterReader((*after, reader.shape[2]), reader.dtype, read, reader.nodata)


def _strip(reader: RasterReader, size: Size, top: int, bottom: int) -> Array:
    """Some rows of the raster at its new size, filtered as images are."""
    height, width, bands = reader.shape
    scale = height / size[0]
    reach = math.ceil(max(scale, 1)) + 1
    first, last = max(int(top * scale) - reach, 0), min(int(bottom * scale) + reach, height)
    rows = reader.rows(first, last)
    box = 0, top * scale - first, width, min(bottom * scale, height) - first
    strip = np.empty((bottom - top, size[1], bands), reader.dtype)
    for band in range(bands):
        blended = _blended(rows[..., band], strip.shape[:2], box, reader.nodata)
        strip[..., band] = blended if strip.dtype.kind == "f" else np.rint(blended)
    return strip


def _blended(plane: Array, size: Size, box: _Box, nodata: float | None) -> Array:
    """Resize a band. A pixel that draws on a value that is no measurement takes that value."""

    def filtered(values: Array) -> Array:
        image = Image.fromarray(values.astype(np.float32))
        return np.array(image.resize(size[::-1], Image.Resampling.BILINEAR, box))

    is_known = np.isfinite(plane)
    if nodata is not None:
        is_known &= plane != nodata
    if is_known.all():
        return filtered(plane)
    # Pillow also multiplies neighbours by a weight of zero, which would carry NaN too far.
    blended = filtered(np.where(is_known, plane, 0))
    for value in np.unique(plane[~is_known]):
        blended[filtered(np.isnan(plane) if np.isnan(value) else plane == value) > 0] = value
    return blended
