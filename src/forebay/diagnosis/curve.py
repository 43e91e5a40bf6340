"""A value for each step, such as the loss, kept in a fixed amount of memory."""

from typing import Any

_MOST_POINTS = 256


class Curve:
    """Has a point for every step at first, and for the mean of several steps in a long run.

    Values may be tensors on a GPU. They are only added until `points` reads them, so that recording
    a step never waits for the device.
    """

    def __init__(self) -> None:
        self._width = 1
        self._sums: dict[int, tuple[int, Any, float]] = {}

    def add(self, step: int, total: Any, divisor: float = 1) -> None:
        """Add to a step, counted from 1. A point is its sum of totals over its sum of divisors."""
        key = (step - 1) // self._width
        _, earlier_total, earlier_divisor = self._sums.get(key, (0, 0, 0))
        self._sums[key] = step, earlier_total + total, earlier_divisor + divisor
        if len(self._sums) > _MOST_POINTS:
            narrower, self._sums, self._width = self._sums, {}, 2 * self._width
            for sums in narrower.values():
                self.add(*sums)

    def points(self) -> list[list[float]]:
        """Return the last step and the mean value of each point."""
        sums = self._sums.values()
        return [[step, float(total) / divisor] for step, total, divisor in sums if divisor]


def continued(logged: list[list[float]], recent: list[list[float]]) -> list[list[float]]:
    """Start a curve with what was logged before the run resumed."""
    return [point for point in logged if not recent or point[0] < recent[0][0]] + recent
