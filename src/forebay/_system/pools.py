"""What this process's pools have to tell its reports."""

import weakref
from typing import Any

waited_seconds = 0.0
"""For their transfers, on the threads that needed them."""
training: weakref.WeakSet[Any] = weakref.WeakSet()
"""The `Stats` of those that hold weights. Each has `_steps` and `_summary()`."""


def add_wait(seconds: float) -> None:
    global waited_seconds
    waited_seconds += seconds
