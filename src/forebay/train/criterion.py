"""A batch's loss, with what it takes to combine it with other batches' into that of them all.

A mean is seldom over just the batch's length: cross-entropy divides by the summed class weights of
the targets that it does not ignore, and the squared error by the number of elements. So while the
caller's loss runs, its calls to `torch.nn.functional` are watched. That sees modules, subclasses,
partials and lambdas alike. A loss that calls none of them is taken for a mean over samples.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from forebay._system.terminal import warn
from forebay.errors import UsageError
from forebay.train.batches import Batch, EachView, ModelAdapter, logits_of, own_loss
from forebay.train.targets import TargetLoss
from forebay.train.tensors import IGNORED, Loss, default_loss

_OVER_CLASSES = {functional.cross_entropy, functional.nll_loss}
_ELEMENTWISE = {
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
    functional.gaussian_nll_loss,
    functional.hinge_embedding_loss,
    functional.huber_loss,
    functional.kl_div,
    functional.l1_loss,
    functional.mse_loss,
    functional.poisson_nll_loss,
    functional.smooth_l1_loss,
    functional.soft_margin_loss,
}
_OVER_ROWS = {
    functional.multi_margin_loss,
    functional.multilabel_margin_loss,
    functional.multilabel_soft_margin_loss,
}
_LOSSES = _OVER_CLASSES | _ELEMENTWISE | _OVER_ROWS
_DIFFERENCES = ("sub", "subtract", "__sub__")
_SCALINGS = ("div_", "divide_", "true_divide_", "mul_", "__idiv__", "__itruediv__", "__imul__")
_CASTS = ("float", "double", "long", "to", "type", "type_as", "contiguous")
_RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze")
_OUTPUTS = {
    "logits": ("bcewithlogitsloss", "binarycrossentropywithlogits", "multilabelsoftmarginloss"),
    "probabilities": ("bceloss", "binarycrossentropy"),
    "numbers": ("mseloss", "l1loss", "huberloss", "smoothl1loss"),
}


def outputs_for(name: str) -> str:
    """What a model gives under the loss of this name. Scores of rival classes are ""."""
    name = name.lower().replace("_", "")
    return next((outputs for outputs, names in _OUTPUTS.items() if name in names), "")


@dataclass(frozen=True)
class BatchLoss:
    value: Tensor
    weight: float
    """What the mean has divided by. For a sum, 1."""
    is_sum: bool = False
    ignored: int | None = None
    """The label that the loss passes over."""


class Criterion:
    def __init__(self, loss: Loss, outputs: str = "") -> None:
        self._loss, self._has_warned = loss, False
        self._takes_output: bool | None = False if loss is default_loss else None
        self.outputs = outputs or outputs_for(getattr(loss, "__name__", type(loss).__name__))
        """As `outputs_for` names them. The first batch may tell more than the loss's name."""
        self.has_columns = isinstance(loss, TargetLoss)
        """Whether each column of `y` is known to be a target of its own."""

    def __call__(self, output: Any, batch: Batch, adapter: ModelAdapter) -> BatchLoss:
        """A model's own loss comes before the default. Any other is first tried on the output as
        it is, and if it cannot take that, on its logits."""
        y = batch.y
        if isinstance(output, Tensor) and y is not None:
            return self._measure(output, y)
        if self._loss is default_loss and (value := own_loss(output)) is not None:
            weight = adapter.counted(batch)
            return BatchLoss(value.mean() if weight else logits_of(output)[:0].sum(), weight)
        if y is None and (self._loss is default_loss or isinstance(output, Tensor)):
            raise UsageError(
                "The batch has no target, and the model returns no `loss`.\n"
                'Call the target\'s field "label", "labels", "y" or "target".'
            )
        if self._takes_output is not False:
            try:
                found = self._measure(output, y, batch.size)
            except (TypeError, AttributeError):
                if self._takes_output or logits_of(output) is output:
                    raise
            else:
                self._takes_output = True
                return found
        self._takes_output, scores = False, logits_of(output)
        if isinstance(scores, EachView):
            scores, y = torch.cat(scores), torch.cat([y] * len(scores))
        return self._measure(scores, y)

    def _measure(self, scores: Any, y: Any, size: int | None = None) -> BatchLoss:
        # Watching would show nothing new here, and costs a small model a twentieth of its step.
        if self._loss is default_loss and (weight := _labelled(scores, y)):
            self.outputs = ""
            return BatchLoss(default_loss(scores, y), weight, ignored=IGNORED)
        with _LossRecorder(logits_of(scores), y) as recorder:
            value = self._loss(scores, y)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise UsageError(
                f"The loss must give a tensor of one number for a batch, and gave {found:.60}.\n"
                'Use reduction="mean".'
            )
        if len(recorder.outputs) == 1:
            (self.outputs,) = recorder.outputs
        for call in recorder.calls:
            if call.value is value and not (call.is_sum and _is_among(value, recorder.changed)):
                return BatchLoss(value, call.weight, call.is_sum, recorder.ignored)
        # What is done with a sum cannot be seen, but a mean that is scaled or shifted stays one.
        weights = recorder.divisors
        if len(weights) > 1 and recorder.is_uneven and not self._has_warned:
            self._has_warned = True
            warn(
                "The loss adds up means with different divisors, from class weights or ignored "
                "targets. Batches are weighted by their lengths, so its value depends on how "
                'they are cut. To avoid that, use reduction="sum" and divide by len(y).'
            )
        divisor = weights.pop() if len(weights) == 1 else size or len(y)
        return BatchLoss(value, divisor, ignored=recorder.ignored)


