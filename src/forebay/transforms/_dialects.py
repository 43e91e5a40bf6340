"""Adapt translated transforms to the type of image that their originals would get.

A library may have one implementation for Pillow images and another for tensors. They differ in
which pixel is the nearest, in the clipping of a bicubic resize and in the edge of a warp. A
translation is made before any sample is read, and `adapted` gives the copy that matches one type.
"""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

from forebay.transforms._entries import Branches, ListItem
from forebay.transforms._floats import Scaling
from forebay.transforms._pasted.tv_tensors import ImageType, type_of


def _form_after(entry: ListItem) -> str:
    """The form of image that the entry's original makes, if it changes the form."""
    if not (original := entry.original):
        return ""
    name, adapter = str(original), original.adapter
    return "unwrapped" if name in adapter.unwrappers else adapter.form_after(original.function)


def _types_at(entries: Sequence[ListItem], first: ImageType) -> list[ImageType]:
    """The type of image that each entry's original would get."""
    types, current = [], first
    for entry in entries:
        is_guess = current == "unknown" and entry.original is not None
        types.append(_expected(entry) if is_guess else current)
        form = _form_after(entry)
        if form == "image" and current != "Video":
            current = "Image"
        elif form == "unwrapped" and current in ("Image", "Video"):
            current = "Tensor"
        elif form == "tensor" or isinstance(entry.step, Scaling):
            current = "Tensor" if types[-1] in ("Pillow", "unknown") else current
    return types


def _expected(entry: ListItem) -> ImageType:
    """Guess a pasted transform's input type from its position in the list."""
    original: Any = entry.original
    if original.gets in ("pillow", "either") or _form_after(entry) == "tensor":
        return "Pillow"
    if original.gets == "image" or original.holder.takes_samples:
        return "Image"
    return "Tensor" if original.holder else "unknown"


def adapted(entries: Sequence[ListItem], first: ImageType) -> list[ListItem]:
    """Adapt the entries to a sample whose image starts with the type `first`."""
    pairs = zip(entries, _types_at(entries, first), strict=True)
    return [_adapted(entry, image_type) for entry, image_type in pairs]


def _adapted(entry: ListItem, image_type: ImageType) -> ListItem:
    if isinstance(entry.step, Branches):
        lists = tuple(adapted(branch, image_type) for branch in entry.lists)
        branches = dataclasses.replace(entry.step, lists=lists)
        return dataclasses.replace(entry, step=branches, lists=lists)
    if entry.original is None:
        return entry
    step = copy.copy(entry.step)
    entry.original.adapter.adapt(step, entry.original.function, image_type)
    return dataclasses.replace(entry, step=step)


def matches_originals(entries: Sequence[ListItem], image: Any) -> bool:
    """Whether the adapted entries do to a sample's image what their originals would."""
    if (first := type_of(image)) == "unknown":
        return True
    is_grey = image.mode == "L" if first == "Pillow" else image.shape[-3:-2] in ((), (1,))
    for entry, image_type in zip(entries, _types_at(entries, first), strict=True):
        original = None if image_type == "Pillow" else entry.original
        if original and original.adapter.skips(original.function, image_type, is_grey):
            return False
    return first == "Pillow" or not any(entry.needs_pillow for entry in entries)
