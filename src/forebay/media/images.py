"""Decode image files to RGB: entirely, or only a box if the file has a crop index.

The pixels are those of Pillow's `convert("RGB")`. To be decoded whole, ordinary JPEGs go to
simplejpeg, which wraps the same libjpeg-turbo, holds the GIL for less time and decodes into our
memory. Files that it rejects go to Pillow. A user's file first passes `_as_shown`, which draws
transparency and refuses what RGB cannot hold. A file in a pack has passed it already.
"""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import simplejpeg
from PIL import Image, ImageFile, UnidentifiedImageError

from forebay._system.arrays import Array, Bytes
from forebay.media import image_content
from forebay.media import orientation as orientations
from forebay.media.jpeg import crop, header
from forebay.media.jpeg.index import build_index

Resize: TypeAlias = int | tuple[int, int] | None
Turn: TypeAlias = Callable[[bytes], contextlib.AbstractContextManager[Any]]

MOST_PIXELS = 1 << 28

_RESIZED_QUALITY = 90
# The result takes three bytes a pixel. Pillow holds four, and four more while it turns an image.
_UNCROPPED_BYTES_PER_PIXEL = 12
_STRIP_PIXELS = 1 << 18
# libjpeg fills in the blocks that it cannot read, and Pillow hides these reports of it.
_JPEG_DAMAGE = "premature end of data segment", "bad Huffman code", "instead of RST"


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
    suffix: str = ""
    """The ending of its new format, if the file was encoded again."""


def prepare(
    data: bytes,
    resize: Resize,
    rotate: bool,
    turn: Turn = contextlib.nullcontext,
    lossless: bool = False,
) -> StoredImage:
    """Check that an image decodes, measure it, and index it if it is a plain JPEG.

    Pixels are in memory only inside the context `turn(data)`, which lets the caller limit memory.
    A resized image becomes a JPEG, or with `lossless` a PNG.
    """
    suffix = ""
    if not _is_jpeg(data) or resize is not None:
        with turn(data):
            if shown := _as_shown(data, rotate):
                data, suffix = as_png(np.asarray(shown)), "png"
            if resize is not None and (smaller := _resized(data, resize, rotate, lossless)):
                data, suffix = smaller, "png" if lossless else "jpg"
    jpeg = header.parse(data)
    if jpeg and not (rotate and orientation(data) != 1):
        _check_pixels(jpeg.height, jpeg.width)
        if index := build_index(data, jpeg):
            return StoredImage(data, jpeg.height, jpeg.width, index, suffix)
    with turn(data):
        height, width, _ = decode(as_array(data), rotate, strict=True).shape
    return StoredImage(data, height, width, b"", suffix)


def decode_source(data: Bytes, rotate: bool, scratch: Bytes | None = None) -> Bytes:
    """Decode a user's file to the pixels that it would have in a pack."""
    shown = _as_shown(data, rotate)
    return _rgb(shown, scratch) if shown else decode(data, rotate, scratch, strict=True)


def _as_shown(data: Bytes | bytes, rotate: bool) -> Image.Image | None:
    """The picture as RGB if it has transparency. Raises if RGB would drop some of the file."""
    if _is_jpeg(data):
        return None
    with _opened(data) as image:
        if problem := image_content.problem_of(image, bytes(data[:32])):
            raise BadMediaError(problem)
        flat = image_content.flattened(image)
        return flat and orientations.turned(flat, orientations.of_image(image) if rotate else 1)


def _is_jpeg(data: Bytes | bytes) -> bool:
    return bytes(data[:2]) == b"\xff\xd8"


def orientation(data: Bytes | bytes) -> int:
    """The EXIF orientation that is yet to be applied, from 1 (upright) to 8."""
    if not orientations.may_be_in(file := bytes(data)):
        return 1
    with _opened(file) as image:
        return orientations.of_image(image)


def turned_mask(file: bytes, turn: int) -> bytes:
    """Apply the orientation `turn` to a mask. The new file has the same numbers, and no EXIF."""
    check_mask(as_array(file))
    with _opened(file) as image:
        return as_mask_file(orientations.turned(image, turn).copy())


def as_mask_file(mask: Image.Image) -> bytes:
    """A file with the mask's numbers and palette, and nothing else."""
    mask.info.clear()
    mask.save(buffer := io.BytesIO(), "TIFF" if mask.mode in ("I", "F", "CMYK") else "PNG")
    return buffer.getvalue()


def pillow_array(image: Image.Image) -> Array:
    """The values of an image that is already in memory: one channel of any depth, or RGB."""
    is_single_channel = image.mode.startswith(("I", "F")) or image.mode == "L"
    return np.array(image if is_single_channel else image.convert("RGB"))


