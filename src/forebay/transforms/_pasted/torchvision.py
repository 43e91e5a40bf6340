import inspect
from typing import Any, ClassVar

from forebay import transforms as T
from forebay.errors import UsageError
from forebay.transforms._floats import ToDtype, Unchanged
from forebay.transforms._pasted.adapter import Adapter
from forebay.transforms._pasted.tv_tensors import ImageType
from forebay.transforms._step import settle

_CONVERT = ("ToDtype", "ConvertImageDtype")

# These have a transform of ours by the same name, whose arguments they keep as attributes.
_ALIKE = """
    AutoAugment CenterCrop ColorJitter CutMix GaussianBlur Grayscale MixUp Normalize Pad RandAugment
    RandomAdjustSharpness RandomAffine RandomApply RandomAutocontrast RandomChoice RandomCrop
    RandomEqualize RandomErasing RandomGrayscale RandomHorizontalFlip RandomInvert RandomIoUCrop
    RandomPerspective RandomPhotometricDistort RandomPosterize RandomResize RandomResizedCrop
    RandomRotation RandomShortestSize RandomSolarize RandomVerticalFlip RandomZoomOut Resize
    SanitizeBoundingBoxes ScaleJitter ToTensor TrivialAugmentWide
"""
# Parts of the names of the transforms that are for a photograph's colours.
_OF_COLOURS = """
    Autocontrast Blur Channel Equalize Gray Invert JPEG Jitter Noise Photometric Posterize RGB
    Sharpness Solarize
"""
# The attributes that are not named as their arguments are.
_ATTRIBUTES = {"sampler_options": "options"}
# Each automatic augmentation chooses among this many operations.
_OPERATIONS = 14


class Torchvision(Adapter):
    """The shared base of the adapters for torchvision's v1 and v2 transforms."""

    folder_datasets = tuple(f"torchvision.datasets.folder.{n}Folder" for n in ("Image", "Dataset"))
    forms: ClassVar = dict.fromkeys(("PILToTensor", "ToPureTensor", "ToTensor"), "tensor") | {
        "ToImage": "image",
        "ToPILImage": "pillow",
    }
    unwrappers = ("ToPureTensor",)
    need_tensors = (*_CONVERT, "LinearTransformation", "Normalize", "RandomErasing", "ToPILImage")

    def translate(self, step: Any) -> Any:
        name = type(step).__name__
        if name in ("Identity", "PILToTensor", "ToImage", "ToPureTensor"):
            return Unchanged()
        if name in _CONVERT:
            return _converted(step)
        if name not in _ALIKE.split():
            return super().translate(step)
        if "Augment" in name and _has_other_operations(step):
            raise UsageError("its operations were changed after it was made")
        names = inspect.signature(getattr(T, name)).parameters.keys() - {"inplace"}
        attributes = {key: _ATTRIBUTES.get(key, key) for key in names}
        values = {
            key: getattr(step, attr) for key, attr in attributes.items() if hasattr(step, attr)
        }
        arguments = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in values.items()}
        return self._make(name, step, arguments)

    def _make(self, name: str, step: Any, arguments: dict[str, Any]) -> Any:
        """Forebay's transform of this name. `arguments` are the attributes of `step`."""
        return getattr(T, name)(**arguments)

    def needs_pillow(self, step: Any) -> str:
        kind = getattr(step, "interpolation", None)
        is_nearest = getattr(kind, "value", kind) in ("nearest", "nearest-exact", 0)
        if (is_nearest or getattr(step, "expand", False)) and _lands_between_pixels(step):
            return "on tensors, torch's rounding errors choose the pixels at this fixed angle"
        if is_nearest or getattr(step, "antialias", True):
            return ""
        return "on tensors it does not antialias; pass antialias=True"

    def adapt(self, ours: Any, step: Any, image_type: ImageType) -> None:
        adapt_filters(ours, step, image_type, getattr(step, "fill", None))

    def changes_only_colours(self, step: Any) -> bool:
        if inner := self.contents(step):
            return all(map(self.changes_only_colours, inner))
        kind = type(step)
        is_named_so = any(part in kind.__name__ for part in _OF_COLOURS.split())
        return is_named_so and self.owns(kind) and not self.may_move(kind)

    def keeps_rgb_bytes(self, step: Any) -> bool:
        name = type(step).__name__
        return name == "RGB" or (name in _CONVERT and str(step.dtype) == "torch.uint8")

    def makes_other_dtype(self, step: Any) -> bool:
        usual = "torch.uint8", "torch.float32"
        return type(step).__name__ in _CONVERT and str(step.dtype) not in usual


def adapt_filters(
    ours: Any, step: Any, image_type: ImageType, fill: Any, bicubic: str = "unclipped bicubic"
) -> None:
    """Give a translation the filters with which torchvision resizes and warps a tensor."""
    filters = {"bicubic": bicubic, "nearest": nearest_filter(step)}
    for name in () if image_type in ("Pillow", "unknown") else ("interpolation", "interpolations"):
        if isinstance(given := getattr(ours, name, None), tuple):
            settle(ours, **{name: tuple(filters.get(kind, kind) for kind in given)})
        elif given and not hasattr(ours, "fill"):
            settle(ours, **{name: filters.get(given, given)})
        elif given == "bilinear":
            settle(ours, **{name: f"bilinear into {'black' if fill is None else 'fill'}"})


def nearest_filter(step: Any) -> str:
    given = getattr(step, "interpolation", None)
    is_exact = getattr(given, "value", given) == "nearest-exact"
    return "torch nearest-exact" if is_exact else "torch nearest"


def is_torchvisions(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torchvision.")


def _has_other_operations(step: Any) -> bool:
    """Whether the user has edited the tables of an automatic augmentation's operations."""
    state = {name.strip("_").lower(): value for name, value in vars(step).items()}
    if "policies" in state and state["policies"] != step._get_policies(step.policy):
        return True
    method = getattr(step, "_augmentation_space", None)
    if "augmentation_space" in state or (method and not is_torchvisions(method)):
        return True
    if (shared := getattr(step, "_AUGMENTATION_SPACE", None)) is None:
        return False
    return len(shared) != _OPERATIONS or not all(is_torchvisions(f) for f, _ in shared.values())


def _lands_between_pixels(step: Any) -> bool:
    """Whether a warp may take whole rows of its pixels from just between two of the source's."""
    angles = set(getattr(step, "degrees", ()))
    scales = set(getattr(step, "scale", None) or [1])
    shears = set(getattr(step, "shear", None) or [0])
    if len(angles) != 1 or len(scales) != 1:
        return False
    (angle,) = angles
    only_shifts = angle % 180 == 0 and scales == {1} and not shears & {45, -45}
    return angle % 45 == 0 and not only_shifts


def _converted(step: Any) -> Any:
    kinds = step.dtype if isinstance(step.dtype, dict) else {"Image": step.dtype}
    dtypes = {getattr(kind, "__name__", kind): dtype for kind, dtype in kinds.items()}
    image, mask = dtypes.pop("Image", None), dtypes.pop("Mask", None)
    if any(dtype is not None for dtype in dtypes.values()):
        raise UsageError("it converts more than images and masks")
    if str(image) != "torch.float32" or not getattr(step, "scale", True):
        raise UsageError("only a conversion to float32 with scale=True has a translation")
    if str(mask) == "torch.bfloat16":
        raise UsageError("numpy has no bfloat16")
    ours = ToDtype(str(mask).removeprefix("torch.")) if mask else T.ToTensor()
    settle(ours, _scales_16_bits=True)
    return ours
