"""Translate the pasted `Compose`s that have rules for boxes and keypoints.

Such a `Compose` is flattened as one function, since only the data shows whether its contents can be
translated: the rules also cover values that have no mark, and those only the library can read.
"""

import dataclasses
from collections.abc import Sequence

from forebay.data.spec import Spec
from forebay.errors import UsageError
from forebay.transforms._enclosing import Closing
from forebay.transforms._entries import ListItem, flatten, for_pixels
from forebay.transforms._functions import Function
from forebay.transforms._views import Views

# Numbers from here on are used by no list or branch.
_FIRST_BIT = 36


def expanded(entries: Sequence[ListItem], spec: Spec | None) -> list[ListItem]:
    """Replace each such `Compose` with its contents, where that gives the same result."""
    result = []
    for at, entry in enumerate(entries):
        whole = entry.step
        parts = whole.adapter.expand(whole.function) if isinstance(whole, Function) else []
        if isinstance(whole, Views):
            lists = tuple(expanded(view, spec) for view in entry.lists)
            result.append(dataclasses.replace(entry, lists=lists))
            continue
        if not parts:
            result.append(entry)
            continue
        _check_followers(parts[-1], entries[at + 1 :])
        if not whole.is_pasted or (spec and not whole.adapter.suits_spec(whole.function, spec)):
            result.append(entry)
            continue
        first, *rest = for_pixels(flatten(parts, (at + 1) << _FIRST_BIT), is_rgb=True)
        if spec:
            result += [first, *rest]
        elif slow := next((inner for inner in rest if inner.holds(Function)), None):
            whole.why_untranslated = f"it holds {slow.name}, and the data is not a pack"
            result.append(entry)
        else:  # Each sample shows whether it has marks. If not, the original runs.
            result += [dataclasses.replace(first, original=whole), *rest]
    return [_as_suits(entry, spec) for entry in result] if spec else result


def _as_suits(entry: ListItem, spec: Spec) -> ListItem:
    """Go back to the pasted transform, if its translation would leave out one of these fields."""
    original = entry.original
    if original and original.adapter.needs_original(original.function, spec):
        return ListItem(original, entry.number)
    return entry


def _check_followers(closing: Closing, entries: Sequence[ListItem]) -> None:
    for entry in () if closing._leaves_pixel_units else entries:
        if getattr(entry.step, "_moves", False):
            raise UsageError(
                f"{entry.name} needs boxes and keypoints as x and y in pixels, and the Compose "
                "before it gives another format.\nPut it before that Compose, or inside it."
            )
        _check_followers(closing, [inner for nested in entry.lists for inner in nested])
