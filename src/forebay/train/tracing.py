"""Follows a batch through the calls that a loss makes to torch, to see how it is reduced.

Each tensor that depends on the batch is either `PerRow`, which has values for each sample, or a
`Total`, which has been reduced over the samples. Two things cannot be seen for certain: whether a
plain number is a constant or the batch's length, and whether an operation sets samples against one
another. The trace notes them as doubts, which `reduction.py` settles by trying the loss.
"""

import dataclasses
import itertools
import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from forebay.train.mixing import may_mix, surely_mixes
from forebay.train.totals import (
    NONLINEAR,
    PRODUCTS,
    QUOTIENTS,
    Formula,
    SumRef,
    Term,
    Total,
    combine,
    plain_number,
)

_SUMS = ("sum", "nansum", "count_nonzero", "dot")
_COUNTS = ("len", "numel", "nelement", "item", "int", "float", "tolist")
_READINGS = ("item", "int", "float", "tolist", "numpy", "array")
_TRANSPOSES = frozenset(("t", "T", "mT", "transpose", "permute", "movedim", "swapaxes"))
_KEEP_LABELS = frozenset((
    "view", "reshape", "flatten", "contiguous", "to", "long", "pad", "getitem",
))  # fmt: skip


@dataclass(frozen=True)
class PerRow:
    """Describes a tensor that still has values for each sample."""

    has_samples_first: bool = True
    is_labels: bool = False
    """Whether these are the batch's labels, with no change but of their shape."""
    count: tuple[float, float | None] | None = None
    """The count over the batch that the values were divided by, as `Total.count` gives it."""
    divided_by: tuple[float, ...] = ()
    """The plain number that the very last operation divided them by."""
    is_mixed: bool = False
    """Whether they surely depend on other samples, by a call after the model's last layer."""


_PER_ROW = PerRow()


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) or type(value).__name__ == "SimpleNamespace":
        yield from tensors_in(getattr(value, "__dict__", None))