def _labelled(scores: Any, y: Any) -> int:
    """How many samples count, if these are plain scores and class numbers in RAM, and else 0."""
    if type(scores) is type(y) is Tensor and (scores.ndim, y.ndim, y.dtype) == (2, 1, torch.int64):
        return int(np.count_nonzero(y.numpy() != IGNORED)) if y.is_cpu else 0
    return 0


class _LossRecorder(TorchFunctionMode):
    """Notes each of torch's losses that reduces, and keeps each sample with its own target."""

    def __init__(self, scores: Any, y: Tensor) -> None:
        super().__init__()
        self.calls: list[BatchLoss] = []
        self.divisors: set[float] = set()
        """Of the means over targets, which a penalty on the weights is not."""
        self.outputs: set[str] = set()
        self.ignored: int | None = None
        self.is_uneven = False
        self.changed: list[Tensor] = []
        """What was divided or multiplied in place, and so is no longer a plain sum."""
        # Each with the tensors that are just it in another type or shape.
        self._scores, self._y = [scores], [y]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _LOSSES:
            return self._call(func, args[0], args[1], args[2:], options)
        if name in _DIFFERENCES and len(args) == 2:
            if self._is_pair(*args):
                args = args[0], _aligned(args[0], args[1])
            elif self._is_pair(*args[::-1]):
                args = _aligned(args[1], args[0]), args[1]
        result = func(*args, **options)
        if name in _SCALINGS:
            self.changed.append(result)
        if args and (name in _CASTS or name in _RESHAPES):
            for forms in (self._scores, self._y):
                if _is_among(args[0], forms) and isinstance(result, Tensor):
                    forms.append(result)
        return result

    def _is_pair(self, scores: Any, y: Any) -> bool:
        return _is_among(scores, self._scores) and _is_among(y, self._y)

    def _call(
        self,
        function: Callable[..., Tensor],
        scores: Tensor,
        y: Tensor,
        rest: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Tensor:
        if function is functional.l1_loss and "weight" not in options:
            options = options | _dropped_weight()
        has_targets = function in _OVER_CLASSES or _is_among(y, self._y)
        if function in _ELEMENTWISE and has_targets:
            y = _aligned(scores, y)
        elif function in _ELEMENTWISE and _is_among(scores, self._y):
            scores = _aligned(y, scores)  # The arguments are the other way round.
        elif function in _ELEMENTWISE and scores.squeeze().shape == y.squeeze().shape:
            y = _aligned(scores, y)
        if _is_among(scores, self._scores):
            self.outputs.add(outputs_for(function.__name__))
            if function in _OVER_CLASSES and _is_among(y, self._y):
                self.ignored = options["ignore_index"]
        value, reduction = function(scores, y, *rest, **options), _reduction(options)
        if reduction == "sum":
            self.calls.append(BatchLoss(value, 1, is_sum=True))
        elif reduction != "none":
            weight = (
                len(scores) if reduction == "batchmean" else _divisor(function, scores, y, options)
            )
            self.is_uneven |= function in _OVER_CLASSES and weight != _places(scores)
            if not weight:  # The mean of nothing is NaN, and so may its gradient be.
                value = scores[:0].sum()
            self.calls.append(BatchLoss(value, weight))
            if has_targets:
                self.divisors.add(weight)
        return value


def _is_among(tensor: Any, forms: list[Any]) -> bool:
    return any(tensor is form for form in forms)


def _dropped_weight() -> dict[str, Tensor]:
    """`l1_loss` alone does not hand its `weight` on to a mode, so it is read from the call."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not functional.l1_loss.__code__:
        frame = frame.f_back
    weight = frame.f_locals.get("weight") if frame else None
    return {} if weight is None else {"weight": weight}


def _aligned(scores: Tensor, y: Tensor) -> Tensor:
    """`y` in a shape that broadcasting cannot set against the scores of other samples."""
    if scores.ndim == y.ndim:  # Whatever is broadcast then was lined up by the caller.
        return y
    if scores.squeeze().shape == y.squeeze().shape:
        return y.reshape(scores.shape)
    if scores.shape[:1] != y.shape[:1]:  # Such as several predictions, each for the whole batch.
        return y
    raise UsageError(
        f"The loss compares element by element, but the model's output has shape "
        f"{tuple(scores.shape)} and the targets have shape {tuple(y.shape)}.\n"
        "Give the model one output for each target value or, for classes, use cross-entropy."
    )


def _reduction(options: dict[str, Any]) -> str:
    """torch's two older arguments still overrule `reduction`."""
    averages, reduces = options.get("size_average"), options.get("reduce")
    if averages is None and reduces is None:
        return str(options["reduction"])
    return "none" if reduces is False else "sum" if averages is False else "mean"


def _places(scores: Tensor) -> int:
    """How many sets of classes' scores there are: samples, or their pixels or tokens."""
    return scores.numel() // max(scores.shape[scores.ndim > 1], 1)


def _divisor(function: Any, scores: Tensor, y: Tensor, options: dict[str, Any]) -> float:
    weight = options.get("weight")
    if function in _OVER_CLASSES:
        if y.is_floating_point():
            return _places(scores)
        counted = y.long() != options["ignore_index"]
        if weight is None:
            return int(counted.sum())
        return float((weight.detach()[y.long() * counted] * counted).sum())
    if function in _OVER_ROWS:
        return len(scores) if scores.ndim > 1 else 1
    if weight is not None and function in (functional.mse_loss, functional.l1_loss):
        return float(weight.detach().sum())
    return int(torch.Size(torch.broadcast_shapes(scores.shape, y.shape)).numel())
