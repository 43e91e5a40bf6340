"""Read rows of a TIFF through tifffile, decoding only the strips or tiles that hold them.

Each sample of each page is a band. Overviews and transparency masks are left out, and the numbers
are as stored: no palette, orientation or scale is applied.
"""

import contextlib
import importlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.media.images import BadMediaError
from forebay.media.rasters.reader import RasterReader

_FEW_BANDS = 32
_GDAL_NODATA = 42113


@contextlib.contextmanager
def _as_bad_media() -> Iterator[None]:
    try:
        yield
    except (BadMediaError, MemoryError):
        raise
    except Exception as error:  # tifffile and its codecs raise a dozen kinds of error.
        reason = str(error).rstrip(".") or type(error).__name__
        raise BadMediaError(f"is a TIFF that cannot be read: {reason}") from None


@contextlib.contextmanager
def open_tiff(file: BinaryIO) -> Iterator[RasterReader]:
    try:
        tifffile = importlib.import_module("tifffile")
        importlib.import_module("imagecodecs")
    except ImportError:
        raise UsageError(
            "Reading a TIFF as a raster needs tifffile and imagecodecs.\n"
            "Install them with: pip install 'forebay[tiff]'"
        ) from None
    with _as_bad_media():
        tiff = tifffile.TiffFile(file)
    with tiff:
        with _as_bad_media():
            reader = _reader(tiff)
        yield reader


