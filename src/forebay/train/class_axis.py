"""Finds which axis of a model's scores holds the classes: the second, as in torch, or the last.

The targets tell when only one of the two fits them. When sizes coincide, the model is run: an
axis that shrinks with the input holds positions, and so does not hold the classes.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from forebay.errors import UsageError

SECOND, LAST = 1, -1
_SUM_TOLERANCE = 2e-2
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)


def holds_probabilities(y: Tensor, axis: int) -> bool:
    """Whether `y` sums to 1 along the axis, or to 0 where it is padding."""
    sums = y.float().sum(axis)
    return bool((y >= 0).all() and (((sums - 1).abs() < _SUM_TOLERANCE) | (sums == 0)).all())


def axes_that_fit(scores: Tensor, y: Any) -> list[int]:
    """The axes that the targets allow the classes to be on."""
    if not isinstance(y, Tensor):
        return []
    if y.shape == scores.shape and y.is_floating_point():
        return [axis for axis in (SECOND, LAST) if holds_probabilities(y, axis)]
    without = {SECOND: scores.shape[:1] + scores.shape[2:], LAST: scores.shape[:-1]}
    return [axis for axis, shape in without.items() if y.shape == shape]


def axis_of_model(model: nn.Module, call: Callable[[Any], Any], x: Any, scores: Tensor) -> int:
    """Find the class axis by running the model. `call` returns scores without side effects."""
    for shorter in _shortened(x):
        try:
            shape = call(shorter).shape
        except Exception:  # A model may refuse another size in any way.
            continue
        fixed = [axis for axis in (SECOND, LAST) if shape[axis] == scores.shape[axis]]
        if len(shape) == scores.ndim and len(fixed) == 1:
            return fixed[0]
    if (axis := _axis_of_last_layer(model, call, x)) is not None:
        return axis
    raise UsageError(
        f"The model gives scores of shape {tuple(scores.shape)}, and neither the targets nor the "
        "model tell whether the classes are on the second axis or on the last.\n"
        "Pass loss=torch.nn.CrossEntropyLoss() for the second axis, or for the last, "
        "loss=lambda scores, y: F.cross_entropy(scores.flatten(0, -2), y.flatten()). "
        "For predictions, call the model yourself."
    )


def _shortened(x: Any) -> Iterator[Any]:
    """Yield the input with each axis halved. A longer input could overrun an embedding on a GPU."""
    values = list(x.values()) if isinstance(x, Mapping) else [x]
    first = next((part for part in values if isinstance(part, Tensor) and part.ndim > 1), None)
    if first is None:
        return
    for axis in reversed(range(1, first.ndim)):
        size = first.shape[axis]
        halves = [
            part.narrow(axis, 0, (size + 1) // 2).contiguous()
            if isinstance(part, Tensor) and part.shape[axis : axis + 1] == (size,)
            else part
            for part in values
        ]
        yield type(x)(zip(x, halves, strict=True)) if isinstance(x, Mapping) else halves[0]  # type: ignore[call-arg]


def _axis_of_last_layer(model: nn.Module, call: Callable[[Any], Any], x: Any) -> int | None:
    """The axis of the features, if the scores come straight from a linear layer or convolution."""
    latest: list[Any] = [None, None]

    def note(layer: nn.Module, _: Any, output: Any) -> None:
        latest[:] = layer, output

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, _LAYERS) and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(note))
        scores = call(x)
    layer, output = latest
    if output is None or output.ndim != scores.ndim or output.data_ptr() != scores.data_ptr():
        return None
    # A transpose shares the layer's memory, and the stride follows the axis wherever it went.
    stride = output.stride(LAST if isinstance(layer, nn.Linear) else SECOND)
    axes = [axis for axis in (SECOND, LAST) if scores.stride(axis) == stride]
    return axes[0] if len(axes) == 1 else None
