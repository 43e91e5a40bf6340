"""Join samples into a batch of the same structure."""

import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from forebay._system.arrays import Array
from forebay._system.sizes import round_up
from forebay.errors import DataError
from forebay.loader.containers import NUMERIC
from forebay.loader.memory import Allocate
from forebay.media.images import channels_first
from forebay.transforms._forms import is_tensor, tuple_like
from forebay.transforms._padding import PixelMask, ToPad
from forebay.transforms._sample import InBatch, Unstacked, UnstackedList


def collate(
    samples: list[Any], allocate: Allocate, arrays: Sequence[Array] = (), *, copies: bool = True
) -> Any:
    """Stack samples into a batch. A field that cannot be stacked becomes a list.

    `InBatch` values refer to `arrays`, and `ToPad` values are padded. With `copies`, unstacked
    arrays are copied, because they may be a dataset's storage and the caller owns the batch.
    """
    return _Collator(allocate, arrays, copies).join(samples, outermost=True)


@dataclass(frozen=True)
class _Collator:
    """Joins the values of each field, recursively."""

    allocate: Allocate
    arrays: Sequence[Array]
    copies: bool

    def join(self, values: list[Any], *, outermost: bool = False) -> Any:
        first = values[0]
        if isinstance(first, InBatch):
            return self.arrays[first.number]
        kinds = set(map(type, values))
        if isinstance(first, Mapping):
            are_mappings = all(issubclass(kind, Mapping) for kind in kinds)
            if not are_mappings or any(v.keys() != first.keys() for v in values):
                raise DataError(
                    f"Samples of one batch have different fields: one has {list(first)}."
                )
            return {name: self.join([v[name] for v in values]) for name in first}
        if any(issubclass(kind, ToPad | PixelMask) for kind in kinds):
            return self._padded([v.to_pad() if isinstance(v, PixelMask) else v for v in values])
        if any(issubclass(kind, UnstackedList) for kind in kinds):
            return list(map(list, values))
        if isinstance(first, Unstacked):
            return self._unstacked(values)
        # Inside a sample, a list of numbers is one field. Any other list is a structure.
        is_numbers = isinstance(first, list) and all(isinstance(n, numbers.Number) for n in first)
        if isinstance(first, tuple | list) and (outermost or not is_numbers):
            if all(isinstance(v, tuple | list) and len(v) == len(first) for v in values):
                fields = zip(*values, strict=True)
                return tuple_like(first, [self.join(list(field)) for field in fields])
            return values
        values = values if kinds == {np.ndarray} else list(map(_leaf, values))
        if (stacked := _stack(values, self.allocate)) is not None:
            return stacked
        copy = True if self.copies else None
        return [
            np.array(v, order="C", copy=copy) if isinstance(v, np.ndarray) else v for v in values
        ]

    def _padded(self, values: list[Any]) -> Any:
        """Pad to one height and width. Instance masks, and clips of unequal length, are a list."""
        if odd := [value for value in values if not isinstance(value, ToPad)]:
            raise DataError(
                "pad= found a field that has the image's height and width in some samples of a "
                f"batch, and the shape {np.shape(odd[0])} in another.\nGive it as fb.Mask(...), "
                "with the size of its image."
            )
        sides = zip(*(value.size for value in values), strict=True)
        size = [round_up(max(side), values[0].multiple) for side in sides]
        shapes = [value.shape_at(size) for value in values]
        dtype, fill = np.result_type(*{value.dtype for value in values}), values[0].fill
        batch: Any
        if len(set(shapes)) == 1 and not isinstance(values[0].array, Unstacked):
            batch = self.allocate((len(values), *shapes[0]), dtype)
        else:
            ends = np.cumsum(list(map(math.prod, shapes)))
            parts = np.split(self.allocate((int(ends[-1]),), dtype), ends[:-1])
            batch = list(map(np.reshape, parts, shapes))
            fill = fill if all(value.fill == fill for value in values) else 0
        for value, out in zip(values, batch, strict=True):
            value.write(out, fill)
        return batch

    def _unstacked(self, values: list[Any]) -> list[Array]:
        """Convert each value to an array. An empty list takes the dtype of the other values."""
        arrays = list(map(np.array if self.copies else np.asarray, values))
        dtype = next((array.dtype for array in arrays if array.size), None)
        return [np.asarray(array, None if array.size else dtype, order="C") for array in arrays]


def _leaf(value: Any) -> Any:
    if isinstance(value, Image.Image):
        return channels_first(value)
    if is_tensor(value):
        try:
            return value.detach().as_subclass(sys.modules["torch"].Tensor).numpy()
        except TypeError:  # A type that numpy lacks, such as bfloat16, or another device.
            return value
    if isinstance(value, list | numbers.Number | np.generic):
        return array if (array := np.asarray(value)).dtype.kind in NUMERIC else value
    return value


def _stack(values: list[Any], allocate: Allocate) -> Any:
    shape = getattr(values[0], "shape", None)
    if shape is not None and all(getattr(value, "shape", None) == shape for value in values):
        if all(map(is_tensor, values)):
            return sys.modules["torch"].stack(values)
        if all(isinstance(value, np.ndarray) and value.dtype.kind in NUMERIC for value in values):
            dtype = np.result_type(*{value.dtype for value in values})
            return np.stack(values, out=allocate((len(values), *shape), dtype))
    return None


def rows_of(batch: Any, part: slice | int) -> Any:
    """Select a slice of a batch's samples, or one sample."""
    if isinstance(batch, dict):
        return {name: rows_of(field, part) for name, field in batch.items()}
    if isinstance(batch, tuple):
        return tuple_like(batch, [rows_of(field, part) for field in batch])
    return rows.item() if isinstance(rows := batch[part], np.generic) else rows
