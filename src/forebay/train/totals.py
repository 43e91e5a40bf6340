"""Values that a loss has reduced over the batch, and the arithmetic between them.

Batches combine exactly if the loss is a sum of terms, each of which is a sum over the batch divided
by a count that also adds up over batches. A `Total` carries those terms for as long as the
arithmetic keeps that form. It also carries its formula, with which evaluation can compute any
function of such sums, as Dice's coefficient is, from the sums over all of its batches.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_GUARD = 1e-4
"""A number up to this, added to a count, only guards against division by zero."""
ADDITIONS = frozenset(("add", "radd", "iadd", "sub", "subtract", "rsub", "isub"))
PRODUCTS = frozenset(("mul", "multiply", "rmul", "imul"))
QUOTIENTS = frozenset(("div", "divide", "true_divide", "truediv", "idiv", "itruediv"))
_LINEAR = frozenset((
    "neg", "negative", "float", "double", "half", "bfloat16", "long", "int", "to", "type",
    "type_as", "cpu", "cuda", "clone", "contiguous", "detach", "data", "view", "reshape",
    "flatten", "squeeze", "unsqueeze", "expand", "getitem", "sum", "mean", "nan_to_num",
))  # fmt: skip
_FLOORS = ("clamp", "clamp_min", "clip", "max", "maximum")


@dataclass(frozen=True)
class Term:
    """A sum over the batch, or a mean."""

    divisor: float | None
    """What the mean has divided by. A sum has `None`."""
    sizes: tuple[int, ...] = ()
    """The counts of the values that were summed: over their first axis, first two, and so on."""
    divided_by: tuple[float, ...] = ()
    multiplied_by: tuple[float, ...] = ()
    """Plain numbers, each of which may be a constant or a count that was read from the batch."""
    is_mixed: bool = False
    """Whether the values that were summed are known to depend on other samples."""


@dataclass(frozen=True)
class Formula:
    """A call of torch. Its arguments are formulas, `SumRef`s and constants."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


@dataclass(frozen=True)
class SumRef:
    """Refers to one of the sums or means that a loss has taken, by its index in the trace."""

    index: int


@dataclass(frozen=True, eq=False)
class Total:
    """A tensor that has been reduced over the batch, with its terms and its formula."""

    terms: tuple[Term, ...] | None
    """`None` if the value is not linear in the sums."""
    formula: Formula | SumRef | None
    has_constant: bool = False
    """Whether something that does not depend on the batch was added, such as a penalty."""
    unguarded: Tensor | None = None
    """The value before it was kept away from zero, if it is a count."""
    is_clamped: bool = False

    def count(self, value: Tensor) -> tuple[float, float | None] | None:
        """If this can be a mean's divisor: its sum over the batch, and its own divisor."""
        divisors = {term.divisor for term in self.terms or ()}
        if len(divisors) != 1 or self.has_constant or value.requires_grad or value.numel() != 1:
            return None
        divisor = divisors.pop()
        number = float(value if self.unguarded is None else self.unguarded)
        return (number * (divisor or 1), divisor) if number >= 0 else None


NONLINEAR = Total(None, None)


def compute(formula: Any, parts: Mapping[int, Tensor]) -> Any:
    """The value of a formula, in float64 and on the CPU."""
    if isinstance(formula, SumRef):
        return parts[formula.index].to("cpu", torch.float64, copy=True)
    if isinstance(formula, Formula):
        options = {name: compute(item, parts) for name, item in formula.options.items()}
        return compute(formula.function(*compute(formula.arguments, parts), **options), parts)
    if type(formula) in (list, tuple):
        return type(formula)(compute(item, parts) for item in formula)
    if isinstance(formula, Tensor):
        return formula.to("cpu", torch.float64 if formula.is_floating_point() else None, copy=True)
    return formula


def parts_in(formula: Any) -> Iterator[int]:
    if isinstance(formula, SumRef):
        yield formula.index
    elif isinstance(formula, Formula):
        yield from parts_in([*formula.arguments, *formula.options.values()])
    elif type(formula) in (list, tuple):
        for item in formula:
            yield from parts_in(item)


