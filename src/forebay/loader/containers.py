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

NUMERIC = "biufc"
"""The kinds of dtype that a tensor can hold."""


def _items(value: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by key, name or index. Anything else gives `None`."""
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


def _rebuilt(model: Any, items: dict[Any, Any]) -> Any:
    """A container like `model` with these items. `model` is left as it is."""
    if type(model) is dict:
        return items
    if isinstance(model, tuple):
        return tuple_like(model, list(items.values()))
    twin: Any
    if isinstance(model, dict | UserDict | list | deque | UserList):
        try:
            twin = copy.copy(model)
            for key, item in items.items():
                twin[key] = item
        except TypeError:  # It is frozen.
            return items if isinstance(model, Mapping) else list(items.values())
        return twin
    if isinstance(model, Mapping):  # A copy would share the storage of its items.
        kind: Any = type(model)
        for arguments, keywords in (((items,), {}), ((), items)):
            with contextlib.suppress(TypeError, ValueError, AttributeError):
                if set(twin := kind(*arguments, **keywords)) == set(items):
                    return twin
        return items
    twin = copy.copy(model)
    for name, item in items.items():
        object.__setattr__(twin, name, item)
    return twin


def _moves_itself(value: Any) -> bool:
    """Whether it is an object such as a graph or a `PackedSequence`, with `to(device)`."""
    return callable(getattr(type(value), "to", None)) and not isinstance(value, Mapping)


def each_array(batch: Any, change: Callable[[Any], Any], device: Any = None) -> Any:
    """The batch with `change` applied to each of its numeric arrays and tensors.

    An object with a `to` method of its own is moved by that, if a `device` is given.
    """
    if isinstance(batch, np.ndarray):
        return change(batch) if batch.dtype.kind in NUMERIC else batch
    if is_tensor(batch):
        return change(batch)
    if isinstance(batch, str | bytes | int | float):
        return batch
    if type(batch) in (list, tuple):
        return type(batch)([each_array(item, change, device) for item in batch])
    if _moves_itself(batch):
        moved = None if device is None else batch.to(device)
        return batch if moved is None else moved
    if (items := _items(batch)) is None:
        return batch
    changed = {key: each_array(item, change, device) for key, item in items.items()}
    is_same = type(batch) is not dict and all(changed[key] is items[key] for key in changed)
    return batch if is_same else _rebuilt(batch, changed)


def batch_bytes(value: Any, within: tuple[int, ...] = ()) -> int:
    """The bytes of a batch's or a sample's arrays, tensors, images, bytes and text.

    `within` has the ids of the objects that hold the value, to which it may refer back.
    """
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, dict | tuple | list):
        items = value.values() if isinstance(value, dict) else value
        return sum([batch_bytes(item, within) for item in items])
    if isinstance(value, bytes | str):
        return len(value)
    if isinstance(value, int | float | numbers.Number):
        return 0
    if is_tensor(value):
        return int(value.numel() * value.element_size())
    if isinstance(value, Image.Image):  # Pillow pads a pixel to four bytes.
        return value.width * value.height * (1 if value.mode in ("1", "L", "P") else 4)
    held = _items(value)
    if held is None and _moves_itself(value):
        held = getattr(value, "__dict__", None)
    if held is None or id(value) in within:
        return 0
    return batch_bytes(list(held.values()), (*within, id(value)))


def emptied(one: Any, two: Any) -> Any:
    """A batch with no samples, from batches of one and of two.

    It takes both to tell whether a tuple or a list holds fields or samples: the usual
    `tuple(zip(*samples))` makes a tuple of each kind.
    """
    items, others = _items(one), _items(two)
    if items is not None and others is not None and len(items) == len(others):
        return _rebuilt(one, {key: emptied(item, others[key]) for key, item in items.items()})
    has_rows = hasattr(one, "__getitem__") and getattr(one, "ndim", None) != 0
    return one[:0] if has_rows else one
