import os
from typing import Any

import numpy as np
import xxhash

from forebay._system.arrays import Array, Bytes
from forebay._system.sizes import MIB
from forebay.data.codecs.array import storable
from forebay.data.codecs.stored import StoredCodec
from forebay.errors import DataError, UsageError

_HASHED_STRETCHES, _STRETCH_BYTES = 256, MIB


class AttachedCodec(StoredCodec):
    """A field held in a user's array, which is not copied. No pack or catalogue lists it."""

    name = "attached"

    def __init__(self, name: str, array: Array) -> None:
        self.field = self.new_field(name, dtype=array.dtype.name, shape=array.shape[1:])
        self._array, self._map = np.asarray(array), _map_under(array)
        self.memory_bytes = 0 if self._map is not None else array.nbytes
        self.identity = self._fingerprint()

    def _fingerprint(self) -> str:
        """Hash all the rows, or evenly spaced stretches if reading all would take long."""
        field, rows = self.field, len(self._array)
        state = xxhash.xxh3_64(repr((field.name, field.dtype, field.shape)).encode())
        stretch_rows = max(_STRETCH_BYTES // max(field.nbytes, 1), 1)
        stretches = -(-rows // stretch_rows)
        hashed = min(stretches, _HASHED_STRETCHES)
        for number in range(hashed):
            start = number * (stretches - 1) // max(hashed - 1, 1) * stretch_rows
            state.update(self._array[start : start + stretch_rows].astype(field.dtype).tobytes())
        return state.hexdigest()

    def value(self, index: int, record: Bytes) -> Any:
        return np.array(self._array[index], self.field.dtype, order="C")[()]

    def take(self, indices: Array) -> Array:
        # Unlike indexing, `np.take` would first copy all of an array that is not contiguous.
        return self._array[indices]

    def __reduce__(self) -> tuple[Any, ...]:
        array, mapped = self._array, self._map
        if mapped is None or mapped.mode == "c" or not os.path.isfile(mapped.filename or ""):
            return AttachedCodec, (self.field.name, array)
        offset = mapped.offset + array.ctypes.data - mapped.ctypes.data
        view = mapped.filename, array.shape, array.dtype, offset, array.strides
        return _map_again, (self.field.name, self.identity, *view)


def _map_under(array: Array) -> "np.memmap[Any, Any] | None":
    """The whole memory map of which the array is a view."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and array.base is not None else None


def _map_again(
    name: str,
    identity: str,
    path: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...],
) -> AttachedCodec:
    try:
        array: Array = np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)
    except (OSError, TypeError, ValueError) as error:
        message = f"{path}, which holds the field {name}, cannot be mapped: {error}."
        raise DataError(message) from None
    if (codec := AttachedCodec(name, array)).identity != identity:
        raise DataError(f"{path} has changed since this Dataset was pickled.")
    return codec


def attach(name: str, given: Any, samples: int) -> AttachedCodec:
    try:
        array = given.detach().cpu().numpy() if hasattr(given, "detach") else np.asanyarray(given)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The field {name} cannot be a numpy array: {error}\n"
            "Give rows of one shape, in a dtype such as float16 or float32."
        ) from None
    if not storable(array.dtype) or isinstance(array, np.ma.MaskedArray):
        raise UsageError(
            f"The field {name} must be an array of numbers, and is a {type(given).__name__} of "
            f"{array.dtype}. Pack text and other values with the samples."
        )
    if array.shape[:1] != (samples,):
        raise UsageError(
            f"The field {name} needs a row for each of the {samples:,} samples, and has the shape "
            f"{array.shape}.\nIf its rows are those of a larger dataset, add it before the subset."
        )
    return AttachedCodec(name, array)
