"""The default loss, and what a model's scores and a loader's labels stand for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from forebay.data.tables.label_map import unseen_labels
from forebay.errors import DataError, UsageError

Loss = Callable[[Tensor, Tensor], Tensor]

IGNORED = -100


def name_of(loss: Loss) -> str:
    return getattr(loss, "__name__", type(loss).__name__)


def device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


def _is_one_number(scores: Tensor, y: Tensor) -> bool:
    return y.is_floating_point() and scores.numel() == y.numel() == len(y)


def _advice_on_255(classes: int, y: Tensor) -> str:
    """255 is the foreground of a binary mask, and marks the pixels to ignore in other masks."""
    if y.ndim < 2 or int(y.max()) != 255:
        return ""
    others = y[y != 255].long()
    ignore = (
        "\nIf 255 marks padding or unlabelled pixels, "
        "pass loss=torch.nn.CrossEntropyLoss(ignore_index=255)."
    )
    if others.any():
        return ignore if int(others.max()) < classes else ""
    loss = (
        "binary_cross_entropy_with_logits(out[:, 0], (mask > 0).float())"
        if classes == 1
        else "cross_entropy(out, (mask > 0).long())"
    )
    foreground = (
        "\nThis batch's masks hold no values but 0 and 255. If 255 is the foreground, "
        f"pass loss=lambda out, mask: torch.nn.functional.{loss}."
    )
    # With more classes, the batch may just happen to show nothing but background.
    return foreground + ignore * (classes > 2)


def default_loss(scores: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy over the second axis or, for one float a sample, the squared error."""
    if _is_one_number(scores, y):
        return functional.mse_loss(scores.reshape(-1).float(), y.reshape(-1).float())
    if y.is_cuda and not y.is_floating_point():
        # A bad label would end the process with an assertion, and looking for one would stall it.
        y = y.long()  # uint8 would wrap the number that it is compared with.
        bad = ((y < 0) & (y != IGNORED)) | (y >= scores.shape[1])
        loss = functional.cross_entropy(scores, y.masked_fill(bad, 0))
        return loss.masked_fill(bad.any(), torch.nan)
    try:
        return functional.cross_entropy(scores, y if y.is_floating_point() else y.long())
    except IndexError:
        if (y.long() == -1).any():  # In uint8, 255 equals -1.
            raise DataError(
                "A sample has no label (its y is -1). Label it, or leave it out."
            ) from None
        raise UsageError(
            f"The labels go from {y.min()} to {y.max()}, and the model gives {tuple(scores.shape)}."
            + _advice_on_255(scores.shape[1], y)
        ) from None


def kind_of(outputs: str, scores: Any, y: Any, has_columns: bool = False) -> str:
    """Which metrics mean something, as `MetricSums` names them, for a `Criterion`'s `outputs`."""
    if not (isinstance(scores, Tensor) and isinstance(y, Tensor)):
        return ""
    if outputs == "probabilities" and scores.ndim == 2 and scores.shape == y.shape:
        return "chances"
    if outputs == "logits":
        if _is_one_number(scores, y) and not has_columns:
            return "logit"
        return "labels" if has_columns or (scores.ndim == 2 and scores.shape == y.shape) else ""
    if outputs == "numbers":
        return "numbers" if scores.numel() == y.numel() else ""
    has_classes = scores.ndim == 2 and scores.shape[1] > 1
    if has_classes and not outputs and y.shape == scores.shape and y.is_floating_point():
        return "soft classes" if torch.allclose(y.sum(1), y.new_ones(()), atol=1e-2) else ""
    return "classes" if has_classes and y.ndim == 1 and not y.is_floating_point() else ""


def classes_of(loader: Any) -> list[str]:
    data = getattr(loader, "dataset", None)
    while isinstance(data, torch.utils.data.Subset):
        data = data.dataset
    return list(map(str, getattr(data, "classes", ())))


def class_numbers(
    trained: Sequence[str], evaluated: Sequence[str], label_map: Mapping[str, str]
) -> Tensor | None:
    """For each class of the evaluation data, its number in training, if any of them differs."""
    evaluated = [label_map.get(name, name) for name in evaluated]
    if not trained or list(trained[: len(evaluated)]) == evaluated:
        return None
    numbers = {name: number for number, name in enumerate(trained)}
    if unknown := [name for name in evaluated if name not in numbers]:
        raise unseen_labels("The evaluation data", unknown, trained)
    return torch.tensor([numbers[name] for name in evaluated])
