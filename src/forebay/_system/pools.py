"""Statistics that this process's offload pools share with its reports."""

import weakref
from typing import Any

waited_seconds = 0.0
"""How long threads have waited for the pools' transfers."""
training: weakref.WeakSet[Any] = weakref.WeakSet()
"""The `Stats` of the pools that hold weights. Each has `_steps` and `_summary()`."""


def add_wait(seconds: float) -> None:
    global waited_seconds
    waited_seconds += seconds
