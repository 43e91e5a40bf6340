import os
from typing import Any

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.local_paths import local_path
from forebay._system.sizes import MIB
from forebay.data.codecs.array import storable
from forebay.data.codecs.label import LabelCodec
from forebay.data.codecs.row import RowCodec
from forebay.data.files.refusal import not_in_place
from forebay.data.labels import as_classes
from forebay.data.sources.options import Options
from forebay.data.spec import Spec
from forebay.errors import DataError, UsageError


def field_names(count: int) -> list[str]:
    return ["x", "y", *(f"z{number}" for number in range(2, count))][:count]


def is_array(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value).lower().endswith(".npy")
    return hasattr(value, "__array__") and hasattr(value, "__len__")


def is_columns(value: Any) -> bool:
    """Whether `value` is a tuple in which each item holds one field of all samples."""
    parts = value if isinstance(value, tuple) else ()
    return bool(parts) and all(is_array(part) or isinstance(part, list | range) for part in parts)


def _as_array(value: Any, name: str) -> Array:
    if isinstance(value, str | os.PathLike):
        path = local_path(value, f"The field {name}")
        try:
            return np.load(path, "r")  # type: ignore[no-any-return]
        except (OSError, ValueError, EOFError) as error:
            raise DataError(f"Could not read {value} as a .npy file of numbers: {error}") from None
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{name} cannot be made an array ({error}). Pack a list of samples."
        ) from None


class Arrays:
    """A `RowSource` over arrays or memory-mapped `.npy` files of equal length."""

    kind = "arrays"
    slice_bytes = 16 * MIB

    def __init__(self, values: tuple[Any, ...], options: Options) -> None:
        options.allow("A tuple of arrays", "classes")
        if options.in_place:
            raise not_in_place("Arrays are stored as mixed rows, each with a checksum")
        names = field_names(len(values))
        self._arrays = [_as_array(value, name) for value, name in zip(values, names, strict=True)]
        for name, array in zip(names, self._arrays, strict=True):
            if not storable(array.dtype) or not array.ndim or not len(array):
                raise UsageError(
                    f"{name} is {array.dtype} of shape {array.shape}, and must have a row of "
                    "numbers for each sample. For text or unequal rows, pack a list of samples."
                )
        if not any(array.size for array in self._arrays):
            raise UsageError(
                f"x has the shape {self._arrays[0].shape}, so its rows hold no numbers. "
                "Check how the array was made."
            )
        if len(lengths := {len(array) for array in self._arrays}) > 1:
            raise UsageError(f"The arrays must be equally long, and have {sorted(lengths)} rows.")
        self.samples = len(self._arrays[0])
        fields = [
            RowCodec.new_field(name, dtype=array.dtype.name, shape=array.shape[1:])
            for name, array in zip(names, self._arrays, strict=True)
        ]
        self.labels, self.classes = as_classes(
            self._arrays[1] if len(values) == 2 else None, options.classes
        )
        if self.labels is not None:
            fields[1] = LabelCodec.new_field("y", dtype="int64")
            self._arrays[1] = self.labels  # classes= may have renumbered them.
        self.spec = Spec(tuple(fields))

    def fingerprint(self) -> str:
        state = xxhash.xxh3_128()
        for array in self._arrays:
            rows = max(self.slice_bytes // max(array[0].nbytes, 1), 1)
            for start in range(0, len(array), rows):
                state.update(array[start : start + rows].tobytes())
        return state.hexdigest()

    def rows(self, indices: Array) -> list[Array]:
        # In ascending order, a memory map on a hard disk is read in one sweep.
        ascending = np.argsort(indices)
        back = np.argsort(ascending)
        return [array[indices[ascending]][back] for array in self._arrays]


def from_arrays(source: Any, options: Options, storage: Any) -> Arrays | None:
    """Recognise one array or `.npy` file, a tuple of them, or a list of files."""
    if is_array(source):
        return Arrays((source,), options)
    is_files = isinstance(source, list) and all(
        isinstance(name, str | os.PathLike) and is_array(name) for name in source
    )
    if (is_files and source) or (is_columns(source) and is_array(source[0])):
        return Arrays(tuple(source), options)
    return None
