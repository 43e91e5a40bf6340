from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from forebay.train.batches import Batch, ModelAdapter, field_of, logits_of
from forebay.train.host_copies import on_host
from forebay.train.loss_calls import LossRecorder
from forebay.train.reduction import BatchLoss, Reduction, read
from forebay.train.tensors import IGNORED
from forebay.train.totals import Term, divides_sum_by_number
from forebay.train.tracing import LossTrace, PerRow, tensors_in

_COMMON_FACTORS = (0.5, 1.0, 2.0)
"""These are too common in a loss to be taken for the length of a batch of one or two."""


class ModelLoss:
    """Runs a model, and traces the loss that it returns until tracing shows nothing new.

    A model may compute another loss in evaluation than in training, so each mode has its own.
    """

    def __init__(self) -> None:
        self.reduces: bool | None = None
        """Whether the model's output contains a scalar, as judged from the first batch."""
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
        trace: LossTrace | None,
        *,
        wanted: bool,
    ) -> tuple[Any, BatchLoss | None]:
        """Return the output and, if it is `wanted` and the output has one, the model's loss."""
        labels = self._known_labels(batch.y) if trace else None
        recorder = None
        if trace is None or labels or self.reduces is False:
            output = forward()
        else:
            # Watching runs a compiled model uncompiled, so that waits until it is likely needed.
            watches = self.reduces or isinstance(batch.x, Mapping) or not adapter.is_compiled
            if not watches:
                output = forward()
                watches = self.reduces = _has_scalar(output)
            if watches:
                trace.start(batch.x, batch.y)
                with adapter.uncompiled(), LossRecorder(None, None, trace) as recorder:
                    output = forward()
                self.reduces = self.reduces or _has_scalar(output)
        if not wanted or (value := field_of(output, "loss")) is None:
            return output, None
        if labels:
            return output, BatchLoss(value, Reduction(labels))
        if trace and recorder:
            return output, self._traced(value, batch, trace, recorder)
        weight = adapter.counted(batch)
        if not weight and bool(value.isnan().any()):  # The mean over no label at all.
            return output, BatchLoss(logits_of(output)[:0].sum(), Reduction(0))
        return output, BatchLoss(value.mean(), Reduction(weight or batch.size), is_exact=False)

    def _known_labels(self, y: Any) -> int | None:
        """The loss's divisor, if earlier batches leave no doubt about it."""
        if not self._counts_labels or not isinstance(y, Tensor):
            return None
        counts = {_labels_from(y, column) for column in self._first_columns}
        return counts.pop() if len(counts) == 1 else None

    def _traced(
        self, value: Tensor, batch: Batch, trace: LossTrace, recorder: LossRecorder
    ) -> BatchLoss:
        form = trace.form(value)
        if isinstance(form, PerRow) or value.numel() > 1:  # A loss for each sample or token.
            is_exact = isinstance(form, PerRow) and not form.is_mixed
            return BatchLoss(value.mean(), Reduction(value.numel()), is_exact=is_exact)
        reduction, is_doubtful = read(trace, value, in_model=True)
        terms = (form and form.terms) or ()
        is_doubtful |= recorder.ranks_samples
        is_doubtful |= any(term.is_mixed or self._may_scale(term, batch) for term in terms)
        if reduction is None or is_doubtful:
            loss = BatchLoss(value.mean(), Reduction(batch.size), is_exact=False)
        else:
            loss = BatchLoss(value.mean(), reduction)
            self._constants.update(factor for term in terms for factor in term.multiplied_by)
            if recorder.counts_labels and [id(call[0]) for call in recorder.calls] == [id(value)]:
                counts = {at: _labels_from(batch.y, at) for at in self._first_columns}
                self._first_columns = {at for at in counts if counts[at] == reduction.weight}
                self._counts_labels = True
        # A number that divides a sum may be a count, which a formula would take for a constant.
        if is_doubtful or (form and divides_sum_by_number(form.formula, trace.parts)):
            return loss
        return loss.with_formula(trace, value)

    def _may_scale(self, term: Term, batch: Batch) -> bool:
        """Whether a factor of the term may be the batch's length, or its reciprocal."""
        sizes = {batch.size, *term.sizes}
        factors = set(term.multiplied_by) - self._constants
        return any(
            round(1 / factor if term.divisor is None else factor, 3) in sizes for factor in factors
        )


def _has_scalar(output: Any) -> bool:
    has_number = any(not tensor.ndim for tensor in tensors_in(output))
    return has_number or field_of(output, "loss") is not None


def _labels_from(y: Tensor, column: int) -> int:
    y = on_host(y)
    return int(((y[..., column:] if y.ndim > 1 else y) != IGNORED).sum())
