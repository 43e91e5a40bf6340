"""Adapt translated transforms to the type of image that their originals would get.

torchvision has one implementation for Pillow images and another for tensors. They differ in which
pixel is the nearest, in the clipping of a bicubic resize and in the edge of a warp. v2 also chooses
a fill and a dtype by the type of each value. A translation is made once, before any sample is read,
and `adapted` gives the copy of it that matches the original on one type of image.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from PIL import Image

from forebay.transforms._draw import Fill
from forebay.transforms._entries import Branches, Entry
from forebay.transforms._floats import Scaling
from forebay.transforms._forms import is_tensor
from forebay.transforms._libraries import library_of
from forebay.transforms._step import checked_fill, settle

ImageType: TypeAlias = Literal["Pillow", "Tensor", "Image", "Video", "unknown"]
"""`Image` and `Video` are torchvision's. Arrays, marks and the images of packs are "unknown"."""

_TYPE_NAMES = {
    "Pillow": "PIL.Image.Image",
    "Tensor": "torch.Tensor",
    "Image": "torchvision.tv_tensors._image.Image",
    "Video": "torchvision.tv_tensors._video.Video",
    "Mask": "torchvision.tv_tensors._mask.Mask",
}
_MAKE_PLAIN_TENSORS = ("MaybePILToTensor", "MaybeToTensor", "PILToTensor", "ToTensor")


def type_of(image: Any) -> ImageType:
    if isinstance(image, Image.Image):
        return "Pillow"
    if not is_tensor(image):
        return "unknown"
    names = [_full_name(kind) for kind in type(image).__mro__]
    if _TYPE_NAMES["Video"] in names:
        return "Video"
    return "Image" if _TYPE_NAMES["Image"] in names else "Tensor"


def _full_name(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)


def _types_at(entries: Sequence[Entry], first: ImageType) -> list[ImageType]:
    """The type of image that each entry's original would get."""
    found, current = [], first
    for entry in entries:
        is_guess = current == "unknown" and entry.original is not None
        found.append(_expected(entry) if is_guess else current)
        name = str(entry.original)
        if name == "ToImage" and current != "Video":
            current = "Image"
        elif name == "ToPureTensor" and current in ("Image", "Video"):
            current = "Tensor"
        elif name in _MAKE_PLAIN_TENSORS or isinstance(entry.step, Scaling):
            current = "Tensor" if found[-1] in ("Pillow", "unknown") else current
    return found


def _expected(entry: Entry) -> ImageType:
    """The type that the place of a pasted transform in its list implies."""
    original: Any = entry.original
    if original.gets in ("pillow", "either") or str(original) in _MAKE_PLAIN_TENSORS:
        return "Pillow"
    if original.gets == "image" or original._in_v2:
        return "Image"
    return "Tensor" if original._in_compose else "unknown"


def adapted(entries: Sequence[Entry], first: ImageType) -> list[Entry]:
    """The entries for a sample whose image has the type `first` before them."""
    pairs = zip(entries, _types_at(entries, first), strict=True)
    return [_adapted(entry, image_type) for entry, image_type in pairs]


def _adapted(entry: Entry, image_type: ImageType) -> Entry:
    if isinstance(entry.step, Branches):
        lists = tuple(adapted(branch, image_type) for branch in entry.lists)
        branches = dataclasses.replace(entry.step, lists=lists)
        return dataclasses.replace(entry, step=branches, lists=lists)
    if entry.original is None:
        return entry
    original: Any = entry.original.function
    step = copy.copy(entry.step)
    is_v2, is_warp = library_of(original) == "v2", hasattr(step, "fill")
    if is_v2 and hasattr(original, "_fill"):
        settle(step, fill=_fill(step, original._fill, image_type))
    if is_v2 and hasattr(original, "antialias"):
        settle(step, _mask_filter=_nearest_filter(original))
    if image_type not in ("Pillow", "unknown"):
        for name in ("interpolation", "interpolations"):
            if isinstance(given := getattr(step, name, None), tuple):
                settle(step, **{name: tuple(_resize_filter(original, each) for each in given)})
            elif given and not is_warp:
                settle(step, **{name: _resize_filter(original, given)})
            elif given == "bilinear":
                fill = _for_type(original._fill, image_type) if is_v2 else original.fill
                settle(step, **{name: f"bilinear into {'black' if fill is None else 'fill'}"})
    return dataclasses.replace(entry, step=step)


def _nearest_filter(original: Any) -> str:
    given = original.interpolation
    is_exact = getattr(given, "value", given) == "nearest-exact"
    return "torch nearest-exact" if is_exact else "torch nearest"


def _resize_filter(original: Any, name: str) -> str:
    """The filter with which the original resizes a tensor."""
    if name == "bicubic":
        return "bicubic across first" if library_of(original) == "v2" else "unclipped bicubic"
    return _nearest_filter(original) if name == "nearest" else name


def _for_type(values: Mapping[Any, Any], type_name: str) -> Any:
    """What v2 takes from a dict of fills or dtypes for one type of value."""
    by_name = {_full_name(kind): value for kind, value in values.items()}
    wanted = _TYPE_NAMES["Image" if type_name == "unknown" else type_name]
    return by_name.get(wanted, by_name.get("others"))


def _fill(step: object, fills: Mapping[Any, Any], image_type: ImageType) -> Fill:
    image, mask = (
        Fill.of(checked_fill(step, _for_type(fills, kind))) for kind in (image_type, "Mask")
    )
    return Fill(image.image, mask.mask)


def matches_originals(entries: Sequence[Entry], image: Any) -> bool:
    """Whether the adapted entries do to a sample's image what their originals would."""
    if (first := type_of(image)) == "unknown":
        return True
    is_grey = image.mode == "L" if first == "Pillow" else image.shape[-3:-2] in ((), (1,))
    for entry, image_type in zip(entries, _types_at(entries, first), strict=True):
        if image_type != "Pillow" and entry.original and _is_skipped(entry, image_type, is_grey):
            return False
    return first == "Pillow" or not any(entry.needs_pillow for entry in entries)


def _is_skipped(entry: Entry, image_type: ImageType, is_grey: bool) -> bool:
    """Whether the original leaves this tensor as it is, though its translation would not."""
    original: Any = entry.original
    if str(original) == "ToDtype" and isinstance(dtypes := original.function.dtype, dict):
        return _for_type(dtypes, image_type) is None
    if original.library == "v2":
        return image_type == "Video" and str(original) in ("Grayscale", "RandomGrayscale")
    return is_grey and str(original) == "Grayscale" and entry.step.num_output_channels == 3
