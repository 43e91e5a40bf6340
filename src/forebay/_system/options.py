import math
import numbers
import operator
from collections.abc import Collection
from typing import Any, TypeVar

from forebay.errors import UsageError

Choice = TypeVar("Choice")


def check_int(name: str, value: Any, least: int, most: int | None = None) -> int:
    """Return `value` as an int from `least` to `most`, or raise."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = operator.index(value)
        if number >= least and (most is None or number <= most):
            return number
    wanted = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise UsageError(f"{name} must be a whole number {wanted}, not {value!r}.")


def real(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    """Return `value` as a finite float from `least` to `most`, or raise."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if least <= number <= most and math.isfinite(number):
            return number
    bounds = f" from {least:g} to {most:g}" if most < math.inf else f" of at least {least:g}"
    wanted = bounds if least > -math.inf else ""
    raise UsageError(f"{name} must be a number{wanted}, not {value!r}.")


def choice(name: str, value: Choice, choices: Collection[Any]) -> Choice:
    """Return `value` if it is one of `choices`, or raise."""
    if isinstance(value, str | int | None) and value in choices:
        return value
    raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
