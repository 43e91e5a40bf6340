"""Watch what torch does to whole modules, and refuse wrappers that need weights' addresses."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from forebay._system.importing import when_imported
from forebay.errors import UsageError
from forebay.memory.weights.ddp import late_pooling_error, watch_ddp
from forebay.memory.weights.tensor import UNCOMPILED, Pooled

_REPLICATED = (
    "Wrap the pooled model in DistributedDataParallel, or use fb.offload, which moves only "
    "activations."
)
_UNSCRIPTED = "Load the weights into an ordinary model, and script or trace that."
_SHARDING = "torch.distributed.fsdp._fully_shard._fully_shard"
# By name, since importing them takes seconds.
_WRAPPERS = {
    "DataParallel": ("DataParallel", _REPLICATED),
    "FullyShardedDataParallel": ("FSDP", _REPLICATED),
    "FSDPModule": ("FSDP", _REPLICATED),
    "OptimizedModule": ("torch.compile", UNCOMPILED),
    "ScriptModule": ("TorchScript", _UNSCRIPTED),
}


def refuse_wrapper(module: nn.Module) -> None:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        raise late_pooling_error()
    kinds = [kind.__name__ for kind in type(module).__mro__]
    if getattr(module, "_compiled_call_impl", None):
        kinds.append("OptimizedModule")
    for name, remedy in filter(None, map(_WRAPPERS.get, kinds)):
        raise _refusal(name, remedy)


def _refusal(name: str, remedy: str) -> UsageError:
    return UsageError(f"{name} cannot work on weights that are in a pool.\n{remedy}")


def _is_pooled(module: nn.Module) -> bool:
    return any(isinstance(parameter, Pooled) for parameter in module.parameters())


def _check(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    is_wrapper = any(kind.__name__ in _WRAPPERS for kind in type(parent).__mro__)
    if is_wrapper and child is not None and _is_pooled(child):
        refuse_wrapper(parent)


@functools.cache
def watch_wrappers() -> None:
    watch_ddp()
    _watch_modules()
    _watch_moves()
    when_imported(_SHARDING, _watch_sharding)  # Importing FSDP takes seconds.


def _watch_sharding(sharding: Any) -> None:
    """`fully_shard` makes no wrapper, and would copy the weights out of the pool."""
    if (validate := getattr(sharding, "_validate_module", None)) is None:
        return

    @functools.wraps(validate)
    def validate_module(module: nn.Module | list[nn.Module], *args: Any, **kwargs: Any) -> Any:
        if any(map(_is_pooled, module if isinstance(module, list) else [module])):
            raise _refusal(*_WRAPPERS["FSDPModule"])
        return validate(module, *args, **kwargs)

    sharding._validate_module = validate_module


def _watch_moves() -> None:
    """Lightning ends with `module.cpu()`, but a pool's weights stay on the pool's device."""
    move = nn.Module.cpu

    def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_cpu else tensor.cpu()

    @functools.wraps(move)
    def cpu(module: Any) -> Any:
        pooled = next((each for each in module.parameters() if isinstance(each, Pooled)), None)
        if pooled is None:
            return move(module)
        if any(kind.__name__ == "LightningModule" for kind in type(module).__mro__):
            return module.to(pooled.device)  # This also corrects Lightning's note of the device.
        return module._apply(on_cpu)

    nn.Module.cpu = cpu  # type: ignore[method-assign, assignment]


def _watch_modules() -> None:
    register_module_module_registration_hook(_check)
    create: Any = torch.jit._recursive.create_script_module

    # Scripting and tracing have no hook, and would save a model without its weights.
    @functools.wraps(create)
    def create_script_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _is_pooled(module):
            raise _refusal(*_WRAPPERS["ScriptModule"])
        return create(module, *args, **kwargs)

    torch.jit._recursive.create_script_module = create_script_module  # type: ignore[assignment]
