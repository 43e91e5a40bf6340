"""Carry what a script has set in the user's own modules, such as `config.SIZE`, to a process.

A process imports those modules anew, and would otherwise see their first values. The variables of
a module or a class are carried only if all of them are plain values: a flag such as `is_loaded`
must not be sent without the object that it describes.
"""

import logging
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, TypeAlias

ModuleValues: TypeAlias = dict[tuple[str, str], dict[str, Any]]
"""Variables, by their module and their class. The class is "" for the module's own."""

_PLAIN = bool, int, float, str, types.NoneType
_DEFINITIONS = types.ModuleType, logging.Logger, property, classmethod, staticmethod
_MOST_ITEMS, _DEEPEST = 1000, 4


def module_values() -> ModuleValues:
    values = {}
    for name, module in _users_modules():
        classes = {
            class_name: value
            for class_name, value in vars(module).items()
            if issubclass(type(value), type) and value.__module__ == name
        }
        for class_name, holder in {"": module, **classes}.items():
            variables = {
                key: value
                for key, value in vars(holder).items()
                if not (key.startswith(("__", "_abc_")) or _is_definition(value))
            }
            if variables and all(map(_is_plain, variables.values())):
                values[name, class_name] = variables
    return values


def set_module_values(values: ModuleValues) -> None:
    """Set the values in a child process, for the modules that it has imported."""
    for (name, class_name), variables in values.items():
        module = sys.modules.get(name)
        if (holder := getattr(module, class_name, None) if class_name else module) is None:
            continue
        for key, value in variables.items():
            present = vars(holder).get(key, ...)
            if not (_is_plain(present) and present == value):
                setattr(holder, key, value)


def _users_modules() -> Iterator[tuple[str, types.ModuleType]]:
    standard = sysconfig.get_path("stdlib") + os.sep
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if type(module) is not types.ModuleType or package in ("__main__", "forebay"):
            continue
        file = str(vars(module).get("__file__"))
        is_library = file.startswith(standard) or "site-packages" in file or "dist-packages" in file
        if file.endswith(".py") and not is_library:
            yield name, module


def _is_definition(value: Any) -> bool:
    return callable(value) or issubclass(type(value), _DEFINITIONS)


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) not in (list, tuple, dict):
        return type(value) in _PLAIN
    if depth == _DEEPEST or len(value) > _MOST_ITEMS:
        return False
    items = [*value, *value.values()] if type(value) is dict else value
    return all(_is_plain(item, depth + 1) for item in items)