def pillow_numbers(image: Image.Image) -> Array:
    """As `pillow_array`, but a palette is not applied, and one bit becomes 0 or 1."""
    return np.array(image, np.uint8) if image.mode in ("P", "1") else pillow_array(image)


def header_of(file: bytes) -> ImageFile.ImageFile:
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


def measure(data: Bytes, rotate: bool = False) -> tuple[int, int]:
    """Height and width as the file's header gives them, or when upright if `rotate` is true."""
    if not (size := _ordinary_jpeg_size(data)):
        with _opened(data) as image:
            size = image.height, image.width
    return size[::-1] if rotate and orientation(data) >= orientations.FIRST_SIDEWAYS else size


def decode(
    data: Bytes, rotate: bool = False, scratch: Bytes | None = None, *, strict: bool = False
) -> Bytes:
    """Decode the whole image to H×W×3. The result may be a view of `scratch`, which must fit it.

    `strict` refuses a JPEG that has blocks which libjpeg cannot read.
    """
    turn = orientation(data) if rotate else 1
    if (turn == 1 or strict) and _ordinary_jpeg_size(data):
        try:
            pixels: Bytes = simplejpeg.decode_jpeg(data, "RGB", False, False, buffer=scratch)
        except ValueError as error:
            if strict and any(report in str(error) for report in _JPEG_DAMAGE):
                raise BadMediaError(f"is damaged: {error}") from None
        else:
            if turn == 1:
                return pixels
            return _rgb(orientations.turned(Image.fromarray(pixels), turn), scratch)
    with _opened(data) as image:
        return _rgb(image, scratch, turn)


def decode_mask(data: Bytes, rotate: bool = False) -> Array:
    """The stored numbers, with no palette applied: H×W, or H×W×C if the file has colours."""
    with _opened(data) as image:
        values = np.array(orientations.turned(image, orientation(data) if rotate else 1))
    return values.astype(np.uint8 if values.dtype in (bool, np.uint8) else np.int32, copy=False)


def check_mask(data: Bytes) -> None:
    """Raise an error for a file whose numbers `decode_mask` would change or drop."""
    with _opened(data) as image:
        if image_content.has_pages(image):
            raise BadMediaError("has several pages or frames; give them as an N×H×W array")
        if image.mode == "F":
            values = np.asarray(image)
            if not ((np.abs(values) < 1 << 31) & (values == np.rint(values))).all():
                raise BadMediaError("holds floats that are not class numbers; give it as an array")
        elif image_content.is_deep(image, bytes(data[:32])) and not image.mode.startswith("I"):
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
    if content.startswith(image_content.TIFF_SIGNATURES):
        return (
            "is a TIFF that Pillow cannot read. If it has many bands or deep ones, "
            + image_content.AS_RASTER
        )
    return "is not an image that Pillow can read"


def _rgb(image: Image.Image, scratch: Bytes | None, turn: int = 1) -> Bytes:
    """Convert a strip of rows at a time, because Pillow hands over pixels by way of two copies."""
    # Pillow opens 16-bit PGM as "I", though its values fit 16 bits.
    sixteen_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    if image.mode in ("I", "F") and not sixteen_bits:
        raise BadMediaError(
            "has 32 bits a pixel, so its range is unknown; save it with 8, or "
            + image_content.AS_RASTER
        )
    image.load()
    image = orientations.turned(image, turn)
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


def _resized(
    data: bytes, resize: int | tuple[int, int], rotate: bool, lossless: bool
) -> bytes | None:
    """A file of the given size or short side, or `None` if the image can stay as it is."""
    if isinstance(resize, int) and min(measure(as_array(data))) <= resize:
        return None
    pixels = decode(as_array(data), rotate, strict=True)
    size = resized_size(pixels.shape[:2], resize)
    if size == pixels.shape[:2]:
        return None
    if not lossless:
        return as_jpeg(pixels, size)
    is_grey = header_of(data).mode in ("1", "L", "LA")
    return as_png(np.asarray(_scaled(pixels[..., 0] if is_grey else pixels, size)))


def _scaled(pixels: Bytes, size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR)


def resized_size(size: tuple[int, ...], resize: Resize) -> tuple[int, int]:
    """Apply `resize=` to a height and width. A single number never enlarges."""
    if isinstance(resize, int):
        short = min(resize, *size)
        return short * size[0] // min(size), short * size[1] // min(size)
    return resize or (size[0], size[1])


def as_jpeg(pixels: Bytes, size: tuple[int, int]) -> bytes:
    if max(size) > 65_500:
        raise BadMediaError("is too long for a JPEG, even when resized")
    _scaled(pixels, size).save(buffer := io.BytesIO(), "JPEG", quality=_RESIZED_QUALITY)
    return buffer.getvalue()


def as_png(pixels: Bytes) -> bytes:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
