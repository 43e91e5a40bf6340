import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from forebay.errors import UsageError
from forebay.train.batches import Batch, EachView, ModelAdapter, logits_of
from forebay.train.class_axis import LAST, holds_probabilities
from forebay.train.host_copies import on_both, on_host, read_ahead
from forebay.train.loss_calls import LossRecorder, outputs_for
from forebay.train.model_loss import ModelLoss
from forebay.train.reduction import SUM, BatchLoss, Reduction, Trials, refusal
from forebay.train.targets import TargetLoss
from forebay.train.tensors import IGNORED, Loss, default_loss, name_of
from forebay.train.token_batches import copies_tokens
from forebay.train.totals import Total
from forebay.train.tracing import LossTrace

_FOR_CLASSES = ("CrossEntropyLoss", "cross_entropy", "NLLLoss", "nll_loss")


class Criterion:
    """Computes a batch's loss and its weight among batches. `reduction` is `loss_reduction=`."""

    def __init__(self, loss: Loss, outputs: str = "", reduction: str | None = None) -> None:
        if reduction not in (None, "mean", "tokens", "sum"):
            raise UsageError(
                f'loss_reduction must be "mean", "tokens" or "sum", and not {reduction!r}.'
            )
        self._loss, self._stated = loss, reduction
        self._takes_output: bool | None = False if loss is default_loss else None
        self._takes_classes = name_of(loss) in _FOR_CLASSES
        self._trials = Trials(self._traced)
        self._in_training, self._in_evaluation = ModelLoss(), ModelLoss()
        self._has_checked_targets = False
        self.outputs = outputs or outputs_for(name_of(loss))
        """The kind of output, as `outputs_for` names it. The first batch may correct it."""
        self.has_columns = isinstance(loss, TargetLoss)
        """Whether each column of `y` is known to be a target of its own."""

    def for_step(
        self, forward: Callable[[], Any], batch: Batch, adapter: ModelAdapter, *, is_alone: bool
    ) -> BatchLoss:
        """Return the loss. If the batch `is_alone` in its step, only the log needs its weight."""
        self._read_ahead(batch)
        traces = not is_alone and self._stated is None
        loss = self._run(forward, batch, adapter, self._in_training, traces=traces)[1]
        if self._stated is not None:
            return dataclasses.replace(loss, reduction=self._as_stated(batch, adapter))
        if not (is_alone or loss.is_exact):
            raise refusal(
                "The loss is not a sum or a mean of values that each depend on one sample, or "
                "forebay cannot see that it is."
            )
        return loss

    def for_evaluation(
        self, forward: Callable[[], Any], batch: Batch, adapter: ModelAdapter
    ) -> tuple[Any, BatchLoss]:
        output, loss = self._run(forward, batch, adapter, self._in_evaluation, traces=True)
        if self._stated is not None and not loss.is_exact:
            loss = dataclasses.replace(loss, reduction=self._as_stated(batch, adapter))
        return output, loss

    def _read_ahead(self, batch: Batch) -> None:
        """Begin to read what a mean's divisor is counted from, before the forward pass."""
        for labels in (batch.y, batch.ids):
            if isinstance(labels, Tensor) and not labels.is_floating_point():
                read_ahead(labels)
        if self._takes_classes and isinstance(weight := getattr(self._loss, "weight", 0), Tensor):
            read_ahead(weight)

    def _as_stated(self, batch: Batch, adapter: ModelAdapter) -> Reduction:
        if self._stated == "sum":
            return SUM
        return Reduction(batch.samples if self._stated == "mean" else adapter.counted(batch))

    def _run(
        self,
        forward: Callable[[], Any],
        batch: Batch,
        adapter: ModelAdapter,
        model: ModelLoss,
        *,
        traces: bool,
    ) -> tuple[Any, BatchLoss]:
        """Return the output and the loss. A loss that the model returns overrides the default."""
        trace = LossTrace(batch.size) if traces else None
        output, returned = model.run(
            forward, batch, adapter, trace, wanted=self._loss is default_loss
        )
        if returned is not None:
            return output, returned
        loss = self._of_output(output, batch, adapter, trace)
        if trace and trace.uses_model_state:
            model.reduces = True  # Keep tracing its forward pass.
        return output, loss

    def _of_output(
        self, output: Any, batch: Batch, adapter: ModelAdapter, trace: LossTrace | None
    ) -> BatchLoss:
        if batch.y is None and (self._loss is default_loss or isinstance(output, Tensor)):
            raise UsageError(
                "The batch has no target, and the model returns no `loss`.\n"
                'Call the target\'s field "label", "labels", "y" or "target".'
            )
        if isinstance(batch.y, Tensor) and batch.y.dtype == torch.uint8 and self._takes_classes:
            # torch refuses masks as they are stored.
            batch = batch._replace(y=on_both(Tensor.long, batch.y))
        # Any other loss is first tried on the output as it is, and then on its logits.
        if self._takes_output is not False and not isinstance(output, Tensor):
            try:
                loss = self._measure(output, batch.y, batch.size, trace)
            except (TypeError, AttributeError):
                if self._takes_output or logits_of(output) is output:
                    raise
            else:
                self._takes_output = True
                return loss
            self._takes_output = False
        scores, y, size = logits_of(output), batch.y, batch.size
        if isinstance(scores, EachView):
            views = len(scores)
            y = on_both(lambda targets: torch.cat([targets] * views), y)
            scores, size = torch.cat(scores), size * views
        if self._loss is default_loss:
            if getattr(scores, "ndim", 0) == 3 and copies_tokens(batch.ids, y):
                # A language model learns the next token, and not the one that it was given.
                y = on_both(lambda ids: nn.functional.pad(ids[:, 1:], (0, 1), value=IGNORED), y)
            return self._default(scores, y, batch, adapter)
        return self._measure(scores, y, size, trace)

    def _default(self, scores: Any, y: Any, batch: Batch, adapter: ModelAdapter) -> BatchLoss:
        if isinstance(scores, Mapping | tuple | list):
            found = list(scores) if isinstance(scores, Mapping) else f"a {type(scores).__name__}"
            raise UsageError(
                f"The model returns {found}, and the default loss needs one tensor of scores.\n"
                "Pass loss=, a function of the model's output and the targets."
            )
        weight = _labelled(scores, y)
        if isinstance(scores, Tensor) and isinstance(y, Tensor) and scores.numel() > len(scores):
            is_soft = y.shape == scores.shape and y.is_floating_point()
            if is_soft and not self._has_checked_targets:
                _check_soft_labels(y)
                self._has_checked_targets = True
            if adapter.class_axis(batch._replace(y=y), scores) == LAST:
                scores, y = scores.flatten(0, -2), y.flatten(0, -2 if is_soft else -1)
        # Watching would show nothing new here, and costs a small model a twentieth of its step.
        if weight:
            self.outputs = ""
            return BatchLoss(default_loss(scores, y), Reduction(weight), IGNORED)
        loss = self._measure(scores, y, batch.size, None)
        return dataclasses.replace(loss, is_exact=True)

    def _traced(self, scores: Any, y: Any, size: int) -> tuple[Tensor, LossTrace]:
        """Trace a trial call of the loss, and restore the loss's buffers afterwards."""
        trace = LossTrace(size)
        modules = self._loss.modules() if isinstance(self._loss, nn.Module) else ()
        with contextlib.ExitStack() as stack:
            for module in modules:
                stack.callback(module._buffers.update, dict(module._buffers))
                module._buffers.update(tree_map_only(Tensor, torch.clone, module._buffers))
            return self._watch(scores, y, trace)[0], trace

    def _watch(self, scores: Any, y: Any, trace: LossTrace | None) -> tuple[Tensor, LossRecorder]:
        if trace:
            trace.forget_doubts()
            trace.start(scores, y)
        with LossRecorder(logits_of(scores), y, trace) as recorder:
            value = self._loss(scores, y)
        if not isinstance(value, Tensor) or value.numel() != 1:
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise UsageError(
                f"The loss must give a tensor of one number for a batch, and gave {got:.60}.\n"
                'Use reduction="mean".'
            )
        return value, recorder

    def _measure(self, scores: Any, y: Any, size: int, trace: LossTrace | None) -> BatchLoss:
        value, recorder = self._watch(scores, y, trace)
        if len(recorder.outputs) == 1:
            (self.outputs,) = recorder.outputs
        if trace is None:
            return BatchLoss(value, _untraced(value, recorder, size), recorder.ignored, False)
        trace.size = size
        reduction = self._trials.reduction(scores, y, value, trace)
        is_exact = reduction is not None
        loss = BatchLoss(value, reduction or Reduction(size), recorder.ignored, is_exact)
        total = trace.form(value)
        is_one_term = reduction and isinstance(total, Total) and len(total.terms or ()) == 1
        if torch.is_grad_enabled() or is_one_term:
            return loss
        is_true = self._trials.has_true_formula(scores, y, value, trace)
        return loss.with_formula(trace, value) if is_true else loss


