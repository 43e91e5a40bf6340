from typing import Any

from forebay.errors import UsageError
from forebay.transforms._pasted import (
    albumentations,
    timm,
    torchvision_v1,
    torchvision_v2,
    transformers,
)
from forebay.transforms._pasted.adapter import NO_LIBRARY, Adapter
from forebay.transforms._pasted.tv_tensors import full_name

ADAPTERS: tuple[Adapter, ...] = (
    torchvision_v2.TorchvisionV2(),
    torchvision_v1.TorchvisionV1(),
    timm.Timm(),
    transformers.Transformers(),
    albumentations.Albumentations(),
)
"""The first adapter that owns a class answers for it."""
PACKAGES = ("torch", *(adapter.module.partition(".")[0] for adapter in ADAPTERS))
SAMPLE_TRANSFORMS = " or ".join(adapter.title for adapter in ADAPTERS if adapter.takes_samples)
"""For messages: the libraries that move a sample's fields together."""

# A user who replaces one of these methods changes what a transform does.
_METHODS = ("__call__", "forward", "get_params", "make_params", "transform")


def _is_sequential(step: Any) -> bool:
    return type(step).__name__ == "Sequential" and hasattr(step, "children")


def adapter_of(step: Any) -> Adapter:
    """The adapter that owns this very class. A user's subclass may do anything, and has none."""
    if _is_sequential(step):
        return next(map(adapter_of, step.children()), NO_LIBRARY)
    return next((adapter for adapter in ADAPTERS if adapter.owns(type(step))), NO_LIBRARY)


def caller_of(step: Any) -> Adapter:
    """The adapter that calls a transform. Subclasses of whole-sample transforms inherit theirs."""
    bases = type(step).__mro__
    callers = (a for a in ADAPTERS if a.takes_samples and any(map(a.owns, bases)))
    return next(callers, adapter_of(step))


def is_plain(value: Any) -> bool:
    """Whether it is a library's object that depends on nothing but its attributes."""
    return any(adapter.is_plain(value) for adapter in ADAPTERS)


def contents(step: Any) -> list[Any]:
    return list(step.children()) if _is_sequential(step) else adapter_of(step).contents(step)


def may_move(step: Any) -> bool:
    """Whether a library's transform may move pixels."""
    if inner := contents(step):
        return any(
            not (adapter_of(child) or _is_sequential(step)) or may_move(child) for child in inner
        )
    return adapter_of(step).may_move(type(step))


def may_flip(step: Any) -> bool:
    name = type(step).__name__
    return "Flip" in name or name == "TenCrop" or any(map(may_flip, contents(step)))


def extends_a_move(step: Any) -> bool:
    """Whether its class extends a library's transform that moves the pixels of one image."""
    return not caller_of(step).takes_samples and any(
        adapter.owns(kind) and adapter.may_move(kind)
        for kind in type(step).__mro__[1:]
        for adapter in ADAPTERS
    )


def is_folder_dataset(dataset: Any) -> bool:
    return any(full_name(type(dataset)) in adapter.folder_datasets for adapter in ADAPTERS)


def translate(step: Any) -> Any:
    """Forebay's transform that does the same. A `UsageError` says why there is none."""
    if getattr(step, "_forward_hooks", None) or getattr(step, "_forward_pre_hooks", None):
        raise UsageError("it has a forward hook")
    for name in _METHODS:
        method = getattr(step, name, None)
        is_original = str(getattr(method, "__module__", "")).partition(".")[0] in PACKAGES
        if method is not None and (name in vars(step) or not is_original):
            raise UsageError(f"its method {name} was replaced")
    return adapter_of(step).translate(step)
