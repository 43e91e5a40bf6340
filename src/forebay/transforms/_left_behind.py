"""Refuse a user's function that moves a sample's image and leaves the other fields behind."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay.data.inference import IMAGE_PLACES
from forebay.data.spec import Field, Path, Role
from forebay.errors import UsageError
from forebay.media.annotations import as_numbers
from forebay.transforms import _movement
from forebay.transforms._forms import (
    Foreign,
    as_tensors,
    copied,
    is_tensor,
    returned_image,
    size_of,
)
from forebay.transforms._pasted.catalogue import SAMPLE_TRANSFORMS
from forebay.transforms._sample import Sample, at_path, leaves, replaced
from forebay.transforms._unmarked import of_size, refuse_unmarked_points, title

_TRIALS, _MOVED_TRIALS = 32, 2
_TEXTURE_SIDE = 128

Roles = Mapping[Path, Role]
Call = Callable[[Array, Any], Any]
"""Calls the function again, with another key for its `rng` and another input."""
Check = Callable[[Any, Call], None]
"""Takes what the function returned, and raises if a field was left behind."""


def _planes_of(image: Any, size: tuple[int, ...] | None = None) -> Array | None:
    """An image or a clip as C×H×W numbers, or `None` if the value is neither.

    A `size` that the image may have tells whether its channels come first or last.
    """
    planes = returned_image(image) if isinstance(image, Image.Image) else as_numbers(image)
    if planes.ndim < 2 or not planes.size or planes.dtype.kind not in "biuf":
        return None
    if planes.shape[-2:] != size:
        is_last = planes.ndim > 2 and planes.shape[-3:-1] == size
        planes = np.moveaxis(planes, -1, 0) if is_last else returned_image(planes)
    result: Array = planes.reshape(-1, *planes.shape[-2:])
    return result


def _is_untouched(role: Role, kept: Any, given: Any, returned: Any, size: Any) -> bool:
    """Whether a function that had a field returned it as it was, although any move would show."""
    before, after = as_numbers(kept), as_numbers(returned)
    is_numbers = before.size and before.dtype.kind in "biuf" and after.dtype.kind in "biuf"
    if not (is_numbers and np.array_equal(before, after, equal_nan=before.dtype.kind == "f")):
        return False
    if not role.has_points:
        if before.min() == before.max():
            return False
        flips = (np.flip(before, axis) for axis in (-1, -2))
        return returned is given or not any(np.array_equal(before, flip) for flip in flips)
    # A flip leaves points in the middle as they are, and boxes that are centred there.
    points = before.reshape(-1, 2)
    if not len(points := points[np.isfinite(points).all(axis=1)]):
        return False
    centres = [points.mean(axis=0), points[0], points[0] + points[-1] / 2]
    return not (np.abs(np.array(centres) - np.array(size[::-1]) / 2) <= 1).any()


def refuse_unmarked(sample: Sample, step: object) -> None:
    """Raise if a library's transform would move the image and leave an unmarked value behind."""
    unmarked = sample.unmarked().items()
    refuse_unmarked_points(unmarked, step)
    for image in sample.paths(Role.IMAGE) if unmarked else ():
        for path in of_size(unmarked, size_of(sample.values[image])):
            raise UsageError(
                f"{step} moves the image, and would leave {title(path)} of the sample behind.\n"
                "Give it as fb.Mask(...), or give both as fb.Image(...)."
            )


