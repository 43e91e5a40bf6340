"""Record the settings of a transform list, so that a loader can tell when they have changed.

A plan copies the arguments of the pasted transforms that it translates. The user may change the
originals later, or add to their list, and the plan must then be compiled again.
"""

import dataclasses
import enum
import hashlib
import numbers
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from forebay.transforms._forms import is_tensor
from forebay.transforms._pasted.adapter import package_of
from forebay.transforms._pasted.catalogue import is_plain

# The behaviour of these packages' objects depends on nothing but their attributes.
_KNOWN_PACKAGES = ("forebay", "numpy", "PIL", "builtins", "torch")
_CONSTANTS = (str, bytes, numbers.Number, np.generic, enum.Enum, type, types.NoneType)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The settings of a transform list at one moment."""

    settings: tuple[Any, ...]
    has_user_code: bool
    """Whether the list holds a user's own callable, which can change in ways that nobody sees."""
    _objects: list[Any] = dataclasses.field(compare=False)
    """`settings` has the ids of these objects, so they must stay alive."""


def take_snapshot(transform: Any) -> Snapshot:
    """Two snapshots are equal if no list and no library's transform was changed between them."""
    settings: list[Any] = []
    seen: dict[int, Any] = {}
    has_user_code, coming = False, [transform]
    while coming:
        value = coming.pop()
        if isinstance(value, _CONSTANTS):
            settings.append(repr(value))
        elif isinstance(value, np.ndarray) or is_tensor(value):
            settings.append(_digest(value))
        elif isinstance(value, list | tuple | set | frozenset | Mapping):
            settings.append((type(value), len(value)))
            coming += [*value.keys(), *value.values()] if isinstance(value, Mapping) else value
        else:
            settings.append(id(value))
            if id(value) not in seen:
                seen[id(value)] = value
                if package_of(value) in _KNOWN_PACKAGES or is_plain(value):
                    coming += _attributes(value)
                else:
                    has_user_code = True
    return Snapshot(tuple(settings), has_user_code, list(seen.values()))


def _attributes(value: Any) -> list[Any]:
    if dataclasses.is_dataclass(value):  # Its other attributes are caches.
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [] if isinstance(value.__self__, types.ModuleType) else [value.__self__]
    return [getattr(value, "__dict__", None)]


def _digest(array: Any) -> tuple[Any, ...]:
    values = array.detach().cpu().double().numpy() if is_tensor(array) else array
    return str(array.dtype), values.shape, hashlib.sha256(values.tobytes()).digest()
