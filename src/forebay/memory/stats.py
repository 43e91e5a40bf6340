"""What a pool has done, and what it holds."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from forebay._system.sizes import format_size

TIERS = ("device", "host", "disk")
EVENTS = (
    "allocate",
    "reuse",
    "convert",
    "evict",
    "device_to_host",
    "host_to_device",
    "device_to_disk",
    "disk_to_device",
    "wait",
)


class Stats:
    """`print` it for a table, or call `to_dict`."""

    def __init__(self) -> None:
        self._events = {name: {"count": 0, "bytes": 0, "seconds": 0.0} for name in EVENTS}
        self._tiers = {name: {"bytes": 0, "peak_bytes": 0} for name in TIERS}
        self._lock = threading.RLock()

    def _add(self, event: str, nbytes: int, seconds: float = 0.0) -> None:
        with self._lock:
            row = self._events[event]
            row["count"] += 1
            row["bytes"] += nbytes
            row["seconds"] += seconds

    @contextlib.contextmanager
    def _timing(self, event: str, nbytes: int) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._add(event, nbytes, time.perf_counter() - started)

    def _hold(self, tier: str, nbytes: int) -> None:
        row = self._tiers[tier]
        row["bytes"], row["peak_bytes"] = nbytes, max(row["peak_bytes"], nbytes)

    def to_dict(self) -> dict[str, Any]:
        """For each event its count, bytes and seconds; for each tier its bytes and peak_bytes."""
        with self._lock:
            return {name: dict(row) for name, row in (self._events | self._tiers).items()}

    def __repr__(self) -> str:
        lines = [f"{'':<16}{'count':>9}{'bytes':>10}{'seconds':>10}"]
        lines += (
            f"{name.replace('_', ' '):<16}{row['count']:>9,}{format_size(row['bytes']):>10}"
            f"{row['seconds']:>10.3f}"
            for name, row in self._events.items()
        )
        lines.append(f"\n{'':<16}{'holds':>9}{'peak':>10}")
        lines += (
            f"{name:<16}{format_size(row['bytes']):>9}{format_size(row['peak_bytes']):>10}"
            for name, row in self._tiers.items()
        )
        return "\n".join(lines)
