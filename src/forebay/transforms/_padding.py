"""Find the values of a finished sample that `Loader(pad=...)` pads, and what each is padded with.

The padding itself waits for the whole batch, and is done by `loader/collate.py`.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from forebay._system.arrays import Array
from forebay._system.sizes import round_up
from forebay.data.codecs.array import ArrayCodec
from forebay.data.inference import IMAGE_PLACES
from forebay.data.spec import Path, Role, Spec
from forebay.data.stores.token_fields import has_tokens
from forebay.errors import UsageError
from forebay.media.images import channels_first
from forebay.transforms._forms import as_numpy, is_tensor
from forebay.transforms._recorded import Fill
from forebay.transforms._sample import Sample, Unstacked, leaves, replaced
from forebay.transforms._unmarked import of_size, title

PIXEL_MASK = "pixel_mask"
IGNORED_CLASS = 255
"""The class number that segmentation datasets and models use for pixels without a label."""

_IMAGE_PLACES: tuple[Path, ...] = (*IMAGE_PLACES, ("pixel_values",), (0, "pixel_values"), ())


@dataclass(frozen=True)
class PadBatch:
    """The last entry of a plan: pad to the batch's largest sides, rounded up to a multiple."""

    multiple: int

    def guess(self, size: tuple[int, int], nbytes: int) -> int:
        """Estimate the bytes of a picture when it is padded, with an int64 `pixel_mask`.

        A wide and a tall picture in one batch make it a square of their longer side.
        """
        side = round_up(max(size), self.multiple)
        return side * side * (nbytes // max(math.prod(size), 1) + np.dtype(np.int64).itemsize)

    def check(self, spec: Spec) -> None:
        """Raise if a store's samples cannot have an image."""
        has_arrays = any(f.codec == ArrayCodec.name or len(f.shape) > 1 for f in spec.fields)
        if any(f.role.has_pixels for f in spec.fields) or (has_arrays and not has_tokens(spec)):
            return
        names = ", ".join(field.name for field in spec.fields)
        raise UsageError(
            f"pad= pads images, and this data has none: its fields are {names}.\nLeave it out. "
            "Text is padded by max_tokens=."
        )


@dataclass(frozen=True, eq=False)
class ToPad:
    """A sample's array that is padded at the bottom and the right when its batch is stacked."""

    array: Array
    multiple: int
    fill: float = 0
    """For a mask of classes. It applies only if all samples of the batch agree on it."""
    channels_last: bool = False

    @property
    def size(self) -> tuple[int, ...]:
        return self.array.shape[-3:-1] if self.channels_last else self.array.shape[-2:]

    def shape_at(self, size: Iterable[int]) -> tuple[int, ...]:
        """The array's shape with another height and width."""
        shape = self.array.shape
        return (*shape[:-3], *size, shape[-1]) if self.channels_last else (*shape[:-2], *size)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The array's dtype, or a wider one if that cannot hold the fill."""
        if not self.fill or self.array.dtype.kind == "f":
            return self.array.dtype
        return np.result_type(self.array.dtype, np.min_scalar_type(int(self.fill)))

    def write(self, out: Array, fill: float) -> None:
        """Fill `out`, whose height and width are at least the array's."""
        source, (height, width) = self.array, self.size
        if self.channels_last:
            source, out = np.moveaxis(source, -1, 0), np.moveaxis(out, -1, 0)
        out[..., :height, :width] = source
        out[..., :height, width:] = out[..., height:, :] = fill


@dataclass(frozen=True)
class PixelMask:
    """Stands for a sample's `pixel_mask`, which takes no memory until its batch is stacked."""

    size: tuple[int, ...]
    multiple: int

    def to_pad(self, dtype: type = np.int64) -> ToPad:
        return ToPad(np.broadcast_to(dtype(1), self.size), self.multiple)


def named_mask_fill(steps: Iterable[Any]) -> float | None:
    """The value for masks in the last `fill` that is a dict, if any of the transforms has one."""
    inner = (each for step in steps for each in getattr(step, "steps", [step]))
    fills = [step.fill.mask for step in inner if isinstance(getattr(step, "fill", None), Fill)]
    return fills[-1] if fills else None


def mark_for_padding(result: Any, sample: Sample, multiple: int, mask_fill: float | None) -> Any:
    """Wrap the pictures in `result`, which `sample` gave, and add a `pixel_mask` to a dict.

    Unmarked values that have the image's height and width are padded with it.
    """
    values = dict(leaves(result))
    pictures = [
        path
        for path in sample.paths(Role.IMAGE, Role.FLOW, Role.RASTER)
        if _has_area(values.get(path))
    ]
    masks = [path for path in sample.paths(Role.MASK) if _has_area(values.get(path))]
    if not pictures:  # A function may have given the image another place.
        places = (path for path in _IMAGE_PLACES if path not in masks)
        pictures = [path for path in places if _has_area(values.get(path))][:1]
    if not (pictures or masks):
        raise UsageError(
            "pad= finds no image in the transformed sample.\nGive the image as fb.Image(...), as "
            "the first item of a tuple, or under the name 'image' or 'pixel_values'."
        )
    padded = {path: ToPad(_array(path, values[path]), multiple) for path in (*pictures, *masks)}
    size = next(iter(padded.values())).size
    classes = [path for path in masks if _holds_classes(sample, path, padded[path].array)]
    others = [item for item in values.items() if item[0] not in padded | sample.fields]
    for path in of_size(others, size):
        array = _array(path, values[path])
        padded[path] = ToPad(array, multiple, channels_last=array.shape[-2:] != size)
        is_plane = array.shape == size or (padded[path].channels_last and array.shape[-1] == 1)
        if is_plane and path[-1] != PIXEL_MASK:
            classes.append(path)
    for path in classes:
        plain = padded[path]
        fill = _class_fill(path, plain.array) if mask_fill is None else mask_fill
        padded[path] = ToPad(plain.array, multiple, fill, plain.channels_last)
    marked = replaced(result, padded)
    if isinstance(marked, Mapping) and PIXEL_MASK not in marked:
        return {**marked, PIXEL_MASK: PixelMask(size, multiple)}
    return marked


def _holds_classes(sample: Sample, path: Path, mask: Array) -> bool:
    """torchvision gives a mask of classes as 1×H×W, so only boxes show that one is an object's."""
    if not sample.fields[path].instances:
        return True
    return mask.shape[-3:-2] == (1,) and not sample.paths(Role.BOXES)


def _has_area(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 2


def _array(path: Path, value: Any) -> Array:
    if isinstance(value, Image.Image):
        planes: Array = channels_first(value)
        return planes
    if isinstance(value, Unstacked):
        return value
    try:
        return as_numpy(value)
    except TypeError:
        kind = f"{value.dtype} on {value.device}" if is_tensor(value) else type(value).__name__
        raise UsageError(
            f"pad= needs values that numpy can hold, and {title(path)} of the sample is {kind}. "
            "Convert or move the batch in your loop."
        ) from None


def _class_fill(path: Path, mask: Array) -> float:
    """Class numbers get one that losses ignore. Booleans and floats get 0."""
    if mask.dtype.kind not in "iu":
        return 0
    if mask.dtype.itemsize > 1 and mask.size and (most := int(mask.max())) > IGNORED_CLASS:
        raise UsageError(
            f"pad= fills masks with {IGNORED_CLASS}, for a loss to ignore, but {title(path)} has "
            f"values up to {most}, so that may be a real one.\nChoose the fill by adding a "
            "transform such as T.Pad(0, fill={fb.Mask: 0})."
        )
    return IGNORED_CLASS
