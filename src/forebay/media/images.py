"""Decode image files to RGB: entirely, or only a box if the file has a crop index.

The pixels are those of Pillow's `convert("RGB")`. To be decoded whole, ordinary JPEGs go to
simplejpeg, which wraps the same libjpeg-turbo, holds the GIL for less time and decodes into our
memory. Files that it rejects go to Pillow, so that Pillow alone decides what is an error.
"""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from forebay._system.arrays import Array, Bytes
from forebay.media import losses
from forebay.media.jpeg import crop, header
from forebay.media.jpeg.index import build_index

Resize: TypeAlias = int | tuple[int, int] | None
Turn: TypeAlias = Callable[[bytes], contextlib.AbstractContextManager[Any]]

MOST_PIXELS = 1 << 28

_RESIZED_QUALITY = 90
# The result takes three bytes a pixel. Pillow holds four, and four more while it turns an image.
_UNCROPPED_BYTES_PER_PIXEL = 12
_STRIP_PIXELS = 1 << 18


class BadMediaError(Exception):
    """Bytes that cannot be used. The message completes a sentence that starts with their name.

    `part` names one file of a sample that has several. `of_transform` means that the sample is
    valid but does not suit the transform.
    """

    def __init__(self, problem: str = "", part: str = "", *, of_transform: bool = False) -> None:
        super().__init__(problem)
        self.part, self.of_transform = part, of_transform

    def describe_sample(self, sample: str) -> str:
        return f"{sample}/{self.part}" if self.part else sample


@dataclass(frozen=True)
class StoredImage:
    """An image as a pack holds it."""

    data: bytes
    height: int
    width: int
    crop_index: bytes
    reencoded: bool
    loss: str = ""


def prepare(
    data: bytes, resize: Resize, rotate: bool, turn: Turn = contextlib.nullcontext
) -> StoredImage:
    """Check that an image decodes, measure it, and index it if it is a plain JPEG.

    Pixels are in memory only inside the context `turn(data)`, which lets the caller limit memory.
    """
    reencoded, lost = False, loss(as_array(data))
    if resize is not None:
        with turn(data):
            smaller = _resized(data, resize, rotate)
        data, reencoded = smaller or data, bool(smaller)
    jpeg = header.parse(data)
    if jpeg and not (rotate and _is_rotated(data)):
        _check_pixels(jpeg.height, jpeg.width)
        if index := build_index(data, jpeg):
            return StoredImage(data, jpeg.height, jpeg.width, index, reencoded, lost)
    with turn(data):
        height, width, _ = decode(as_array(data), rotate).shape
    return StoredImage(data, height, width, b"", reencoded, lost)


def loss(data: Bytes) -> str:
    """Return the message from `losses` for what `decode` drops from this file, or ""."""
    if bytes(data[:2]) == b"\xff\xd8":
        return ""
    with _opened(data) as image:
        return losses.of_image(image, bytes(data[:32]))


def orientation(source: bytes | Image.Image) -> int:
    """The EXIF orientation that is yet to be applied, from 1 (upright) to 8."""
    if isinstance(source, bytes):
        with _opened(source) as image:
            return orientation(image)
    # Pillow turns a TIFF by itself, and would decode all of a PNG to look for EXIF data.
    if source.format == "TIFF" or (source.format == "PNG" and "exif" not in source.info):
        return 1
    value = source.getexif().get(ExifTags.Base.Orientation, 1)
    return int(value) if value in range(1, 9) else 1


def pillow_array(image: Image.Image) -> Array:
    """The values of an image that is already in memory: one channel of any depth, or RGB."""
    is_single_channel = image.mode.startswith(("I", "F")) or image.mode == "L"
    return np.array(image if is_single_channel else image.convert("RGB"))


def pillow_numbers(image: Image.Image) -> Array:
    """As `pillow_array`, but a palette is not applied, and one bit becomes 0 or 1."""
    return np.array(image, np.uint8) if image.mode in ("P", "1") else pillow_array(image)


