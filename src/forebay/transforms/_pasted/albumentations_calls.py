"""Run an albumentations transform as it is, on a sample.

Marked fields are passed under the library's names for their roles. Unmarked values at the top of a
dict are passed under their own names, as the user's dataset would pass them. Boxes and keypoints
travel in the library's inner format with one more column, their row number, which shows afterwards
which rows were dropped or repeated.
"""

import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay.data.spec import Field, Path, Role
from forebay.errors import UsageError
from forebay.media.images import channels_first
from forebay.media.points import Points
from forebay.transforms._forms import Foreign, as_numpy, copied, laid_out
from forebay.transforms._mirroring import Mirrored
from forebay.transforms._pasted import albumentations_copies as copies
from forebay.transforms._pasted import albumentations_targets as rules
from forebay.transforms._sample import Sample
from forebay.transforms._unmarked import move_as_mask, of_size, refuse_unmarked_points, title

_POINTS = ("bboxes", "keypoints")
_TARGETS = ("image", "images", "mask", "masks", *_POINTS, "volume", "mask3d")
_KEYPOINT_COLUMNS, _RGBA = 5, 4
# OpenCV takes none of these.
_NARROWER = {"bool": np.uint8, "int64": np.int32, "uint32": np.int32, "uint64": np.int32}


def target_of(step: Any, name: Any) -> str:
    """What the library takes a value of this name for, if for anything."""
    target = step._additional_targets.get(name, name)
    return str(target) if target in _TARGETS else ""


def users_code(step: Any) -> list[Any]:
    """The user's functions that a transform calls. The library's own code is safe in a copy."""
    code: list[Any] = []
    for inner in copies.transforms_in(step):
        code += getattr(inner, "custom_apply_fns", {}).values()
        kinds = (k for k in type(inner).__mro__ if not k.__module__.startswith("albumentations."))
        members = (item for kind in kinds for item in vars(kind).items())
        code += [
            types.MethodType(member, inner)
            for name, member in members
            if isinstance(member, types.FunctionType) and name != "__init__"
        ]
    return code


def _unmarked_items(sample: Sample) -> dict[str, Any]:
    whole = sample.values.get(())
    tree = whole.value if isinstance(whole, Foreign) else sample.tree
    taken = {path[0] for path in sample.fields if path}
    items = tree.items() if isinstance(tree, Mapping) else ()
    return {name: value for name, value in items if isinstance(name, str) and name not in taken}


def _arrays_in_tuple(sample: Sample) -> dict[Path, Any]:
    """A tuple's unmarked items with three axes. With no name, only its size shows a mask."""
    items = sample.unmarked().items() if isinstance(sample.tree, tuple | list) else ()
    return {path: v for path, v in items if len(path) == 1 and getattr(v, "ndim", 0) == 3}


def needs_the_library(step: Any, sample: Sample) -> bool:
    """Whether the sample has a target that forebay's transforms would not treat alike."""
    if copies.transposes_masks(step) and _arrays_in_tuple(sample):
        return True
    items = _unmarked_items(sample)
    photographs = (p for p in sample.paths(Role.IMAGE) if not sample.fields[p].is_raster)
    for image in (items.get("image"), *(sample.values[path] for path in photographs)):
        pixels = image.value if isinstance(image, Foreign) else image
        if isinstance(pixels, np.ndarray) and pixels.dtype not in (np.uint8, np.float32):
            return True
    for name, value in items.items():
        is_classes = isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype.kind in "biu"
        if name != "image" and target_of(step, name) not in ("", "mask" if is_classes else ""):
            return True
    return False


def _find_images(step: Any, sample: Sample) -> None:
    """Register the unmarked values that the library takes for images."""
    items = _unmarked_items(sample)
    names = [name for name in items if target_of(step, name) == "image"]
    if not names:
        sample.find_image_in_dict()
        return
    if () in sample.fields:
        sample.tree, sample.fields, sample.values = sample.values[()].value, {}, {}
    for name in sorted(names, key=lambda name: name != "image"):
        sample.fields[name,] = Field("", "", Role.IMAGE)
        sample.values[name,] = Foreign(items[name], channels_first, False)
    sample.is_marked = True


