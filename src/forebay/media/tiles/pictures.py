"""Which image files become tiles, and the file that such tiles are unpacked as.

A lossy file would only grow. A file that holds more than its field loads, such as an image of 16
bits, is kept too, so that nothing is lost.
"""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile

from forebay._system.arrays import Array
from forebay.media import image_content, images

_LOSSLESS_FORMATS = "PNG", "BMP", "DIB", "PPM", "GIF", "TGA", "PCX", "QOI", "TIFF"
_IMAGE_MODES = "1", "L", "LA", "P", "RGB", "RGBA"
_MASK_MODES = *_IMAGE_MODES, "I", "I;16", "I;16B", "I;16L"
_PALETTE_BYTES = 3 * 256


class Picture(NamedTuple):
    """H×W or H×W×C values, and for a mask that has a palette, its RGB bytes."""

    pixels: Array
    palette: bytes = b""


def _lossless_header(data: bytes, modes: tuple[str, ...]) -> ImageFile.ImageFile | None:
    if data.startswith(b"\xff\xd8") or (header := images.header_of(data)).mode not in modes:
        return None
    if header.format == "WEBP":
        return header if b"VP8L" in data[:64] else None
    is_lossy = any(name in str(header.info.get("compression")) for name in ("jpeg", "webp"))
    return header if header.format in _LOSSLESS_FORMATS and not is_lossy else None


def _image_header(data: bytes) -> Image.Image | None:
    header = _lossless_header(data, _IMAGE_MODES)
    return None if header is None or image_content.is_deep(header, data[:32]) else header


def is_lossless(data: bytes) -> bool:
    return _lossless_header(data, _MASK_MODES) is not None


def image_suits_tiles(data: bytes) -> bool:
    return _image_header(data) is not None


def read_image(data: bytes, rotate: bool) -> Picture | None:
    """The pixels that the image loads as, if it suits tiles. A grey one gives just one band."""
    if (header := _image_header(data)) is None:
        return None
    pixels = images.decode(images.as_array(data), rotate)
    return Picture(pixels[..., 0] if header.mode in ("1", "L", "LA") else pixels)


def read_mask(data: bytes, rotate: bool) -> Picture | None:
    """The mask's numbers and palette, if it suits tiles."""
    if (header := _lossless_header(data, _MASK_MODES)) is None:
        return None
    numbers = images.decode_mask(images.as_array(data), rotate)
    if numbers.dtype != np.uint8 and numbers.min() >= 0 and numbers.max() < 1 << 16:
        numbers = numbers.astype(np.uint16)
    if header.mode != "P":
        return Picture(numbers)
    with Image.open(io.BytesIO(data), formats=[str(header.format)]) as image:
        return Picture(numbers, bytes(image.getpalette() or ()))


def as_file(picture: Picture) -> bytes:
    """A PNG of H×W×C values, or a TIFF if they have 32 bits."""
    pixels, palette = picture
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if palette and image.mode == "L":
        # With a short palette, Pillow would save too few bits for any number beyond it.
        image.putpalette(palette[:_PALETTE_BYTES].ljust(3 * (int(pixels.max()) + 1), b"\0"))
    image.save(buffer := io.BytesIO(), "TIFF" if image.mode in ("I", "F") else "PNG")
    return buffer.getvalue()


def ending_of(file: bytes) -> str:
    return ".png" if file.startswith(b"\x89PNG") else ".tif"
