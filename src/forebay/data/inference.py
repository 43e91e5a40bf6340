"""What each value of a sample is: an image, a mask, boxes, or plain data.

The packer, the loader and `forebay preview` all ask `infer_spec`, so a sample means the same
whether it is packed or not.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from PIL import Image

from forebay._system.arrays import Array
from forebay._system.terminal import some
from forebay.data.marks import dotted, field_of
from forebay.data.spec import Field, Path, Role, Spec
from forebay.errors import UsageError

LABEL_NAMES = ("y", "label")
"""The names that say that a field is the class, whether it holds numbers or text."""
TARGET_NAMES = ("labels", *LABEL_NAMES[::-1], "target", "targets", "class", "category", "cls")
"""Every name that says that a field or a column holds what is to be predicted, likeliest first."""

_IMAGE_NAMES = ("image", "img")
IMAGE_PLACES: tuple[Path, ...] = (0,), *((name,) for name in _IMAGE_NAMES)
"""Where an array of any dtype can be the image."""

POINT_NAMES = {
    **dict.fromkeys(("boxes", "bbox", "bboxes"), Role.BOXES),
    **dict.fromkeys(("keypoints", "landmarks"), Role.KEYPOINTS),
}

_MASK_MODES = ("P", "1")
_PLAIN, _IMAGE, _MASK = (Field("", "", role) for role in (Role.PLAIN, Role.IMAGE, Role.MASK))


# The rules, of which the first that applies to a value decides:
#
# 1. One of forebay's marks, or one of torchvision's `tv_tensors`, is what it says it is.
# 2. A Pillow image named `mask`, `masks` or `*_mask` is a mask, unless it holds floats.
# 3. If the sample has a marked image, no other value is an image.
# 4. The only Pillow image is the image, unless it has one channel and rule 5 finds an array. Of
#    several, the image is the one in colour if it comes first or is named as an image. If none is
#    in colour, it is the first or the one named as an image, if each other has a palette or one
#    bit. Beside marks, all that are in colour are images. Anything else is refused. A palette or
#    one-bit image beside the image is a mask.
# 5. Failing those, an array or a tensor is the image if the sample has marks or the caller needs an
#    image. It must be the first item of a tuple, or be named `image` or `img`. Beside marks, uint8
#    pixels may also be the first entry of a dict, or have one of those names in a nested dict.
# 6. Any other value is plain. When a transform moves the image, a plain value with the image's
#    height and width moves as a mask if `is_like_mask`, and is refused if not. Coordinates with one
#    of `POINT_NAMES`, and the flip of an unmarked image that `is_like_flow`, are refused too.
# 7. A raster that is named `image` or `img` counts as a marked image. So does the first raster of
#    a sample in which no rule finds an image.
#
# A tuple without marks that is not packed needs none of this: as with torchvision's datasets, its
# first item goes to the transform, whatever that item is.
def infer_spec(
    values: Mapping[Path, Any], *, needs_image: bool = True, sizes: Collection[tuple[int, ...]] = ()
) -> Spec:
    """A field for each of a sample's values, in their order. The fields have no name or codec.

    Args:
        values: Each value of the sample, by its path.
        needs_image: If false, an array is not taken as the image of a sample that has no marks,
            or only masks of class numbers.
        sizes: The heights and widths of the sample's masks and flow, where they are known. An
            array with two axes is the image only if it has one of them.
    """
    fields = {path: field for path, value in values.items() if (field := field_of(value))}
    fields = with_named_rasters(fields)
    marked = list(fields.values())
    pillows = {path: value for path, value in values.items() if isinstance(value, Image.Image)}
    for path, picture in list(pillows.items()):
        if path and is_mask_name(str(path[-1])) and picture.mode != "F":
            fields[path] = _MASK
            del pillows[path]
    if not any(field.role is Role.IMAGE for field in marked):
        unmarked = {path: value for path, value in values.items() if path not in fields}
        images = _pillow_images(pillows, unmarked, bool(marked))
        if not images and (needs_image or any(field != _MASK for field in marked)):
            images = _array_image(values, fields, sizes)
        fields = with_first_raster(fields | dict.fromkeys(images, _IMAGE))
    if any(field.role is Role.IMAGE for field in fields.values()):
        fields = {p: _MASK for p, image in pillows.items() if image.mode in _MASK_MODES} | fields
    return Spec(tuple(fields.get(path, _PLAIN) for path in values))


def _as_image(raster: Field) -> Field:
    return replace(raster, role=Role.IMAGE, is_raster_as_image=True)


def with_named_rasters(fields: Mapping[Path, Field]) -> dict[Path, Field]:
    """Make images of the rasters that are named so, by rule 7."""
    return {
        path: _as_image(field)
        if field.role is Role.RASTER and path and path[-1] in _IMAGE_NAMES
        else field
        for path, field in fields.items()
    }


def with_first_raster(fields: dict[Path, Field]) -> dict[Path, Field]:
    """Make the first raster the image if the sample has none, by rule 7."""
    rasters = [path for path, field in fields.items() if field.role is Role.RASTER]
    if not rasters or any(field.role is Role.IMAGE for field in fields.values()):
        return fields
    return fields | {rasters[0]: _as_image(fields[rasters[0]])}


def label_name(names: Collection[str]) -> str | None:
    """The field that gives the sample's class, if it holds a whole number."""
    certain = (name for name in names if name in LABEL_NAMES)
    return next(certain, None) or next((name for name in TARGET_NAMES if name in names), None)


