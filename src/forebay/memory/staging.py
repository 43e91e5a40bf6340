"""Pinned buffers through which a pool's bytes pass between a GPU and the disk.

A transfer borrows a pair of buffers and is cut into parts, so that one part crosses the bus while
the disk works on its neighbour. Reads and writes have pairs of their own, and never wait for each
other's. No lock is held during a transfer.
"""

import contextlib
import queue
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from forebay._system.arrays import Bytes
from forebay._system.reading import PAGE
from forebay._system.sizes import MIB
from forebay.memory.blocks import Blocks
from forebay.memory.budget import Reservation
from forebay.memory.streams import Streams

_BUDGET_SHARE = 8
# Each direction has two background threads, and the thread that needs the bytes now.
_MOST_PAIRS = 3
# A small budget gets fewer pairs, since a disk is slow with small parts.
_EFFICIENT_PART_BYTES, _MOST_PART_BYTES = MIB, 4 * MIB

_Pairs: TypeAlias = queue.LifoQueue[Sequence[Tensor] | None]
"""One direction's free pairs. `None` stands for a pair that has not been pinned yet."""


class Staging:
    """Moves bytes between a GPU and the disk, in buffers that are charged to the host's budget."""

    def __init__(self, streams: Streams, blocks: Blocks, reservation: Reservation) -> None:
        self._streams, self._blocks = streams, blocks
        share = reservation.budget.nbytes // _BUDGET_SHARE // 2  # For each direction.
        pairs = min(max(share // (2 * _EFFICIENT_PART_BYTES), 1), _MOST_PAIRS)
        self.part_bytes = min(max(share // (2 * pairs) // PAGE * PAGE, PAGE), _MOST_PART_BYTES)
        reservation.grow({"staging": 2 * pairs * 2 * self.part_bytes})
        self._for_reads, self._for_writes = _Pairs(), _Pairs()
        for _ in range(pairs):
            self._for_reads.put(None)
            self._for_writes.put(None)

    def write(self, source: Tensor, after: Any, write: Callable[[Bytes], None]) -> None:
        """Call `write` on each part of `source`, as it is after the event `after`."""
        # Bytes that are still being computed must not keep a pair from others that are ready.
        self._streams.wait(after)
        with self._borrowed(self._for_writes) as (pair, copies):
            previous = None
            for number, part in enumerate(source.split(self.part_bytes)):
                staged = pair[number % 2][: len(part)]
                copies.append(self._streams.copy(staged, part, after))
                if previous is not None:
                    copies.popleft().synchronize()
                    write(previous.numpy())
                previous = staged
            assert previous is not None
            copies.popleft().synchronize()
            write(previous.numpy())

    def read(self, target: Tensor, after: Any, read: Callable[[int, Bytes], None]) -> None:
        """Fill `target` after the event `after`. `read` fills an array with the numbered part.

        The first two parts are read at once, while the GPU is still on its way to the event.
        """
        with self._borrowed(self._for_reads) as (pair, copies):
            for number, part in enumerate(target.split(self.part_bytes)):
                if len(copies) == len(pair):
                    copies.popleft().synchronize()
                staged = pair[number % 2][: len(part)]
                read(number, staged.numpy())
                copies.append(self._streams.copy(part, staged, after))

    @contextlib.contextmanager
    def _borrowed(self, free: _Pairs) -> Iterator[tuple[Sequence[Tensor], deque[Any]]]:
        """Lend a pair, and a queue for its copies. Those are waited for, also after an error."""
        pair, copies = free.get(), deque[Any]()
        try:
            if pair is None:
                pair = torch.from_numpy(self._blocks.take(2 * self.part_bytes)[0]).chunk(2)
            try:
                yield pair, copies
            finally:
                if copies:  # A stream's copies end in order.
                    copies[-1].synchronize()
        finally:
            free.put(pair)
