"""Which of a model's modules are in training mode while it is trained."""

import contextlib
from collections.abc import Callable, Iterator

from torch import nn


def _is_frozen(module: nn.Module) -> bool:
    return {weight.requires_grad for weight in module.parameters()} == {False}


@contextlib.contextmanager
def training(model: nn.Module) -> Iterator[Callable[[], None]]:
    """Gives a function that calls `model.train()`, but keeps frozen modules in evaluation mode.

    Those are the ones that the caller left in that mode. If all were, as after `model.eval()`, that
    singles out none, and it is the parts with no weight to train. At the end, all are put back.
    """
    resting = frozen = [module for module in model.modules() if not module.training]
    if is_all := len(resting) == len(list(model.modules())):
        frozen = [inner for part in resting if _is_frozen(part) for inner in part.modules()]

    def start() -> None:
        model.train()
        for module in frozen:
            module.training = False

    try:
        yield start
    finally:
        if is_all:
            model.eval()
        for module in resting:
            module.training = False