def header_of(file: bytes) -> Image.Image:
    """A Pillow image that has the file's mode, size and format, and whose pixels are not read."""
    with _opened(file) as image:
        return image


def channels_first(value: Any) -> Any:
    """A Pillow image, or a numpy array that is H×W×C, as C×H×W. Anything else stays as it is."""
    if isinstance(value, Image.Image):
        value = np.atleast_3d(pillow_array(value))
    if not isinstance(value, np.ndarray) or value.ndim != 3:
        return value
    first, _, last = value.shape
    interleaved = last in (1, 3, 4) or (first not in (1, 3, 4) and last < first)
    return value.transpose(2, 0, 1) if interleaved else value


def as_array(data: bytes) -> Bytes:
    return np.frombuffer(data, np.uint8)


def scratch_bytes(height: int, width: int, file_bytes: int, indexed: bool) -> int:
    """The most memory that decoding takes. Arrays of arguments give an array."""
    cropped = crop.scratch_bytes(height, width)
    uncropped = _UNCROPPED_BYTES_PER_PIXEL * height * width + file_bytes
    return indexed * cropped + (1 - indexed) * uncropped


def measure(data: Bytes) -> tuple[int, int]:
    """Height and width as the file's header gives them."""
    if size := _ordinary_jpeg_size(data):
        return size
    with _opened(data) as image:
        return image.height, image.width


def decode(data: Bytes, rotate: bool = False, scratch: Bytes | None = None) -> Bytes:
    """Decode the whole image to H×W×3. The result may be a view of `scratch`, which must fit it."""
    if not rotate and _ordinary_jpeg_size(data):
        with contextlib.suppress(ValueError):
            return simplejpeg.decode_jpeg(data, "RGB", False, False, buffer=scratch)  # type: ignore[no-any-return]
    with _opened(data) as image:
        return _rgb(image, rotate, scratch)


def decode_mask(data: Bytes, rotate: bool = False) -> Array:
    """The stored numbers, with no palette applied: H×W, or H×W×C if the file has colours."""
    with _opened(data) as image:
        if rotate:
            ImageOps.exif_transpose(image, in_place=True)
        values = np.array(image)
    return values.astype(np.uint8 if values.dtype in (bool, np.uint8) else np.int32, copy=False)


def check_mask(data: Bytes) -> None:
    """Raise an error for a file whose numbers `decode_mask` would change."""
    with _opened(data) as image:
        lost = losses.of_image(image, bytes(data[:32]))
        if image.mode == "F":
            values = np.asarray(image)
            if not ((np.abs(values) < 1 << 31) & (values == np.rint(values))).all():
                raise BadMediaError("holds floats that are not class numbers; give it as an array")
        elif lost == losses.DEEP_IMAGE and not image.mode.startswith("I"):
            raise BadMediaError(
                "has several channels of 16 bits, which would be cut to 8; save it with one channel"
            )


def decode_box(data: Bytes, index: Bytes, box: list[int], scratch: Bytes) -> Bytes:
    """Decode a box (top, left, bottom, right) into `scratch`, and return a view of it."""
    top, left, bottom, right = box
    if not crop.decode(data, index, top, left, bottom, right, scratch):
        raise BadMediaError("is damaged: its crop index does not fit its image data")
    return scratch[: 3 * (bottom - top) * (right - left)].reshape(bottom - top, -1, 3)


def _ordinary_jpeg_size(data: Bytes) -> tuple[int, int] | None:
    if len(data) < 2 or data[0] != 0xFF or data[1] != 0xD8:
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # KeyError: a subsampling that simplejpeg has no name for.
        return None
    _check_pixels(height, width)
    return (height, width) if colours in ("YCbCr", "Gray") else None


