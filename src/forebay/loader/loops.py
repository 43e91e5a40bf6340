"""Count a loader's epochs, and keep the position that its saved state reports.

Several loops may run over one loader, as when a training loop peeks at a batch to log it. Each has
an epoch of its own. A peek must change neither the saved state nor the epochs that follow, since
it often happens on one rank only.
"""

from dataclasses import dataclass


@dataclass(eq=False)
class Loop:
    """One `for` loop over a loader."""

    epoch: int
    position: int
    outer: "Loop | None"
    """The loop that was under way when this one began."""
    steps_taken: int = 0
    is_complete: bool = False
    """Whether it has handed over its last batch."""
    has_ended: bool = False
    next_epoch: int | None = None
    """The epoch that should follow, set once this loop continues after another began."""

    @property
    def is_peek(self) -> bool:
        return self.steps_taken <= 1 and not self.is_complete


class Loops:
    """The loops over one loader, and the epoch that the next will run."""

    def __init__(self) -> None:
        self.upcoming = (0, 0)
        """The epoch and position at which the next loop starts."""
        self._latest: Loop | None = None
        self._counted: list[Loop] = []
        """The loops under way that began after the last `go_to`."""
        self._position = (0, 0)

    def go_to(self, upcoming: tuple[int, int], received: tuple[int, int] | None = None) -> None:
        self.upcoming, self._position = upcoming, received or upcoming
        self._latest, self._counted = None, []

    @property
    def received(self) -> tuple[int, int]:
        """The epoch and position from which a saved state resumes."""
        outer = self._resumed_outer()
        return (outer.epoch, outer.position) if outer else self._position

    def _resumed_outer(self) -> Loop | None:
        """The loop that the latest one interrupted, if the program is likely to go on with it.

        An iterator that was kept after its first batch, or after its last, may never be used again.
        """
        latest = self._latest
        if not (latest and (outer := latest.outer)) or outer.has_ended:
            return None
        if outer.is_peek or outer.is_complete:
            return outer if latest.is_peek and latest.has_ended else None
        return outer if latest.is_peek or latest.has_ended else None

    def begin(self) -> Loop:
        latest = self._latest
        # A loop that stood still through two whole epochs has been abandoned.
        is_next_epoch = latest and latest.is_complete and latest.has_ended
        outer = None if is_next_epoch else self._resumed_outer() or latest
        if outer and outer.has_ended:
            outer = None
        loop = self._latest = Loop(*self.upcoming, outer)
        self._position, self.upcoming = self.upcoming, (loop.epoch + 1, 0)
        self._counted.append(loop)
        return loop

    def advance(self, loop: Loop, position: int, *, is_last: bool) -> None:
        self._make_latest(loop)
        loop.position, loop.is_complete = position, is_last
        loop.steps_taken += 1
        self._position = loop.epoch, position
        if is_last:  # An epoch that was run in full is never run again.
            for counted in self._counted:
                counted.next_epoch = max(counted.next_epoch or 0, loop.epoch + 1)

    def _make_latest(self, loop: Loop) -> None:
        if self._latest is not loop and loop.next_epoch is None:
            loop.next_epoch = loop.epoch + 1
        self._latest = loop

    def end(self, loop: Loop, *, is_exhausted: bool) -> None:
        was_peeked_into = self._latest and self._latest.is_peek
        if is_exhausted or (was_peeked_into and self._resumed_outer() is loop):
            self._make_latest(loop)
            self._position = loop.epoch, loop.position
        loop.has_ended = True
        if loop in self._counted:
            self._counted.remove(loop)
            if self._latest is loop and loop.next_epoch is not None:
                later = (counted.epoch + 1 for counted in self._counted if counted.steps_taken > 1)
                self.upcoming = max([loop.next_epoch, *later]), 0
        if is_exhausted:
            self._position = self.upcoming
