"""Move a pool's bytes between the device, the host and the disk.

A copy to or from a GPU is queued on a side stream behind the caller's last use of the buffer, and
the thread that queued it waits for its end. So a finished call means valid bytes, on any stream.
"""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from forebay._system.arrays import Bytes
from forebay._system.reading import PAGE
from forebay._system.sizes import format_size, round_up
from forebay._system.terminal import warn
from forebay.memory import streams
from forebay.memory.blocks import Blocks
from forebay.memory.budget import Budget, Reservation
from forebay.memory.entry import Entry
from forebay.memory.shadows import Shadow, Shadows
from forebay.memory.spill import COPIED_BYTES, Spill, Spilled
from forebay.memory.staging import Staging
from forebay.memory.stats import Stats


class Tiers:
    """Allocates and copies bytes on each tier. `PoolCore` decides what moves."""

    def __init__(
        self,
        device: torch.device,
        host: Budget | None,
        spill_dir: Path | None,
        disk: int | None,
        unified: bool,
    ) -> None:
        self.device, self.unified, self.stats = device, unified, Stats(device)
        self.streams = streams.streams_of(device)
        self.spill = Spill(spill_dir, disk)
        self.top = Blocks()
        self._host = Blocks(self.streams.pin if self.streams else None)
        self._reservation = (
            Reservation(host, "this pool's host tier", "spill less") if host else None
        )
        self._shadows: Shadows | None = None
        if self._reservation:
            self._shadows = Shadows(self._reservation, self._host, is_pinned=bool(self.streams))
        self._with_spare_shadows: dict[int, Entry] = {}
        """Entries whose shadows only save reading a checkpoint again, and may be dropped."""
        self._staging: Staging | None = None
        self._has_warned = False
        if self.streams and self._reservation:  # The way from a GPU to the disk is through RAM.
            self._staging = Staging(self.streams, self._host, self._reservation)

    def allocate(self, nbytes: int, lead: int = 0) -> Tensor:
        started, reused = time.perf_counter(), False
        if self.streams and self.unified:
            buffer = self.streams.managed(nbytes)
        elif self.streams or nbytes < COPIED_BYTES:
            buffer = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        else:
            root, reused = self.top.take(round_up(nbytes, PAGE) + PAGE)
            buffer = torch.from_numpy(root[lead : lead + nbytes])
        self.stats._add("reuse" if reused else "allocate", nbytes, time.perf_counter() - started)
        return buffer

    def mark(self, entry: Entry) -> None:
        entry.event = self.streams.mark() if self.streams else None

    def _copy(self, pairs: Iterable[tuple[Tensor, Tensor]], entry: Entry) -> None:
        """Copy to each pair's first tensor from its second. A GPU is waited for only once."""
        last = None
        try:
            for target, source in pairs:
                if self.streams:
                    last = self.streams.copy(target, source, entry.event)
                else:
                    target.numpy()[:] = source.numpy()
        finally:
            if last is not None:
                last.synchronize()

    def warn_if_full(self) -> None:
        """Warn once. Call this on the user's thread, so that their line and filters apply."""
        if self._shadows and self.spill.used and not self._has_warned:
            self._has_warned = True
            warn(
                f"The host's shadow buffer is full at {format_size(self._shadows.used)}, so "
                "tensors now go to disk. A larger host_memory= would be faster."
            )

    def _shadow_of(self, entry: Entry, buffer: Tensor) -> Shadow | None:
        """Copy a buffer to the host tier, if that has room."""
        if not (self._shadows and (shadow := self._shadows.take(entry.nbytes))):
            return None
        self.stats._hold("host", self._shadows.used)
        try:
            with self.stats._timing("device_to_host", entry.nbytes):
                self._copy(_paired(shadow, buffer), entry)
        except BaseException:
            self._release_shadow(shadow)
            raise
        return shadow

    def spare_shadow(self, entry: Entry, buffer: Tensor) -> Shadow | None:
        """Copy bytes that have just come from a checkpoint to the host tier, if that has room."""
        return self._shadow_of(entry, buffer) if entry.origin and not entry.shadow else None

    def keep_spare_shadow(self, entry: Entry, shadow: Shadow | None) -> None:
        if shadow:
            entry.shadow, self._with_spare_shadows[entry.number] = shadow, entry

    def drop_spare_shadows(self, nbytes: int) -> None:
        """Make room for changed bytes, which would otherwise be written to disk and read back."""
        while self._shadows and self._with_spare_shadows and not self._shadows.has_room(nbytes):
            newest_first = reversed(self._with_spare_shadows.values())
            if not (entry := next((spare for spare in newest_first if not spare.busy), None)):
                return
            self._forget_shadow(entry)

    def save(self, entry: Entry, buffer: Tensor) -> tuple[Shadow | None, list[Spilled] | None]:
        """Copy a buffer to the next tier that has room."""
        if shadow := self._shadow_of(entry, buffer):
            return shadow, None
        spilled: list[Spilled] = []

        def write(part: Bytes) -> None:
            spilled.append(self.spill.write(part))

        try:
            with self.stats._timing("device_to_disk", entry.nbytes):
                if self._staging:
                    self._staging.write(buffer, entry.event, write)
                else:
                    write(buffer.numpy())
        except BaseException:
            self._release_disk(spilled)
            raise
        self.stats._hold("disk", self.spill.used)
        self.stats._count(entry.kind, "written_bytes", entry.nbytes)
        return None, spilled

    def buffer_for(self, entry: Entry) -> Tensor:
        """Allocate memory to `load` an entry into."""
        buffer = self.allocate(entry.nbytes, entry.spilled[0].lead if entry.spilled else 0)
        self.mark(entry)  # Work that is queued may still use what this memory last held.
        return buffer

    def load(self, entry: Entry, buffer: Tensor) -> None:
        if entry.shadow is not None:
            with self.stats._timing("host_to_device", entry.nbytes):
                self._copy(((part, copy) for copy, part in _paired(entry.shadow, buffer)), entry)
            return

        def read(number: int, out: Bytes) -> None:
            if entry.origin:
                entry.origin(number * self._staging.part_bytes if self._staging else 0, out)
            else:
                assert entry.spilled is not None
                self.spill.read(entry.spilled[number], out)

        with self.stats._timing("disk_to_device", entry.nbytes):
            if self._staging:
                self._staging.read(buffer, entry.event, read)
            else:
                read(0, buffer.numpy())
        self.stats._count(entry.kind, "read_bytes", entry.nbytes)

    def forget(self, entry: Entry) -> None:
        """Drop an entry's copies below the top tier."""
        if entry.shadow is not None:
            self._forget_shadow(entry)
        if entry.spilled:
            self._release_disk(entry.spilled)
        entry.spilled = entry.origin = None

    def _forget_shadow(self, entry: Entry) -> None:
        assert entry.shadow is not None
        self._release_shadow(entry.shadow)
        self._with_spare_shadows.pop(entry.number, None)
        entry.shadow = None

    def _release_shadow(self, shadow: Shadow) -> None:
        assert self._shadows is not None
        self._shadows.release(shadow)
        self.stats._hold("host", self._shadows.used)

    def _release_disk(self, spilled: list[Spilled]) -> None:
        for part in spilled:
            self.spill.release(part.pieces)
        self.stats._hold("disk", self.spill.used)

    def close(self) -> None:
        self._staging = None
        self.spill.close()
        self.top.trim(0)
        if self._shadows:
            self._shadows.close()
        if self._reservation:
            self._reservation.release()


def _paired(shadow: Shadow, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(shadow.parts, buffer.split([len(part) for part in shadow.parts]), strict=True)
