"""What the transform classes share in checking their arguments."""

from collections.abc import Sequence
from typing import Any

from forebay._system.options import real
from forebay.errors import UsageError


def settle(transform: object, **values: Any) -> None:
    """Replace fields of a frozen transform with their checked, canonical forms."""
    for name, value in values.items():
        object.__setattr__(transform, name, value)


def bounds(name: str, pair: Any, least: float, most: float) -> tuple[float, float]:
    """A (low, high) pair, in order and within limits."""
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise UsageError(f"{name} must be a pair (low, high), not {pair!r}.")
    low = real(name, pair[0], least, most)
    return low, real(f"The upper end of {name}", pair[1], low, most)
