"""The tensors of a safetensors file, read in pieces and past the page cache.

The safetensors library checks the file. It maps all of it and does not say where a tensor lies, so
the places are taken from the header here.
"""

import json
import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from forebay._system.arrays import Bytes, allocate
from forebay._system.reading import PAGE, File
from forebay._system.sizes import round_up
from forebay.errors import DataError
from forebay.memory.weights.sources import PIECE_BYTES, Source

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_LENGTH = struct.Struct("<Q")
_MOST_ELEMENTS = 1 << 59


class TensorFile:
    """It stays open while any of its tensors is in use, so it may be deleted or replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = File(path)
            with safetensors.safe_open(path, "np") as checked:
                self.metadata: dict[str, str] = checked.metadata() or {}
        except FileNotFoundError:
            raise DataError(f"{path} does not exist.") from None
        except ValueError:
            raise DataError(f"{str(path)!r} cannot be the name of a file.") from None
        except (OSError, safetensors.SafetensorError) as error:
            raise DataError(f"{path} is damaged, or is no safetensors file: {error}.") from None
        self._stamp = self._current_stamp()
        (length,) = _LENGTH.unpack(self._bytes(0, _LENGTH.size).tobytes())
        self._start = _LENGTH.size + length
        self._header = json.loads(self._bytes(_LENGTH.size, length).tobytes())
        self._header.pop("__metadata__", None)

    def tensors(self) -> dict[str, "StoredTensor"]:
        found = {}
        for name, entry in self._header.items():
            if entry["dtype"] not in DTYPES:
                raise DataError(f"{self.path} has {name} as {entry['dtype']}, which is not read.")
            # The library holds a shape against its bytes, which says nothing if one side is 0.
            if math.prod(side or 1 for side in entry["shape"]) > _MOST_ELEMENTS:
                raise DataError(f"{self.path} is damaged: {name} has the shape {entry['shape']}.")
            start = self._start + entry["data_offsets"][0]
            found[name] = StoredTensor(self, start, DTYPES[entry["dtype"]], tuple(entry["shape"]))
        return found

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.descriptor)
        return status.st_size, status.st_mtime_ns

    def _bytes(self, start: int, nbytes: int) -> Bytes:
        pages = allocate(round_up(start % PAGE + nbytes, PAGE))
        try:
            done = self._file.read_uncached(start, nbytes, pages.data)
        except OSError as error:
            raise DataError(f"Could not read {self.path}: {error.strerror}.") from None
        if done < nbytes or self._current_stamp() != self._stamp:
            raise DataError(
                f"{self.path} was changed while weights were still read from it.\n"
                "Write the new file aside and rename it, as fb.save_weights does."
            )
        return pages[start % PAGE :][:nbytes]

    def pieces(self, start: int, nbytes: int) -> Iterator[Bytes]:
        for at in range(0, nbytes, PIECE_BYTES):
            yield self._bytes(start + at, min(nbytes - at, PIECE_BYTES))


@dataclass(frozen=True)
class StoredTensor(Source):
    """The place, dtype and shape of a tensor in a file."""

    file: TensorFile
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def pieces(self) -> Iterator[Bytes]:
        return self.file.pieces(self.start, self.nbytes)

    def read_into(self, first: int, out: Tensor) -> None:
        width, is_same = self.dtype.itemsize, self.dtype == out.dtype
        for piece in self.file.pieces(self.start + first * width, len(out) * width):
            target, out = out[: len(piece) // width], out[len(piece) // width :]
            if is_same:  # By numpy, since torch would start threads beside those that compute.
                target.view(torch.uint8).numpy()[:] = piece
            else:
                target.copy_(torch.from_numpy(piece.copy()).view(self.dtype))
