"""A limit on memory that several parts share.

A part makes a `Reservation` for what it cannot do without. Whatever is not reserved goes to the
`Cache`s, and is taken back from them as soon as someone reserves it.
"""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from forebay._system import limits
from forebay._system.ranks import local_ranks
from forebay._system.sizes import Size, format_size, parse_size
from forebay._system.terminal import warn
from forebay.errors import BudgetError, UsageError

# The rest is for the model, the libraries and whatever else runs on the machine.
_DEFAULT_SHARE = 0.75


class Budget:
    """A memory limit that loaders, pools and SVMs share when you pass it as `memory=`.

        budget = fb.Budget("16GB")
        train = fb.Loader("train.fb", batch_size=256, shuffle=True, memory=budget)
        val = fb.Loader("val.fb", batch_size=256, memory=budget)

    Args:
        size: A number of bytes, or text such as "512MB" or "8GiB". `None` means three quarters of
            the memory currently available to this control group, divided among the local ranks.
            That includes the ranks of a process group that is created later.
        device: The device whose memory is limited: "cpu", or a GPU such as "cuda:0".
    """

    def __init__(self, size: Size | None = None, *, device: str = "cpu") -> None:
        self._device, self._is_divided = "cpu", size is None and str(device) == "cpu"
        if str(device) == "cpu":
            free = int(_DEFAULT_SHARE * limits.available_memory())
            limit = limits.memory_limit()
        else:
            self._device, free, limit = _gpu_memory(device)
        size = free if size is None else size
        self._nbytes = self._undivided = parse_size("memory", size)
        if self._nbytes > limit:
            warn(
                f"The budget of {format_size(self._nbytes)} is more than the {format_size(limit)} "
                "that this process may use, so it cannot keep the process from being killed."
            )
        # Finalizers release from any thread at any moment, even one that holds this lock.
        self._lock = threading.RLock()
        self._reserved = 0
        self._caches: list[Cache] = []
        self._yielding: weakref.WeakKeyDictionary[Reservation, Any] = weakref.WeakKeyDictionary()

    @property
    def nbytes(self) -> int:
        """The limit, in bytes."""
        if self._is_divided and (share := self._undivided // local_ranks()) != self._nbytes:
            with self._lock:
                self._nbytes = share
                self._divide()
        return self._nbytes

    @property
    def device(self) -> str:
        """The device whose memory is limited."""
        return self._device

    def __repr__(self) -> str:
        return f"Budget({format_size(self.nbytes)!r}, device={self._device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets a budget of its own, of the same size."""
        return as_budget, (self._undivided, self._device), {"_is_divided": self._is_divided}

    def __deepcopy__(self, memo: Any) -> "Budget":
        """scikit-learn's `clone` copies arguments, and its clones must still share."""
        return self

    def _change(self, nbytes: int) -> bool:
        with self._lock:
            if nbytes > unreserved(self):
                return False
            self._reserved += nbytes
            self._divide()
            return True

    def _divide(self) -> None:
        """Give equal shares to the caches, and what a small one cannot use to the others."""
        with self._lock:
            caches = list(self._caches)
            wanted = {cache.content: cache.wanted for cache in caches}
            left = max(self._nbytes - self._reserved, 0)
            shares = {}
            for index, content in enumerate(sorted(wanted, key=wanted.__getitem__)):
                shares[content] = min(wanted[content], left // (len(wanted) - index))
                left -= shares[content]
            for cache in caches:
                cache.resize(shares[cache.content])


def _gpu_memory(device: Any) -> tuple[str, int, int]:
    """Return the device's full name, its default budget, and its total memory."""
    import torch

    from forebay.memory.streams import find_device

    if (gpu := find_device(device)).type != "cuda":
        raise UsageError(f'A budget is for "cpu" or "cuda", not {device!r}.')
    free, total = torch.cuda.mem_get_info(gpu)
    free += torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)  # torch's cache
    return str(gpu), int(_DEFAULT_SHARE * free), total


def unreserved(budget: Budget) -> int:
    """The bytes that could still be reserved."""
    return max(_balance(budget), 0)


def _balance(budget: Budget) -> int:
    """Return the unreserved bytes, which are negative if new ranks have shrunk the budget."""
    return budget.nbytes - budget._reserved


@functools.cache
def _default_budget(device: str) -> Budget:
    return Budget(device=device)


def as_budget(memory: Budget | Size | None, device: str = "cpu") -> Budget:
    """Return the `Budget` that a `memory=` argument stands for."""
    if memory is None:
        return _default_budget(device)
    if not isinstance(memory, Budget):
        return Budget(memory, device=device)
    if memory.device != device:
        raise UsageError(f"This needs a budget for {device}, and got one for {memory.device}.")
    return memory


class Reservation:
    """Bytes of a budget that one part holds until it releases them.

    `give_way` is a method that hands back what it can of so many bytes, for a part that can evict.
    """

    def __init__(
        self, budget: Budget, owner: str, remedy: str, give_way: Callable[[int], None] | None = None
    ) -> None:
        if give_way:
            budget._yielding[self] = weakref.WeakMethod(give_way)
        self.budget = budget
        self.nbytes = 0
        self.size_in: Callable[[int], int] = lambda budget: 0
        """The bytes that the part would take of a given budget, if it grows with the budget."""
        self._owner, self._remedy = owner, remedy
        self._released = False

    def try_grow(self, nbytes: int) -> bool:
        with self.budget._lock:
            if self._released:  # Only a thread that is about to stop asks after the release.
                return True
            granted = self.budget._change(nbytes)
            self.nbytes += nbytes * granted
            return granted

    def ask_others(self, nbytes: int) -> None:
        """Ask the parts that can evict to leave `nbytes` more unreserved."""
        wanted = unreserved(self.budget) + nbytes
        for other, method in list(self.budget._yielding.items()):
            if other is not self and (give_way := method()) and _balance(self.budget) < wanted:
                give_way(wanted - _balance(self.budget))

    def make_room(self, nbytes: int) -> None:
        """Have other parts give way until `nbytes` are unreserved, as far as they can."""
        self.ask_others(nbytes - unreserved(self.budget))
        if nbytes > unreserved(self.budget):
            gc.collect()  # A part that is no longer reachable may still hold its share.

    def grow(self, needs: dict[str, int]) -> None:
        """Reserve bytes for each named need, or raise with the least budget that would do."""
        self.make_room(total := sum(needs.values()))
        if not self.try_grow(total):
            raise self.refusal(needs | {"what it holds already": self.nbytes})

    def refusal(self, needs: dict[str, int]) -> BudgetError:
        """Return the error for a budget that is too small for `needs`, the part's total."""
        needs = needs | {"other users of the budget": self.budget._reserved - self.nbytes}
        others = [other for other in self.budget._yielding if other is not self]
        base, total, raised = sum(needs.values()), -1, 0
        while raised > total:  # The others take a share of any budget that the error names.
            total = raised
            raised = base + sum(max(other.size_in(total) - other.nbytes, 0) for other in others)
        needs["other users of the budget"] += total - base
        items = ", ".join(f"{format_size(size)} for {need}" for need, size in needs.items() if size)
        least = format_size(total, upwards=True)
        return BudgetError(
            f"A memory budget of {format_size(self.budget.nbytes)} is too small for {self._owner}. "
            f"It needs at least {least}: {items}.\n"
            f"Raise the budget to {least} or more, or {self._remedy}."
        )

    def release(self) -> None:
        with self.budget._lock:
            self.try_grow(-self.nbytes)
            self._released, self.size_in = True, lambda budget: 0


class Cache:
    """A claim on what a budget has left. `resize` is told of every change in its share.

    Caches with the same `content` hold the same bytes, which are counted once.
    """

    def __init__(
        self, budget: Budget, content: Hashable, wanted: int, resize: Callable[[int], None]
    ) -> None:
        self.content, self.wanted, self.resize = content, wanted, resize
        self._budget = budget
        with budget._lock:
            budget._caches.append(self)
            budget._divide()

    def release(self) -> None:
        with self._budget._lock:
            if self in self._budget._caches:
                self._budget._caches.remove(self)
                self._budget._divide()
