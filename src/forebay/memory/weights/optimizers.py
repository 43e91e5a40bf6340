"""What is done around the step of any optimizer that has pooled parameters, and when it loads."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from forebay._system.arrays import return_freed_memory
from forebay.errors import UsageError
from forebay.memory.weights.deferred import make_room_in_queue
from forebay.memory.weights.sharing import is_part_of_flat_buffer
from forebay.memory.weights.tensor import Pooled, pooled

_OPERATORS_IN_A_STEP = 32

REPLACEMENT = "_forebay_replacement"
"""An attribute of a parameter: a weak reference to the one that has taken its place in a model."""

_uncompiled: dict[type, Any] = {}
"""The class of the optimizer whose step has turned `torch.compile` off, and what turns it on."""


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    load = Optimizer.load_state_dict

    # torch has hooks for loading only on each optimizer, and none is known before it loads.
    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        if (placed := _with_pooled_state(self, state_dict)) is not state_dict:
            del state_dict  # If it came straight from torch.load, that frees its tensors.
            return_freed_memory()
        load(self, placed)

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def follow_replacements(optimizer: Optimizer) -> None:
    """Update an optimizer that was made before `offload_weights`."""
    for group in optimizer.param_groups:
        for place, old in enumerate(group["params"]):
            if REPLACEMENT in vars(old):
                group["params"][place] = new = vars(old)[REPLACEMENT]()
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if any(REPLACEMENT in vars(parameter) for parameter in _parameters(optimizer)):
        raise UsageError(
            "This optimizer has parameters that offload_weights has since replaced.\n"
            "Make the optimizer after that call."
        )
    _pool_state(optimizer)
    parameters = [each for each in _parameters(optimizer) if isinstance(each, Pooled)]
    # An element-wise update then meets a full disk here, and not between two parameters.
    for parameter in parameters:
        for tensor in parameter, parameter.grad:
            if isinstance(tensor, Pooled) and tensor.stored.pending:
                with tensor.stored.weights:
                    make_room_in_queue(tensor.stored, _OPERATORS_IN_A_STEP)
    # Some optimizers from outside torch, such as torchao's, compile their update, which a pool
    # cannot run. If such a step raises, compiling stays off until the end of the next one.
    may_compile = parameters and not type(optimizer).__module__.startswith("torch.")
    if may_compile and not _uncompiled and not torch.compiler.is_compiling():
        _uncompiled[type(optimizer)] = torch.compiler.set_stance("force_eager")


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if stance := _uncompiled.pop(type(optimizer), None):
        stance.__exit__(None, None, None)
    _pool_state(optimizer)
    for weights in {p.stored.weights for p in _parameters(optimizer) if isinstance(p, Pooled)}:
        weights.core.tiers.stats._end_step()


def _is_poolable(value: Any, parameter: Tensor) -> bool:
    is_plain = type(value) is Tensor and value.layout == torch.strided
    return is_plain and value.shape == parameter.shape


def _pool_state(optimizer: Optimizer) -> None:
    """State that is made like its parameter is pooled already, but not state made in other ways."""
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, Pooled):
            continue
        storage = parameter.stored
        for name, value in state.items():
            if isinstance(value, Pooled):
                value.stored.relabel("state")
            elif _is_poolable(value, parameter) and not is_part_of_flat_buffer(value):
                state[name] = pooled(value, storage.weights, "state", storage)


def _with_pooled_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Copy saved state into the pool a tensor at a time, before torch moves all to the device."""
    keys = (key for group in saved.get("param_groups", ()) for key in group["params"])
    states, is_changed = dict(saved.get("state", {})), False
    for key, parameter in zip(keys, _parameters(optimizer), strict=False):  # torch checks them.
        state = states[key] if isinstance(states.get(key), dict) else {}
        if state and any(isinstance(value, Pooled) for value in (parameter, *state.values())):
            states[key] = {name: _placed_like(value, parameter) for name, value in state.items()}
            is_changed = True
    return {**saved, "state": states} if is_changed else saved


def _placed_like(value: Any, parameter: Tensor) -> Any:
    """State is in a pool if its parameter is."""
    if isinstance(value, Pooled):
        stays = isinstance(parameter, Pooled) and value.shape == parameter.shape
        return value if stays else value.cpu()
    if not (isinstance(parameter, Pooled) and _is_poolable(value, parameter)):
        return value
    return pooled(value, parameter.stored.weights, "state", parameter.stored)
