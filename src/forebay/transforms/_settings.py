"""Describe a transform list in the text by which a resumed run recognises it."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from forebay.transforms._entries import Branches, ListItem
from forebay.transforms._floats import Unchanged
from forebay.transforms._functions import Function
from forebay.transforms._step import name_of
from forebay.transforms._views import Views


def settings(entries: Sequence[ListItem]) -> str:
    """Describe the transforms and their arguments, so that a resumed run can compare them."""
    return ", ".join(_settings(entry) for entry in entries if not isinstance(entry.step, Unchanged))


def _settings(entry: ListItem) -> str:
    if entry.lists:
        weights = f"; {entry.step.weights}" if isinstance(entry.step, Branches) else ""
        return f"{entry.name}({' | '.join(map(settings, entry.lists))}{weights})"
    if isinstance(step := entry.step, Function):
        return entry.name + step.adapter.settings(step.function)
    return _arguments(step)


def _arguments(value: Any) -> str:
    """Defaults are left out, so that a transform which gains an argument reads as before."""
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if not dataclasses.is_dataclass(value):
        return str(value)
    values = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    given = (f"{field.name}={_arguments(item)}" for field, item in values if item != field.default)
    return f"{name_of(value)}({', '.join(given)})"


def settings_pattern(entries: Sequence[ListItem]) -> str:
    """Return a regular expression that matches any version's `settings` of the same list.

    An earlier version may have translated other pasted transforms than this one does. It wrote
    only the names of those that it did not translate.
    """
    pattern = ""
    for entry in entries:
        forms = [re.escape(_settings(entry))]
        if isinstance(entry.step, Views):
            forms = [r"Views\(" + r" \| ".join(map(settings_pattern, entry.lists)) + r"\)"]
        elif entry.original:
            forms.append(re.escape(str(entry.original)))
        elif isinstance(entry.step, Function) and entry.step.is_pasted:
            forms.append(re.escape(entry.name) + r"\((?:[^()]|\([^()]*\))*\)")
        pattern += f"(?:(?:{'|'.join(forms)})(?:, )?)" + (
            "?" if isinstance(entry.step, Unchanged) else ""
        )
    return pattern
