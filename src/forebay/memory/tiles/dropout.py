"""Dropout in tiles, with the very mask that plain torch would draw."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from forebay.memory.tiles.formula import Formula
from forebay.memory.tiles.nodes import Bits, Operand
from forebay.memory.tiles.tensor import defer, formula_of
from forebay.memory.tiles.tiler import CannotTile, Tiler

_DRAWN_TOGETHER = 1 << 20


def dropout(
    tiler: Tiler, func: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: Any = 0
) -> Tensor:
    if not (training and p) or inplace or not (0 < p < 1 and input.is_contiguous()):
        raise CannotTile
    dropped = drop(tiler, formula_of(input), input.shape, input.dtype, p)
    return defer(tiler, dropped, input.shape, input.dtype)


def drop(
    tiler: Tiler, formula: Formula, shape: Sequence[int], dtype: torch.dtype, p: float
) -> Formula:
    """Draw a mask now, keep it as bits, and return the formula with dropout applied."""
    rows, columns, device = formula.rows, formula.node.columns, tiler.core.tiers.device
    packed = torch.empty(rows, -(-columns // 8), dtype=torch.uint8, device=device)
    operand = Operand(packed.shape)
    mask = Formula(Bits(columns, operand, temporaries=0), rows, {operand: packed})
    # A formula that is too long is refused here, before the generator has moved.
    dropped = formula.apply(functools.partial(_scaled, p, dtype), mask, temporaries=2)
    shifts, row = torch.arange(8, dtype=torch.uint8, device=device), 0
    for kept in _draw(tiler, shape, dtype, p):
        bits = torch.nn.functional.pad(kept.view(torch.uint8), (0, -columns % 8))
        packed[row : (row := row + len(kept))] = (bits.unflatten(1, (-1, 8)) << shifts).sum(
            -1, dtype=torch.uint8
        )
    return dropped


def _scaled(p: float, dtype: torch.dtype, tile: Tensor, bits: Tensor) -> Tensor:
    """The CPU's dropout rounds its scale to the dtype, and a GPU's rounds only the product."""
    if tile.is_cpu:
        return tile * bits.to(dtype).div_(1 - p)
    return (tile * bits.to(dtype)).mul_(1 / (1 - p))


def _draw(tiler: Tiler, shape: Sequence[int], dtype: torch.dtype, p: float) -> Iterator[Tensor]:
    """Yield which elements are kept, some rows at a time."""
    device, columns = tiler.core.tiers.device, shape[-1]
    rows, height = torch.Size(shape[:-1]).numel(), max(_DRAWN_TOGETHER // columns, 1)
    if device.type == "cpu" and _draws_in_sequence():
        for start in range(0, rows, height):
            count = min(height, rows - start)
            yield torch.empty(count, columns, dtype=torch.bool, device=device).bernoulli_(1 - p)
        return
    # These kernels draw otherwise when they are called in parts. The CPU's works in int32.
    is_cpu = device.type == "cpu"
    drawn = torch.int32 if is_cpu else dtype
    # A GPU's kernel has an input, a result and a mask.
    nbytes = rows * columns * (drawn.itemsize if is_cpu else 2 * drawn.itemsize + 1)
    tiler.note_whole("dropout", nbytes)
    tiler.share.make_room(nbytes)
    whole = torch.empty(rows, columns, dtype=drawn, device=device)
    whole = whole.bernoulli_(1 - p) if is_cpu else torch.native_dropout(whole, p, True)[1]
    yield from (part.bool() for part in whole.split(height))


@functools.cache
def _draws_in_sequence() -> bool:
    """Whether two draws on this CPU give what one of both their sizes gives. MKL's do not."""

    def draw(*counts: int) -> Tensor:
        generator = torch.Generator("cpu").manual_seed(0)
        parts = (torch.empty(count, dtype=torch.bool, device="cpu") for count in counts)
        return torch.cat([part.bernoulli_(0.5, generator=generator) for part in parts])

    return torch.equal(draw(2000), draw(999, 1001))
