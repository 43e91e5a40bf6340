"""Make a model run its own forward pass under `fb.offload`.

`forward` is replaced on each instance. Hooks would not do: PEFT calls `forward` directly, and torch
runs no hook after Ctrl-C.
"""

import contextlib
import dataclasses
import inspect
import types
from typing import Any

import torch
from torch import nn
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from forebay.errors import UsageError
from forebay.memory.offloading import offload
from forebay.memory.pool import Pool

# With `position_ids`, whether there is a cache decides how transformers masks packed samples.
_NEED_THE_CACHE = ("use_cache", "cache", "past_key_values", "cache_params", "position_ids")


def offload_activations(model: nn.Module, pool: Pool) -> None:
    """Inner models are covered too, as `generate` calls an encoder and TRL a base model."""
    block = offload(pool)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            _wrap_forward(module, block)


def _wrap_forward(module: PreTrainedModel, block: offload) -> None:
    original = type(module).forward
    signature = inspect.signature(original)
    names = list(signature.parameters)[1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        may_skip = "use_cache" in names[len(args) :] and "cache" in names
        skips_cache = may_skip and _makes_unasked_cache(self, given)
        if skips_cache:
            kwargs["use_cache"] = False
        with contextlib.nullcontext() if _saves_are_handled() else block:
            output = type(self).forward(self, *args, **kwargs)
        if skips_cache and isinstance(output, ModelOutput) and hasattr(output, "cache"):
            return dataclasses.replace(output, cache=_NoCache())
        return output

    # Not functools.wraps, since Accelerate unwraps a model by following `__wrapped__` to its end.
    vars(forward)["__signature__"], forward.__doc__ = signature, original.__doc__
    vars(module)["forward"] = types.MethodType(forward, module)


def _saves_are_handled() -> bool:
    """Return whether an outer model, the caller's `fb.offload` or a checkpoint has set hooks."""
    autograd: Any = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(True) is not None


def _makes_unasked_cache(model: Any, given: dict[str, Any]) -> bool:
    """Return whether a training step would hold every layer's keys and values only by default."""
    if not (model.training and torch.is_grad_enabled()):
        return False
    if any(given.get(name) is not None for name in _NEED_THE_CACHE):
        return False
    config = model.config.get_text_config(decoder=True)
    is_decoder = getattr(config, "is_decoder", True) or model.config.is_encoder_decoder
    # In a tuple, the outputs after the cache would move up.
    is_named = model.config.return_dict and given.get("return_dict") is not False
    is_default = getattr(config, "use_cache", False)
    return bool(is_decoder and is_default and is_named and not model.is_activation_checkpointing)


class _NoCache:
    """Stands where the cache would be. `None` could be passed on, and give wrong logits."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (name == "layers" or hasattr(Cache, name)):
            raise AttributeError(name)
        raise UsageError(
            "In training, a model in a pool keeps no cache of keys and values, as that would lie "
            "outside the budget.\nPass use_cache=True to the call whose cache you need."
        )
