"""The types of image that pasted transforms tell apart, and torchvision's wrappers for fields."""

import importlib
from typing import Any, Literal, TypeAlias

from PIL import Image

from forebay.data import tv_tensors
from forebay.data.spec import Path, Role
from forebay.transforms._forms import Foreign, is_tensor, size_of
from forebay.transforms._sample import Sample, leaves

ImageType: TypeAlias = Literal["Pillow", "Tensor", "Image", "Video", "unknown"]
"""`Image` and `Video` are torchvision's. Arrays, marks and the images of packs are "unknown"."""

TYPE_NAMES = {
    "Pillow": "PIL.Image.Image",
    "Tensor": "torch.Tensor",
    "Image": "torchvision.tv_tensors._image.Image",
    "Video": "torchvision.tv_tensors._video.Video",
    "Mask": "torchvision.tv_tensors._mask.Mask",
}


def type_of(image: Any) -> ImageType:
    if isinstance(image, Image.Image):
        return "Pillow"
    if not is_tensor(image):
        return "unknown"
    names = [full_name(kind) for kind in type(image).__mro__]
    if TYPE_NAMES["Video"] in names:
        return "Video"
    return "Image" if TYPE_NAMES["Image"] in names else "Tensor"


def full_name(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)


def wrap_image(tensor: Any, is_video: bool) -> Any:
    wrappers = importlib.import_module("torchvision.tv_tensors")
    return (wrappers.Video if is_video and tensor.ndim == 4 else wrappers.Image)(tensor)


def wrap_field(sample: Sample, path: Path, tensor: Any, gets: str) -> Any:
    """Wrap a field's tensor in its `tv_tensors` class, without which v2 would not move it."""
    wrappers, field = importlib.import_module("torchvision.tv_tensors"), sample.fields[path]
    if field.role is Role.RASTER:
        return wrappers.Image(tensor)
    if field.role is Role.IMAGE:
        is_plain = gets != "image" and _is_plain_image(sample, path)
        return tensor if is_plain else wrap_image(tensor, field.timed)
    if not field.role.has_points:
        return wrappers.Mask(tensor) if field.role is Role.MASK else tensor
    pictures = sample.paths(Role.IMAGE, Role.MASK, Role.FLOW, Role.RASTER)
    size = next(filter(None, (size_of(sample.values[p]) for p in pictures)), None)
    if field.role is Role.BOXES:
        return wrappers.BoundingBoxes(tensor, format=field.box_format.upper(), canvas_size=size)
    return wrappers.KeyPoints(tensor, canvas_size=size)


def _is_plain_image(sample: Sample, path: Path) -> bool:
    """v2 takes the first plain tensor of a sample for its image, if the sample has no other."""
    first, value = next(leaves(sample.tree))
    if isinstance(stored := sample.values[path], Foreign) and is_tensor(stored.value):
        value = stored.value
    is_plain = is_tensor(value) and tv_tensors.field_of(value) is None
    return is_plain and sample.paths(Role.IMAGE) == [path] == [first]