class Guard:
    """Checks that one function keeps a sample's fields aligned with its image."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._moves_textures: bool | None = None

    def watch_image(
        self, sample: Sample, path: Path, given: Any, images: Sequence[Path]
    ) -> Check | None:
        """Prepare a check, before the function gets one image alone, as it will all `images`."""
        if not path and isinstance(given, Mapping):
            return self._watch_unmarked_dict(given)
        size = size_of(sample.values[path])
        left = {p: field.role for p, field in sample.fields.items() if p != path}
        left |= dict.fromkeys(of_size(sample.unmarked().items(), size), Role.PLAIN)
        if not left or (planes := _planes_of(given, size)) is None:
            return None
        before = np.array(planes)
        # A resize does no harm to images of another size, or to those that are resized as well.
        may_resize = all(
            p in images or (role.has_pixels and size_of(sample.values[p]) != size)
            for p, role in left.items()
        )

        # Two matrices of floats may be a series and its target, whose shapes need not stay alike.
        are_matrices = not sample.is_marked and all(
            getattr(value, "ndim", 0) == 2 and "float" in str(value.dtype)
            for value in (at_path(sample.tree, p) for p in (path, *left))
        )

        def check(result: Any, call: Call) -> None:
            if are_matrices and tuple(getattr(result, "shape", size))[-2:] != size:
                return
            self._check(before, given, result, left, call, may_resize=may_resize)

        return check

    def _watch_unmarked_dict(self, given: Mapping[Any, Any]) -> Check | None:
        values = dict(leaves(given))
        if (image := next((path for path in IMAGE_PLACES if path in values), None)) is None:
            return None
        fields = {image: Field("", "", Role.IMAGE)}
        sample = Sample(given, fields, {image: Foreign(values[image], _planes_of)})
        if (check := self.watch_sample(sample, (), values)) is None:
            return None
        return lambda result, call: check(result, lambda key, new: call(key, replaced(given, new)))

    def watch_sample(self, sample: Sample, root: Path, given: Mapping[Path, Any]) -> Check | None:
        """Prepare a check, before the function gets all the values below `root`."""
        image = next((path for path in sample.paths(Role.IMAGE) if path in given), None)
        if image is None:
            return None
        size = size_of(sample.values[image])
        roles = {p: field.role for p, field in sample.fields.items() if field.role != Role.IMAGE}
        for path in of_size(sample.unmarked().items(), size):
            if as_numbers(given.get(path)).size == math.prod(size):
                roles[path] = Role.PLAIN
        if not roles or (planes := _planes_of(given[image], size)) is None:
            return None
        before = np.array(planes)
        kept = {path: copied(value) for path, value in given.items() if path != image}

        def outcome(values: Mapping[Path, Any], result: Any) -> tuple[Any, dict[Path, Role]]:
            """The image that the function returned, and the fields that it has not touched."""
            results = dict(leaves(result, root))
            return results.get(image), {
                path: role
                for path, role in roles.items()
                if path not in given
                or _is_untouched(role, kept[path], values[path], results.get(path), size)
            }

        def check(result: Any, call: Call) -> None:
            def trial(key: Array, probe: Any) -> Any:
                values = copied(kept) | {image: probe}
                returned, untouched = outcome(values, call(key, values))
                return returned if untouched else None

            returned, left = outcome(given, result)
            if left:
                self._check(before, given[image], returned, left, trial, may_resize=True)

        return check

    def _check(
        self, before: Array, given: Any, result: Any, left: Roles, trial: Call, *, may_resize: bool
    ) -> None:
        """Raise if `result` is not aligned with the fields `left`, which stayed as they were.

        `before` is a copy of the planes of `given`, which the function may have changed. With
        `may_resize`, a change of size passes if the fields stay aligned: a mask still covers an
        image that was only resized, and coordinates hold if only its right and bottom changed.
        """
        if (after := _planes_of(result, before.shape[1:])) is None:
            return
        if after.shape[1:] == before.shape[1:]:
            if _movement.is_in_place(before, after):
                return
            if _movement.exact_turn(before, after) or self._moves(before, given, trial):
                raise self._error("moved the pixels of the image", left)
            return
        if may_resize:
            height, width = np.minimum(before.shape[1:], after.shape[1:]).tolist()
            keeps_corner = _movement.is_in_place(*(x[:, :height, :width] for x in (before, after)))
            is_resized = not keeps_corner and _movement.is_resized(before, after)
            left = {
                path: role
                for path, role in left.items()
                if not (keeps_corner if role.has_points else is_resized)
            }
        if left:
            raise self._error("changed the size of the image", left)

    def _moves(self, before: Array, given: Any, trial: Call) -> bool:
        """Whether the function moves textures. It gets many, as it may move only some images."""
        if self._moves_textures is None:
            moved = sum(_moves_texture(before, given, trial, seed) for seed in range(_TRIALS))
            self._moves_textures = moved >= _MOVED_TRIALS
        return self._moves_textures

    def _error(self, what: str, left: Roles) -> UsageError:
        fields = " and ".join(
            title(path) if role is Role.PLAIN else f"its {role} ({title(path)})"
            for path, role in left.items()
        )
        return UsageError(
            f"{self._name} {what}, and left {fields} behind.\nUse forebay's transforms or "
            f"{SAMPLE_TRANSFORMS}, which move all marked fields together. Or write a function that "
            "takes the whole sample, such as f(image, mask), and moves every field. Such a "
            "function may resize the image alone, as for super-resolution."
        )


def _moves_texture(before: Array, given: Any, trial: Call, seed: int) -> bool:
    """Try a large texture, which shows moves best, and then one of the image's size."""
    for size in ((_TEXTURE_SIDE, _TEXTURE_SIDE), before.shape[1:]):
        # A function that needs real content or another size may fail, which shows nothing.
        with contextlib.suppress(Exception):
            probe = _texture_like(before, given, size, seed)
            old = np.array(_planes_of(probe, size))
            if (new := _planes_of(trial(derive(0, seed), probe), size)) is None:
                return False
            if new.shape[1:] == size:
                return _movement.texture_has_moved(old, new)
    return False


def _texture_like(before: Array, given: Any, size: tuple[int, ...], seed: int) -> Any:
    """A texture with the type, the channels and the range of values of the image."""
    low, high = (0, 255) if before.dtype == np.uint8 else (np.nanmin(before), np.nanmax(before))
    values = float(low) + _movement.texture(size, seed) * (float(high) - float(low))
    if isinstance(given, Image.Image):
        return Image.fromarray(values).convert(given.mode)
    shape = tuple(given.shape)
    if shape[-2:] == before.shape[1:]:
        pixels = np.broadcast_to(values, (*shape[:-2], *size))
    else:
        pixels = np.broadcast_to(values[..., None], (*shape[:-3], *size, shape[-1]))
    if not is_tensor(given):
        return np.array(pixels, given.dtype, order="C")
    return as_tensors(pixels).to(given.dtype).as_subclass(type(given))
