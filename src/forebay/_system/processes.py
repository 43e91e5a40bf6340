"""What the kernel has counted for this process and its descendants. Linux has all of it.

A process's counters take in those of the children that it has reaped, so sums over the living tree
keep growing while workers come and go.
"""

import mmap
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from forebay._system import cgroups
from forebay._system.cgroups import groups, read_counters, read_text

_TICKS = 100  # USER_HZ, on every architecture that Linux still supports.


def _threads(process: Path) -> list[Path]:
    try:
        return list((process / "task").iterdir())
    except OSError:
        return []


def tree(process: Path | None = None) -> Iterator[Path]:
    """The /proc folder of this process, and those of all its descendants."""
    yield (process := process or cgroups.ROOT / "proc/self")
    for thread in _threads(process):
        for child in read_text(thread / "children").split():
            yield from tree(cgroups.ROOT / "proc" / child)


def _stat(folder: Path) -> list[str]:
    """Return the fields of `stat` from the third on. The name before them may hold anything."""
    return read_text(folder / "stat").rpartition(")")[2].split()


def thread_states(ignored: set[int], waiter: int) -> Counter[str]:
    """How many threads are running (R), blocked on a disk (D) and so on.

    The `waiter` is not counted as running, since looking at it takes the GIL from it.
    """
    states: Counter[str] = Counter()
    for thread in (thread for process in list(tree()) for thread in _threads(process)):
        number, fields = int(thread.name), _stat(thread)
        if fields and number not in ignored and (number, fields[0]) != (waiter, "R"):
            states[fields[0]] += 1
    return states


def counters() -> dict[str, float]:
    """Totals so far, and the present `resident_bytes`, `swapped_bytes` and `processes`.

    What this system does not count is left out.
    """
    totals: dict[str, float] = Counter()  # type: ignore[assignment]
    for process in tree():
        if fields := _stat(process):
            totals["processes"] += 1
            totals["major_faults"] += sum(map(int, fields[9:11]))
            totals["cpu_seconds"] += sum(map(int, fields[11:15])) / _TICKS
        raw = read_counters(process / "io") | read_counters(process / "status")
        for name, key, unit in (
            ("disk_bytes", "read_bytes", 1),
            ("requested_bytes", "rchar", 1),
            ("resident_bytes", "VmRSS", 1024),
            ("swapped_bytes", "VmSwap", 1024),
        ):
            if key in raw:
                totals[name] += raw[key] * unit
    if "cpu_seconds" not in totals:
        totals["cpu_seconds"] = sum(os.times()[:4])
    if idle := _idle_seconds():
        totals["idle_cpu_seconds"] = idle
    return {**totals, **_group_counters()}


def queued_seconds() -> float | None:
    """How long the calling thread has been ready to run without a CPU, if this system says."""
    fields = read_text(cgroups.ROOT / "proc/thread-self/schedstat").split()
    return int(fields[1]) / 1e9 if len(fields) > 1 else None


def _idle_seconds() -> float:
    """How long the CPUs that this process may run on have had no work from any process."""
    if not (lines := read_text(cgroups.ROOT / "proc/stat").splitlines()):
        return 0.0
    allowed = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    rows = (line.split() for line in lines if line.partition(" ")[0] in allowed)
    return sum(int(ticks) for row in rows for ticks in row[4:6]) / _TICKS


def _group_counters() -> dict[str, float]:
    totals: dict[str, float] = {}
    # The control group's own figure where it has one, and else the machine's.
    pages = read_counters(cgroups.ROOT / "proc/vmstat")
    for group in groups("memory")[:1]:
        pages |= group.counters("memory.stat")
    for name, keys in (
        ("refault_bytes", ("workingset_refault_file", "workingset_refault")),
        ("swap_in_bytes", ("pswpin",)),
    ):
        if counts := [pages[key] for key in keys if key in pages]:
            totals[name] = counts[0] * mmap.PAGESIZE
    for group in groups("cpu"):
        stat = group.counters("cpu.stat")
        key, unit = ("throttled_usec", 1e-6) if group.version == 2 else ("throttled_time", 1e-9)
        if key in stat:
            totals["throttled_seconds"] = max(totals.get("throttled_seconds", 0), stat[key] * unit)
    return totals
