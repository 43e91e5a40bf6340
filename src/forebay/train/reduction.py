"""Decides how a batch's loss combines with those of other batches: as a sum, or a weighted mean.

The trace of the loss gives the answer. Where it has a doubt, the loss is tried on two pieces of the
batch, and an answer stands only if the pieces' losses combine into that of the whole.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from forebay.errors import UsageError
from forebay.train.batches import EachView
from forebay.train.modes import fork_rng
from forebay.train.totals import Total, compute
from forebay.train.tracing import LossTrace

_TOLERANCE = 1e-4
_OF_A_SUM = -0.5


@dataclass(frozen=True)
class Reduction:
    """How a loss was reduced over its batch, which decides its weight among other batches."""

    weight: float
    """What the mean has divided by. For a sum, 1."""
    is_sum: bool = False
    proportions: float = 1.0
    """A number that stands for the ratios between the divisors of the loss's terms. One weight
    serves all of the terms only among batches that agree in it."""


SUM = Reduction(1, is_sum=True, proportions=_OF_A_SUM)


@dataclass(frozen=True)
class BatchLoss:
    """The loss of one batch, with what is needed to combine it with those of other batches."""

    value: Tensor
    reduction: Reduction
    ignored: int | None = None
    """The label that the loss ignores."""
    is_exact: bool = True
    """Whether the reduction is known to give the loss of one large batch."""
    formula: Any = None
    parts: list[tuple[Tensor, float | None]] | None = None
    """In evaluation, the sums and means over the batch from which `formula` gives the value."""

    def with_formula(self, trace: LossTrace, value: Tensor) -> "BatchLoss":
        formula = trace.formula(value)
        return dataclasses.replace(self, formula=formula, parts=trace.parts) if formula else self


@dataclass
class Agreement:
    """Tells whether batches agree in their proportions, from sums that ranks can add up."""

    batches: float = 0
    total: float = 0
    squares: float = 0

    def add(self, reduction: Reduction) -> None:
        self.batches += 1
        self.total += reduction.proportions
        self.squares += reduction.proportions**2

    def sums(self) -> tuple[float, float, float]:
        return self.batches, self.total, self.squares

    def holds(self) -> bool:
        return self.batches * self.squares - self.total**2 <= 1e-11 * self.batches * self.squares


def refusal(cause: str) -> UsageError:
    return UsageError(
        f"{cause} So a step of several batches, by accumulate= or on several ranks, would not "
        "equal one large batch.\nTo combine the batches' losses all the same, pass "
        'loss_reduction="mean" to weight them by their samples, "tokens" to weight them by their '
        'labels that are not -100, or "sum" to add them.'
    )


def read(trace: LossTrace, value: Tensor, *, in_model: bool) -> tuple[Reduction | None, bool]:
    """Return the traced reduction, and whether a number in it may depend on the batch's length.

    A model's own loss cannot be tried on pieces. There, a sum that is divided by the number of its
    values, or of their rows, is a mean.
    """
    total = trace.form(value)
    if total is None and not value.grad_fn and not value.item():
        return Reduction(0), False  # A loss may return a plain zero for a batch with no target.
    if not isinstance(total, Total) or total.terms is None or total.is_clamped:
        return None, False
    divisors, is_doubtful = [], trace.may_scale_by_size and not in_model
    for term in total.terms:
        divisor, numbers = term.divisor, [*term.divided_by, *term.multiplied_by]
        if divisor is None and term.divided_by == (1,) and trace.size > 1 and not value.item():
            divisor = 0  # It has divided by max(count, 1).
        elif divisor is None:
            certain = {trace.size, *term.sizes, *trace.counts} if in_model else trace.counts
            counts = [n for n in term.divided_by if any(abs(n - c) < 1e-3 for c in certain)]
            if len(counts) == 1:
                numbers.remove(divisor := counts[0])
            elif term.divided_by and (trace.counts or trace.has_read_shape):
                is_doubtful = True
        if not in_model:
            is_doubtful |= any(map(trace.may_be_size, numbers))
        divisors.append(divisor)
    means = [max(mean, 1e-9) for mean in divisors if mean is not None]
    if len(means) < len(divisors):
        return (None if means or total.has_constant else SUM), is_doubtful
    ratios = (math.sqrt(k + 1) * math.log(mean / means[0]) for k, mean in enumerate(means))
    weight = sum(mean or 0 for mean in divisors)
    return Reduction(weight, proportions=len(means) + sum(ratios)), is_doubtful


def _rows(value: Any, size: int, pick: Callable[[Tensor], Tensor]) -> Any:
    """A copy with some of the samples, in at least float32 so that rounding hides nothing."""

    def picked(tensor: Tensor) -> Tensor:
        tensor = pick(tensor.detach()) if tensor.shape[:1] == (size,) else tensor.detach()
        is_short = tensor.is_floating_point() and tensor.element_size() < 4
        return tensor.float() if is_short else tensor.clone()

    if isinstance(value, EachView):
        return EachView(_rows(view, size, pick) for view in value)
    return tree_map_only(Tensor, picked, value)


class Trials:
    """Tries a loss on pieces of a batch. `traced` calls the loss and gives its value and trace."""

    def __init__(self, traced: Callable[[Any, Any, int], tuple[Tensor, LossTrace]]) -> None:
        self._traced = traced
        self._way: str | None = None
        """The way of combining that held in the first trial. Every batch must keep to it, or the
        batches' weights would be in different units."""
        self._settled: set[Any] = set()

    def _run(
        self, scores: Any, y: Any, size: int, pick: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, LossTrace] | None:
        device = y.device if isinstance(y, Tensor) else torch.device("cpu")
        with torch.no_grad(), fork_rng(device), torch.autocast(device.type, enabled=False):
            try:
                length = len(pick(torch.empty(size)))
                return self._traced(_rows(scores, size, pick), _rows(y, size, pick), length)
            except Exception:  # A loss may need the very batch that it was written for.
                return None

    def reduction(self, scores: Any, y: Any, value: Tensor, trace: LossTrace) -> Reduction | None:
        """Return the loss's reduction, or `None` if the losses of batches cannot be combined."""
        traced, is_doubtful = read(trace, value, in_model=False)
        total = trace.form(value)
        is_unseen = not isinstance(total, Total) and traced is None
        depends_on_values = trace.may_mix_samples or trace.picks_samples or is_unseen
        if not (is_doubtful or depends_on_values):
            return traced
        is_nonlinear = isinstance(total, Total) and total.terms is None
        if is_nonlinear and not trace.picks_samples:
            return None
        ways, key = _ways(trace, value), (trace.size, getattr(y, "shape", None))
        if depends_on_values or key not in self._settled:
            holding = self._ways_that_hold(scores, y, trace.size)
            if self._way is None and holding and not {"sum", "samples"} <= set(holding):
                self._way = holding[0]
            if (self._way or "samples") not in holding:
                return None
            if self._way:
                self._settled.add(key)
        return ways.get(self._way or next(iter(ways)))

    def _ways_that_hold(self, scores: Any, y: Any, size: int) -> list[str]:
        cut = max(size // 3, 1)
        picks = [torch.clone, lambda rows: rows[:cut], lambda rows: rows[cut:]]
        if size == 1:
            picks = [_doubled, torch.clone, torch.clone]
        runs = [run for pick in picks if (run := self._run(scores, y, size, pick))]
        if len(runs) < len(picks):
            return []
        full, first, second = (value.item() for value, _ in runs)
        of_full, of_first, of_second = (_ways(trace, value) for value, trace in runs)
        holding = []
        for way in (way for way in of_full if way in of_first and way in of_second):
            one, two = of_first[way], of_second[way]
            combined = first * one.weight + second * two.weight
            combined /= 1 if one.is_sum else (one.weight + two.weight) or 1
            if abs(combined - full) <= _TOLERANCE * max(abs(first), abs(second), abs(full)):
                holding.append(way)
        return holding

    def has_true_formula(self, scores: Any, y: Any, value: Tensor, trace: LossTrace) -> bool:
        """Whether the formula, given each sum twice, gives the loss of the batch taken twice."""
        if not (formula := trace.formula(value)) or trace.may_mix_samples or trace.picks_samples:
            return False
        if not (trace.counts or trace.has_read_shape):
            return True
        run = self._run(scores, y, trace.size, _doubled)
        parts = [part * 2 if divisor is None else part for part, divisor in trace.parts]
        expected = float(compute(formula, dict(enumerate(parts))))
        return run is not None and math.isclose(run[0].item(), expected, rel_tol=_TOLERANCE)


def _doubled(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows])


def _ways(trace: LossTrace, value: Tensor) -> dict[str, Reduction]:
    """The ways in which a loss might combine, with the likeliest first."""
    ways = {}
    traced, _ = read(trace, value, in_model=False)
    if not trace.picks_samples:
        if traced and not traced.is_sum:
            ways["traced"] = traced
        total = trace.form(value)
        terms = total.terms if isinstance(total, Total) else None
        if traced and traced.is_sum and terms and terms[0].divided_by:
            ways["number"] = Reduction(math.prod(terms[0].divided_by))
    return ways | {"samples": Reduction(trace.size), "sum": SUM}
