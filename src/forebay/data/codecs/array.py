import functools
from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.record import Record
from forebay.data.codecs.stored import MemberCodec
from forebay.data.codecs.tokens import COUNT, INPUT_IDS
from forebay.data.spec import Field
from forebay.media.npy import NUMERIC, read_npy, write_npy

DTYPES = frozenset(np.dtype(code).name for code in "?bBhHiIqQefdFD")


@functools.lru_cache(64)
def dtype_name(dtype: np.dtype) -> str:
    """Return `dtype.name` from a cache, since numpy computes it in Python each time."""
    return dtype.name


def storable(dtype: np.dtype) -> bool:
    return dtype.kind in NUMERIC and dtype_name(dtype) in DTYPES


class ArrayCodec(MemberCodec):
    """An array of numbers of any shape, as a `.npy` file."""

    name, suffix = "array", "npy"

    @classmethod
    def encode(cls, value: Array) -> bytes:
        return write_npy(value)

    @classmethod
    def add(cls, record: Record, field: Field, value: Array) -> None:
        super().add(record, field, value)
        if field.name == INPUT_IDS:
            record.columns[COUNT] = (
                len(value) if value.ndim == 1 and value.dtype.kind in "iu" else 0
            )

    def value(self, index: int, record: Bytes) -> Any:
        """An array with no axis becomes a number."""
        array = read_npy(self.member(index, record))
        return array.copy() if array.ndim else array[()]
