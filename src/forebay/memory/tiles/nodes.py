"""The parts of a formula. Each stands for a matrix, and computes any tile of it."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from forebay.memory.tiles.matmul import TileProduct

Rows: TypeAlias = slice | Tensor
"""A range of rows, or their numbers."""

_FLOAT_BYTES = 4


@dataclass(eq=False)
class Operand:
    """Stands for an ordinary or pooled tensor, so that autograd's graph need not hold that."""

    shape: tuple[int, ...]
    is_edge: bool = False
    """Whether it has no values, and only carries a gradient to a tiled tensor."""
    stamp: Any = None
    """What the tensor held when a tiled tensor first came to depend on it."""


class TileSource(Protocol):
    """Gives a node the tiles of its children and the parts of its operands."""

    skipped: "Node | None"
    """A product whose gradients are wanted, and whose values are not."""

    def tile(self, node: "Node", rows: Rows, columns: slice) -> Tensor: ...

    def part(self, operand: Operand, index: tuple[Any, ...], *, lasts: bool = False) -> Tensor:
        """With `lasts`, the part is the same for all rows, and is kept for a block of columns."""

    def select(self, numbers: Tensor | None, rows: Rows) -> Rows: ...

    def cut(self, edge: Operand | None, index: tuple[Any, ...], values: Tensor) -> Tensor:
        """Send the gradient of `values` to `edge`, and no further."""


@dataclass(eq=False)
class Node:
    """A matrix with so many `columns`, and what a tile of it costs."""

    columns: int
    children: Sequence["Node"] = field(default=(), kw_only=True)
    needs_whole_rows: bool = field(default=False, kw_only=True)
    period: int = field(default=0, kw_only=True)
    """If set, the rows are those of several matrices of this height, and no tile may straddle."""
    temporaries: int = field(default=1, kw_only=True)
    """How many tensors of a tile's size it makes."""
    inner: int = field(default=0, kw_only=True)
    """The other side of a product's weight."""
    is_observed: bool = field(default=False, kw_only=True)
    """Whether the caller has asked for its gradient."""

    def compute(self, source: TileSource, rows: Rows, columns: slice) -> Tensor:
        raise NotImplementedError

    def walk(self, seen: set["Node"] | None = None) -> Iterator["Node"]:
        """Yield it and each node below it, once."""
        seen = set() if seen is None else seen
        if self not in seen:
            seen.add(self)
            yield self
            for child in self.children:
                yield from child.walk(seen)

    @property
    def weight_bytes_a_column(self) -> int:
        return self.inner * _FLOAT_BYTES


@dataclass(eq=False)
class Read(Node):
    """An operand of up to two axes, which is broadcast to the matrix."""

    operand: Operand
    row_numbers: Tensor | None = None
    """For each row of the matrix, the operand's row, if they differ."""
    is_whole_row: bool = False
    """Whether its columns are its own, as those of a loss's targets are."""

    def compute(self, source: TileSource, rows: Rows, columns: slice) -> Tensor:
        shape = self.operand.shape
        if self.is_whole_row or shape[-1:] == (1,):
            columns = slice(0, shape[-1])
        if len(shape) < 2 or shape[0] == 1:
            return source.part(self.operand, (slice(0, 1), columns)[2 - len(shape) :], lasts=True)
        return source.part(self.operand, (source.select(self.row_numbers, rows), columns))


@dataclass(eq=False)
class Bits(Node):
    """A matrix of zeros and ones, stored as eight to a byte."""

    operand: Operand

    def compute(self, source: TileSource, rows: Rows, columns: slice) -> Tensor:
        first = columns.start // 8
        packed = source.part(self.operand, (rows, slice(first, -(-columns.stop // 8))))
        shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
        bits = (packed.unsqueeze(-1) >> shifts).bitwise_and_(1).flatten(1)
        return bits[:, columns.start - 8 * first : columns.stop - 8 * first]


@dataclass(eq=False)
class Use(Node):
    """Some rows and columns of its child, as one function got them in a view of a tiled tensor."""

    row_numbers: Tensor | None
    first_column: int
    edge: Operand | None
    """Where the view's own gradient goes."""
    passes_gradient: bool
    """Whether autograd would carry the view's gradient to the child unchanged."""
    tensors: Sequence[weakref.ref[Tensor]] = ()
    """The view and its base. `backward(inputs=...)` has them retain gradients, unseen by us."""

    def compute(self, source: TileSource, rows: Rows, columns: slice) -> Tensor:
        (child,), first = self.children, self.first_column
        shifted = slice(columns.start + first, columns.stop + first)
        values = source.tile(child, source.select(self.row_numbers, rows), shifted)
        is_retained = any(getattr(tensor(), "retains_grad", False) for tensor in self.tensors)
        if self.passes_gradient and not (child.is_observed or is_retained):
            return values
        return source.cut(self.edge, (rows, columns), values)


@dataclass(eq=False)
class Apply(Node):
    """A function of its children's tiles. With `takes_columns`, it first gets their range."""

    function: Callable[..., Tensor]
    autocast: tuple[str, torch.dtype] | None = None
    takes_columns: bool = False

    def compute(self, source: TileSource, rows: Rows, columns: slice) -> Tensor:
        needed = slice(0, self.columns) if self.needs_whole_rows else columns
        tiles = [source.tile(child, rows, needed) for child in self.children]
        with torch.autocast(*self.autocast) if self.autocast else contextlib.nullcontext():
            values = self.function(*([needed] if self.takes_columns else []), *tiles)
        return values if needed == columns else values[:, columns]


@dataclass(eq=False)
class Product(Node):
    """Its child times the transpose of a weight, or of one weight for each `period` of rows.

    If it `contracts`, its columns are the child's, and a tile is their share of the result.
    """

    weight: Operand
    bias: Operand | None
    dtype: torch.dtype
    contracts: bool = False

    def compute(self, source: TileSource, rows: Rows, columns: slice) -> Tensor:
        (child,), inner = self.children, slice(0, self.inner)
        x = source.tile(child, rows, columns if self.contracts else inner).to(self.dtype)
        index = (inner, columns) if self.contracts else (columns, inner)
        if self.period:
            assert isinstance(rows, slice)
            matrices = slice(rows.start // self.period, -(-rows.stop // self.period))
            weight = source.part(self.weight, (matrices, *index))
            x = x.unflatten(0, (len(weight), -1))
        else:
            weight = source.part(self.weight, index, lasts=True)
        weight = weight.to(self.dtype)
        bias = source.part(self.bias, (columns,), lasts=True).to(self.dtype) if self.bias else None
        values: Tensor = TileProduct.apply(x, weight, bias, source.skipped is not self)
        return values.flatten(0, -2)
