"""Our step for each of torchvision's, v1 or v2. torchvision is never imported."""

import inspect
from typing import Any

from forebay import transforms as T
from forebay.errors import UsageError
from forebay.transforms import _timm
from forebay.transforms._floats import ToDtype, Unchanged
from forebay.transforms._functions import library_of

KEEP_PIXELS = ("PILToTensor", "MaybePILToTensor", "ToImage", "ToPureTensor")
CONVERT = ("ToDtype", "ConvertImageDtype")

# These have a step of ours by the same name, whose arguments they keep as attributes.
_ALIKE = """
    AutoAugment CenterCrop ColorJitter CutMix GaussianBlur Grayscale MixUp Normalize Pad RandAugment
    RandomAdjustSharpness RandomAffine RandomApply RandomAutocontrast RandomChoice RandomCrop
    RandomEqualize RandomErasing RandomGrayscale RandomHorizontalFlip RandomInvert RandomIoUCrop
    RandomPerspective RandomPhotometricDistort RandomPosterize RandomResize RandomResizedCrop
    RandomRotation RandomShortestSize RandomSolarize RandomVerticalFlip RandomZoomOut Resize
    SanitizeBoundingBoxes ScaleJitter ToTensor TrivialAugmentWide
"""
# The attributes that are not named as their arguments are.
_ATTRIBUTES = {"sampler_options": "options"}
# Each of the automatic augmentations chooses among so many.
_OPERATIONS = 14


def translate(step: Any) -> Any:
    """Raises a `UsageError` that says why there is no translation."""
    name, library = type(step).__name__, library_of(step)
    if name in (*KEEP_PIXELS, "Identity"):
        return Unchanged()
    if name in CONVERT:
        return _converted(step)
    if library == "timm":
        return _timm.translate(step)
    if name not in _ALIKE.split():
        raise UsageError("forebay has no such step")
    if "Augment" in name and _has_other_operations(step):
        raise UsageError("its operations were changed after it was made")
    ours = getattr(T, name)
    names = {key: _ATTRIBUTES.get(key, key) for key in inspect.signature(ours).parameters}
    arguments = {key: getattr(step, own) for key, own in names.items() if hasattr(step, own)}
    arguments.pop("inplace", None)
    if (name, library) == ("RandomCrop", "v2") and step.padding:
        left, right, top, bottom = step.padding
        arguments["padding"] = left, top, right, bottom
    if name == "RandomErasing" and step.value is None:
        arguments["value"] = "random"
    if name in ("MixUp", "CutMix") and not _is_torchvisions(step._labels_getter):
        arguments["labels_getter"] = step._labels_getter
    return ours(**{k: v.tolist() if hasattr(v, "tolist") else v for k, v in arguments.items()})


def _is_torchvisions(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torchvision.")


def _has_other_operations(step: Any) -> bool:
    """No argument chooses an automatic augmentation's operations, so users edit its tables."""
    own = {name.strip("_").lower(): value for name, value in vars(step).items()}
    if "policies" in own and own["policies"] != step._get_policies(step.policy):
        return True
    shared = getattr(step, "_AUGMENTATION_SPACE", None)
    return "augmentation_space" in own or (shared is not None and len(shared) != _OPERATIONS)


def needs_pillow(step: Any) -> str:
    """Why the step does something else to a tensor than ours, if it does."""
    kind = getattr(step, "interpolation", None)
    if not hasattr(step, "antialias"):
        return ""
    if getattr(kind, "value", kind) in ("nearest", 0):
        return 'on tensors, torch\'s "nearest" takes other pixels; use "nearest-exact"'
    return "" if step.antialias else "on tensors it does not antialias; pass antialias=True"


def _converted(step: Any) -> Any:
    kinds = step.dtype if isinstance(step.dtype, dict) else {"Image": step.dtype}
    dtypes = {getattr(kind, "__name__", kind): dtype for kind, dtype in kinds.items()}
    image, mask = dtypes.pop("Image", None), dtypes.pop("Mask", None)
    if any(dtype is not None for dtype in dtypes.values()):
        raise UsageError("it converts more than images and masks")
    if str(image) != "torch.float32" or not getattr(step, "scale", True):
        raise UsageError("only a conversion to float32 with scale=True has a step of forebay's")
    if str(mask) == "torch.bfloat16":
        raise UsageError("numpy has no bfloat16")
    return ToDtype(str(mask).removeprefix("torch.")) if mask else T.ToTensor()
