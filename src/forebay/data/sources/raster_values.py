"""The fields, stamps and copies of rasters that are packed. No large file is read whole."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from forebay._system.remote import Location
from forebay._system.sizes import MIB
from forebay.data import marks
from forebay.data.codecs.preparing import prepare_image
from forebay.data.codecs.raster import RasterCodec
from forebay.data.codecs.record import Record
from forebay.data.sources.in_place import source_bytes
from forebay.data.sources.resizing import resized_raster
from forebay.data.spec import Field
from forebay.data.strings import Strings
from forebay.data.suffixes import suffix_of
from forebay.media.image_content import AS_RASTER
from forebay.media.images import BadMediaError, Resize

_LARGEST_COPY = 64 * MIB


@dataclass(frozen=True, eq=False)
class _LeftInFile(marks.Raster):
    """A raster that is too large to copy, with the state of its file when it was yielded."""

    state: tuple[int, int]

    def check_unchanged(self) -> None:
        with self._reading():
            if _state(self.source) != self.state:
                raise BadMediaError("has changed since it was yielded; give each a file of its own")


def _state(path: Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def field_of(name: str, mark: marks.Raster) -> Field:
    with mark._opened() as raster:
        return RasterCodec.field_for(name, raster)


def size_of(mark: marks.Raster) -> tuple[int, int]:
    with mark._opened() as raster:
        return raster.shape[:2]


def add(record: Record, field: Field, mark: marks.Raster, resize: Resize) -> None:
    if isinstance(mark, _LeftInFile):
        mark.check_unchanged()
    with mark._opened() as raster:
        RasterCodec.add(record, field, resized_raster(raster, resize))


def stamp(mark: marks.Raster) -> tuple[bytes, int]:
    """Bytes that change when the raster does, and its size."""
    if path := mark._path:
        with mark._reading():
            size, changed = _state(path)
        return b"%d %d %b" % (size, changed, bytes(path)), size
    if isinstance(mark.source, bytes):
        return mark.source, len(mark.source)
    with mark._opened() as raster:
        state = xxhash.xxh3_128(f"{raster.shape} {raster.dtype}".encode())
        for strip in raster.strips():
            state.update(np.ascontiguousarray(strip).data)
    return state.digest(), mark.source.nbytes


def copied(mark: marks.Raster) -> marks.Raster:
    """The raster as it is now, since a generator may reuse its array or its file."""
    if not (path := mark._path):
        is_array = isinstance(mark.source, np.ndarray)
        return marks.Raster(np.array(mark.source)) if is_array else mark
    with mark._reading():
        if (state := _state(path))[0] > _LARGEST_COPY:
            return _LeftInFile(path.absolute(), state)
        return marks.Raster(path.read_bytes())


def in_file(path: Location) -> marks.Raster:
    return marks.Raster(path if isinstance(path, Path) else source_bytes(path, in_place=False))


def field_of_folder(name: str, root: Location, keys: Strings) -> Field | None:
    """The field for a folder of TIFFs that no image can hold, or `None` for any other folder.

    Most of five files decide, so that one odd file is a bad sample, and changes nothing else.
    """
    if not all(suffix_of(keys[at]) in ("tif", "tiff") for at in range(len(keys))):
        return None
    chosen = sorted(set(np.linspace(0, len(keys) - 1, 5).astype(int).tolist()))
    fields = [_field_unless_image(name, in_file(root / keys[at])) for at in chosen]
    commonest = max(fields, key=fields.count)
    return commonest if 2 * fields.count(None) < len(fields) else None


def _field_unless_image(name: str, mark: marks.Raster) -> Field | None:
    path = mark._path
    try:
        if path and path.stat().st_size > _LARGEST_COPY:
            field = field_of(name, mark)
            is_photo = field.dtype == "uint8" and field.shape[0] <= marks.MOST_CHANNELS
            return None if is_photo else field
        try:
            prepare_image(path.read_bytes() if path else mark.source, None, False)
        except BadMediaError as problem:
            return field_of(name, mark) if AS_RASTER in str(problem) else None
    except (BadMediaError, OSError):  # It is reported when the file is packed.
        pass
    return None
