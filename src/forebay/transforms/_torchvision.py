"""Our step for each of torchvision's, v1 or v2. torchvision is never imported."""

import inspect
from typing import Any

import numpy as np

from forebay import transforms as T
from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.transforms import _crops, _timm
from forebay.transforms._draw import Draw
from forebay.transforms._floats import ToDtype, Unchanged
from forebay.transforms._libraries import library_of
from forebay.transforms._scales import Pad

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
# A user who replaces one of these methods changes what a transform does.
_METHODS = ("__call__", "forward", "get_params", "make_params", "transform")
_MIRRORING_MODES = ("reflect", "symmetric")
_LIBRARY_MODULES = ("timm.", "torch.", "torchvision.")


class _RandomCrop(_crops.RandomCrop):
    """v1's crop adds `padding` first, and `pad_if_needed` then mirrors the padded image."""

    def _crop(self, draw: Draw, starts: Array) -> None:
        Pad(self.padding, self.fill, self.padding_mode)._draw(draw)
        left, top, _, _ = self.padding
        super()._crop(draw, starts + np.array([top, left]))


def translate(step: Any) -> Any:
    """Raises a `UsageError` that says why there is no translation."""
    name, library = type(step).__name__, library_of(step)
    _check_unpatched(step)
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
    if (name, library) == ("RandomCrop", "v1") and _mirrors_twice(step):
        ours = _RandomCrop
    # v2 draws from a private copy of the ratio, which does not follow the attribute.
    if hasattr(step, "_log_ratio") and not np.allclose(step._log_ratio.exp().tolist(), step.ratio):
        raise UsageError("its ratio was changed after it was made")
    if name == "RandomErasing" and step.value is None:
        arguments["value"] = "random"
    if name in ("MixUp", "CutMix") and not _is_torchvisions(step._labels_getter):
        arguments["labels_getter"] = step._labels_getter
    return ours(**{k: v.tolist() if hasattr(v, "tolist") else v for k, v in arguments.items()})


def _check_unpatched(step: Any) -> None:
    if getattr(step, "_forward_hooks", None) or getattr(step, "_forward_pre_hooks", None):
        raise UsageError("it has a forward hook")
    for name in _METHODS:
        method = getattr(step, name, None)
        is_original = str(getattr(method, "__module__", "")).startswith(_LIBRARY_MODULES)
        if method is not None and (name in vars(step) or not is_original):
            raise UsageError(f"its method {name} was replaced")


def _mirrors_twice(crop: Any) -> bool:
    return bool(crop.pad_if_needed and crop.padding) and crop.padding_mode in _MIRRORING_MODES


def _is_torchvisions(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torchvision.")


def _has_other_operations(step: Any) -> bool:
    """No argument chooses an automatic augmentation's operations, so users edit its tables."""
    own = {name.strip("_").lower(): value for name, value in vars(step).items()}
    if "policies" in own and own["policies"] != step._get_policies(step.policy):
        return True
    method = getattr(step, "_augmentation_space", None)
    if "augmentation_space" in own or (method and not _is_torchvisions(method)):
        return True
    if (shared := getattr(step, "_AUGMENTATION_SPACE", None)) is None:
        return False
    return len(shared) != _OPERATIONS or not all(_is_torchvisions(f) for f, _ in shared.values())


def needs_pillow(step: Any) -> str:
    """Why the step does something else to a tensor than ours, if it does."""
    kind = getattr(step, "interpolation", None)
    is_nearest = getattr(kind, "value", kind) in ("nearest", "nearest-exact", 0)
    if (is_nearest or getattr(step, "expand", False)) and _lands_between_pixels(step):
        return "on tensors, torch's rounding errors choose the pixels at this fixed angle"
    if is_nearest or getattr(step, "antialias", True):
        return ""
    return "on tensors it does not antialias; pass antialias=True"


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
        raise UsageError("only a conversion to float32 with scale=True has a step of forebay's")
    if str(mask) == "torch.bfloat16":
        raise UsageError("numpy has no bfloat16")
    return ToDtype(str(mask).removeprefix("torch.")) if mask else T.ToTensor()
