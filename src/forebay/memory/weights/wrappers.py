"""Refuse the wrappers that need weights at fixed addresses, when they are made."""

import functools

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from forebay.errors import UsageError
from forebay.memory.weights.tensor import UNCOMPILED, Pooled

ALONE = "Train in one process, or use fb.offload, which moves only activations."
# By name, since importing them takes seconds.
_WRAPPERS = {
    "DistributedDataParallel": ("DistributedDataParallel", ALONE),
    "DataParallel": ("DataParallel", ALONE),
    "FullyShardedDataParallel": ("FSDP", ALONE),
    "FSDPModule": ("FSDP", ALONE),
    "OptimizedModule": ("torch.compile", UNCOMPILED),
}


def refuse_wrapper(module: nn.Module) -> None:
    kinds = [kind.__name__ for kind in type(module).__mro__]
    if getattr(module, "_compiled_call_impl", None):
        kinds.append("OptimizedModule")
    for name, remedy in filter(None, map(_WRAPPERS.get, kinds)):
        raise UsageError(f"{name} cannot work on weights that are in a pool.\n{remedy}")


def _check(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    is_wrapper = any(kind.__name__ in _WRAPPERS for kind in type(parent).__mro__)
    if is_wrapper and child is not None and any(isinstance(p, Pooled) for p in child.parameters()):
        refuse_wrapper(parent)


@functools.cache
def watch_wrappers() -> None:
    register_module_module_registration_hook(_check)
