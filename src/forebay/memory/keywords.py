"""Recover an argument that torch drops when it hands a call to `__torch_function__`."""

import inspect
from typing import Any

from torch.nn import functional


def all_keywords(function: Any, given: dict[str, Any] | None) -> dict[str, Any]:
    """The keywords of a call. `l1_loss` leaves out its `weight`, so that is read from its frame."""
    given = given or {}
    if function is not functional.l1_loss or "weight" in given:
        return given
    frame = inspect.currentframe()
    while frame and frame.f_code is not functional.l1_loss.__code__:
        frame = frame.f_back
    weight = frame.f_locals.get("weight") if frame else None
    return given if weight is None else given | {"weight": weight}
