"""The error of a pool that has run out, with a table of what holds its memory."""

from collections.abc import Iterable

from forebay._system.sizes import format_size
from forebay.errors import BudgetError
from forebay.memory.budget import Reservation, unreserved
from forebay.memory.entry import Entry


def out_of_memory(
    nbytes: int, remedy: str, entries: Iterable[Entry], own: Reservation, cached: int
) -> BudgetError:
    rows = {name: [0, 0] for name in ("locked", "clean", "dirty")}
    for entry in entries:
        if entry.buffer is not None:
            row = rows["locked" if entry.holders else "clean" if entry.is_clean else "dirty"]
            row[:] = row[0] + 1, row[1] + entry.nbytes
    others = own.budget.nbytes - unreserved(own.budget) - own.nbytes
    lines = [f"  {name:<14}{format_size(size):>9}  in {n:,}" for name, (n, size) in rows.items()]
    lines += [
        f"  {name:<14}{format_size(size):>9}"
        for name, size in (("cached", cached), ("other users", others))
    ]
    return BudgetError(
        f"The pool has no room for {format_size(nbytes)} in its budget of "
        f"{format_size(own.budget.nbytes)}. That holds:\n" + "\n".join([*lines, remedy])
    )
