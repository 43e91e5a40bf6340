"""Samples into a batch of the same structure, and a batch into what the caller asked for."""

import numbers
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from forebay._system.arrays import Array
from forebay.errors import DataError
from forebay.transforms._custom import channels_first

Allocate = Callable[[tuple[int, ...], Any], Array]

_NUMERIC = "biufc"


class Unequal(list[Any]):
    """A field that cannot be stacked: an item for each sample."""


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def tuple_like(model: Any, items: list[Any]) -> Any:
    """A tuple, and a named one if `model` is."""
    return model._make(items) if hasattr(model, "_make") else tuple(items)


def collate(samples: list[Any], allocate: Allocate, *, outermost: bool = True) -> Any:
    first = samples[0]
    if isinstance(first, Mapping):
        if any(
            not isinstance(sample, Mapping) or sample.keys() != first.keys() for sample in samples
        ):
            raise DataError(f"Samples of one batch have different fields: one has {list(first)}.")
        return {
            name: collate([s[name] for s in samples], allocate, outermost=False) for name in first
        }
    # Inside a sample, a list of numbers is one field. Any other list is a structure.
    is_numbers = isinstance(first, list) and all(isinstance(item, numbers.Number) for item in first)
    if isinstance(first, tuple | list) and (outermost or not is_numbers):
        if all(
            isinstance(sample, tuple | list) and len(sample) == len(first) for sample in samples
        ):
            fields = zip(*samples, strict=True)
            return tuple_like(
                first, [collate(list(field), allocate, outermost=False) for field in fields]
            )
        return Unequal(samples)
    return _stack([_leaf(sample) for sample in samples], allocate)


def _leaf(value: Any) -> Any:
    if isinstance(value, Image.Image):
        return channels_first(value)
    if _is_tensor(value):
        try:
            return value.detach().as_subclass(sys.modules["torch"].Tensor).numpy()
        except TypeError:  # A type that numpy lacks, such as bfloat16, or another device.
            return value
    if isinstance(value, list | numbers.Number | np.generic):
        return array if (array := np.asarray(value)).dtype.kind in _NUMERIC else value
    return value


def _stack(values: list[Any], allocate: Allocate) -> Any:
    shape = getattr(values[0], "shape", None)
    if shape is not None and all(getattr(value, "shape", None) == shape for value in values):
        if all(map(_is_tensor, values)):
            return sys.modules["torch"].stack(values)
        if all(isinstance(value, np.ndarray) and value.dtype.kind in _NUMERIC for value in values):
            dtype = np.result_type(*{value.dtype for value in values})
            return np.stack(values, out=allocate((len(values), *shape), dtype))
    # Copies, since an item may be the data set's own storage, and the caller owns the batch.
    return Unequal(np.array(v, order="C") if isinstance(v, np.ndarray) else v for v in values)


def each_array(batch: Any, change: Callable[[Any], Any]) -> Any:
    """The batch with `change` applied to each of its numeric arrays and tensors."""
    if isinstance(batch, np.ndarray):
        return change(batch) if batch.dtype.kind in _NUMERIC else batch
    if isinstance(batch, dict):
        return {name: each_array(field, change) for name, field in batch.items()}
    if isinstance(batch, tuple | list):
        items = [each_array(item, change) for item in batch]
        return items if isinstance(batch, list) else tuple_like(batch, items)
    return change(batch) if _is_tensor(batch) else batch


def rows_of(batch: Any, part: slice | int) -> Any:
    """Some samples of a batch, or one."""
    if isinstance(batch, dict):
        return {name: rows_of(field, part) for name, field in batch.items()}
    if isinstance(batch, tuple):
        return tuple([rows_of(field, part) for field in batch])
    return rows.item() if isinstance(rows := batch[part], np.generic) else rows


def batch_bytes(batch: Any) -> int:
    sizes: list[int] = []
    each_array(batch, lambda array: sizes.append(array.nbytes))
    return sum(sizes)


def emptied(batch: Any) -> Any:
    """A batch of the same structure, with no samples."""
    if isinstance(batch, dict):
        return {name: emptied(field) for name, field in batch.items()}
    return tuple_like(batch, list(map(emptied, batch))) if isinstance(batch, tuple) else batch[:0]