class LossTrace:
    """Records how tensors derive from the batch. It keeps no activation alive."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._forms: dict[int, tuple[weakref.ref[Tensor], PerRow | Total]] = {}
        self.parts: list[tuple[Tensor, float | None]] = []
        """Each sum or mean that was taken, with its divisor."""
        self._from_model: set[int] = set()
        self.uses_model_state = False
        """Whether the loss took a tensor that the model kept aside, and did not return."""
        self.forget_doubts()

    def forget_doubts(self) -> None:
        self.counts: set[float] = set()
        """The numbers that were read from the batch by `len`, `numel` or `item`."""
        self.has_read_shape = False
        self._has_read_values = False
        self.may_scale_by_size = False
        self.may_mix_samples = False
        self.picks_samples = False

    def form(self, value: Any) -> PerRow | Total | None:
        entry = self._forms.get(id(value))
        if entry is None or entry[0]() is not value:
            return None
        self.uses_model_state |= id(value) in self._from_model
        return entry[1]

    def formula(self, value: Any) -> Formula | SumRef | None:
        return form.formula if isinstance(form := self.form(value), Total) else None

    def mark(self, value: Any, form: PerRow | Total = _PER_ROW) -> None:
        if isinstance(value, Tensor):
            self._forms[id(value)] = weakref.ref(value), form
            self._from_model.discard(id(value))
        elif isinstance(value, list | tuple):
            for item in value:
                self.mark(item, form)

    def start(self, inputs: Any, y: Any) -> None:
        """Follow the tensors in `inputs` that have an axis, and the targets."""
        given = list(tensors_in([inputs, y]))
        self._from_model = self._forms.keys() - set(map(id, given))
        self.mark([tensor for tensor in given if tensor.ndim])
        if isinstance(y, Tensor):
            self.mark(y, PerRow(is_labels=True))

    def may_be_size(self, number: float) -> bool:
        """Whether the number, or its reciprocal, could have come from the batch's length."""
        if not number or not (self.counts or self.has_read_shape):
            return False
        larger = max(number, 1 / number)
        return any(
            unit and abs(larger / unit - round(larger / unit)) < 1e-3 and larger >= unit * 0.999
            for unit in (self.size, *self.counts)
        )

    def depends_on_others(self, values: Iterable[Any]) -> bool:
        """Follow the arguments of one of torch's losses, and tell whether they mix samples."""
        forms = [form for form in map(self.form, values) if form]
        is_mixed = any(isinstance(form, Total) or form.is_mixed or form.count for form in forms)
        self.may_mix_samples |= is_mixed or self._has_read_values
        return is_mixed

    def reduced(self, value: Tensor, term: Term) -> None:
        self.mark(value, Total((term,), SumRef(len(self.parts))))
        self.parts.append((value.detach().clone(), term.divisor))

    def note(self, func: Any, args: Any, options: dict[str, Any], result: Any) -> Any:
        """Follow one call. The result is changed only where a mean of nothing would be NaN."""
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name.strip("_")
        if name == "setitem":
            result = args[0]
        elif not isinstance(result, Tensor | tuple | list) or name in ("shape", "size", "tolist"):
            if args and self.form(args[0]):
                self._note_reading(name, args, result)
            return result
        values = [
            item
            for value in (*args, *options.values())
            for item in (value if type(value) in (list, tuple) else (value,))
        ]
        forms = [self.form(value) for value in values]
        if any(forms) and not (name.startswith("new_") and result.numel() == 1):
            has_rows = any(type(form) is PerRow for form in forms)
            try:
                if has_rows:
                    result = self._note_rows(name, values, forms, args, options, result)
                else:
                    result = self._note_totals(func, name, args, options, result)
            except (RuntimeError, TypeError, ValueError, LookupError):
                # The call was valid, but its values cannot be read here, as under torch.vmap.
                self.may_mix_samples = True
                self.mark(result, _PER_ROW if has_rows else NONLINEAR)
        return None if name == "setitem" else result

    def _note_reading(self, name: str, args: Any, result: Any) -> None:
        self._has_read_values |= name in _READINGS
        if name in _COUNTS and isinstance(result, int | float):
            self.counts.add(abs(result))
        elif name == "shape" or (name == "size" and args[1:] in ((), (0,), (-args[0].ndim,))):
            self.has_read_shape = True

    def _note_rows(
        self, name: str, values: Any, forms: Any, args: Any, options: dict[str, Any], result: Any
    ) -> Any:
        inputs = [(v, form) for v, form in zip(values, forms, strict=True) if type(form) is PerRow]
        source, first = inputs[0]
        # A number that was read from the batch may come back in any argument.
        self.may_mix_samples |= self._has_read_values
        if name in _SUMS or name in ("mean", "nanmean"):
            return self._note_reduction(name, source, first, args, options, result)
        most = max(value.numel() for value, _ in inputs)
        if isinstance(result, Tensor) and not result.ndim and most > 1:
            self.mark(result, NONLINEAR)
            return result
        tensors = [value for value, _ in inputs]
        has_samples_first = all(form.has_samples_first for _, form in inputs)
        count = next((form.count for _, form in inputs if form.count), None)
        divided_by: tuple[float, ...] = ()
        is_mixed = any(form.is_mixed for _, form in inputs) or (
            not self.picks_samples and surely_mixes(name, tensors, args, options, result, self.size)
        )
        if totals := [v for v, form in zip(values, forms, strict=True) if type(form) is Total]:
            self.may_mix_samples = True
            if name in QUOTIENTS and type(forms[1]) is Total:
                count = forms[1].count(values[1])
                if count and not count[0]:
                    result = source * 0
            # The longest length only sizes a mask, and a mean may be added to each sample's loss.
            is_harmless = count or (name in ("add", "radd", "iadd") and not totals[0].ndim)
            is_mixed |= not is_harmless and any(total.is_floating_point() for total in totals)
        elif may_mix(name, tensors, args, options):
            self.may_mix_samples = True
        elif name == "unbind" or (name == "getitem" and _takes_some_samples(args[1])):
            self.picks_samples = True
        elif name in ("chunk", "split"):
            self.picks_samples |= len(result[0]) != len(source)
        elif name in _TRANSPOSES:
            has_samples_first &= result.stride()[:1] == source.stride()[:1]
        elif name == "stack":
            has_samples_first &= bool(options.get("dim", args[1] if len(args) > 1 else None))
        elif len(inputs) > 1 and name != "cat" and isinstance(result, Tensor):
            self.may_mix_samples |= result.numel() > most  # Broadcasting makes pairs.
        elif name in QUOTIENTS | PRODUCTS and isinstance(number := values[-1], int | float):
            self.may_scale_by_size |= self.may_be_size(abs(number))
            divided_by = (abs(number),) if name in QUOTIENTS else ()
        is_labels = first.is_labels and name in _KEEP_LABELS
        is_labels = is_labels and sum(isinstance(value, Tensor) for value in values) == 1
        # Mixing before a layer, as in batch normalisation, belongs to the model and not the loss.
        is_mixed = is_mixed and not any(isinstance(v, nn.Parameter) and v.ndim for v in values)
        self.mark(result, PerRow(has_samples_first, is_labels, count, divided_by, is_mixed))
        return result

    def _note_reduction(
        self,
        name: str,
        source: Tensor,
        form: PerRow,
        args: Any,
        options: dict[str, Any],
        result: Any,
    ) -> Any:
        axes = options.get("dim", options.get("axis", args[1] if len(args) > 1 else None))
        axes = (axes,) if isinstance(axes, int) else axes if isinstance(axes, list | tuple) else ()
        if axes and len(axes) < source.ndim:
            takes_first = 0 in axes or -source.ndim in axes
            if not (takes_first and form.has_samples_first):
                self.mark(result, dataclasses.replace(form, is_labels=False, divided_by=()))
                return result
        self.may_mix_samples |= not form.has_samples_first
        divisor: float | None = None
        if name == "mean":
            divisor = source.numel() // max(result.numel(), 1)
        elif name == "nanmean":
            divisor = int((~source.isnan()).sum())
        if divisor == 0:
            result = torch.nansum(*args, **options)
        if form.count and (divisor is None) == (form.count[1] is None):
            divisor = form.count[0]
        sizes = tuple(itertools.accumulate(source.shape, operator.mul))
        self.reduced(result, Term(divisor, sizes, form.divided_by, is_mixed=form.is_mixed))
        return result

    def _note_totals(
        self, func: Any, name: str, args: Any, options: dict[str, Any], result: Any
    ) -> Any:
        values = args[0] if name in ("stack", "cat") else args
        totals: list[Any] = [self.form(value) for value in values]
        if name == "where" and len(args) == 3 and args[0].numel() == 1:
            total = totals[1 if args[0] else 2] or Total((), None)
        else:
            total = combine(name, values, totals, options) if any(totals) else NONLINEAR
        if name in QUOTIENTS and total.terms and len(args) == 2 and plain_number(args[1]) == 0:
            if result is args[0]:  # The division was in place, and has left NaN.
                total = NONLINEAR
            else:
                result = args[0] * 0
                total = Total((Term(0),) * len(total.terms or ()), None)
        try:
            named = {key: self._formula(value) for key, value in options.items()}
            formula = Formula(func, self._formula(args), named)
        except LookupError:
            formula = None
        is_one = isinstance(result, Tensor) and name != "setitem"
        self.mark(result, dataclasses.replace(total, formula=formula) if is_one else NONLINEAR)
        return result

    def _formula(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._formula, value))
        if not isinstance(form := self.form(value), Total):
            return value.detach() if isinstance(value, Tensor) else value
        if form.formula is None:
            raise LookupError
        return form.formula


def _takes_some_samples(index: Any) -> bool:
    first = index[0] if isinstance(index, tuple) and index else index
    return isinstance(first, int) or (isinstance(first, slice) and first != slice(None))
