"""Choose which tensor leaves the top tier. The possible victims are kept sorted.

`planned` is Belady's rule: the one that is needed last. Time is counted in uses. A tensor's next
use is what the caller announced, or else what `forecast` expects. If neither is known, the longest
unused goes first. Activations, which are needed in reverse, have times below zero.
"""

import bisect
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator

from forebay.memory.entry import Entry
from forebay.memory.forecast import Forecast

POLICIES = ("planned", "lru", "mru", "lfu", "min_evict", "align_memory")

UNKNOWN, NEVER = 1 << 50, 1 << 51

_SOON = -(1 << 49)
_LOOK_AHEAD, _MOST_PREDICTED = 16, 64


class Policy:
    """Ranks the resident, unlocked entries for eviction, by one of `POLICIES`."""

    def __init__(self, name: str) -> None:
        self.is_planned, self._name = name == "planned", name
        self._sorted: list[tuple[float, int, Entry]] = []
        self._oldest_first: OrderedDict[int, Entry] = OrderedDict()
        self._now = self._releases = 0
        self._forecast = Forecast()
        self.named: dict[Hashable, Entry] = {}
        self.predicted: dict[Entry, float] = {}
        """The entries expected next, in order, with their times. They are evicted last."""
        self._plan: list[Entry] = []
        self._plan_start = self._cursor = 0

    def _key(self, entry: Entry) -> float:
        """Return the sort key. The entry with the highest key is evicted first."""
        assert entry.buffer is not None
        if self.is_planned:
            # Of those that are not needed again, a clean one is evicted at no cost.
            return entry.next_use + NEVER * (entry.next_use >= NEVER and entry.is_clean)
        keys = {
            "lru": -self._releases,
            "mru": self._releases,
            "lfu": -(entry.uses * UNKNOWN + self._releases),
            "min_evict": entry.nbytes,
            "align_memory": entry.buffer.data_ptr(),
        }
        return keys[self._name]

    def offer(self, entry: Entry) -> None:
        """Make a resident, unlocked entry a possible victim."""
        self.withdraw(entry)
        self._releases += 1
        entry.key = key = self._key(entry)
        bisect.insort(self._sorted, (key, entry.number, entry))
        self._oldest_first[entry.number] = entry

    def withdraw(self, entry: Entry) -> None:
        if entry.key is not None:
            del self._sorted[bisect.bisect_left(self._sorted, (entry.key, entry.number))]
            del self._oldest_first[entry.number]
            entry.key = None

    def victims(self, nbytes: int) -> Iterator[Entry]:
        """Yield the victims in order, for a request that lacks `nbytes`."""
        if self._name == "min_evict":
            at = bisect.bisect_left(self._sorted, (nbytes,))
            yield from (entry for *_, entry in self._sorted[at : at + 1])
        elif self.is_planned and self._oldest_first:
            oldest = next(iter(self._oldest_first.values()))
            # It was expected long ago, so the caller has moved on.
            if (
                oldest.next_use > 0
                and self._now > 2 * oldest.next_use - oldest.used_at + _LOOK_AHEAD
            ):
                yield oldest
        yield from (entry for *_, entry in reversed(self._sorted))

    def expect(self, entry: Entry, next_use: float) -> None:
        entry.next_use = next_use
        if self.is_planned and entry.key is not None:
            self.offer(entry)

    def arrived(self, entry: Entry) -> None:
        entry.used_at, entry.next_use = self._now, UNKNOWN - self._releases

    def used(self, entry: Entry) -> None:
        self._now += 1
        gap = self._forecast.see(entry.name)
        entry.uses, entry.used_at = entry.uses + 1, self._now
        self.predicted.pop(entry, None)
        if entry.announced:
            self._cursor = entry.announced.popleft() + 1
            entry.next_use = self._announced_use(entry)
        elif gap:
            entry.next_use = self._now + gap
        else:
            entry.next_use = UNKNOWN - self._releases

    def predict(self, nbytes: int) -> None:
        """Fill `predicted` with about `nbytes` of the entries that are expected next."""
        before, self.predicted = self.predicted, {}
        for time, name in enumerate(self._forecast.coming(_MOST_PREDICTED), start=self._now + 1):
            if (entry := self.named.get(name)) and entry not in self.predicted:
                if (nbytes := nbytes - entry.nbytes) < 0 and self.predicted:
                    break
                self.predicted[entry] = time
                if before.pop(entry, None) != time:
                    self.expect(entry, _SOON + time)
        for entry, expected in before.items():
            entry.is_prefetched = False
            self.expect(entry, expected + _MOST_PREDICTED)

    def _announced_use(self, entry: Entry) -> float:
        return self._plan_start + entry.announced[0] if entry.announced else NEVER + self._now

    def announce(self, order: list[Entry]) -> None:
        for entry in self._plan:
            entry.announced = None
        self._plan, self._plan_start, self._cursor = order, self._now + 1, 0
        for at, entry in enumerate(order):
            entry.announced = entry.announced or deque()
            entry.announced.append(at)
        for entry in {*order, *self._oldest_first.values()}:
            self.expect(entry, self._announced_use(entry) if order else UNKNOWN - entry.used_at)

    def coming(self, current: Entry) -> Iterator[tuple[Entry, float]]:
        """Yield the next announced entries, each with a time.

        A victim that is needed only after that time would be chosen anyway when the room is needed.
        """
        start = self._cursor
        latest = current.next_use if current.holders else 0
        for at, entry in enumerate(self._plan[start : start + _LOOK_AHEAD], start=start):
            yield entry, min(max(latest, self._plan_start + at), NEVER - 1)
            later = next((use for use in entry.announced or () if use > at), None)
            latest = max(latest, NEVER if later is None else self._plan_start + later)
