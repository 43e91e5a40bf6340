"""Our step for each of timm's. timm is never imported."""

from typing import Any

from forebay.errors import UsageError
from forebay.transforms._crops import RandomResizedCrop
from forebay.transforms._floats import ToTensor
from forebay.transforms._mixing import Mixup


def translate(step: Any) -> Any:
    """Raises a `UsageError` that says why there is no translation."""
    match type(step).__name__:
        case "MaybeToTensor":
            return ToTensor()
        case "Mixup":
            return Mixup.of(step)
        case "RandomResizedCropAndInterpolation":
            return RandomResizedCrop(step.size, step.scale, step.ratio, step.interpolation)
    raise UsageError("forebay has no such step")
