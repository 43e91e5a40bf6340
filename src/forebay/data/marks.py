"""The marks that say what a field of a sample is, so that all its fields move together.

A mark only holds what it was given. Its content is read and checked when its sample is, so that an
error names the sample and `on_error` applies.
"""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import PIL.Image

from forebay._system.arrays import Array
from forebay._system.local_paths import local_path
from forebay.data import tv_tensors
from forebay.data.spec import Field, Role
from forebay.errors import UsageError
from forebay.media import annotations, image_content, orientation
from forebay.media.annotations import as_numbers
from forebay.media.images import BadMediaError
from forebay.media.rasters.opening import open_raster
from forebay.media.rasters.reader import RasterReader

_MODES_THAT_PNG_LACKS = ("CMYK", "YCbCr", "HSV", "LAB", "RGBX", "RGBa", "PA")
MOST_CHANNELS = 4


class Mark:
    """A wrapper that says what one value of a sample is, such as an image or boxes."""

    _base_field: ClassVar[Field]

    @property
    def _field(self) -> Field:
        return self._base_field

    @property
    def _path(self) -> Path | None:
        return None

    @property
    def _name(self) -> str:
        return f"fb.{self._field.role.title()}"


@dataclass(frozen=True, eq=False)
class PixelMark(Mark):
    """A mark whose pixels come from a path, a file's bytes, a Pillow image or an array."""

    source: Any
    _sources: ClassVar[Any] = str, os.PathLike, bytes, np.ndarray, PIL.Image.Image
    _takes: ClassVar[str] = "a path, a file's bytes, a Pillow image or an array"

    def __post_init__(self) -> None:
        source = self.source
        if isinstance(source, self._sources):
            return
        is_list = isinstance(source, list | tuple)
        if hasattr(source, "detach") or (
            is_list and not any(isinstance(item, str | os.PathLike | bytes) for item in source)
        ):
            object.__setattr__(self, "source", as_numbers(source))
            return
        raise UsageError(f"{self._name} takes {self._takes}, not a {type(source).__name__}.")

    @property
    def _path(self) -> Path | None:
        is_path = isinstance(self.source, str | os.PathLike)
        return local_path(self.source, self._name) if is_path else None

    @contextlib.contextmanager
    def _reading(self, name: str = "") -> Iterator[None]:
        """Reword an error raised in the block as an error of the sample that has this mark."""
        try:
            yield
        except (OSError, BadMediaError) as error:
            if isinstance(error, OSError):
                error = BadMediaError(f"cannot be read: {error.strerror}")
            origin = str(self._path or name)
            if location := error.describe_sample(origin) if origin else error.part:
                what = f"the {type(self).__name__.lower()} {location}, which"
            else:
                what = f"an {self._name} that"
            raise BadMediaError(f"has {what} {error}") from None


