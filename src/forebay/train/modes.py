"""Chooses which of a model's modules are in training mode during training and evaluation.

Evaluation mode has two causes. The caller may have chosen it for one part, or a library may have
set it on everything that it loaded, as `from_pretrained` does. A part that has weights to train is
trained in training mode in both cases, with its dropout. These stay in evaluation mode:

- a normalisation layer whose weights are frozen, or whose parent is in training mode;
- any other part with no weight to train, such as a teacher or a fixed feature extractor, unless it
  lies inside a transformers or PEFT model that is being trained and was in evaluation mode whole.
"""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from forebay.train.tensors import device_of


def autocast(device: torch.device, precision: str) -> contextlib.AbstractContextManager[Any]:
    if precision == "float32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, getattr(torch, precision))


def fork_rng(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def random_state(device: torch.device) -> dict[str, Any]:
    numpy_state: Any = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
        "torch": torch.get_rng_state(),
    }
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Undo a block's draws from the global random generators."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)


@contextlib.contextmanager
def evaluating(model: nn.Module, precision: str) -> Iterator[None]:
    """Put the model in evaluation mode, and restore its modes and the random state afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    device = device_of(model)
    model.eval()
    try:
        with torch.no_grad(), fork_rng(device), autocast(device, precision):
            yield
    finally:
        for module, training in modes:
            module.training = training


def _has_trainable_weights(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _is_frozen(module: nn.Module) -> bool:
    return {weight.requires_grad for weight in module.parameters()} == {False}


def _keeps_statistics(module: nn.Module) -> bool:
    """Whether this is a normalisation layer whose mode makes a difference."""
    return "running_mean" in module._buffers


def _kept_in_evaluation(module: nn.Module, *, is_singled_out: bool) -> Iterator[nn.Module]:
    """`is_singled_out` says that the module's parent is in training mode."""
    if hasattr(type(module), "get_base_model") and not module.get_base_model().training:  # type: ignore[operator]
        # PEFT's wrapper is new, so its own mode says nothing about the model inside it.
        is_singled_out, is_loaded = False, True
    else:
        is_loaded = not module.training and hasattr(type(module), "from_pretrained")
    if is_loaded and _has_trainable_weights(module):
        norms = filter(_keeps_statistics, module.modules())
        yield from (norm for norm in norms if not norm.training and _is_frozen(norm))
    elif not module.training and (
        _is_frozen(module)
        or (is_singled_out and (_keeps_statistics(module) or not _has_trainable_weights(module)))
    ):
        yield from (inner for inner in module.modules() if not inner.training)
    else:
        for child in module.children():
            yield from _kept_in_evaluation(child, is_singled_out=module.training)


@contextlib.contextmanager
def training(model: nn.Module) -> Iterator[Callable[[], None]]:
    """Gives a function that calls `model.train()`, but keeps frozen parts in evaluation mode.

    At the end, every module that was in evaluation mode is put back in it.
    """
    resting = [module for module in model.modules() if not module.training]
    frozen = list(_kept_in_evaluation(model, is_singled_out=False))

    def start() -> None:
        model.train()
        for module in frozen:
            module.training = False

    try:
        yield start
    finally:
        if len(resting) == len(list(model.modules())):
            model.eval()
        for module in resting:
            module.training = False
