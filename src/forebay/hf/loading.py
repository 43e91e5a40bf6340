"""`hf.from_pretrained`: transformers' own loading, with the weights going to a pool.

transformers finds the files, builds the model on the "meta" device, converts the checkpoint's
tensors, initialises what is missing and ties weights. Only the step that opens the files is
replaced: it passes on `Unread` tensors, and then puts what transformers made of them into the pool.
"""

import contextvars
import functools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, modeling_utils

from forebay._system.sizes import Size
from forebay.errors import UsageError
from forebay.hf.forward import offload_activations
from forebay.memory.budget import Budget
from forebay.memory.pool import Pool
from forebay.memory.tiles.catalogue import tiler_of
from forebay.memory.weights.files import TensorFile
from forebay.memory.weights.offloading import fill, offload_weights, weights_in
from forebay.memory.weights.storage import Weights
from forebay.memory.weights.tensor import Pooled
from forebay.memory.weights.unread import Unread, take_unread

_PLACES = 'The pool places the weights. For a GPU, give memory=fb.Pool("8GB", device="cuda").'
_QUANTIZED = 'Load weights that are not quantized. dtype="bfloat16" halves their size.'
_SHARDED = "Each rank keeps a whole model in its own pool. Use DistributedDataParallel."
_REFUSED = {
    **dict.fromkeys(["device_map", "max_memory", "offload_folder", "offload_buffers"], _PLACES),
    **dict.fromkeys(["quantization_config", "load_in_4bit", "load_in_8bit"], _QUANTIZED),
    **dict.fromkeys(["tp_plan", "tp_size", "distributed_config", "device_mesh"], _SHARDED),
    "gguf_file": _QUANTIZED,
    "state_dict": "Those weights are in RAM already. Give their model to fb.offload_weights.",
}
_TO_SAFETENSORS = "Load it once with its own from_pretrained, and call save_pretrained."


@dataclass
class _Request:
    """A running call of `from_pretrained`, and the models that it has loaded."""

    weights: Weights
    models: list[nn.Module] = field(default_factory=list)


_request: contextvars.ContextVar[_Request | None] = contextvars.ContextVar("request", default=None)


def from_pretrained(
    cls: Any,
    name: str | os.PathLike[str],
    *,
    memory: Pool | Budget | Size | None = None,
    **options: Any,
) -> Any:
    """Load a transformers model into a pool, without ever holding all of it in RAM.

        model = hf.from_pretrained(AutoModelForCausalLM, "distilbert/distilgpt2", memory="300MB")

    Weights, gradients, optimizer state and activations share the budget, so no `fb.offload` block
    is needed. In training, the key-value cache is off unless you call the model with
    `use_cache=True`.

    Args:
        cls: A transformers model class, or an `Auto` class.
        name: A model on the Hub, or a folder. The weights must be unquantized safetensors.
        memory: A size or a `Budget` for a new pool, or an existing `Pool`, which may be on a GPU.
        options: Arguments for `cls.from_pretrained`. Those that place, shard or quantize weights,
            such as `device_map`, are not supported.
    """
    if not (isinstance(cls, type) and hasattr(cls, "from_pretrained")):
        raise UsageError(
            f"hf.from_pretrained takes a model's class first, and not {cls!r:.60}.\n"
            "Call it as hf.from_pretrained(AutoModelForCausalLM, name)."
        )
    for option, remedy in _REFUSED.items():
        if options.get(option) is not None and options[option] is not False:
            raise UsageError(f"hf.from_pretrained cannot take {option}=.\n{remedy}")
    if modeling_utils.is_deepspeed_zero3_enabled() or modeling_utils.is_fsdp_enabled():
        raise UsageError(f"A model in a pool cannot be sharded by FSDP or DeepSpeed.\n{_SHARDED}")
    pool = memory if isinstance(memory, Pool) else Pool(memory)
    request, tiler = _Request(weights_in(pool)), tiler_of(pool)
    pooled_bytes = tiler.pooled_weight_bytes
    _watch_loading()
    token = _request.set(request)
    try:
        with torch.inference_mode(False):
            result = cls.from_pretrained(name, **options)
            model = result[0] if isinstance(result, tuple) else result
            if not (request.models and isinstance(model, nn.Module)):
                raise UsageError(
                    f"{cls.__name__} loaded no model of transformers from safetensors in {name}.\n"
                    f"Call {cls.__name__}.from_pretrained itself. fb.offload_weights can then put "
                    "any model into a pool."
                )
            offload_weights(model, pool)  # A new head or an adapter is not in the pool yet.
        pooled_bytes += sum(each.nbytes for each in model.parameters() if isinstance(each, Pooled))
    finally:
        _request.reset(token)
        # Tying drops weights that were counted, and the count decides what is tiled.
        tiler.pooled_weight_bytes = pooled_bytes
    offload_activations(model, pool)
    return result


@functools.cache
def _watch_loading() -> None:
    """transformers has no hook for this step. Outside `from_pretrained`, it runs unchanged."""
    load = PreTrainedModel._load_pretrained_model

    @functools.wraps(load)
    def load_into_pool(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kw: Any
    ) -> Any:
        request = _request.get()
        # A second load into the same model is that of an adapter, which is small.
        if request is None or model in request.models:
            return load(model, state_dict, checkpoint_files, load_config, *args, **kw)
        unread = _open(checkpoint_files, load_config)
        result = load(model, unread, checkpoint_files, load_config, *args, **kw)
        sources = take_unread(model)
        for tensor in sources:  # Otherwise transformers would initialise it again.
            vars(tensor)["_is_hf_initialized"] = True
        fill(model, request.weights, sources)
        request.models.append(model)
        return result

    setattr(PreTrainedModel, load.__name__, staticmethod(load_into_pool))


def _open(files: list[str] | None, load_config: Any) -> dict[str, Unread]:
    name = load_config.pretrained_model_name_or_path
    if load_config.hf_quantizer is not None:
        raise UsageError(f"{name} is quantized, and a pool cannot hold such weights.\n{_QUANTIZED}")
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        raise UsageError(
            f"The weights of {name} are not safetensors, so they cannot be read in parts.\n"
            f"{_TO_SAFETENSORS}"
        )
    return {
        key: Unread(source)
        for file in files
        for key, source in TensorFile(Path(file)).tensors().items()
    }