class PictureMark(PixelMark):
    """A mark that an image file can hold: an image or a mask."""

    def _file(self) -> bytes:
        """The bytes of an image file. Pixels become a PNG, which keeps their orientation."""
        if isinstance(source := self.source, bytes):
            return source
        path, turn = self._path, 1
        try:
            if path:
                with path.open("rb", buffering=0) as file:
                    return file.readall()
            if isinstance(source, PIL.Image.Image):
                turn = orientation.of_image(source)
                if source.mode in _MODES_THAT_PNG_LACKS:
                    source = source.convert("RGB")
                source = np.asarray(source) if source.mode in ("I", "F") else source
            if isinstance(source, np.ndarray):
                if source.ndim == 3 and source.shape[2] > MOST_CHANNELS >= len(source):
                    source = source.transpose(1, 2, 0)
                values = source[..., 0] if source.shape[2:] == (1,) else source
                source = PIL.Image.fromarray(self._narrowed(values))
            source.save(buffer := io.BytesIO(), "PNG", exif=orientation.as_exif(turn))
        except (OSError, TypeError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            what = f"the picture {self._path}, which" if self._path else f"an {self._name} that"
            raise BadMediaError(f"has {what} cannot be read: {reason}") from None
        return buffer.getvalue()

    def _narrowed(self, values: Array) -> Array:
        is_grey = values.ndim == 2 and values.dtype.name in ("bool", "uint8", "uint16")
        is_colour = values.ndim == 3 and values.shape[2] <= MOST_CHANNELS
        has_spare_band = is_colour and values.shape[2] in (2, 4)
        if has_spare_band and values.dtype == np.uint8 and (values[..., -1] != 255).any():
            raise BadMediaError(f"has an {self._name} that {image_content.EXTRA_BAND}")
        if is_grey or (is_colour and values.dtype == np.uint8):
            return values
        raise ValueError(
            f"it is {values.dtype} of shape {values.shape}, and an image file holds H×W×3 uint8; "
            "convert it, or give the array without fb.Image to keep its values"
        )


class Image(PictureMark):
    """Mark a field as an RGB image: a path, a file's bytes, a Pillow image or H×W×3 uint8.

        fb.pack([{"image": fb.Image(a), "mask": fb.Mask(b)} for a, b in pairs], "train.fb")

    Geometric transforms move all marked fields of a sample together.
    """

    _base_field = Field("", "", Role.IMAGE)


class Mask(PictureMark):
    """Mark a field as a segmentation mask: H×W, with a class number for each pixel.

    Transforms never interpolate between class numbers, and a file's palette is not applied. An
    N×H×W array, with W greater than 4, holds the masks of N instances. N may be 0.
    """

    _base_field = Field("", "", Role.MASK)

    @property
    def _field(self) -> Field:
        is_stack = getattr(self.source, "ndim", 0) == 3 and self.source.shape[2] > MOST_CHANNELS
        return tv_tensors.INSTANCES if is_stack else self._base_field

    def _narrowed(self, values: Array) -> Array:
        if values.dtype.kind not in "biu" or values.min() < 0 or values.max() >= 1 << 16:
            raise ValueError(
                f"it is {values.dtype}, and a mask holds whole numbers from 0 to 65,535"
            )
        return values.astype(np.uint8 if values.max() < 256 else np.uint16)


class Raster(PixelMark):
    """Mark a field as gridded measurements, such as satellite bands or depth: H×W or H×W×C.

        {"image": fb.Raster("scene.tif"), "depth": fb.Raster(array), "mask": fb.Mask(path)}

    `source` is an array, or the path or bytes of a TIFF, PNG or `.npy` file, with any number of
    uint8, uint16, int16 or float32 bands. A batch is N×C×H×W in the same dtype. Geometric
    transforms apply to a raster and colour transforms do not. `Normalize` applies only if the
    raster is the sample's image.
    """

    _base_field = Field("", "", Role.RASTER)
    _sources = str, os.PathLike, bytes, np.ndarray
    _takes = "a path, a file's bytes or an array"

    @contextlib.contextmanager
    def _opened(self) -> Iterator[RasterReader]:
        with self._reading(), open_raster(self._path or self.source) as reader:
            yield reader

    def _read(self) -> tuple[Array, float | None]:
        """All of it as H×W×C, which may share memory with the mark, and its `Field.nodata`."""
        with self._opened() as reader:
            values = reader.rows(0, reader.shape[0])
            return values, reader.nodata if reader.has_gaps(values) else None


@dataclass(frozen=True, eq=False)
class PackedRaster(Raster):
    """A raster that was read from a pack, with the value for "no data" that the pack has for it."""

    nodata: float | None

    def _read(self) -> tuple[Array, float | None]:
        return super()._read()[0], self.nodata


@dataclass(frozen=True, eq=False)
class Boxes(Mark):
    """Mark a field as N×4 bounding boxes in pixels: an array, a tensor or a list. N may be 0.

        {"image": fb.Image(path), "boxes": fb.Boxes([[10, 20, 30, 40]], format="xywh")}

    `format` is "xyxy" (two corners), "xywh" (the top left corner and the size) or "cxcywh" (the
    centre and the size). A batch holds a list with each sample's float32 boxes, in the same format.
    """

    array: Any
    format: str = "xyxy"

    def __post_init__(self) -> None:
        if not (isinstance(self.format, str) and self.format in tv_tensors.BOX_FIELDS):
            raise UsageError(
                f'fb.Boxes takes format="xyxy", "xywh" or "cxcywh", not {self.format!r}.'
            )

    @property
    def _field(self) -> Field:
        return tv_tensors.BOX_FIELDS[self.format]


@dataclass(frozen=True, eq=False)
class Keypoints(Mark):
    """Mark a field as (x, y) points in pixels: N×2, or N×K×2 for N objects.

        fb.Keypoints(faces, flip_pairs=[(0, 1), (3, 4)])  # the eyes, and the corners of the mouth

    A missing point is NaN. `flip_pairs` lists the indices of the left and right points that a flip
    swaps. Flips require it, so pass `[]` if no points swap. With `flip_pairs`, a K×2 array is one
    object. A batch holds a list with each sample's float32 points.
    """

    array: Any
    flip_pairs: Sequence[Sequence[int]] | None = None

    def __post_init__(self) -> None:
        if self.flip_pairs is None:
            return
        given = as_numbers(self.flip_pairs)
        pairs = tuple(map(tuple, given.tolist())) if given.ndim == 2 else ()
        if (given.size and not pairs) or not annotations.are_pairs(pairs):
            raise UsageError(
                "fb.Keypoints takes flip_pairs such as [(1, 2), (3, 4)], with each point in at "
                f"most one pair, not {self.flip_pairs!r:.200}."
            )
        object.__setattr__(self, "flip_pairs", pairs)

    @property
    def _field(self) -> Field:
        pairs: Any = () if self.flip_pairs is None else (self.flip_pairs,)
        return Field("", "", Role.KEYPOINTS, flip_pairs=pairs)


@dataclass(frozen=True, eq=False)
class Packed(Mark):
    """A value that was read from a pack, with the field that the pack has for it."""

    array: Any
    field: Field

    @property
    def _field(self) -> Field:
        return self.field


def field_of(value: Any) -> Field | None:
    """Return the unnamed field for a mark or a torchvision tensor, or else `None`."""
    return value._field if isinstance(value, Mark) else tv_tensors.field_of(value)


def dotted(key: Any) -> str:
    """A field's key as errors name it."""
    return ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
