"""Average and broadcast tensors among ranks, within the budget of each rank's pool.

The tensors of one dtype are laid end to end, each in the order of its memory, and cut into buckets
of a size that the ranks agree on. A bucket is filled, exchanged and written back before the next.
The collectives therefore depend only on shapes, and ranks may differ in their budgets, in their
blocks and in which of the tensors they have pooled.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, distributed

from forebay._system.sizes import MIB
from forebay.errors import UsageError
from forebay.memory.layouts import Strided
from forebay.memory.weights.deferred import flush, in_blocks, store_casts
from forebay.memory.weights.sharing import ordinary_alias, stop_sharing
from forebay.memory.weights.storage import Locks, Storage, Weights
from forebay.memory.weights.tensor import Pooled
from forebay.memory.weights.views import Order, dense_order, elements

BUCKET_BYTES = 25 * MIB
"""The default of `DistributedDataParallel`."""


class _Piece(NamedTuple):
    """Consecutive elements of a tensor, and their place in a bucket."""

    source: Tensor | Storage
    start: int
    values: Tensor

    def _blocks(self, storage: Storage) -> Iterator[tuple[int, slice, Tensor]]:
        """Yield each block that has some of the elements, where it has them, and their values."""
        start, stop = self.start, self.start + len(self.values)
        for block in storage.blocks_in(start, stop):
            part = storage.part(block)
            low, high = max(part.start, start), min(part.stop, stop)
            within = slice(low - part.start, high - part.start)
            yield block, within, self.values[low - start : high - start]

    def read(self) -> None:
        if isinstance(source := self.source, Tensor):
            self.values.copy_(source[self.start : self.start + len(self.values)])
            return
        for block, within, values in self._blocks(source):
            values.copy_(_block(source, block)[within])

    def write(self, *, only_changes: bool = False) -> None:
        """With `only_changes`, a block that has these values already need not be saved again."""
        if isinstance(source := self.source, Tensor):
            source[self.start : self.start + len(self.values)] = self.values
            return
        for block, within, values in self._blocks(source):
            has_values = only_changes and source.holder.blocks[block]
            if has_values and torch.equal(_bytes(_block(source, block)[within]), _bytes(values)):
                continue
            with source.weights, Locks() as locks:
                store_casts(source, writes=True)
                flush(source)
                source.writes += 1
                locks.block(source, block, writes=True)[within] = values


def _block(storage: Storage, block: int) -> Tensor:
    return next(in_blocks(storage, range(block, block + 1)))


def _bytes(vector: Tensor) -> Tensor:
    return vector.view(torch.uint8)


def _dense_like(tensor: Tensor) -> Order | None:
    return dense_order(Strided.of(torch.empty_like(tensor, device="meta")))


def _source(tensor: Tensor, order: Order | None) -> Tensor | Storage | None:
    """Return a tensor's elements, if its memory has them in this order."""
    if isinstance(tensor, Pooled):
        if order is None or tensor.order != order:
            return None
        with (storage := tensor.stored).weights:
            storage.enter_pool()
            return storage if stop_sharing(storage) else elements(ordinary_alias(tensor))
    return elements(tensor) if dense_order(Strided.of(tensor)) == order else None


class Exchange:
    """The collectives on tensors that are laid out like `templates`, such as a model's parameters.

    Making one is a collective too, which raises on every rank if their templates differ.
    """

    def __init__(
        self,
        templates: Sequence[Tensor],
        weights: Weights,
        group: Any = None,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> None:
        self._templates, self._weights, self._group = templates, weights, group
        self._orders = [_dense_like(template.detach()) for template in templates]
        layouts = [(tuple(each.shape), each.dtype) for each in templates]
        digest = xxhash.xxh32_intdigest(repr((layouts, self._orders)).encode())
        wanted = max(min(weights.block_elements, bucket_bytes // torch.float32.itemsize), 1)
        largest, negated_least, negated_count = self.largest([digest, -digest, -wanted])
        if largest != -negated_least:
            raise UsageError(
                "The ranks' models differ in the number, shapes, dtypes or memory formats of their "
                "parameters.\nBuild the same model on every rank."
            )
        self._bucket_elements = -negated_count

    def largest(self, numbers: list[int]) -> list[int]:
        """Return the largest that any rank has at each position."""
        values = torch.tensor(numbers, device=self._weights.device)
        distributed.all_reduce(values, distributed.ReduceOp.MAX, self._group)
        return values.tolist()

    def average(self, tensors: Sequence[Tensor | None]) -> None:
        """Replace each tensor by its mean over the ranks. A `None` must be one on all ranks."""
        share = 1 / distributed.get_world_size(self._group)

        def exchange(bucket: Tensor, pieces: list[_Piece]) -> None:
            for piece in pieces:
                piece.read()
            # DistributedDataParallel scales before it adds too, which cannot overflow.
            distributed.all_reduce(bucket.mul_(share), group=self._group)
            for piece in pieces:
                piece.write()

        self._run(tensors, exchange)

    def broadcast(self, source_rank: int = 0) -> None:
        """Give the templates the values that they have on one rank of the group."""
        sends = distributed.get_rank(self._group) == source_rank

        def exchange(bucket: Tensor, pieces: list[_Piece]) -> None:
            for piece in pieces if sends else ():
                piece.read()
            distributed.broadcast(_bytes(bucket), group=self._group, group_src=source_rank)
            # Frozen weights that all ranks read from the same checkpoint are then never written.
            for piece in () if sends else pieces:
                piece.write(only_changes=True)

        self._run(self._templates, exchange)

    @torch.no_grad()
    def _run(
        self, tensors: Sequence[Tensor | None], exchange: Callable[[Tensor, list[_Piece]], None]
    ) -> None:
        by_dtype: dict[torch.dtype, list[tuple[Tensor | Storage, int]]] = {}
        rearranged = []
        for tensor, template, order in zip(tensors, self._templates, self._orders, strict=True):
            if tensor is None or not tensor.numel():
                continue
            if (source := _source(tensor.detach(), order)) is None:
                copy = torch.empty_like(template.detach(), dtype=tensor.dtype).copy_(tensor)
                rearranged.append((tensor.detach(), copy))
                source = _source(copy, order)
                assert source is not None
            by_dtype.setdefault(tensor.dtype, []).append((source, tensor.numel()))
        for dtype, sources in by_dtype.items():
            count = min(self._bucket_elements, sum(count for _, count in sources))
            with Locks() as locks:
                with self._weights:
                    bucket = locks.scratch(Storage(self._weights, count, dtype, "gradients"))
                for filled, pieces in _in_buckets(sources, bucket):
                    exchange(filled, pieces)
        for tensor, copy in rearranged:
            tensor.copy_(copy)


def _in_buckets(
    sources: list[tuple[Tensor | Storage, int]], bucket: Tensor
) -> Iterator[tuple[Tensor, list[_Piece]]]:
    """Yield the part of `bucket` that is used each time, with the pieces that make it up."""
    pieces: list[_Piece] = []
    used = 0
    for source, count in sources:
        start = 0
        while start < count:
            length = min(count - start, len(bucket) - used)
            pieces.append(_Piece(source, start, bucket[used : used + length]))
            start, used = start + length, used + length
            if used == len(bucket):
                yield bucket, pieces
                pieces, used = [], 0
    if pieces:
        yield bucket[:used], pieces
