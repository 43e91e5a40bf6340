import contextlib
import textwrap
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from forebay._system import pools
from forebay._system.sizes import format_size
from forebay.memory.process import ProcessGrowth

TIERS = ("device", "host", "disk")
KINDS = ("weights", "gradients", "state", "activations", "other")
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
_NOTABLE_SHARE, _TEXT_WIDTH = 8, 80
_KIND_COLUMNS = ("bytes", "peak_bytes", "read_bytes", "written_bytes", "step_written_bytes")


class Stats:
    """A pool's activity and contents. Print it for a table, or call `to_dict`."""

    def __init__(self, device: torch.device) -> None:
        self._events = {name: {"count": 0, "bytes": 0, "seconds": 0.0} for name in EVENTS}
        self._tiers = {name: {"bytes": 0, "peak_bytes": 0} for name in TIERS}
        self._kinds = {name: dict.fromkeys(_KIND_COLUMNS, 0) for name in KINDS}
        self._written_by_step = dict.fromkeys(KINDS, 0)
        """What had been written when the last step ended."""
        self._steps = self._operator_bytes = self._kept_bytes = 0
        self._process = ProcessGrowth(device)
        self._made_whole: dict[str, int] = {}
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

    def _count(self, kind: str, column: str, nbytes: int) -> None:
        with self._lock:
            row = self._kinds[kind]
            row[column] += nbytes
            row["peak_bytes"] = max(row["peak_bytes"], row["bytes"])

    def _note_operator(self, nbytes: int) -> None:
        self._operator_bytes = max(self._operator_bytes, nbytes)

    def _note_kept(self, nbytes: int) -> None:
        self._kept_bytes = max(self._kept_bytes, nbytes)

    def _note_whole(self, operator: str, nbytes: int) -> None:
        with self._lock:
            self._made_whole[operator] = max(self._made_whole.get(operator, 0), nbytes)

    def _process_row(self) -> dict[str, int]:
        return {
            "budget_bytes": self._process.budget,
            "peak_bytes": self._process.peak_bytes(),
            "operator_bytes": self._operator_bytes,
            "kept_bytes": self._kept_bytes,
        }

    def _process_summary(self) -> str:
        budget, peak, operator, kept = self._process_row().values()
        text = (
            f"The process has grown by {format_size(peak)} at its peak, with a budget of "
            f"{format_size(budget)}. The pool took up to "
            f"{format_size(self._tiers['device']['peak_bytes'])}"
        )
        text += f", and running operators up to {format_size(operator)}." if operator else "."
        if kept > budget // _NOTABLE_SHARE:
            text += (
                f" Your code still held {format_size(kept)} of activations after a forward pass, "
                "which cannot be spilled: a model's outputs, or its cache of keys and values."
            )
        if self._made_whole:
            names = ", ".join(f"{name} ({format_size(n)})" for name, n in self._made_whole.items())
            text += f" These operators needed a tiled tensor whole: {names}."
        if (rest := peak - max(budget, operator)) > 0:
            text += (
                f" The other {format_size(rest)} are tensors outside the pool, the libraries' "
                "code and buffers, and freed memory that the allocator keeps."
            )
        return text

    def _has_held(self, kind: str) -> bool:
        return bool(self._kinds[kind]["peak_bytes"])

    def _end_step(self) -> None:
        pools.training.add(self)
        with self._lock:
            self._steps += 1
            for kind, row in self._kinds.items():
                row["step_written_bytes"] = row["written_bytes"] - self._written_by_step[kind]
                self._written_by_step[kind] = row["written_bytes"]

    def _summary(self) -> str:
        kinds = {name: row for name, row in self._kinds.items() if row["peak_bytes"]}
        kinds.pop("other", None)
        peaks, written = (
            ", ".join(f"{name} {format_size(row[column])}" for name, row in kinds.items())
            for column in ("peak_bytes", "step_written_bytes")
        )
        total = format_size(sum(row["step_written_bytes"] for row in self._kinds.values()))
        return (
            f"The pool holds, at the most: {peaks}. A step writes {total} to disk: {written}. "
            f"{self._process_summary()}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the count, bytes and seconds of each event, and bytes and peak_bytes per tier.

        "weights", "gradients", "state", "activations" and "other" each have bytes and peak_bytes
        over all tiers, and the disk's read_bytes, written_bytes and step_written_bytes (written
        during the last optimizer step and its forward and backward passes).

        "process" has budget_bytes; peak_bytes, the process's largest growth on the pool's device
        since the pool was created; operator_bytes, the most that running operators needed outside
        the pool; and kept_bytes, the activations that your code held after a forward pass.

        "made_whole" lists each operator that needed a tiled tensor in one piece, with its bytes.
        """
        with self._lock:
            rows = self._events | self._tiers | self._kinds
            rows |= {"process": self._process_row(), "made_whole": self._made_whole}
            return {name: dict(row) for name, row in rows.items()}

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
        if kinds := {name: row for name, row in self._kinds.items() if row["peak_bytes"]}:
            heads = "".join(
                f"{head:>10}" for head in ("holds", "peak", "read", "written", "a step")
            )
            lines.append(f"\n{'':<15}{heads}")
            lines += (
                f"{name:<15}" + "".join(f"{format_size(size):>10}" for size in row.values())
                for name, row in kinds.items()
            )
        lines += ["", textwrap.fill(self._process_summary(), _TEXT_WIDTH)]
        return "\n".join(lines)
