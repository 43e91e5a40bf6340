import math
from collections.abc import Callable, Iterable

from forebay._system.reading import PAGE
from forebay._system.sizes import KIB, MIB, format_size
from forebay.errors import BudgetError
from forebay.memory.budget import Budget, Reservation, unreserved
from forebay.memory.entry import Entry
from forebay.memory.heap import HeapTrimmer
from forebay.memory.tiers import Tiers

# A block of float32 is a sixteenth of the budget, so Adam's operands fit beside those of the next.
_BUDGET_BYTES_AN_ELEMENT = 64
_ALIGNED_ELEMENTS = KIB
_LEAST_BUDGET = _BUDGET_BYTES_AN_ELEMENT * _ALIGNED_ELEMENTS
# With less than the rest, the pool could not fetch one block while it used another.
_MOST_FOR_OPERATOR = 2 / 3
# An allocator leaves gaps between tensors that come and go.
_WITH_GAPS = 1.4
# The code and buffers that torch's kernels bring into RAM when they first run.
_LIBRARY_BYTES, _LIBRARY_SHARE = 32 * MIB, 6


def block_elements(budget: int) -> int:
    """Return the number of elements in each block of a large pooled tensor."""
    return max(budget // _LEAST_BUDGET, 1) * _ALIGNED_ELEMENTS


def least_budget(nbytes: int, itemsize: int) -> int:
    """Return the budget that holds tensors whole, with a block on its way into one of them."""
    return max(math.ceil(nbytes / (1 - itemsize / _BUDGET_BYTES_AN_ELEMENT)), _LEAST_BUDGET)


class Quota:
    """The bytes on a pool's top tier, and their reservation. The core's lock guards it."""

    def __init__(self, budget: Budget, tiers: Tiers, give_way: Callable[[int], None]) -> None:
        self.reservation = Reservation(budget, "this pool", "lock less at once", give_way)
        self.has_spilled = False
        """Whether anything has ever been below the top tier."""
        self._budget, self._tiers, self._heap = budget, tiers, HeapTrimmer()
        self.left_free = 0
        """The bytes that stay free for the running operator, unless locked tensors need them."""
        self._used, self._roomy_bytes = 0, budget.nbytes * 3 // 4

    @property
    def spare(self) -> int:
        """The bytes that are reserved and not used."""
        return self.reservation.nbytes - self._used

    @property
    def has_room_to_spare(self) -> bool:
        return self._used + self.left_free < self._roomy_bytes

    def leave_free(self, nbytes: int) -> None:
        self._tiers.stats._note_operator(nbytes)
        budget, wanted = self._budget.nbytes, nbytes * _WITH_GAPS
        if nbytes and not self._tiers.streams:
            wanted += min(_LIBRARY_BYTES, budget // _LIBRARY_SHARE)
        self.left_free = int(min(wanted, budget * _MOST_FOR_OPERATOR))

    def can_hold(self, nbytes: int) -> bool:
        """Whether `nbytes` would fit once everything else was evicted."""
        return nbytes <= self.reservation.nbytes + unreserved(self._budget)

    def lacking(self, nbytes: int, *, for_operator: bool = True) -> int:
        """Reserve for `nbytes` more and return 0, or else return how many must be evicted first."""
        lacking = nbytes - self.spare + (self.left_free if for_operator else 0)
        if lacking <= 0 or self.reservation.try_grow(lacking):
            return 0
        return max(lacking - unreserved(self._budget), 1)

    def charge(self, nbytes: int) -> None:
        self._used += nbytes
        self._tiers.stats._hold("device", self._used)
        self._limit_free_blocks()

    def shrink(self, nbytes: int) -> None:
        """Give up to `nbytes` of what is spare back to the budget."""
        self.reservation.try_grow(-min(self.spare, nbytes))
        self._limit_free_blocks()

    def _limit_free_blocks(self) -> None:
        top = self._tiers.top
        top.limit = top.lent + max(self.spare - self.left_free, 0) + 2 * PAGE
        if top.cached:
            top.trim()

    def trim_heap(self, moved: int) -> None:
        if not self._tiers.streams and self._heap.is_due(moved):
            stats = self._tiers.stats
            stats._process.sample()
            self._heap.trim_if_grown(
                held=self._used + self._tiers.top.cached,
                reserved=max(self.reservation.nbytes - self.left_free, 0),
                unreserved=unreserved(self._budget),
                has_evicted=self.has_spilled,
                holds_only_weights=stats._has_held("weights")
                and not stats._has_held("activations"),
            )

    def out_of_memory(self, nbytes: int, remedy: str, entries: Iterable[Entry]) -> BudgetError:
        """The error of a pool that has run out, with a table of what holds its memory."""
        claim, cached = self.reservation, self._tiers.top.cached
        rows = {name: [0, 0] for name in ("locked", "clean", "dirty")}
        for entry in entries:
            if entry.buffer is not None:
                row = rows["locked" if entry.holders else "clean" if entry.is_clean else "dirty"]
                row[:] = row[0] + 1, row[1] + entry.nbytes
        others = claim.budget.nbytes - unreserved(claim.budget) - claim.nbytes
        lines = [
            f"  {name:<14}{format_size(size):>9}  in {n:,}" for name, (n, size) in rows.items()
        ]
        lines += [
            f"  {name:<14}{format_size(size):>9}"
            for name, size in (("cached", cached), ("other users", others))
        ]
        return BudgetError(
            f"The pool has no room for {format_size(nbytes)} in its budget of "
            f"{format_size(claim.budget.nbytes)}. That holds:\n" + "\n".join([*lines, remedy])
        )
