"""Walk through the containers that a sample or a batch is made of.

These are mappings, tuples, lists, deques, dataclasses and namespaces, nested in any way. A
container that is rebuilt keeps its type, so that `batch.input_ids` still works.
"""

import contextlib
import copy
import dataclasses
import numbers
from collections import UserDict, UserList, deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from forebay.transforms._forms import is_tensor, tuple_like
from forebay.transforms._sample import InBatch

NUMERIC = "biufc"
"""The kinds of dtype that a tensor can hold."""

_PLAIN_CONTAINERS = dict, tuple, list


def _items(value: Any) -> Mapping[Any, Any] | None:
    """Return a container's items by key, name or index, or `None` if it is no container."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list | deque | UserList):
        return dict(enumerate(value))
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(type(value)):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def _rebuilt(original: Any, items: dict[Any, Any]) -> Any:
    """Return a container like `original` with these items. `original` is not modified."""
    if type(original) is dict:
        return items
    if isinstance(original, tuple):
        return tuple_like(original, list(items.values()))
    rebuilt: Any
    if isinstance(original, dict | UserDict | list | deque | UserList):
        try:
            rebuilt = copy.copy(original)
            for key, item in items.items():
                rebuilt[key] = item
        except TypeError:  # It is frozen.
            return items if isinstance(original, Mapping) else list(items.values())
        return rebuilt
    if isinstance(original, Mapping):  # A copy would share the storage of its items.
        kind: Any = type(original)
        for arguments, keywords in (((items,), {}), ((), items)):
            with contextlib.suppress(TypeError, ValueError, AttributeError):
                if set(rebuilt := kind(*arguments, **keywords)) == set(items):
                    return rebuilt
        return items
    rebuilt = copy.copy(original)
    for name, item in items.items():
        object.__setattr__(rebuilt, name, item)
    return rebuilt


def _moves_itself(value: Any) -> bool:
    """Whether it is an object such as a graph or a `PackedSequence`, with `to(device)`."""
    return callable(getattr(type(value), "to", None)) and not isinstance(value, Mapping)


def each_array(batch: Any, change: Callable[[Any], Any], device: Any = None) -> Any:
    """The batch with `change` applied to each of its numeric arrays and tensors.

    An object with a `to` method is moved by that method, if a `device` is given.
    """
    if isinstance(batch, np.ndarray):
        return change(batch) if batch.dtype.kind in NUMERIC else batch
    if type(batch) in (list, tuple):
        return type(batch)([each_array(item, change, device) for item in batch])
    if type(batch) is dict:
        return {key: each_array(item, change, device) for key, item in batch.items()}
    if is_tensor(batch):
        return change(batch)
    if isinstance(batch, str | bytes | int | float):
        return batch
    if _moves_itself(batch):
        moved = None if device is None else batch.to(device)
        return batch if moved is None else moved
    if (items := _items(batch)) is None:
        return batch
    changed = {key: each_array(item, change, device) for key, item in items.items()}
    is_same = all(changed[key] is items[key] for key in changed)
    return batch if is_same else _rebuilt(batch, changed)


def batch_bytes(value: Any, within: tuple[int, ...] = ()) -> int:
    """The bytes of a batch's or a sample's arrays, tensors, images, bytes and text.

    `within` has the ids of the objects that hold the value, to which it may refer back.
    """
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, _PLAIN_CONTAINERS):
        total = 0
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, np.ndarray):
                total += item.nbytes
            elif type(item) is not InBatch:
                total += batch_bytes(item, within)
        return total
    if isinstance(value, bytes | str):
        return len(value)
    if isinstance(value, int | float | numbers.Number):
        return 0
    if is_tensor(value):
        return int(value.numel() * value.element_size())
    if isinstance(value, Image.Image):  # Pillow pads a pixel to four bytes.
        return value.width * value.height * (1 if value.mode in ("1", "L", "P") else 4)
    contents = _items(value)
    if contents is None and _moves_itself(value):
        contents = getattr(value, "__dict__", None)
    if contents is None or id(value) in within:
        return 0
    return batch_bytes(list(contents.values()), (*within, id(value)))


def emptied(one: Any, two: Any) -> Any:
    """A batch with no samples, from batches of one and of two.

    Both are needed to tell whether a tuple or a list holds fields or samples: the usual
    `tuple(zip(*samples))` makes a tuple of each kind.
    """
    items, items_of_two = _items(one), _items(two)
    if items is not None and items_of_two is not None and len(items) == len(items_of_two):
        return _rebuilt(one, {key: emptied(item, items_of_two[key]) for key, item in items.items()})
    has_rows = hasattr(one, "__getitem__") and getattr(one, "ndim", None) != 0
    return one[:0] if has_rows else one