def _reader(tiff: Any) -> RasterReader:
    found = [page.aspage() for page in tiff.pages]
    pages = [_Page(page) for page in found if not (page.is_reduced or page.is_mask)]
    if not pages:
        raise BadMediaError("is a TIFF with no picture in it")
    (height, width), dtype = pages[0].size, pages[0].dtype
    if any((page.size, page.dtype) != (pages[0].size, dtype) for page in pages):
        raise BadMediaError(
            "has pages of different sizes or dtypes, which cannot be bands of one raster; give "
            "the page that you want as an array"
        )
    bands = sum(page.bands for page in pages)
    stated = (tiff.shaped_metadata or [{}])[0].get("shape", ())
    planes = (tiff.imagej_metadata or {}).get("images", 0)
    if max(math.prod(stated) // max(height * width, 1), planes) > bands:
        raise BadMediaError(
            "describes more pages than it lists, so it is cut short or was saved in ImageJ's way "
            "for very large stacks; save it again as a BigTIFF"
        )
    nodata = _declared_nodata(found[0])
    if _has_a_page_a_row(tiff, tuple(stated), (len(pages), height, width)):

        def read_pages(top: int, bottom: int) -> Array:
            return np.stack([page.whole()[..., 0] for page in pages[top:bottom]])

        return RasterReader((len(pages), height, width), dtype, read_pages, nodata)

    def read(top: int, bottom: int) -> Array:
        planes, first = np.empty((bands, bottom - top, width), dtype), 0
        for page in pages:
            page.fill(planes[first : first + page.bands], top)
            first += page.bands
        return planes.transpose(1, 2, 0)

    return RasterReader((height, width, bands), dtype, read, nodata)


def _declared_nodata(page: Any) -> float | None:
    try:
        value = float(str(page.tags.valueof(_GDAL_NODATA)).replace(",", "."))
    except ValueError:
        return None
    with np.errstate(over="ignore"):  # The text may have more digits than the pixels hold.
        return float(np.float32(value))


def _has_a_page_a_row(tiff: Any, stated: tuple[int, ...], shape: tuple[int, int, int]) -> bool:
    """Whether the pages are the rows of an H×W×C array, as `tifffile.imwrite` saves many bands.

    Such a file looks the same as one of C×H×W, so only the lengths of the axes tell them apart.
    """
    if stated != shape:
        return False
    if axes := tiff.shaped_metadata[0].get("axes"):
        return bool(axes.upper().startswith("YX"))
    first, middle, last = shape
    if middle == last or (first < min(middle, last) and (first <= _FEW_BANDS or last > _FEW_BANDS)):
        return False
    if last < min(first, middle) and (first == middle or last <= _FEW_BANDS):
        return True
    raise BadMediaError(
        f"holds an array of the shape {shape}, whose bands could be first or last; save it with "
        'metadata={"axes": "YXC"} or {"axes": "CYX"}, or give its values as an H×W×C array'
    )


class _Page:
    """One page. It keeps the segments that reach below the last rows read, for the next ones."""

    def __init__(self, page: Any) -> None:
        self._page, self._file = page, page.parent.filehandle
        self._planes, depth, height, width, self._samples = page.shaped
        if depth != 1 or page.dtype is None:
            raise BadMediaError("is a TIFF of a volume or of an unusual type; give it as an array")
        self.size, self.dtype = (height, width), np.dtype(page.dtype)
        self.bands: int = self._planes * self._samples
        self._kept: dict[int, Array | None] = {}
        ends = (at + n for at, n in zip(page.dataoffsets, page.databytecounts, strict=True))
        if max(ends, default=0) > self._file.size:
            raise BadMediaError("is cut short: some of its pixels lie past the end of the file")

    def whole(self) -> Array:
        planes = np.empty((self.bands, *self.size), self.dtype)
        self.fill(planes, 0)
        return planes.transpose(1, 2, 0)

    def fill(self, out: Array, top: int) -> None:
        """Fill bands×h×W with the rows from `top` on."""
        by_plane = out.reshape(self._planes, self._samples, *out.shape[1:])
        with _as_bad_media():
            (self._fill_plain if self._page.is_final else self._fill_segments)(by_plane, top)

    def _fill_plain(self, out: Array, top: int) -> None:
        """Read uncompressed rows where they lie, since one strip may hold a whole scene."""
        (height, width), rows = self.size, out.shape[2]
        dtype = self.dtype.newbyteorder(self._page.parent.byteorder)
        row_bytes = width * self._samples * dtype.itemsize
        for plane, target in enumerate(out):
            self._file.seek(self._page.dataoffsets[0] + (plane * height + top) * row_bytes)
            values = np.frombuffer(self._file.read(rows * row_bytes), dtype)
            target[...] = values.reshape(rows, width, -1).transpose(2, 0, 1)

    def _fill_segments(self, out: Array, top: int) -> None:
        page, (height, width), bottom = self._page, self.size, top + out.shape[2]
        is_tiled = page.is_tiled
        tall, wide = (page.tilelength, page.tilewidth) if is_tiled else (page.rowsperstrip, width)
        down, across = -(-height // tall), -(-width // wide)
        kept, self._kept = self._kept, {}
        for plane, row, column in itertools.product(
            range(self._planes), range(top // tall, -(-bottom // tall)), range(across)
        ):
            number = (plane * down + row) * across + column
            values = kept.pop(number) if number in kept else self._segment(number)
            start, stop = max(top, row * tall), min(bottom, (row + 1) * tall)
            if stop < min((row + 1) * tall, height):
                self._kept[number] = values
            target = out[plane, :, start - top : stop - top, column * wide : (column + 1) * wide]
            if values is None:
                target[...] = page.nodata
                continue
            part = values[:, start - row * tall : stop - row * tall, : target.shape[2]]
            if part.shape != target.shape:
                raise BadMediaError("is damaged: a strip or tile lacks some of its pixels")
            target[...] = part

    def _segment(self, number: int) -> Array | None:
        """A strip or a tile as samples×h×w, or `None` if a sparse file leaves it out."""
        page = self._page
        if not (page.dataoffsets[number] and page.databytecounts[number]):
            return None
        self._file.seek(page.dataoffsets[number])
        data = self._file.read(page.databytecounts[number])
        values, *_ = page.decode(
            data, number, jpegtables=page.jpegtables, jpegheader=page.jpegheader
        )
        return np.moveaxis(np.asarray(values[0]), 2, 0)