def _check_pixels(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise BadMediaError(
            f"is too large: {width:,}×{height:,} pixels, and the limit is {MOST_PIXELS:,}"
        )


@functools.cache
def _formats() -> list[str]:
    Image.init()
    # To read EPS, Pillow would run the file as a program, in Ghostscript.
    return [name for name in Image.ID if name != "EPS"]


@contextlib.contextmanager
def _opened(data: Bytes | bytes) -> Iterator[ImageFile.ImageFile]:
    """Open an image in Pillow, and turn errors inside the block into `BadMediaError`."""
    content = bytes(data)
    try:
        with Image.open(io.BytesIO(content), formats=_formats()) as image:
            _check_pixels(image.height, image.width)
            yield image
    except (BadMediaError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise BadMediaError(_describe_non_image(content)) from None
    except Image.DecompressionBombError as error:
        raise BadMediaError(f"is too large for Pillow: {str(error).rstrip('.')}") from None
    except Exception as error:  # Pillow's readers raise a dozen kinds of error on bad bytes.
        problem = "is cut short" if "truncated" in str(error).lower() else "is damaged"
        raise BadMediaError(
            f"{problem}: {str(error).rstrip('.') or type(error).__name__}"
        ) from None


def _describe_non_image(content: bytes) -> str:
    start = content[:200].lstrip().lower()
    if not content:
        return "is empty"
    if start.startswith((b"<!doctype html", b"<html")):
        return "is a web page, not an image"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not an image"
    if start.startswith(b"\xff\xd8"):
        return "is a JPEG that Pillow cannot read (a damaged header, or 12 bits a sample)"
    return "is not an image that Pillow can read"


def _rgb(image: Image.Image, rotate: bool, scratch: Bytes | None) -> Bytes:
    """Convert a strip of rows at a time, because Pillow hands over pixels by way of two copies."""
    # Pillow opens 16-bit PGM as "I", though its values fit 16 bits.
    sixteen_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    if image.mode in ("I", "F") and not sixteen_bits:
        raise BadMediaError("has 32 bits a pixel, so its range is unknown; save it with 8 or 16")
    image.load()
    if rotate:
        ImageOps.exif_transpose(image, in_place=True)
    image.info.pop("transparency", None)  # Dropped either way; this way without a warning.
    width, height = image.size
    if scratch is None or len(scratch) < 3 * height * width:
        scratch = np.empty(3 * height * width, np.uint8)
    pixels = scratch[: 3 * height * width].reshape(height, width, 3)
    rows = max(_STRIP_PIXELS // width, 1)
    for top in range(0, height, rows):
        strip = image if rows >= height else image.crop((0, top, width, min(top + rows, height)))
        if sixteen_bits:
            strip = Image.fromarray((np.asarray(strip) >> 8).astype(np.uint8))
        rgb = strip if strip.mode == "RGB" else strip.convert("RGB")
        pixels[top : top + rows] = np.asarray(rgb)
    return pixels


def _is_rotated(data: bytes) -> bool:
    with _opened(data) as image:
        return bool(image.getexif().get(ExifTags.Base.Orientation, 1) != 1)


def _resized(data: bytes, resize: int | tuple[int, int], rotate: bool) -> bytes | None:
    """A JPEG of the given size or short side, or `None` if the image can stay as it is."""
    if isinstance(resize, int) and min(measure(as_array(data))) <= resize:
        return None
    pixels = decode(as_array(data), rotate)
    size = resized_size(pixels.shape[:2], resize)
    return None if size == pixels.shape[:2] else as_jpeg(pixels, size)


def resized_size(size: tuple[int, ...], resize: Resize) -> tuple[int, int]:
    """Apply `resize=` to a height and width. A single number never enlarges."""
    if isinstance(resize, int):
        short = min(resize, *size)
        return short * size[0] // min(size), short * size[1] // min(size)
    return resize or (size[0], size[1])


def as_jpeg(pixels: Bytes, size: tuple[int, int]) -> bytes:
    if max(size) > 65_500:
        raise BadMediaError("is too long for a JPEG, even when resized")
    image = Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR)
    image.save(buffer := io.BytesIO(), "JPEG", quality=_RESIZED_QUALITY)
    return buffer.getvalue()


def as_png(pixels: Bytes) -> bytes:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
