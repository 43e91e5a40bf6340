"""From a loader's batch to what a model and a loss take."""

from typing import Any

import torch
from torch import Tensor

from forebay._system.terminal import some
from forebay.errors import DataError, UsageError


def split_batch(batch: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise UsageError(f"fit needs batches of (x, y), and got a {type(batch).__name__}.")
    if isinstance(batch[0], list):
        raise UsageError("The samples differ in size. End the transform with a crop or a resize.")
    x, y = (torch.as_tensor(part).to(device, non_blocking=True) for part in batch[:2])
    return x / 255 if x.dtype == torch.uint8 else x, y


def cross_entropy(scores: Tensor, y: Tensor) -> Tensor:
    if not y.is_floating_point() and (y == -1).any():
        raise DataError("A sample has no label (its y is -1). Label it, or leave it out.")
    return torch.nn.functional.cross_entropy(scores, y)


def class_numbers(train_loader: Any, eval_loader: Any) -> Tensor | None:
    """For each class of the evaluation data, its number in training, if any of them differs."""
    trained, evaluated = (
        list(getattr(getattr(loader, "dataset", None), "classes", ()))
        for loader in (train_loader, eval_loader)
    )
    if not trained or trained[: len(evaluated)] == evaluated:
        return None
    numbers = {name: number for number, name in enumerate(trained)}
    if unknown := [repr(name) for name in evaluated if name not in numbers]:
        raise DataError(
            f"The evaluation data has the classes {some(unknown)}, which training lacks: "
            f"it has {some(list(map(repr, trained)), shown=10)}."
        )
    return torch.tensor([numbers[name] for name in evaluated])
