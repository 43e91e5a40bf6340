"""Consecutive steps of forebay's own, which run as one program without the GIL.

All that they will do to a sample follows from its size, its boxes and its key, so it is drawn for
many samples at once. One draw serves every field, and all the frames of a clip.
"""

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
from forebay.media.points import Points
from forebay.transforms._boxes import SanitizeBoundingBoxes
from forebay.transforms._clips import StackFrames
from forebay.transforms._dialects import ImageType, adapted, matches_originals, type_of
from forebay.transforms._draw import Draw, Drawn
from forebay.transforms._draws import Draws
from forebay.transforms._entries import Entry
from forebay.transforms._floats import Normalize, ToDtype, ToTensor, Unchanged
from forebay.transforms._forms import Foreign, as_numpy, as_planes, is_tensor, laid_out
from forebay.transforms._sample import Sample, at_path
from forebay.transforms._step import Shape
from forebay.transforms._unmarked import refuse_unmarked_flow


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
        if normalize := next((e.step for e in self.active if isinstance(e.step, Normalize)), None):
            for path in sample.paths(Role.IMAGE):
                normalize._check_floats(pixels[path])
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
