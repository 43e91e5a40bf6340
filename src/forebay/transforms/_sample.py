from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from forebay._system.arrays import Array
from forebay.data import mark_checks, marks
from forebay.data.inference import infer_spec
from forebay.data.mark_values import values_of
from forebay.data.spec import Field, Path, Role
from forebay.errors import UsageError
from forebay.media import program16
from forebay.media.annotations import check_pixels
from forebay.media.images import BadMediaError, channels_first, pillow_numbers
from forebay.transforms._forms import Foreign, as_it_is, as_numpy, is_tensor, laid_out, tuple_like
from forebay.transforms._mirroring import Mirrored, swap_sides

_IMAGE = Field("", "", Role.IMAGE)
_RASTER_AS_IMAGE = replace(_IMAGE, is_raster_as_image=True)
_OF_EACH_BOX = ("iscrowd", "area")


class Unstacked(np.ndarray[Any, Any]):
    """A value whose length follows a sample's boxes. A batch has a list of them, however long."""


class UnstackedList(list[Any]):
    """As `Unstacked`, for entries that are no numbers, such as names of classes."""


@dataclass(frozen=True)
class InBatch:
    """A placeholder for a value that was written directly into the batch's array `number`."""

    number: int


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with its path. A list of numbers or of text counts as one leaf."""
    if isinstance(tree, Mapping):
        items: Any = tree.items()
    elif isinstance(tree, tuple | list) and not (
        path and all(isinstance(item, int | float | str) for item in tree[:1])
    ):
        items = enumerate(tree)
    else:
        yield path, tree
        return
    for key, item in items:
        yield from leaves(item, (*path, key))


def at_path(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def replaced(tree: Any, values: Mapping[Path, Any]) -> Any:
    """A copy of the containers that lead to the paths, with other values there."""
    if () in values:
        return values[()]
    below: dict[Any, dict[Path, Any]] = {}
    for (key, *rest), value in values.items():
        below.setdefault(key, {})[tuple(rest)] = value
    items: Any = dict(tree) if isinstance(tree, Mapping) else list(tree)
    for key, nested in below.items():
        items[key] = replaced(items[key], nested)
    return tuple_like(tree, items) if isinstance(tree, tuple) else items


def with_plain_planes(tree: Any) -> Any:
    """Replace each Pillow mask, and each other plane that is not the image, with its numbers."""
    values = dict(leaves(tree))
    pillows = {path: value for path, value in values.items() if isinstance(value, Image.Image)}
    if all(len(picture.getbands()) > 1 for picture in pillows.values()):
        return tree
    try:
        fields = dict(zip(values, infer_spec(values).fields, strict=True))
    except UsageError:  # No transform has needed to know which of them is the image.
        return tree
    planes = {
        path: pillow_numbers(picture)
        for path, picture in pillows.items()
        if fields[path].role is not Role.IMAGE and len(picture.getbands()) == 1
    }
    return replaced(tree, planes) if planes else tree


Reserve = Callable[[int], None]
"""Reserves the bytes that a run of transforms will hold at once, before they are allocated."""


@dataclass
class Sample:
    """A sample being transformed. `values` replace the leaves of `tree`, with channels first."""

    tree: Any
    fields: dict[Path, Field]
    values: dict[Path, Any]
    is_marked: bool = True
    """If false, the only field is the first item of a tuple, or else the whole sample."""
    mode: str | None = "RGB"
    """Pillow's mode for the image, if a pasted transform would still get it as a Pillow image."""
    is_wrapped: bool = False
    """Whether its marks are another library's tensors, so that functions expect those."""
    sanitized: tuple[Path, ...] = ()
    """The plain fields that lose an entry with each box that is dropped."""
    needs_image: bool = True
    """Whether a transform needs an image. If none does, an array beside `fb.Mask`s is plain."""
    reserve: Reserve | None = None
    followers: tuple[Path, ...] = ()
    """The unmarked values that have been changed to follow the image, and so differ among views."""
    is_volume: bool = False
    """Whether the unmarked array has three axes of space, which stay in their order."""
    unscaled: tuple[tuple[Path, int], ...] = ()
    """The images whose scaling is left for a GPU, each with the channels of a frame."""

    @classmethod
    def of(cls, tree: Any, *, needs_image: bool = True) -> Self:
        """Find the fields of a dataset's sample. Raises `BadMediaError`."""
        sample = cls(tree, {}, {}, needs_image=needs_image)
        if sample.find_marks():
            for boxes in sample.paths(Role.BOXES):
                check_pixels(laid_out(sample.values[boxes]))
            return sample
        path = (0,) if isinstance(tree, tuple | list) else ()
        value = at_path(tree, path)
        sample.is_marked = False
        sample.mode = value.mode if isinstance(value, Image.Image) else None
        sample._take_image(path, value)
        return sample

    def _take_image(self, path: Path, value: Any) -> None:
        """Register an unmarked image.

        An array with a long last axis may be H×W×C or a volume. It is H×W×C only if that is how
        another field fits it, or if no field says otherwise and a transform needs an image.
        """
        if (
            isinstance(value, np.ndarray)
            and value.ndim == 3
            and value.shape[2] > marks.MOST_CHANNELS
        ):
            others = (laid_out(self.values.get(p, v)) for p, v in leaves(self.tree) if p != path)
            shapes = [tuple(getattr(item, "shape", ())) for item in others]
            has_bands = value.shape[:2] in shapes or self.needs_image or self.is_marked
            self.is_volume = value.shape in [shape[-3:] for shape in shapes] or not has_bands
        # Beside marks, 16 bits can only be measurements, such as a satellite's bands.
        is_deep = isinstance(value, np.ndarray) and value.dtype in program16.DTYPES
        self.fields[path] = _RASTER_AS_IMAGE if is_deep and self.is_marked else _IMAGE
        self.values[path] = Foreign(value, as_it_is if self.is_volume else channels_first, False)

    def find_marks(self) -> bool:
        """Register the tree's marked values, and the image that they belong to."""
        by_path = dict(leaves(self.tree))
        fields = {
            path: field for path, value in by_path.items() if (field := marks.field_of(value))
        }
        if not fields:
            return False
        plain = {path: value for path, value in by_path.items() if path not in fields}
        nodata: dict[Path, float] = {}
        values = values_of({path: by_path[path] for path in fields}, plain, nodata)
        fields |= {path: replace(fields[path], nodata=value) for path, value in nodata.items()}
        self.is_wrapped |= any(is_tensor(by_path[path]) for path in fields)
        self.fields |= fields
        if not self.is_wrapped and any(f.timed or f.is_raster for f in fields.values()):
            self.mode = None
        self.values |= {path: Foreign(value, np.asarray, False) for path, value in values.items()}
        self._take_unmarked(by_path)
        return True

    def find_image_in_dict(self) -> None:
        """Register the image of a dict that has no marks, for a transform that needs an image.

        Until then the dict stays as the dataset gave it, which is what a user's function expects.
        """
        tree = self.values[()].value if isinstance(self.values.get(()), Foreign) else None
        if self.is_marked or not isinstance(tree, Mapping):
            return
        by_path = dict(leaves(tree))
        if any(field.role is Role.IMAGE for field in infer_spec(by_path).fields):
            self.tree, self.fields, self.values, self.is_marked = tree, {}, {}, True
            self.needs_image = True
            self._take_unmarked(by_path)
            image = by_path[next(iter(self.fields))]
            self.mode = image.mode if isinstance(image, Image.Image) else None

    def _take_unmarked(self, by_path: dict[Path, Any]) -> None:
        """Register the images and masks that are among these values and have no mark."""
        beside = self.paths(Role.MASK, Role.FLOW, Role.RASTER)
        sizes = [np.shape(laid_out(self.values[path]))[-2:] for path in beside]
        known = {path: marks.Packed(None, field) for path, field in self.fields.items()}
        values = by_path | known
        spec = infer_spec(values, needs_image=self.needs_image or self.is_wrapped, sizes=sizes)
        for path, field in zip(values, spec.fields, strict=True):
            if field.is_raster:
                self.fields[path] = field
            elif field.role is Role.IMAGE and path not in known:
                self._take_image(path, by_path[path])
            elif field.role is Role.MASK and path not in known:
                mask = mark_checks.array_of(marks.Mask(pillow_numbers(by_path[path])), field)
                self.fields[path], self.values[path] = field, Foreign(mask, np.asarray, False)
        # The first picture gives its size to boxes and keypoints.
        self.fields = dict(sorted(self.fields.items(), key=lambda item: item[1].role != Role.IMAGE))

    def copy(self) -> "Sample":
        """Copy the sample for one view. Views share the values until a transform replaces them."""
        values = {
            path: replace(value, is_ours=False) if isinstance(value, Foreign) else value
            for path, value in self.values.items()
        }
        return replace(self, fields=dict(self.fields), values=values)

    def paths(self, *roles: Role) -> list[Path]:
        return [path for path, field in self.fields.items() if field.role in roles]

    def unmarked(self) -> dict[Path, Any]:
        """The values that belong to no field."""
        fields = self.fields
        if () in fields:
            return {}
        items = leaves(self.tree)
        return {path: v for path, v in items if path not in fields and path[:1] not in fields}

    def follow(self, values: Mapping[Path, Any]) -> None:
        """Replace unmarked values with those that fit the moved image."""
        if values:
            self.tree = replaced(self.tree, values)
            self.followers = tuple(dict.fromkeys((*self.followers, *values)))

    def common_frames(self) -> int:
        """Return the number of frames within which a clip must lie."""
        timed = ((path, field.role) for path, field in self.fields.items() if field.timed)
        return mark_checks.common_frames(
            [(p, role, len(laid_out(self.values[p]))) for p, role in timed]
        )

    def take_frames(self, frames: Array) -> None:
        for path, field in self.fields.items():
            if field.timed:
                self.values[path] = Foreign(laid_out(self.values[path])[frames], np.asarray)

    def result(self) -> Any:
        values = {path: laid_out(value) for path, value in self.values.items()}
        for path in self.unstacked():
            value = values[path] if path in values else at_path(self.tree, path)
            values[path] = as_unstacked(value)
        if isinstance(whole := values.get(()), Mapping):
            return with_plain_planes(whole)
        return replaced(with_plain_planes(self.tree), values)

    def unstacked(self) -> list[Path]:
        """The fields whose length follows the sample's boxes or keypoints."""
        paths = self.paths(Role.BOXES, Role.KEYPOINTS)
        for boxes in self.paths(Role.BOXES):
            paths += [*self._instances(), *self.labels_of(boxes)]
        if self.sanitized:  # A function may have taken some away since.
            paths += [path for path, _ in leaves(self.tree) if path in self.sanitized]
        return paths

    def _instances(self) -> list[Path]:
        return [path for path, field in self.fields.items() if field.instances]

    def of_each_object(self) -> list[Path]:
        """The instance masks, and the keypoints that are grouped by object."""
        keypoints = self.paths(Role.KEYPOINTS)
        return self._instances() + [p for p in keypoints if laid_out(self.values[p]).ndim == 3]

    def labels_of(self, boxes: Path) -> list[Path]:
        """The plain fields beside the boxes which, by their names, have an entry for each."""
        if not boxes:
            return []
        parent = at_path(self.tree, boxes[:-1])
        beside = {
            key: value
            for key, value in (parent.items() if isinstance(parent, Mapping) else enumerate(parent))
            if (*boxes[:-1], key) not in self.fields
            and (isinstance(value, list) or getattr(value, "ndim", 0) > 0)
        }
        if isinstance(parent, Mapping):
            ordered = sorted(beside, key=lambda key: str(key).lower() != "labels")
            keys = [key for key in ordered if "label" in str(key).lower()][:1]
            keys += [key for key in beside if key in _OF_EACH_BOX]
        else:
            keys = list(beside) if len(beside) == 1 else []
        return [(*boxes[:-1], key) for key in keys]

    def set_points(self, path: Path, rows: Array) -> None:
        points = rows.reshape(np.shape(laid_out(self.values[path])))
        if isinstance(rows, Mirrored):
            swapped = swap_sides(path, self.fields[path], points, self.unmarked())
            points = swapped.pop(path)
            self.follow(swapped)
        self.values[path] = points

    def drop_boxes(self, labels_getters: Sequence[Any]) -> None:
        """Leave out the boxes that are NaN, and what belongs to them."""
        (boxes,) = self.paths(Role.BOXES)
        kept = ~np.isnan(self.values[boxes][:, 0])
        labels = {path for getter in labels_getters for path in self._labels_from(getter, boxes)}
        self.sanitized = tuple(labels.union(self.sanitized) - self.fields.keys())
        if kept.all():
            return
        for path in (boxes, *self.of_each_object()):
            if len(value := self.values[path]) == len(kept):
                self.values[path] = value[kept]
        shorter = {}
        for path in labels - self.fields.keys():
            if len(value := at_path(self.tree, path)) != len(kept):
                raise BadMediaError(
                    f"has {len(kept)} boxes, and {len(value)} entries in {path[-1]!r}; if that is "
                    "not their labels, give SanitizeBoundingBoxes a labels_getter",
                    of_transform=True,
                )
            is_list = isinstance(value, list | tuple)
            shorter[path] = (
                [v for v, k in zip(value, kept, strict=True) if k] if is_list else value[kept]
            )
        self.tree = replaced(self.tree, shorter)

    def _labels_from(self, getter: Any, boxes: Path) -> list[Path]:
        if not callable(getter):
            return self.labels_of(boxes) if getter else []
        labels = getter(self.tree)
        wanted = labels if isinstance(labels, tuple | list) else [] if labels is None else [labels]
        paths = [
            path
            for path, value in leaves(self.tree)
            if value is labels or any(value is w for w in wanted)
        ]
        if wanted and not paths:
            raise UsageError(
                "labels_getter must return fields of the sample, and no copies of them."
            )
        return paths


def as_unstacked(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return as_numpy(value).view(Unstacked)
    if not value:  # numpy would make floats of it, which no loss takes as class numbers.
        return np.empty(0, np.int64).view(Unstacked)
    array = np.asarray(value)
    return array.view(Unstacked) if array.dtype.kind in "biuf" else UnstackedList(value)
