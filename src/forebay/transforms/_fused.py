"""Consecutive steps of forebay's own, which run as one program without the GIL.

All that they will do to a sample follows from its size, its boxes and its key, so it is drawn for
many samples at once. One draw serves every field, and all the frames of a clip.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay.data.spec import Field, Path, Role
from forebay.errors import UsageError
from forebay.media.images import BadMediaError
from forebay.media.points import Points
from forebay.media.program import DTYPES, Program
from forebay.transforms._boxes import SanitizeBoundingBoxes
from forebay.transforms._clips import StackFrames
from forebay.transforms._dialects import ImageType, adapted, matches_originals, type_of
from forebay.transforms._draw import Draw, Drawn
from forebay.transforms._entries import Entry
from forebay.transforms._floats import Normalize, ToDtype, ToTensor, Unchanged
from forebay.transforms._forms import Foreign, as_numpy, as_planes, is_tensor, laid_out
from forebay.transforms._mirroring import Mirrored
from forebay.transforms._roles import Source, assemble
from forebay.transforms._sample import Reserve, Sample, at_path
from forebay.transforms._step import Shape
from forebay.transforms._unmarked import (
    move_as_mask,
    of_size,
    refuse_unmarked_flow,
    refuse_unmarked_points,
)

_UNMARKED = Field("", "", Role.MASK)


class Fused:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        steps = [entry.step for entry in entries]
        self.stacks = any(isinstance(step, StackFrames) for step in steps)
        self.labels_getters = [
            s.labels_getter for s in steps if isinstance(s, SanitizeBoundingBoxes)
        ]
        self.mask_dtype = next((s.mask for s in steps[::-1] if isinstance(s, ToDtype)), None)
        self.active: list[Entry] = []
        """The entries that have work to do."""
        for entry in entries:
            # Normalize scales uint8 just as ToTensor does.
            if (
                isinstance(entry.step, Normalize)
                and self.active
                and isinstance(self.active[-1].step, ToTensor)
            ):
                self.active.pop()
            if not isinstance(entry.step, StackFrames | Unchanged):
                self.active.append(entry)
        self._adapted: dict[ImageType, Fused] = {}

    def __str__(self) -> str:
        """Steps that move pixels together are joined with a plus."""
        text, moved = "", False
        for entry in self.active:
            text += (" + " if moved and entry.step._moves else ", ") + entry.name
            moved = entry.step._moves
        return (text + ", StackFrames" * self.stacks)[2:]

    def result(self, shape: Shape) -> Shape:
        return functools.reduce(lambda shape, entry: entry.step._result(shape), self.active, shape)

    def for_type(self, image_type: ImageType) -> "Fused":
        """The same run, in which translations match their originals on this type of image."""
        if image_type not in self._adapted:
            self._adapted[image_type] = Fused(adapted(self.entries, image_type))
        return self._adapted[image_type]

    def draw(self, sizes: Array, keys: Array, points: Sequence[Points] | None) -> Drawn:
        drawn, everyone = Drawn(sizes, points), np.arange(len(sizes))
        for entry in self.active:
            entry.step._draw(Draw(drawn, everyone, derive(keys, entry.number)))
        drawn.finish()
        return drawn

    @property
    def reads_boxes(self) -> bool:
        return any(entry.step._reads_boxes for entry in self.active)

    @property
    def needs_one_size(self) -> bool:
        """Whether pictures of different sizes would be moved differently."""
        for entry in self.active:
            if entry.step._counts_pixels or entry.step._result(Shape(3, None, False)).size:
                return bool(entry.step._counts_pixels)
        return False

    def layout(self, field: Field, frames: int, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of a field's result, from the channels, height and width of a frame."""
        if not field.timed:
            return tuple(shape[1:] if field.role is Role.MASK else shape)
        return (frames * shape[0], *shape[1:]) if self.stacks else (frames, *shape)

    def apply(self, sample: Sample, key: Array) -> None:
        if not self._suit(sample):
            for entry in self.entries:
                if entry.original:
                    entry.original.apply(sample, derive(key, entry.number), as_given=True)
                else:
                    Fused([entry]).apply(sample, key)
            return
        if not (self.active or self.stacks):
            sample.values = {path: _planes_only(value) for path, value in sample.values.items()}
            return
        fields = sample.fields
        pixels = {
            p: self._pixels(sample, p) for p, field in fields.items() if field.role.has_pixels
        }
        if not pixels:
            raise UsageError(f"{self} needs an image in the sample, to know its size.")
        sizes = {path: np.array([value.shape[-2:]]) for path, value in pixels.items()}
        rows = {p: [laid_out(sample.values[p])] for p in fields if fields[p].role.has_points}
        draws = Draws([self], fields, key, sizes, rows, _image_type(sample))
        draws.check(0)
        if moving := next((entry for entry in self.active if entry.step._moves), None):
            image = next(iter(pixels.values()))
            if not sample.is_marked and not moving.original and draws.is_mirrored(0):
                refuse_unmarked_flow(image)
            unmarked, kind = sample.unmarked(), (math.prod(image.shape[-3:-2]), image.dtype)
            sample.follow({p: v for p, (v,) in draws.move_unmarked(unmarked, 0, kind).items()})
        for path, value in pixels.items():
            (sample.values[path],) = draws.transform(path, 0, value, reserve=sample.reserve)
        self.set_points(sample, draws.moved_points(rows)[0], 0)

    def set_points(self, sample: Sample, moved: Mapping[Path, list[Array]], at: int) -> None:
        """Give the sample its moved boxes and keypoints, once its masks have been moved."""
        for path, rows in moved.items():
            sample.set_points(path, rows[at])
        if self.labels_getters:
            sample.drop_boxes(self.labels_getters)

    def _suit(self, sample: Sample) -> bool:
        """Whether the translated steps do to this sample what the originals would."""
        if not any(entry.original for entry in self.entries):
            return True
        for path in sample.paths(Role.IMAGE):
            value = _as_given(sample, path)
            if isinstance(value, Image.Image) and value.mode not in ("RGB", "L"):
                return False
            if is_tensor(value) and (
                str(value.dtype) not in ("torch.uint8", "torch.float32")
                or value.ndim > 3 + sample.fields[path].timed
            ):
                return False
            if not matches_originals(self.entries, value):
                return False
            if isinstance(value, np.ndarray) and not sample.is_marked and self._reads_arrays:
                return value.dtype == np.uint8 and value.shape[2:] in ((), (1,), (3,), (4,))
        return True

    @property
    def _reads_arrays(self) -> bool:
        """torchvision takes an array only to make a tensor of it, and always as H×W×C."""
        first = self.entries[0]
        return bool(first.original) and isinstance(first.step, ToTensor | Unchanged)

    def _pixels(self, sample: Sample, path: Path) -> Array:
        value, field = laid_out(sample.values[path]), sample.fields[path]
        if isinstance(value, Mapping):
            raise UsageError(f"{self} finds no fb.Image or fb.Mask among {list(value)}.")
        return (
            as_numpy(value) if field.role is Role.MASK else as_planes(value, self, 3 + field.timed)
        )


