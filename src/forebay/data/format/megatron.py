"""Megatron's `.idx` file, which describes the bare tokens of the `.bin` file beside it.

It has a header, each sequence's number of tokens as int32, and then each one's offset as int64.
"""

import struct
from typing import Any

import numpy as np

from forebay._system.remote import Location, open_file
from forebay.errors import DataError

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # The magic, a version, a dtype, sequences and documents.
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def _beside(path: Location, ending: str, other: str) -> Location | None:
    if not path.name.endswith(ending):
        return None
    sibling = path.parent / (path.name.removesuffix(ending) + other)
    return sibling if sibling.is_file() else None


def token_paths(paths: list[Location]) -> list[Location]:
    """Put its `.bin` in place of each `.idx`, unless that is named too."""
    named = set(map(str, paths))
    found = [(path, _beside(path, ".idx", ".bin")) for path in paths]
    return [data or path for path, data in found if not (data and str(data) in named)]


def indexed_dtype(path: Location, size: int) -> tuple[Location, "np.dtype[Any]"] | None:
    """The index of a file of `size` bytes and the dtype that it gives, if the file has one."""
    if (index := _beside(path, ".bin", ".idx")) is None:
        return None
    file = open_file(index)

    def read(offset: int, nbytes: int) -> bytes:
        data = bytearray(nbytes)
        return bytes(data[: file.read(offset, memoryview(data))])

    if not (head := read(0, _HEADER.size)).startswith(_MAGIC):
        return None
    _, version, code, sequences, _ = _HEADER.unpack(head.ljust(_HEADER.size, b"\0"))
    if version != 1 or file.size < _HEADER.size + 12 * sequences:
        raise DataError(f"{index} is damaged, or is not of version 1.\nReplace the file.")
    if code not in _DTYPES:
        raise DataError(
            f"{index} gives the dtype number {code}, which is none of Megatron's integers.\n"
            "If the tokens are integers, move the index away and pass dtype=."
        )
    dtype, expected = np.dtype(_DTYPES[code]), 0
    if sequences:
        (tokens,) = struct.unpack("<i", read(_HEADER.size + 4 * (sequences - 1), 4))
        (offset,) = struct.unpack("<q", read(_HEADER.size + 12 * sequences - 8, 8))
        expected = offset + tokens * dtype.itemsize
    if expected != size:
        raise DataError(
            f"{index} describes {expected:,} bytes of tokens, and {path} has {size:,}.\n"
            "Replace the file that is cut short or out of date."
        )
    return index, dtype
