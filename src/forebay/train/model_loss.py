"""The loss that a model computes itself, and how it counts among those of other batches."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from forebay.train.batches import Batch, ModelAdapter, logits_of, own_loss
from forebay.train.loss_calls import LossRecorder
from forebay.train.reduction import BatchLoss, Reduction, read
from forebay.train.tensors import IGNORED
from forebay.train.totals import Term, divides_sum_by_number
from forebay.train.tracing import Rows, Trace, tensors_in

_COMMON_FACTORS = (0.5, 1.0, 2.0)
"""These are too common in a loss to be taken for the length of a batch of one or two."""


class ModelLoss:
    """Runs a model, and watches its `forward` for as long as that can show something new.

    A model may compute another loss in evaluation than in training, so each mode has its own.
    """

    def __init__(self) -> None:
        self._reduces: bool | None = None
        """Whether the model's output has a number for the whole batch, which its first shows."""
        self._first_columns = {0, 1}
        """The columns from which the loss may count its labels. A causal model skips the first."""
        self._counts_labels = False
        self._constants = set(_COMMON_FACTORS)
        """The factors in the loss that were seen not to follow the batch's length."""

    def run(
        self,
        forward: Callable[[], Any],
        batch: Batch,
        adapter: ModelAdapter,
        trace: Trace | None,
        *,
        wanted: bool,
    ) -> tuple[Any, BatchLoss | None]:
        """The output and, if it is `wanted` and the output has one, the model's loss."""
        labels = self._known_labels(batch.y) if trace else None
        output, recorder = self._forward(forward, batch, adapter, None if labels else trace)
        if not wanted or (value := own_loss(output)) is None:
            return output, None
        if labels:
            return output, BatchLoss(value, Reduction(labels))
        if trace and recorder:
            return output, self._traced(value, batch, trace, recorder)
        weight = adapter.counted(batch)
        if not weight and bool(value.isnan().any()):  # The mean over no label at all.
            return output, BatchLoss(logits_of(output)[:0].sum(), Reduction(0))
        return output, BatchLoss(value.mean(), Reduction(weight or batch.size), is_exact=False)

    def keep_watching(self) -> None:
        self._reduces = True

    def _forward(
        self, forward: Callable[[], Any], batch: Batch, adapter: ModelAdapter, trace: Trace | None
    ) -> tuple[Any, LossRecorder | None]:
        if trace is None or self._reduces is False:
            return forward(), None
        recorder = None
        # Watching runs a compiled model uncompiled, so that waits until it is likely to be needed.
        if self._reduces or isinstance(batch.x, Mapping) or not adapter.is_compiled:
            trace.start(batch.x, batch.y)
            with adapter.uncompiled(), LossRecorder(None, None, trace) as recorder:
                output = forward()
        else:
            output = forward()
        if self._reduces is None:
            has_number = any(not each.ndim for each in tensors_in(output))
            self._reduces = has_number or own_loss(output) is not None
            if self._reduces and recorder is None:
                return self._forward(forward, batch, adapter, trace)
        return output, recorder

    def _known_labels(self, y: Any) -> int | None:
        """The loss's divisor, if earlier batches leave no doubt about it."""
        if not self._counts_labels or not isinstance(y, Tensor):
            return None
        counts = {_labels_from(y, column) for column in self._first_columns}
        return counts.pop() if len(counts) == 1 else None

    def _traced(
        self, value: Tensor, batch: Batch, trace: Trace, recorder: LossRecorder
    ) -> BatchLoss:
        form = trace.form(value)
        if isinstance(form, Rows) or value.numel() > 1:  # A loss for each sample or token.
            is_exact = isinstance(form, Rows) and not form.is_mixed
            return BatchLoss(value.mean(), Reduction(value.numel()), is_exact=is_exact)
        found, is_doubtful = read(trace, value, in_model=True)
        terms = (form and form.terms) or ()
        is_doubtful |= recorder.ranks_samples
        is_doubtful |= any(term.is_mixed or self._may_scale(term, batch) for term in terms)
        if found is None or is_doubtful:
            loss = BatchLoss(value.mean(), Reduction(batch.size), is_exact=False)
        else:
            loss = BatchLoss(value.mean(), found)
            self._constants.update(factor for term in terms for factor in term.multiplied_by)
            if recorder.counts_labels and [id(call[0]) for call in recorder.calls] == [id(value)]:
                self._note_labels(batch.y, found.weight)
        # A number that divides a sum may be a count, which a formula would take for a constant.
        if is_doubtful or (form and divides_sum_by_number(form.formula, trace.parts)):
            return loss
        return loss.with_formula(trace, value)

    def _may_scale(self, term: Term, batch: Batch) -> bool:
        """Whether a factor of the term may be the batch's length, or its reciprocal."""
        sizes = {batch.size, *term.sizes}
        factors = set(term.multiplied_by) - self._constants
        return any(
            round(1 / each if term.divisor is None else each, 3) in sizes for each in factors
        )

    def _note_labels(self, y: Tensor, divisor: float) -> None:
        self._first_columns = {at for at in self._first_columns if _labels_from(y, at) == divisor}
        self._counts_labels = True


def _labels_from(y: Tensor, column: int) -> int:
    return int(((y[..., column:] if y.ndim > 1 else y) != IGNORED).sum())
