from typing import Any

from torch import Tensor

from forebay.train.reduction import Agreement, BatchLoss
from forebay.train.totals import compute, outline, parts_in


class LossSums:
    """Accumulates the loss of an evaluation's batches, as if they were one batch.

    Sums and means combine by weight, and other functions of sums by their formula. A loss that
    compares samples with each other depends on the batching, so its batches are averaged.
    """

    def __init__(self) -> None:
        self.weight = self.by_samples = self._by_weight = 0.0
        self._is_sum, self._agreement = False, Agreement()
        self._exactness: set[bool] = set()
        self.formula: Any = None
        self._outlines: set[Any] = set()
        self._parts: dict[int, tuple[Tensor, float | None]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Not all of torch's functions can be pickled, so the formula stays on its rank."""
        return vars(self) | {"formula": None}

    def add(self, loss: BatchLoss, samples: int) -> None:
        value, reduction = loss.value.item(), loss.reduction
        self.by_samples += value * samples
        if reduction.weight:
            self._by_weight += value * reduction.weight
            self.weight += reduction.weight
            self._is_sum |= reduction.is_sum
            self._exactness.add(loss.is_exact)
            self._agreement.add(reduction)
        if loss.parts is None:
            self._outlines.add(None)
            return
        parts = {index: loss.parts[index] for index in parts_in(loss.formula)}
        self.formula = loss.formula
        shapes = tuple((part.shape, divisor is None) for part, divisor in parts.values())
        self._outlines.add((outline(loss.formula), shapes))
        for index, (part, divisor) in parts.items():
            self._add_part(
                index, part.cpu().double() * (1 if divisor is None else divisor), divisor
            )

    def _add_part(self, index: int, total: Tensor, divisor: float | None) -> None:
        if len(self._outlines) > 1:
            return
        if index in self._parts:
            before, count = self._parts[index]
            total, divisor = total + before, None if divisor is None else divisor + (count or 0)
        self._parts[index] = total, divisor

    def join(self, other: "LossSums") -> None:
        self.weight += other.weight
        self.by_samples += other.by_samples
        self._by_weight += other._by_weight
        self._is_sum |= other._is_sum
        self._exactness |= other._exactness
        pairs = zip(self._agreement.sums(), other._agreement.sums(), strict=True)
        self._agreement = Agreement(*map(sum, pairs))
        self._outlines |= other._outlines
        for index, part in other._parts.items():
            self._add_part(index, *part)

    def value(self, samples: int) -> float:
        agrees = self._agreement.holds() and len(self._exactness) == 1
        if not (agrees and all(self._exactness)) and self.formula and len(self._outlines) == 1:
            parts = {index: total / (count or 1) for index, (total, count) in self._parts.items()}
            return float(compute(self.formula, parts))
        if not agrees:
            return self.by_samples / samples
        return self._by_weight / (1 if self._is_sum else self.weight)