def _as_given(sample: Sample, path: Path) -> Any:
    """An image as the dataset or the last function gave it, or `None` once we have changed it."""
    held = sample.values[path]
    if not isinstance(held, Foreign):
        return None
    # The sample holds a marked tensor as an array, and its tree still has the tensor.
    if sample.is_wrapped and held.lay_out is np.asarray:
        marked = at_path(sample.tree, path)
        return marked if is_tensor(marked) else held.value
    return held.value


def _image_type(sample: Sample) -> ImageType:
    paths = sample.paths(Role.IMAGE)
    return type_of(_as_given(sample, paths[0])) if paths else "unknown"


def _planes_only(value: Any) -> Any:
    """After a step that makes a tensor, no function may get the Pillow image again."""
    return (
        Foreign(laid_out(value), np.asarray, value.is_ours)
        if isinstance(value, Foreign) and not is_tensor(value.value)
        else value
    )


def _scaled(points: Points, factors: Array) -> Points:
    """`factors` has a vertical and a horizontal one for each sample."""
    each = np.repeat(factors[:, ::-1], np.diff(points.bounds), axis=0)
    values = points.values * np.tile(each, points.values.shape[1] // 2)
    return dataclasses.replace(points, values=values)


class Draws:
    """What each view's steps do to each field of N samples.

    `sizes` has the N×2 sizes of each field with pixels, and `points` each sample's value of the
    others. Unless a step reads boxes, that may be `None`, and be given to `moved_points` later.
    """

    def __init__(
        self,
        views: Sequence[Fused],
        fields: Mapping[Path, Field],
        keys: Array,
        sizes: Mapping[Path, Array],
        points: Mapping[Path, Sequence[Array]] | None,
        image_type: ImageType = "unknown",
    ) -> None:
        if any(field.timed and field.role is Role.IMAGE for field in fields.values()):
            image_type = "Video"
        views = [view.for_type(image_type) for view in views]
        self._views, self._fields = views, fields
        self._has_image = any(field.role is Role.IMAGE for field in fields.values())
        self._programs: dict[tuple[Path, Source], Program] = {}
        given = None if points is None else self._located(points)
        self._sizes = first = next(iter(sizes.values()))
        self._shared = shared = [view.draw(first, keys, given) for view in views]
        self._drawn = dict.fromkeys(sizes, shared)
        self.problems: dict[int, str] = {}
        for path, own in sizes.items():
            if len(differing := np.flatnonzero((own != first).any(axis=1))):
                # A step may draw from the boxes, which lie on the first picture.
                scaled = given and [_scaled(each, own / first) for each in given]
                self._drawn[path] = [view.draw(own, keys, scaled) for view in views]
            for at in differing.tolist() if any(view.needs_one_size for view in views) else ():
                self.problems[at] = (
                    f"has pictures of the sizes {[tuple(s[at].tolist()) for s in (first, own)]}, "
                    "which one crop cannot fit; start with a Resize to (height, width)"
                )
            for drawn in self._drawn[path]:
                self.problems = drawn.problems | self.problems

    def _located(self, points: Mapping[Path, Sequence[Array]]) -> list[Points]:
        fields = (self._fields[path] for path in points)
        formats = (field.box_format if field.role is Role.BOXES else "" for field in fields)
        return list(map(Points.of, points.values(), formats))

    def check(self, at: int) -> None:
        if at in self.problems:
            raise BadMediaError(self.problems[at], of_transform=True)

    def program(
        self, path: Path, channels: int, dtype: Any, interleaved: bool, frames: tuple[int, ...]
    ) -> Program:
        """For a field's pixels. A mask's channels do not matter."""
        role = self._fields.get(path, _UNMARKED).role
        source = Source(role, channels, np.dtype(dtype).itemsize, interleaved, frames)
        if role is Role.MASK or (role is Role.FLOW and self._has_image):
            channels *= role is not Role.MASK
            source = dataclasses.replace(source, channels=channels, is_main=False)
        elif role is Role.FLOW and (channels % 2 or source.value_bytes != 4):
            source = dataclasses.replace(source, role=Role.IMAGE)  # A function has replaced it.
        if (path, source) not in self._programs:
            self._programs[path, source] = assemble(self._drawn.get(path, self._shared), source)
        return self._programs[path, source]

    def transform(
        self,
        path: Path,
        at: int,
        pixels: Array,
        top: int = 0,
        left: int = 0,
        *,
        reserve: Reserve | None = None,
    ) -> list[Array]:
        """Each view of a field's decoded pixels, whose last two axes are the height and width."""
        field = self._fields.get(path, _UNMARKED)
        is_mask, dtype = field.role is Role.MASK, pixels.dtype
        channels = pixels.shape[-3] if pixels.ndim > 2 else 1
        if is_mask:
            channels = int(np.prod(pixels.shape[:-2]))
            planes = pixels.view(np.uint8) if dtype.kind == "b" else pixels
            planes = planes if planes.dtype == np.uint8 else planes.astype(np.float64)
            frames = planes.reshape(1, channels, *pixels.shape[-2:])
        else:
            is_stacked = field.timed and pixels.ndim == 3 and field.shape
            channels = field.shape[0] if is_stacked and not channels % field.shape[0] else channels
            frames = pixels.reshape(-1, channels, *pixels.shape[-2:])
        turned = frames.transpose(0, 2, 3, 1)
        interleaved = not is_mask and channels == 3 and dtype == "u1" and turned.flags.c_contiguous
        program = self.program(
            path, channels, frames.dtype, interleaved, (len(frames),) * len(self._views)
        )
        outs = [
            np.empty((len(frames), own or channels, height, width), DTYPES[nbytes])
            for nbytes, own, height, width in program.results[at].tolist()
        ]
        work = np.empty(program.work_bytes[at] * (channels if is_mask else 1), np.uint8)
        if reserve:  # Pages are not resident until they are written.
            reserve(2 * frames.nbytes + work.nbytes + sum(out.nbytes for out in outs))
        targets = np.array([out.ctypes.data for out in outs])
        regions = (
            (frame, top, left) for frame in np.ascontiguousarray(turned if interleaved else frames)
        )
        program.run(at, slice(None), regions, targets, work)
        results = []
        for view, out in zip(self._views, outs, strict=True):
            if is_mask:
                mask = out.reshape(*pixels.shape[:-2], *out.shape[2:]).astype(dtype, copy=False)
                results.append(
                    mask.astype((field is not _UNMARKED and view.mask_dtype) or dtype, copy=False)
                )
            else:
                is_flat = pixels.ndim == 3 or view.stacks
                results.append(out.reshape(-1, *out.shape[2:]) if is_flat else out)
        return results

    def is_mirrored(self, at: int) -> bool:
        return any(drawn.mirrored[at] for drawn in self._shared)

    def move_unmarked(
        self, values: Mapping[Path, Any], at: int, image: tuple[int, Any]
    ) -> dict[Path, list[Array]]:
        """Each view of the values that have the size of the sample's first picture.

        `image` is the number of channels and the dtype of that picture.
        """
        refuse_unmarked_points(values.items(), "The transform")
        size = tuple(self._sizes[at].tolist())
        return {
            p: move_as_mask(p, values[p], size, image, functools.partial(self.transform, p, at))
            for p in of_size(values.items(), size)
        }

    def moved_points(
        self, points: Mapping[Path, Sequence[Array]], first: int = 0
    ) -> list[dict[Path, list[Array]]]:
        """For each view, the rows of the samples from `first` on. Dropped boxes are NaN."""
        found, count = [], len(next(iter(points.values()), ()))
        for drawn in self._shared:
            if drawn.points:
                located = [each.part(first, count) for each in drawn.points]
            else:
                drawn.move(located := self._located(points), first)
            moved = {path: each.as_given() for path, each in zip(points, located, strict=True)}
            for path in (path for path in points if self._fields[path].role is Role.KEYPOINTS):
                for at in np.flatnonzero(drawn.mirrored[first : first + count]).tolist():
                    moved[path][at] = moved[path][at].view(Mirrored)
            found.append(moved)
        return found
