"""Pipelines written for torchvision, v1 or v2, as steps of ours. torchvision is never imported.

A step is translated only if ours does just what it would, with all of its arguments. Any other runs
as it is, and gets what it would have got there: a Pillow image if it stands before the step that
makes a tensor.
"""

from collections.abc import Iterator
from typing import Any

from forebay.errors import UsageError
from forebay.transforms import _geometric, _values
from forebay.transforms._custom import OnPIL
from forebay.transforms._views import TenCrop, Views

_ARGUMENTS: dict[str, tuple[Any, str]] = {
    "Resize": (_geometric.Resize, "size interpolation max_size antialias"),
    "CenterCrop": (_geometric.CenterCrop, "size"),
    "RandomCrop": (_geometric.RandomCrop, "size padding pad_if_needed fill padding_mode"),
    "RandomResizedCrop": (_geometric.RandomResizedCrop, "size scale ratio interpolation antialias"),
    "RandomHorizontalFlip": (_geometric.RandomHorizontalFlip, "p"),
    "ColorJitter": (_values.ColorJitter, "brightness contrast saturation hue"),
    "Normalize": (_values.Normalize, "mean std"),
    "ToTensor": (_values.ToTensor, ""),
    "MaybeToTensor": (_values.ToTensor, ""),
    "RandomResizedCropAndInterpolation": (
        _geometric.RandomResizedCrop,
        "size scale ratio interpolation",
    ),
}
_KEEP_PIXELS = ("PILToTensor", "MaybePILToTensor", "ToImage", "ToPureTensor")
_MAKE_TENSORS = (*_KEEP_PIXELS, "ToTensor", "MaybeToTensor")


def _name(step: Any) -> str:
    """The name of one of torchvision's or timm's own classes. A subclass may do anything."""
    is_theirs = type(step).__module__.startswith(("torchvision.transforms", "timm.data"))
    return type(step).__name__ if is_theirs else ""


def _unnested(transform: Any, composed: bool) -> Iterator[tuple[Any, bool]]:
    if _name(transform) == "Compose":
        for step in transform.transforms:
            yield from _unnested(step, True)
    elif isinstance(transform, list | tuple):
        for step in transform:
            yield from _unnested(step, composed)
    elif transform is not None:
        yield transform, composed


def flatten(transform: Any) -> list[Any]:
    """The steps of nested lists and `Compose`s, with ours in place of torchvision's."""
    found = list(_unnested(transform, False))
    names = [_name(step) for step, _ in found]
    makers = [at for at, name in enumerate(names) if name in _MAKE_TENSORS]
    steps: list[Any] = []
    on_pillow = True
    for at, ((step, composed), name) in enumerate(zip(found, names, strict=True)):
        if name in _MAKE_TENSORS or name == "ToPILImage":
            on_pillow = name == "ToPILImage"
        is_timm = type(step).__module__.startswith("timm.") and "Erasing" not in name
        wants_pillow = on_pillow and (
            is_timm or ((composed or bool(name)) and at < max(makers, default=0))
        )
        if name == "TenCrop" and at + 1 < len(names) and names[at + 1] == "Lambda":
            raise UsageError("forebay stacks the ten crops itself. Drop the Lambda after TenCrop.")
        if name == "TenCrop":
            steps.append(TenCrop(step.size, step.vertical_flip))
        elif name in _KEEP_PIXELS:
            continue
        elif ours := _translated(step, name, on_pillow):
            steps.append(ours)
        else:
            is_foreign = callable(step) and not isinstance(step, Views | type)
            steps.append(
                OnPIL(step) if is_foreign and wants_pillow and name != "ToPILImage" else step
            )
    return steps


def _translated(step: Any, name: str, on_pillow: bool) -> Any:
    if name in ("ToDtype", "ConvertImageDtype"):
        scales = str(step.dtype) == "torch.float32" and getattr(step, "scale", True)
        return _values.ToTensor() if scales else None
    if name not in _ARGUMENTS:
        return None
    ours, names = _ARGUMENTS[name]
    arguments = {key: getattr(step, key) for key in names.split()}
    if "interpolation" in arguments:
        kind = getattr(arguments["interpolation"], "value", arguments["interpolation"])
        # On tensors, torch's "nearest" takes other pixels, and None means no antialiasing.
        if on_pillow or kind == "nearest-exact":
            arguments["antialias"] = True
        elif kind == "nearest" or not arguments.get("antialias", True):
            return None
    if "padding" in arguments and ".v2." in type(step).__module__ and step.padding:
        left, right, top, bottom = step.padding
        arguments["padding"] = left, top, right, bottom
    if name == "Normalize":
        arguments = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in arguments.items()}
    try:
        return ours(**arguments)
    except UsageError:
        return None
