import math

import psutil

from forebay._system.arrays import heap_bytes_in_use, return_freed_memory
from forebay._system.sizes import MIB

# Freed blocks that the heap may keep. Taking pages back and touching them again is slow.
_LEAST_SLACK, _MOST_SLACK = MIB // 2, 48 * MIB
_SLACK_SHARE = 64


class HeapTrimmer:
    """Keeps glibc's heap from growing beside a pool for the CPU.

    The heap holds on to the blocks of evicted tensors and gradients, and seldom uses them again.
    """

    def __init__(self) -> None:
        self._process, self._unchecked, self._largest = psutil.Process(), 0, 0
        self._allowed: float = math.inf
        """What the process has needed besides the pool. Only growth beyond that is trimmed."""
        self._trimmed = 0.0
        """How far our own trimming has taken the process below that, for the time being."""
        self._least_in_use, self._callers_bytes = heap_bytes_in_use(), 0
        """The most that the caller has added to the heap, such as activations that stay there."""

    def is_due(self, moved: int) -> bool:
        """Count these bytes, and say whether enough have moved since the last look."""
        self._unchecked, self._largest = self._unchecked + moved, max(self._largest, moved)
        return self._unchecked >= MIB

    def trim_if_grown(
        self,
        *,
        held: int,
        reserved: int,
        unreserved: int,
        has_evicted: bool,
        holds_only_weights: bool,
    ) -> None:
        """Trim the heap if it has outgrown what the pool leaves of its budget."""
        self._unchecked, room = 0, reserved + unreserved - held
        # Until tensors come back in the pool's own pages, the heap's free blocks are used again.
        if room > held and self._allowed < math.inf and not has_evicted:
            return
        others = self._process.memory_info().rss - held
        # Two large tensors' worth lets an operator take the blocks that the last one freed.
        slack = max(reserved // _SLACK_SHARE, min(2 * self._largest, reserved // 2), _LEAST_SLACK)
        slack = min(slack, _MOST_SLACK)
        if holds_only_weights:  # Activations leave gaps in the heap without a pool too.
            slack += self._callers_bytes // 2
        if others > self._allowed + room + slack:
            return_freed_memory()
            self._least_in_use = min(self._least_in_use, in_use := heap_bytes_in_use())
            self._callers_bytes = max(self._callers_bytes, in_use - held - self._least_in_use)
            others = self._process.memory_info().rss - held
            self._allowed = max(self._allowed, others)
            self._trimmed = self._allowed - others
        # To trim again while the heap grows back would not lower the peak, and costs page faults.
        self._allowed = min(self._allowed, others + self._trimmed)
        self._trimmed = max(min(self._trimmed, self._allowed - others), 0)
