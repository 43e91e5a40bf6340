"""Convert images between Pillow, numpy, torch and forebay's C×H×W arrays."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from forebay._system.arrays import Array
from forebay.data.spec import Field, Role
from forebay.errors import UsageError
from forebay.media.images import channels_first


@dataclass(frozen=True)
class Foreign:
    """A value as a dataset or a function returned it, kept in that form for the next function."""

    value: Any
    lay_out: Callable[[Any], Any]
    """Converts the value to channels first."""
    is_ours: bool = True
    """If false, the value may be the dataset's storage, and must not be changed in place."""


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def laid_out(value: Any) -> Any:
    return value.lay_out(value.value) if isinstance(value, Foreign) else value


def size_of(value: Any) -> tuple[int, ...]:
    """The height and width of a field's value. It is shorter for a value that has none."""
    if isinstance(value, Foreign) and isinstance(value.value, Image.Image):
        return value.value.size[::-1]
    return tuple(getattr(laid_out(value), "shape", ())[-2:])


def as_it_is(value: Any) -> Any:
    return value


def returned_image(result: Any) -> Any:
    """Put the channels of a function's result first. A Pillow image keeps its bands."""
    if isinstance(result, Image.Image):
        bands = np.array(result.convert("L") if result.mode == "1" else result)
        return np.atleast_3d(bands).transpose(2, 0, 1)
    interleaved = isinstance(result, np.ndarray) and result.ndim == 3 and len(result) > 4
    return channels_first(result) if interleaved else result


def as_numpy(value: Any) -> Array:
    return np.asarray(value.detach() if is_tensor(value) else value)


def as_planes(value: Any, step: object, axes: int = 3) -> Array:
    """Convert an image to C×H×W, or a clip to frames of that, in uint8 or float32."""
    planes = as_numpy(value)
    if planes.ndim == 2:
        planes = planes[None]
    if (
        not 3 <= planes.ndim <= axes
        or not planes.size
        or not (planes.dtype.kind == "f" or planes.dtype == "u1")
    ):
        raise UsageError(
            f"{step} needs an image of uint8 or floats, and got {type(value).__name__} "
            f"with shape {planes.shape} and dtype {planes.dtype}."
            + ("\nGive it as fb.Raster(...)." if planes.dtype.name in ("uint16", "int16") else "")
        )
    if is_tensor(value) and planes.ndim == 3 and len(planes) > 4 and planes.shape[2] == 3:
        raise UsageError(
            f"{step} needs a C×H×W tensor, and got the shape {planes.shape}.\n"
            "Have the transform before it end with permute(2, 0, 1)."
        )
    return planes if planes.dtype == np.uint8 else planes.astype(np.float32, copy=False)


def as_pillow(value: Any, mode: str | None, step: object) -> Image.Image:
    """Convert planes to a Pillow image. `mode` is their earlier Pillow mode, if they had one."""
    planes = as_planes(value, step)
    if planes.dtype != np.uint8:
        raise UsageError(f"{step} needs uint8. Put it before ToTensor and Normalize.")
    if len(planes) == 3:
        colours = mode if mode in ("HSV", "LAB", "YCbCr") else "RGB"
        return Image.merge(colours, list(map(Image.fromarray, planes)))
    return Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))


def tuple_like(model: Any, items: list[Any]) -> Any:
    """Make a tuple of the items, or a named tuple if `model` is one."""
    return model._make(items) if hasattr(model, "_make") else tuple(items)


def copied(value: Any) -> Any:
    """Copy a value, so that a function cannot change the dataset or other views through it."""
    if isinstance(value, Mapping):
        return {name: copied(item) for name, item in value.items()}
    if type(value) is list:
        return list(map(copied, value))
    if isinstance(value, Image.Image):
        # `Image.copy` would lose the class, and with it the format and the file's name.
        pixels, twin = value.copy(), object.__new__(type(value))
        vars(twin).update(vars(value) | vars(pixels) | {"fp": None})
        return twin
    if isinstance(value, np.ndarray):
        return np.array(value, order="C")
    return value.clone() if is_tensor(value) else value


def as_tensors(value: Any) -> Any:
    """Convert numeric arrays and Pillow images to tensors, also inside dicts."""
    if isinstance(value, Mapping):
        return {name: as_tensors(item) for name, item in value.items()}
    if isinstance(value, Image.Image):
        value = channels_first(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return sys.modules["torch"].from_numpy(np.require(value, None, ["C", "W", "E"]))
    return value


def returned(field: Field, result: Any, is_volume: bool) -> Foreign:
    """Wrap a function's result for a field with the conversion that puts its channels first."""
    if field.role.has_points:
        return Foreign(result, lambda rows: as_numpy(rows).astype(np.float32))
    if field.role is Role.MASK:
        return Foreign(
            result, lambda mask: np.array(mask) if isinstance(mask, Image.Image) else mask
        )
    return Foreign(result, as_it_is if field.timed or is_volume else returned_image)
