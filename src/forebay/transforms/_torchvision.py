"""Pipelines written for torchvision, v1 or v2, as steps of ours. torchvision is never imported.

A step is translated only if ours does just what it would, with all of its arguments. Any other runs
as it is, and gets what it would have got there: a Pillow image if it stands before the step that
makes a tensor. With no such step, a v2 pipeline is taken to be one for tensors.
"""

from collections.abc import Iterator
from typing import Any

from forebay.errors import UsageError
from forebay.transforms import _geometric, _values
from forebay.transforms._custom import Pasted, library_of
from forebay.transforms._views import TenCrop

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
_FORMS = dict.fromkeys(_MAKE_TENSORS, "tensor") | {"ToImage": "image", "ToPILImage": "pillow"}
_CONVERT = ("ToDtype", "ConvertImageDtype")
_NEED_TENSORS = (*_CONVERT, "LinearTransformation", "Normalize", "RandomErasing", "ToPILImage")


def _name(step: Any) -> str:
    """The name of one of torchvision's or timm's own classes. A subclass may do anything."""
    return type(step).__name__ if library_of(step) else ""


def _unnested(transform: Any, holder: str) -> Iterator[tuple[Any, str]]:
    """Each step, and the library whose `Compose` holds it, if any does."""
    if _name(transform) == "Compose":
        for step in transform.transforms:
            yield from _unnested(step, library_of(transform))
    elif isinstance(transform, list | tuple):
        for step in transform:
            yield from _unnested(step, holder)
    elif transform is not None:
        yield transform, holder


def suits(value: Any, transform: Any) -> bool:
    """Whether the translated steps do to this value what the originals would."""
    steps = [(step, _name(step)) for step, _ in _unnested(transform, "")]
    if not any(name for _, name in steps):
        return True
    if hasattr(value, "getbands"):
        return value.mode in ("RGB", "L")
    if hasattr(value, "detach"):
        alike = (bool(_translated(s, n, True)) == bool(_translated(s, n, False)) for s, n in steps)
        return str(value.dtype) in ("torch.uint8", "torch.float32") and all(alike)
    shape = getattr(value, "shape", None)
    return shape is None or (value.dtype == "u1" and shape[2:] in ((), (1,), (3,), (4,)))


def as_given(transform: Any) -> list[Any]:
    """The steps with none translated. Each of torchvision's gets what the last returned."""
    steps = _unnested(transform, "")
    return [Pasted(s, "result") if callable(s) and (held or _name(s)) else s for s, held in steps]


def flatten(transform: Any) -> list[Any]:
    """The steps of nested lists and `Compose`s, with ours in place of torchvision's."""
    found = list(_unnested(transform, ""))
    names = [_name(step) for step, _ in found]
    last_maker = max((at for at, name in enumerate(names) if name in _MAKE_TENSORS), default=0)
    steps: list[Any] = []
    form, translates, pasted_at = "pillow", True, None
    for at, ((step, holder), name) in enumerate(zip(found, names, strict=True)):
        if name in _NEED_TENSORS and form == "pillow":
            form = "tensor"
        is_for_tensors = holder == "v2" and not last_maker and "ToPILImage" not in names[:at]
        if name == "TenCrop":
            if at + 1 < len(names) and (
                names[at + 1] == "Lambda" or (holder and not names[at + 1])
            ):
                raise UsageError(
                    "forebay stacks the ten crops itself. Drop the Lambda after TenCrop."
                )
            steps.append(TenCrop(step.size, step.vertical_flip))
        elif translates and name in _KEEP_PIXELS:
            pass
        elif translates and (
            ours := _translated(step, name, form == "pillow" and not is_for_tensors)
        ):
            steps.append(ours)
        elif callable(step) and not isinstance(step, type) and (holder or name):
            gets = form
            if pasted_at == at - 1:
                gets = "result"
            elif form == "pillow" and at >= last_maker and library_of(step) != "timm":
                gets = "either" if holder == "v1" or "ToPILImage" in names[:at] else "tensor"
            steps.append(Pasted(step, gets))
            # Ours know only uint8 and float32.
            translates, pasted_at = translates and not _has_other_dtype(step, name), at
        else:
            steps.append(step)
        form = _FORMS.get(name, form)
    return steps


def _has_other_dtype(step: Any, name: str) -> bool:
    return name in _CONVERT and str(step.dtype) not in ("torch.uint8", "torch.float32")


def _translated(step: Any, name: str, on_pillow: bool) -> Any:
    if name in _CONVERT:
        scales = str(step.dtype) == "torch.float32" and getattr(step, "scale", True)
        return _values.ToTensor() if scales else None
    if name not in _ARGUMENTS or (name, library_of(step)) == ("ToTensor", "timm"):
        return None
    ours, names = _ARGUMENTS[name]
    arguments = {key: getattr(step, key) for key in names.split()}
    if "interpolation" in arguments:
        kind = getattr(arguments["interpolation"], "value", arguments["interpolation"])
        # On tensors, torch's "nearest" takes other pixels, and None means no antialiasing.
        if not on_pillow and (kind in ("nearest", 0) or not arguments.get("antialias", True)):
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
