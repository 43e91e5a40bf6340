"""Watches the calls that a loss makes to torch: what its means divide by, and what it compares.

A mean is seldom over just the batch's length: cross-entropy divides by the summed class weights of
the targets that it does not ignore, and the squared error by the number of elements. Watching the
calls sees modules, subclasses, partials and lambdas alike.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from forebay.errors import UsageError
from forebay.memory.keywords import all_keywords
from forebay.train.host_copies import on_host
from forebay.train.tensors import IGNORED
from forebay.train.totals import Term
from forebay.train.tracing import LossTrace, PerRow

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
_OTHER_DIVISORS: dict[Any, Callable[[Tensor], int]] = {
    functional.cosine_embedding_loss: lambda first: first[..., 0].numel(),
    functional.ctc_loss: lambda first: first[0, ..., 0].numel(),
    functional.margin_ranking_loss: Tensor.numel,
    functional.triplet_margin_loss: lambda first: first[..., 0].numel(),
    functional.triplet_margin_with_distance_loss: len,
}
_DIFFERENCES = ("sub", "subtract", "__sub__")
_CASTS = ("float", "double", "long", "to", "type", "type_as", "contiguous")
_RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze")
_OUTPUTS = {
    "logits": ("bcewithlogitsloss", "binarycrossentropywithlogits", "multilabelsoftmarginloss"),
    "probabilities": ("bceloss", "binarycrossentropy"),
    "numbers": ("mseloss", "l1loss", "huberloss", "smoothl1loss"),
}


def outputs_for(name: str) -> str:
    """Name the kind of output that the named loss expects. Ordinary class scores give ""."""
    name = name.lower().replace("_", "")
    return next((outputs for outputs, names in _OUTPUTS.items() if name in names), "")


class LossRecorder(TorchFunctionMode):
    """Notes each of torch's losses that reduces, and keeps each sample with its own target.

    With no `scores`, it watches a model's `forward`, whose shapes it leaves as they are.
    """

    def __init__(self, scores: Any, y: Any, trace: LossTrace | None = None) -> None:
        super().__init__()
        self._trace = trace
        self.calls: list[tuple[Tensor, float | None]] = []
        """Each loss's value and its divisor, which for a sum is `None`."""
        self.divisors: set[float] = set()
        """The divisors of the means over targets. A penalty on the weights is not included."""
        self.counts_labels = True
        """Whether every loss was a mean over those of the batch's labels that are not -100."""
        self.ranks_samples = False
        """Whether a cross-entropy had the samples' positions as classes, as contrastive ones do."""
        self.outputs: set[str] = set()
        self.ignored: int | None = None
        # Each list also collects the casts and reshapes of its first tensor.
        self._scores, self._y = [scores], [y]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _LOSSES and len(args) > 1:
            return self._call(func, args[0], args[1], args[2:], options)
        if name in _DIFFERENCES and len(args) == 2:
            if self._is_pair(*args):
                args = args[0], _aligned(args[0], args[1])
            elif self._is_pair(*args[::-1]):
                args = _aligned(args[1], args[0]), args[1]
        result = func(*args, **options)
        if self._trace and func in _OTHER_DIVISORS and (reduction := _reduction(options)) != "none":
            self.counts_labels = False
            divisor = None if reduction == "sum" else _OTHER_DIVISORS[func](args[0])
            self._trace.reduced(result, Term(divisor, (self._trace.size,)))
        elif self._trace:
            result = self._trace.note(func, args, options, result)
        if args and (name in _CASTS or name in _RESHAPES):
            for forms in (self._scores, self._y):
                if _is_among(args[0], forms) and isinstance(result, Tensor):
                    forms.append(result)
        return result

    def _is_pair(self, scores: Any, y: Any) -> bool:
        return _is_among(scores, self._scores) and _is_among(y, self._y)

    def _views_targets(self, y: Tensor) -> bool:
        """Whether `y` is the batch's targets in another shape. A copy may have been changed."""
        return _is_among(y, self._y) and y.data_ptr() == self._y[0].data_ptr()

    def _call(
        self,
        function: Callable[..., Tensor],
        scores: Tensor,
        y: Tensor,
        rest: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Tensor:
        options = all_keywords(function, options)
        has_targets = function in _OVER_CLASSES or _is_among(y, self._y)
        given = scores, y
        if self._scores[0] is not None and function in _ELEMENTWISE:
            if not has_targets and _is_among(scores, self._y):
                scores = _aligned(y, scores)  # The arguments are the other way round.
            elif has_targets or scores.squeeze().shape == y.squeeze().shape:
                y = _aligned(scores, y)
        if _is_among(scores, self._scores):
            self.outputs.add(outputs_for(function.__name__))
            if function in _OVER_CLASSES and _is_among(y, self._y):
                self.ignored = options["ignore_index"]
        value, reduction = function(scores, y, *rest, **options), _reduction(options)
        if reduction == "none":
            return self._trace.note(function, given, options, value) if self._trace else value
        divisor: float | None = None
        if reduction != "sum":
            is_by_rows = reduction == "batchmean"
            # A reshape changes no count, and the batch's labels have a copy on the host.
            is_label = function in _OVER_CLASSES and not y.is_floating_point()
            targets = self._y[0] if is_label and self._views_targets(y) else y
            divisor = len(scores) if is_by_rows else _divisor(function, scores, targets, options)
            if not divisor:  # The mean of nothing is NaN, and so may its gradient be.
                value = scores[:0].sum()
            if has_targets:
                self.divisors.add(divisor)
        self.calls.append((value, divisor))
        if self._trace and any(map(self._trace.form, given)):
            is_mixed = self._trace.depends_on_others([*given, *options.values()])
            sizes = len(scores) if scores.ndim else 1, y.numel()
            self._trace.reduced(value, Term(divisor, sizes, is_mixed=is_mixed))
            self._note_targets(function, self._trace.form(given[1]), y, options)
        return value

    def _note_targets(self, function: Any, form: Any, y: Tensor, options: dict[str, Any]) -> None:
        is_over_classes = function in _OVER_CLASSES and not y.is_floating_point()
        self.counts_labels &= (
            is_over_classes
            and isinstance(form, PerRow)
            and form.is_labels
            and options.get("weight") is None
            and (options["ignore_index"], _reduction(options)) == (IGNORED, "mean")
        )
        if is_over_classes and form is None and y.ndim == 1:
            self.ranks_samples |= len(y.unique()) == len(y) > 1


def _is_among(tensor: Any, forms: list[Any]) -> bool:
    return any(tensor is form for form in forms)


def _aligned(scores: Tensor, y: Tensor) -> Tensor:
    """Reshape `y` so that broadcasting cannot compare it with the scores of other samples."""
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
    """Return the call's reduction, which torch's two deprecated arguments still override."""
    averages, reduces = options.get("size_average"), options.get("reduce")
    if averages is None and reduces is None:
        return str(options.get("reduction", "mean"))
    return "none" if reduces is False else "sum" if averages is False else "mean"


def _divisor(function: Any, scores: Tensor, y: Tensor, options: dict[str, Any]) -> float:
    weight = options.get("weight")
    if function in _OVER_CLASSES:
        if y.is_floating_point():  # Soft labels are averaged over samples, pixels or tokens.
            return scores.numel() // max(scores.shape[scores.ndim > 1], 1)
        y = on_host(y)
        counted = y.long() != options["ignore_index"]
        if weight is None:
            return int(counted.sum())
        return float((on_host(weight).detach()[y.long() * counted] * counted).sum())
    if function in _OVER_ROWS:
        return len(scores) if scores.ndim > 1 else 1
    if weight is not None and function in (functional.mse_loss, functional.l1_loss):
        return float(weight.detach().sum())
    return int(torch.Size(torch.broadcast_shapes(scores.shape, y.shape)).numel())
