"""Read any view of a pooled tensor, and fill a new storage, a bounded piece at a time."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from forebay.memory.layouts import Strided
from forebay.memory.weights.deferred import in_blocks
from forebay.memory.weights.storage import Storage

# A transposed matrix takes a pass over its storage for each piece, so pieces are not small.
_BLOCKS_IN_A_PIECE = 8


def row_major(storage: Storage, place: Strided) -> Iterator[Tensor]:
    """Yield a view's elements in row-major order, as vectors. It has the storage's dtype."""
    if not (count := math.prod(place.shape)):
        return
    if _is_contiguous(place):
        yield from _between(storage, place.offset, place.offset + count)
    elif count <= _BLOCKS_IN_A_PIECE * storage.weights.block_elements:
        values = torch.empty(place.shape, dtype=storage.dtype, device=storage.weights.device)
        _gather(storage, place, values)
        yield values.view(-1)
    else:
        for half in _halves(place, _long_axes(place)[0]):
            yield from row_major(storage, half)


def _long_axes(place: Strided) -> list[int]:
    return [axis for axis, side in enumerate(place.shape) if side > 1]


def _is_contiguous(place: Strided) -> bool:
    return all(place.strides[at] == math.prod(place.shape[at + 1 :]) for at in _long_axes(place))


def _halves(place: Strided, axis: int) -> Iterator[Strided]:
    side = place.shape[axis]
    for start, stop in (0, side // 2), (side // 2, side):
        shape = *place.shape[:axis], stop - start, *place.shape[axis + 1 :]
        yield place._replace(shape=shape, offset=place.offset + start * place.strides[axis])


def _between(storage: Storage, start: int, stop: int) -> Iterator[Tensor]:
    blocks = storage.blocks_in(start, stop)
    for block, values in zip(blocks, in_blocks(storage, blocks), strict=True):
        first = storage.part(block).start
        yield values[max(start - first, 0) : stop - first]


def _gather(storage: Storage, place: Strided, out: Tensor) -> None:
    """Copy a view into `out`. One that is spread widely is halved along its outermost axis."""
    if place.span <= 2 * storage.weights.block_elements:
        out.copy_(read_span(storage, place))
        return
    axis = max(_long_axes(place), key=place.strides.__getitem__)
    parts = out.tensor_split([place.shape[axis] // 2], axis)
    for half, part in zip(_halves(place, axis), parts, strict=True):
        _gather(storage, half, part)


def read_span(storage: Storage, place: Strided) -> Tensor:
    """Return an ordinary copy of a view, reading only the blocks from its start to its end."""
    values = torch.empty(place.span, dtype=storage.dtype, device=storage.weights.device)
    at = 0
    for piece in _between(storage, place.offset, place.offset + place.span):
        values[at : at + len(piece)] = piece
        at += len(piece)
    return place._replace(offset=0).view(values)


def fill_from(storage: Storage, pieces: Iterable[Tensor]) -> None:
    """Give a storage without blocks its elements, from vectors of any lengths."""
    remaining, piece = iter(pieces), torch.empty(0)
    for block in range(len(storage.blocks)):
        part = storage.part(block)
        count, at = part.stop - part.start, 0
        values = torch.empty(count, dtype=storage.dtype, device=storage.weights.device)
        while at < count:
            piece = piece if len(piece) else next(remaining)
            taken = min(len(piece), count - at)
            values[at : at + taken] = piece[:taken]
            piece, at = piece[taken:], at + taken
        with storage.weights:
            storage.set_block(block, storage.new_entry(block, values, adopt=True))