def _pillow_images(
    pillows: dict[Path, Image.Image], unmarked: Mapping[Path, Any], has_marks: bool
) -> list[Path]:
    """Those of a sample's Pillow images that are its image, by rule 4."""
    in_colour = [path for path, picture in pillows.items() if len(picture.getbands()) > 1]
    if not in_colour and _array_image(unmarked, {}, ()):
        return []
    if len(pillows) < 2:
        return list(pillows)
    named = [path for path in pillows if path[-1] in _IMAGE_NAMES]
    if has_marks and in_colour:
        return [*in_colour, *named, *(path for path in pillows if path == (0,))]
    if len(in_colour) == 1 and in_colour[0] in (next(iter(pillows)), *IMAGE_PLACES):
        return in_colour
    image = named[0] if len(named) == 1 else next(iter(pillows))
    others = [path for path in pillows if path != image]
    can_be_image = image in named or pillows[image].mode not in _MASK_MODES
    if can_be_image and all(pillows[path].mode in _MASK_MODES for path in others):
        return [image]
    # The packer calls the items of a tuple x and y, and gives the first one's path as a number.
    has_names = isinstance(others[0][0], str)
    names = ["x" if path == (0,) and has_names else dotted(path) for path in pillows]
    raise UsageError(
        f"A sample has the Pillow images {some(names)}, and any of them could be a mask.\n"
        "Say what each is, with fb.Image(...) or fb.Mask(...)."
    )


def image_candidates(paths: Collection[Path], first: Path) -> list[Path]:
    """Those of `paths` where an array beside marks can be the image. `first` starts the sample."""
    named = [path for path in paths if path and path[-1] in _IMAGE_NAMES]
    others = named or ([first] if len(first) == 1 else [])
    return [path for path in (*IMAGE_PLACES, *others) if path in paths]


def _array_image(
    values: Mapping[Path, Any], fields: dict[Path, Field], sizes: Collection[tuple[int, ...]]
) -> list[Path]:
    for path in image_candidates(values, next(iter(values), ())) if fields else IMAGE_PLACES:
        value = None if path in fields else values.get(path)
        shape = tuple(getattr(value, "shape", ()))
        fits = len(shape) == 3 or (len(shape) == 2 and (not sizes or shape in sizes))
        if fits and (path in IMAGE_PLACES or is_uint8(value)):
            return [path]
    return []


def is_uint8(value: Any) -> bool:
    return str(getattr(value, "dtype", "")) in ("uint8", "torch.uint8")


def is_mask_name(name: str) -> bool:
    return name in ("mask", "masks") or name.endswith("_mask")


def is_like_mask(plane: Array, size: tuple[int, ...], image: tuple[int, Any]) -> bool:
    """Whether this is one plane of `size`, and unlike an image of these channels and this dtype."""
    is_one_plane = plane.size == size[0] * size[1] and plane.dtype.kind in "biuf"
    return is_one_plane and image != (1, plane.dtype)


def is_like_flow(planes: Array) -> bool:
    return len(planes) == 2 and planes.dtype.kind == "f"
