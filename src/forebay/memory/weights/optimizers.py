"""What is done around the step of any optimiser that has pooled parameters."""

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

from forebay.errors import UsageError
from forebay.memory.weights.tensor import Pooled, pooled

REPLACEMENT = "_forebay_replacement"
"""An attribute of a parameter: a weak reference to the one that has taken its place in a model."""


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def follow_replacements(optimizer: Optimizer) -> None:
    """For an optimiser that was made before `offload_weights`."""
    for group in optimizer.param_groups:
        for place, old in enumerate(group["params"]):
            if REPLACEMENT in vars(old):
                group["params"][place] = new = vars(old)[REPLACEMENT]()
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)


def _before(optimizer: Optimizer, *_: Any) -> None:
    if any(REPLACEMENT in vars(parameter) for parameter in _parameters(optimizer)):
        raise UsageError(
            "This optimiser has parameters that offload_weights has since replaced.\n"
            "Make the optimiser after that call."
        )
    pool_state(optimizer)


def _after(optimizer: Optimizer, *_: Any) -> None:
    pool_state(optimizer)
    for weights in {p.stored.weights for p in _parameters(optimizer) if isinstance(p, Pooled)}:
        weights.core.tiers.stats._end_step()


def pool_state(optimizer: Optimizer) -> None:
    """State that is made like its parameter is pooled already, but not that which was loaded."""
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, Pooled):
            continue
        own = parameter.stored
        for name, value in state.items():
            if isinstance(value, Pooled):
                value.stored.relabel("state")
            elif (
                type(value) is Tensor
                and value.layout == torch.strided
                and value.shape == parameter.shape
            ):
                state[name] = pooled(value, own.weights, "state", own)