def divides_sum_by_number(formula: Any, parts: Sequence[tuple[Tensor, float | None]]) -> bool:
    if not isinstance(formula, Formula):
        return False
    first, *others = formula.arguments
    is_quotient = formula.function.__name__.strip("_") in QUOTIENTS
    if is_quotient and not any(True for _ in parts_in(others)):
        return any(parts[index][1] is None for index in parts_in(first))
    return any(divides_sum_by_number(item, parts) for item in formula.arguments)


def outline(formula: Any) -> Any:
    """What two batches' formulas must share for their parts to be added."""
    if isinstance(formula, Formula):
        return formula.function.__name__, outline([*formula.arguments, *formula.options.values()])
    if type(formula) in (list, tuple):
        return tuple(map(outline, formula))
    return tuple(formula.shape) if isinstance(formula, Tensor) else repr(formula)


def plain_number(value: Any) -> float | None:
    if isinstance(value, Tensor):
        return float(value) if value.numel() == 1 and not value.requires_grad else None
    return float(value) if hasattr(value, "__float__") else None


def combine(
    name: str, values: Sequence[Any], totals: Sequence[Total | None], options: dict[str, Any]
) -> Total:
    """The terms of the operation `name` on `values`, of which those with a `Total` are reduced."""
    known = [total for total in totals if total is not None]
    if any(total.terms is None for total in known):
        return NONLINEAR
    first = known[0]
    if name in _LINEAR and totals[0]:
        return first
    if name in ADDITIONS or name in ("stack", "cat"):
        return _added(values, totals)
    if name in _FLOORS and len(known) == 1 and _is_floor(values, totals, options):
        return dataclasses.replace(first, unguarded=values[totals.index(first)], is_clamped=True)
    if len(values) != 2 or options.get("rounding_mode"):
        return NONLINEAR
    if name in PRODUCTS and len(known) == 1:
        return _scaled(first, plain_number(values[totals.index(None)]), divides=False)
    if name in QUOTIENTS and totals[0] and totals[1]:
        return _divided(totals[0], totals[1].count(values[1]))
    if name in QUOTIENTS and totals[0]:
        return _scaled(first, plain_number(values[1]), divides=True)
    return NONLINEAR


def _is_floor(
    values: Sequence[Any], totals: Sequence[Total | None], options: dict[str, Any]
) -> bool:
    others = [value for value, total in zip(values, totals, strict=True) if total is None]
    least = plain_number(options.get("min", others[0] if len(others) == 1 else None))
    return least is not None and 0 < least <= 1 and options.get("max") is None


def _added(values: Sequence[Any], totals: Sequence[Total | None]) -> Total:
    known = [total for total in totals if total is not None]
    if any(total.is_clamped for total in known):
        return NONLINEAR
    pairs = zip(values, totals, strict=True)
    numbers = [plain_number(value) for value, total in pairs if total is None]
    has_constant = any(total.has_constant for total in known) or any(
        number is None or abs(number) > _GUARD for number in numbers
    )
    terms = tuple(term for total in known for term in total.terms or ())
    unguarded = values[totals.index(known[0])] if len(known) == 1 and any(numbers) else None
    return Total(terms, None, has_constant, unguarded)


def _scaled(total: Total, number: float | None, *, divides: bool) -> Total:
    if number is None:  # A learnt factor, or one for each class.
        return dataclasses.replace(total, unguarded=None)
    if number == 0 and not divides:
        return Total((), None)
    terms = tuple(
        dataclasses.replace(term, divided_by=(*term.divided_by, abs(number)))
        if divides
        else dataclasses.replace(term, multiplied_by=(*term.multiplied_by, abs(number)))
        for term in total.terms or ()
    )
    return dataclasses.replace(total, terms=terms, unguarded=None)


def _divided(total: Total, count: tuple[float, float | None] | None) -> Total:
    """A sum over a sum is a mean, and so is a mean over a mean with the same divisor."""
    terms = total.terms or ()
    if count is None or total.has_constant or total.is_clamped:
        return NONLINEAR
    if any(term.divisor != count[1] for term in terms):
        return NONLINEAR
    return Total(tuple(dataclasses.replace(term, divisor=count[0]) for term in terms), None)