def with_soft_labels(loss: Loss) -> Loss:
    """Give one-hot targets to a loss for mixed labels, which might broadcast class numbers."""

    def one_hot(scores: Tensor, y: Tensor) -> Tensor:
        has_one_label = isinstance(scores, Tensor) and (scores.ndim, y.ndim) == (2, 1)
        if has_one_label and not y.is_floating_point():
            y = (y[:, None] == torch.arange(scores.shape[1], device=y.device)).float()
        return loss(scores, y)

    return one_hot


def _untraced(value: Tensor, recorder: LossRecorder, size: int) -> Reduction:
    """Infer the reduction from the calls to torch's losses. This is exact for the default loss."""
    for result, divisor in recorder.calls:
        if result is value and (value.is_inference() or not value._version):
            return SUM if divisor is None else Reduction(divisor)
    divisors = recorder.divisors
    # With no target for one of several terms, the others must still be trained.
    weight = next(iter(divisors)) if len(divisors) == 1 else size
    return Reduction(weight or (size if value.item() else 0))


def _check_soft_labels(y: Tensor) -> None:
    if not any(holds_probabilities(y, axis) for axis in (1, LAST)):
        raise UsageError(
            f"The targets are floats of shape {tuple(y.shape)} that are not the probabilities of "
            "classes, so the default loss, cross-entropy, does not apply.\n"
            "Pass loss=torch.nn.MSELoss() for regression, or loss=torch.nn.BCEWithLogitsLoss() "
            "for several labels at once."
        )


def _labelled(scores: Any, y: Any) -> int:
    """Count the labels that are not ignored, given plain scores and class numbers, or return 0."""
    is_plain = type(scores) is Tensor and isinstance(y, Tensor) and 0 < y.ndim == scores.ndim - 1
    if is_plain and not y.is_floating_point():
        return int(np.count_nonzero(on_host(y).long().numpy() != IGNORED))
    return 0