def _narrowed(mask: Array) -> Array:
    return mask.astype(_NARROWER.get(mask.dtype.name, mask.dtype))


def _as_planes(image: Array, before: Array, *, is_users: bool) -> Array:
    """Put the channels of a result first, unless the user's code has already done that."""
    if image.ndim < before.ndim:
        return np.expand_dims(image, -3)
    first, channels, last = image.shape[-3], before.shape[-3], image.shape[-1]
    is_planar = is_users and last != channels and (first == channels or first < last > _RGBA)
    return image if is_planar else np.moveaxis(image, -1, -3)


def _numbered(rows: Array) -> Array:
    return np.column_stack([rows, np.arange(len(rows))]).astype(np.float32)


def _row_numbers(rows: Array) -> Array:
    return np.rint(rows[:, -1]).astype(np.intp) if len(rows) else np.empty(0, np.intp)


def _shape(size: tuple[int, ...]) -> dict[str, int]:
    return {"height": size[0], "width": size[1]}


class _Call:
    """The keywords of one call, and the way back from its results to the sample."""

    def __init__(self, step: Any, sample: Sample) -> None:
        self.step, self.sample, self.given = step, sample, _unmarked_items(sample)
        self.data = copied(self.given)
        self.unmarked = {name: target for name in self.data if (target := target_of(step, name))}
        self.targets: dict[str, str] = {}
        """The names that stand for fields, and what the library takes each for."""
        self.pictures: dict[str, tuple[Path, Array]] = {}
        self.points: dict[str, Path] = {}
        self.rasters: list[str] = []
        self.finish = rules.Finish.of(step.processors.values())
        self.is_outermost = rules.has_rules(step)
        self.is_users = bool(users_code(step))

    def _add(self, target: str, value: Array) -> str:
        name = f"{target} {len(self.data)}" if target in self.data else target
        self.data[name], self.targets[name] = value, target
        return name

    def add_image(self, path: Path) -> Array:
        planes = as_numpy(laid_out(self.sample.values[path]))
        planes = planes[None] if planes.ndim == 2 else planes
        pixels = planes[0] if planes.shape[:-2] == (1,) else np.moveaxis(planes, -3, -1)
        name = self._add("images" if planes.ndim > 3 else "image", np.array(pixels, order="C"))
        self.pictures[name] = path, planes
        if self.sample.fields[path].is_raster:
            self.rasters.append(name)
        return planes

    def add_mask(self, path: Path, mask: Array) -> None:
        planes, size = _narrowed(mask), mask.shape[-2:]
        if planes.ndim > 2:  # The library cannot stack no masks.
            planes = planes.reshape(-1, *size) if planes.size else np.zeros((1, *size), np.uint8)
        self.pictures[self._add("masks" if mask.ndim > 2 else "mask", planes)] = path, mask

    def add_points(self, path: Path, size: tuple[int, ...]) -> None:
        field, given = self.sample.fields[path], as_numpy(laid_out(self.sample.values[path]))
        if field.role is Role.BOXES:
            rows = Points.of([given], field.box_format).values / np.tile(size[::-1], 2)
            if self.is_outermost and rules.Start.of(self.step.processors.values()).limits:
                rows = rows.clip(0, 1)
        else:
            rows = np.pad(given.reshape(-1, 2), ((0, 0), (0, _KEYPOINT_COLUMNS - 2)))
        known = _numbered(rows)[~np.isnan(rows[:, 0])]
        self.points[self._add(_POINTS[field.role is Role.KEYPOINTS], known)] = path

    def _given_rows(self, name: str) -> Array:
        """Unmarked boxes or keypoints, which may have more columns than their format names."""
        target, rows = self.unmarked[name], np.asarray(self.given[name], np.float32)
        if not (self.is_outermost and target in self.step.processors):
            raise UsageError(
                f"The sample has {name!r}, and no Compose says their format.\nGive it bbox_params "
                "or keypoint_params, or mark them as fb.Boxes(...) or fb.Keypoints(...)."
            )
        columns = 4 if target == "bboxes" else len(self.finish.keypoint_format)
        return rows if rows.ndim == 2 else rows.reshape(-1, columns)

    def convert_unmarked(self, size: tuple[int, ...]) -> None:
        for name, target in self.unmarked.items():
            if target == "mask":
                self.data[name] = _narrowed(as_numpy(self.data[name]))
            elif target in _POINTS:
                rows, processor = _numbered(self._given_rows(name)), self.step.processors[target]
                self.data[name] = processor.check_and_convert(rows, _shape(size), "to")

    def _widened(self, mask: Array, before: Array) -> Array:
        """Give a mask its dtype again, unless the user's code has chosen another."""
        is_chosen = self.is_users and mask.dtype != _NARROWER.get(before.dtype.name, before.dtype)
        return mask if is_chosen else mask.astype(before.dtype)

    def take_pictures(self, results: Mapping[str, Any]) -> tuple[int, ...]:
        """Give the sample its images and masks, and return the size of the first."""
        sizes = []
        for name, (path, before) in self.pictures.items():
            value = as_numpy(results[name])
            if self.targets[name].startswith("image"):
                value = _as_planes(value, before, is_users=self.is_users)
            elif value.ndim != min(before.ndim, 3):
                raise UsageError(
                    f"{type(self.step).__name__} changes the axes of the mask {title(path)}.\n"
                    "Change them in the batch, or give the mask unmarked, as 'mask' in a dict."
                )
            else:
                value = self._widened(value if before.size else value[:0], before)
                value = value.reshape(*before.shape[:-2], *value.shape[-2:])
            sizes.append(value.shape[-2:])
            if path in self.sample.fields:
                self.sample.values[path] = np.ascontiguousarray(value)
            else:
                has_last_axis = np.shape(self.sample.unmarked()[path])[2:] == (1,)
                self.sample.follow({path: value[..., None] if has_last_axis else value})
        return sizes[0]

    def _filtered(self, target: str, rows: Array, size: tuple[int, ...]) -> Array:
        processor = self.step.processors.get(target) if self.is_outermost else None
        return processor.filter(rows, _shape(size)) if processor else rows

    def take_keypoints(
        self, path: Path, rows: Array, size: tuple[int, ...], mirrored: bool
    ) -> None:
        sample, rows = self.sample, self._filtered("keypoints", rows, size)
        numbers = _row_numbers(rows)
        if self.finish.keypoint_format and not rules.keeps_places(sample, path):
            rules.take_rows(sample, path, numbers, self.finish.keypoint_labels)
            sample.values[path] = rows[:, :2].astype(np.float32)
            return
        if len(set(numbers.tolist())) < len(numbers):
            raise UsageError(
                f"A reflected border has repeated some of {title(path)}, whose places say which "
                "they are.\nGive the transform border_mode=cv2.BORDER_CONSTANT."
            )
        points = np.full((np.size(laid_out(sample.values[path])) // 2, 2), np.nan, np.float32)
        points[numbers] = rows[:, :2]
        swaps = mirrored and sample.fields[path].flip_pairs
        sample.set_points(path, points.view(Mirrored) if swaps else points)

    def take_boxes(self, path: Path, rows: Array, size: tuple[int, ...]) -> None:
        rows = self._filtered("bboxes", rows, size)
        rules.take_rows(self.sample, path, _row_numbers(rows), self.finish.box_labels)
        corners = rows[:, :4].astype(np.float64)
        corners = corners if self.finish.box_format else corners.clip(0, 1)
        if not (self.is_outermost and self.finish.is_in_shares):
            corners *= np.tile(size[::-1], 2)
        boxes = Points(corners, np.array([0, len(rows)]), self.sample.fields[path].box_format)
        (self.sample.values[path],) = boxes.as_given()

    def take_unmarked(self, results: Mapping[str, Any], size: tuple[int, ...]) -> None:
        sample = self.sample
        for name, target in self.unmarked.items():
            value = results[name]
            if target == "mask":
                value = self._widened(as_numpy(value), as_numpy(self.given[name]))
            elif target in _POINTS:
                before, processor = self._given_rows(name), self.step.processors[target]
                rows, value = processor.filter(value, _shape(size)), before[:0]
                if len(rows):
                    value = processor.check_and_convert(rows, _shape(size), "from")[:, :-1]
                names = (processor.params.label_fields or ()) if name == target else ()
                labels = rules.label_paths(sample, (name,), len(before), names)
                rules.take_labels(sample, labels, _row_numbers(rows))
                value = value.astype(np.float32)
            if target in (*_POINTS, "masks"):
                value = np.asarray(value)
                sample.sanitized = (*sample.sanitized, (name,))
            sample.follow({(name,): value})


def _refuse_what_cannot_run(step: Any, call: _Call) -> None:
    if copies.is_a(step, "ReplayCompose") or getattr(step, "save_applied_params", False):
        raise UsageError(
            "A batch has no place for the parameters that ReplayCompose or save_applied_params "
            "records.\nUse a plain Compose: the loader's seed repeats its draws."
        )
    has_points = call.points or set(call.unmarked.values()) & set(_POINTS)
    if has_points and any(copies.is_a(inner, "Mosaic") for inner in copies.transforms_in(step)):
        raise UsageError(
            "Mosaic adds the boxes and keypoints of other samples, which have no labels here.\n"
            "Call that Compose from your dataset."
        )


def _add_unmarked_masks(call: _Call, image: Array) -> None:
    """Move or refuse the values that belong to the image, and that the library would not move."""
    sample, name, size = call.sample, type(call.step).__name__, image.shape[-2:]
    if sample.paths(Role.FLOW):
        raise UsageError(
            f"{name} would not turn and scale the vectors of flow with its pixels.\n"
            "Use forebay's own transforms on flow."
        )
    others = {p: value for p, value in sample.unmarked().items() if p[0] not in call.unmarked}
    refuse_unmarked_points(others.items(), name)
    for path in of_size(others.items(), size):
        kind = image.shape[-3], image.dtype
        (mask,) = move_as_mask(path, others[path], size, kind, lambda plane: [plane])
        call.add_mask(path, mask if mask.shape[-2:] == size else mask[..., 0])


def run(step: Any, sample: Sample, key: Array) -> None:
    """Transform the sample in place, with draws that depend only on `key`."""
    _find_images(step, sample)
    call = _Call(step, sample)
    paths = [*sample.paths(Role.IMAGE), *sample.paths(Role.RASTER)]
    if not paths or isinstance(laid_out(sample.values[paths[0]]), Mapping):
        raise UsageError(
            f"{type(step).__name__} finds no image in the sample.\nGive it as fb.Image(...), as "
            "the first item of a tuple, or under the name 'image'."
        )
    image, *_ = [call.add_image(path) for path in paths]
    for path in sample.paths(Role.MASK):
        call.add_mask(path, as_numpy(laid_out(sample.values[path])))
    for path in [*sample.paths(Role.KEYPOINTS), *sample.paths(Role.BOXES)]:
        call.add_points(path, image.shape[-2:])
    if any(map(copies.changes_masks, copies.transforms_in(step))):
        _add_unmarked_masks(call, image)
    _refuse_what_cannot_run(step, call)
    call.convert_unmarked(image.shape[-2:])

    twin = copies.seeded_copy(step, int(key[0]), call.targets, call.rasters)
    results = twin(**call.data)

    size = call.take_pictures(results)
    for name, path in call.points.items():
        if call.targets[name] == "keypoints":
            call.take_keypoints(path, results[name], size, copies.has_mirrored(twin))
        else:
            call.take_boxes(path, results[name], size)
    call.take_unmarked(results, size)
    if copies.transposes_masks(twin, in_last_call=True):
        masks = {p: as_numpy(v) for p, v in _arrays_in_tuple(sample).items() if v.shape[:2] == size}
        sample.follow({path: mask.transpose(2, 0, 1).copy() for path, mask in masks.items()})
    if call.is_outermost:
        call.finish._finish(sample)
