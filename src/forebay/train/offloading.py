import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from forebay._system.sizes import parse_size
from forebay.errors import UsageError
from forebay.loader.view import view_of
from forebay.memory.budget import Reservation, as_budget
from forebay.memory.offloading import offload
from forebay.memory.pool import Pool
from forebay.memory.weights.offloading import offload_weights, weights_of
from forebay.memory.weights.optimizers import follow_replacements
from forebay.train.settings import Settings
from forebay.train.tensors import device_of


@contextlib.contextmanager
def offloading(
    model: nn.Module, optimizer: Optimizer, loader: Any, settings: Settings
) -> Iterator[offload | None]:
    """Offload a run's activations and, if asked, weights. A new pool uses the loader's budget."""
    weights, device = weights_of(model), device_of(model)
    nbytes = None if settings.offload is None else parse_size("offload", settings.offload)
    if weights and nbytes not in (None, weights.core.budget.nbytes):
        raise UsageError(
            f"The model is in a pool with {weights.core.budget}, which its activations share.\n"
            "Leave offload= out."
        )
    if weights or nbytes is None:
        follow_replacements(optimizer)
        yield offload(weights.pool) if weights else None
        return
    budget = view.budget if (view := view_of(loader)) else as_budget(None)
    with contextlib.ExitStack() as stack:
        if device.type == "cpu":
            share = Reservation(budget, "offloading", "offload to a smaller size")
            stack.callback(share.release)
            share.grow({"offloaded tensors": nbytes})
        pool = Pool(nbytes, device=device, host_memory=None if device.type == "cpu" else budget)
        if settings.offload_weights:  # The pool then lasts as long as the model.
            offload_weights(model, pool)
            follow_replacements(optimizer)
        else:
            stack.enter_context(pool)
        yield offload(pool)
