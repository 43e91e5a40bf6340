"""Open a raster, whose kind of file is told by its content."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from forebay._system.arrays import Array
from forebay.media import image_content, images, npy, png
from forebay.media.images import BadMediaError
from forebay.media.rasters.reader import RasterReader
from forebay.media.rasters.tiff import open_tiff

# An array with at most this many rows, and far more columns and bands, has its bands first.
_FEW_BANDS, _MANY_PIXELS = 16, 32


@contextlib.contextmanager
def open_raster(source: Path | bytes | Array) -> Iterator[RasterReader]:
    """Read only the header of a file. Raises `BadMediaError` or `OSError`."""
    if isinstance(source, np.ndarray):
        yield _of_array(source)
        return
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        start = file.read(8)
        file.seek(0)
        if start.startswith(image_content.TIFF_SIGNATURES):
            with open_tiff(file) as reader:
                yield reader
        elif start.startswith(npy.SIGNATURE):
            yield _of_npy(file) if isinstance(source, Path) else _of_array(npy.read_npy(source))
        elif start == png.SIGNATURE:
            yield _of_png(file.read())
        else:
            raise BadMediaError(
                "is not a TIFF, PNG or .npy file; give its values as an array, or use fb.Image "
                "for a photograph"
                if start
                else "is empty"
            )


def _with_bands(shape: tuple[int, ...]) -> tuple[int, int, int]:
    if len(shape) not in (2, 3):
        raise BadMediaError(f"has the shape {shape}, and a raster is H×W or H×W×C")
    height, width, bands = (*shape, 1)[:3]
    if 0 < height <= _FEW_BANDS and min(width, bands) >= max(_MANY_PIXELS, 2 * height):
        raise BadMediaError(
            f"has the shape {shape}, which looks like C×H×W, and a raster is H×W×C; move the "
            "bands last, with numpy.moveaxis(array, 0, -1)"
        )
    return height, width, bands


def _of_array(values: Array) -> RasterReader:
    shape = _with_bands(values.shape)
    return RasterReader(shape, values.dtype, lambda top, end: np.atleast_3d(values[top:end]))


def _of_npy(file: BinaryIO) -> RasterReader:
    header = npy.read_header(file.read(npy.LONGEST_HEADER), os.fstat(file.fileno()).st_size)
    shape = _with_bands(header.shape)

    def read(top: int, bottom: int) -> Array:
        # A mapping for each call, so that the pages that were read do not stay in the process.
        mapped = np.memmap(file, header.dtype, "r", header.nbytes, shape, header.order)
        return np.array(mapped[top:bottom])

    return RasterReader(shape, header.dtype, read)


def _of_png(data: bytes) -> RasterReader:
    """The stored numbers of every channel. A palette is not applied."""
    if file := png.parse(data):
        shape, decoded = (file.height, file.width, file.channels), list[Array]()

        def read(top: int, bottom: int) -> Array:
            if not decoded:
                if (values := png.decode(file, (0, 0, file.height, file.width))) is None:
                    raise BadMediaError("is damaged: its rows cannot be decoded")
                decoded.append(values)
            return decoded[0][top:bottom]

        return RasterReader(shape, np.dtype(np.uint16 if file.depth == 16 else np.uint8), read)
    image = images.header_of(data)
    if image_content.has_pages(image):
        raise BadMediaError("is an animated PNG; give its frames as bands of an array")
    if image_content.is_deep(image, data[:32]) and not image.mode.startswith("I"):
        raise BadMediaError(
            "is a PNG with several channels of 16 bits that is interlaced, damaged or very "
            "large; save it as a TIFF"
        )
    values = np.atleast_3d(images.decode_mask(images.as_array(data)))
    return _of_array(values if values.dtype == np.uint8 else values.astype(np.uint16))
