"""Handles targets that are not one class: several labels at once, or values to regress."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from forebay._system.arrays import Array
from forebay._system.terminal import count, some
from forebay.data.dataset import Dataset
from forebay.errors import DataError

_LABELS, _VALUES = "binary_cross_entropy_with_logits", "mse_loss"


class TargetLoss:
    """One of torch's losses, for a model with an output for each of a sample's targets."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, scores: Tensor, y: Tensor) -> Tensor:
        if scores.numel() != y.numel():
            raise DataError(
                f"The model gives {tuple(scores.shape)} for targets of shape {tuple(y.shape)}.\n"
                "It needs one output for each of a sample's targets."
            )
        loss: Tensor = getattr(functional, self.__name__)(scores.float(), y.float())
        return loss


def loss_of(card: Mapping[str, Any]) -> TargetLoss | None:
    """Return the loss of a run on such targets, or `None` for any other run."""
    return (
        TargetLoss(_LABELS if card["loss"] == _LABELS else _VALUES) if "targets" in card else None
    )


@dataclasses.dataclass(frozen=True)
class Targets:
    """Statistics of a dataset's targets. `mean` and `deviation` have an entry for each target."""

    mean: list[float]
    deviation: list[float]
    is_number: bool
    within_unit: bool

    def card(self) -> dict[str, Any]:
        if self.within_unit and not self.is_number:
            return {"targets": len(self.mean), "loss": _LABELS}
        scale = [self.mean, [std or 1 for std in self.deviation]]
        return {"targets": len(self.mean), "loss": _VALUES, "target_scale": scale}


def describe(data: Dataset, batches: Iterable[tuple[Any, Array]]) -> Targets:
    """Compute the statistics of the targets. `batches` yields all of them, with their indices."""
    shape, samples, first = None, 0, np.zeros(1)
    sums, squares, within_unit, are_integers = np.zeros(1), np.zeros(1), True, True
    for batch, indices in batches:
        shape = np.shape(batch[0]) if shape is None else shape
        y = _checked(data, batch, indices, shape)
        first = first if samples else y[0]  # Centring on one sample keeps the sums precise.
        samples += len(y)
        sums, squares = sums + (y - first).sum(0), squares + np.square(y - first).sum(0)
        are_integers &= np.asarray(batch).dtype.kind != "f"
        within_unit &= bool(y.min() >= 0 and y.max() <= 1)
    is_number = shape == () and not data.classes
    if are_integers and (is_number or not within_unit):
        raise DataError(
            f"The targets in {data._store.path} are whole numbers, but neither one class number "
            "for each sample nor a vector of 0 and 1.\n"
            "Pack them as one of those or, for regression, as floats."
        )
    if data.classes and len(data.classes) != len(first):
        raise DataError(
            f"{data._store.path} names {count(len(data.classes), 'target')}, and its samples "
            f"have {len(first):,}. Pack it again."
        )
    deviation = np.sqrt(np.maximum(squares / samples - np.square(sums / samples), 0))
    return Targets((first + sums / samples).tolist(), deviation.tolist(), is_number, within_unit)


def _checked(data: Dataset, batch: Any, indices: Array, shape: tuple[int, ...]) -> Array:
    """A batch's targets as samples×targets float64."""
    for y, index in zip(batch, indices, strict=True):
        if y.shape != shape:
            problem = f"a target of shape {y.shape}, where another sample's is {shape}"
        elif y.ndim > 1 or not y.size or y.dtype.kind == "c":
            problem = f"a target of shape {y.shape} and type {y.dtype}"
        elif not np.isfinite(y).all():
            problem = "a target that is NaN or infinite"
        else:
            continue
        raise DataError(
            f"{data._store.describe_sample(data._row(index))} has {problem}.\n"
            "forebay train needs a finite "
            "number, or a vector of one length, for each sample. For anything else, use fb.fit."
        )
    return np.asarray(batch, np.float64).reshape(len(batch), -1)


def check_alike(
    card: Mapping[str, Any],
    data: Dataset,
    targets: Targets | None,
    label_map: Mapping[str, str],
) -> None:
    """Refuse evaluation data whose `targets` are not like those that the run was trained on."""
    kinds = [
        count(width, "target") if width else "a class"
        for width in (len(targets.mean) if targets else 0, card.get("targets", 0))
    ]
    path, names = data._store.path, [label_map.get(name, name) for name in data.classes]
    if kinds[0] != kinds[1]:
        raise DataError(
            f"{path} has {kinds[0]} for each sample, and the training data has {kinds[1]}.\n"
            "Pack both in the same way."
        )
    if not targets:
        return
    if names and card["classes"] and sorted(names) != sorted(card["classes"]):
        raise DataError(
            f"{path} has the targets {some(names, shown=8)}, and the training data has "
            f"{some(card['classes'], shown=8)}.\n"
            "If they are only spelled otherwise, give --label-map OLD=NEW (label_map= in Python)."
        )
    if card["loss"] == _LABELS and not targets.within_unit:
        raise DataError(
            f"{path} has targets outside 0 to 1, and the run was trained on labels within them.\n"
            "Pack both in the same way."
        )
