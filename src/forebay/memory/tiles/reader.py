"""Supply a formula's nodes with parts of their operands, and add up the parts' gradients."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forebay.errors import UsageError
from forebay.memory.tiles.nodes import Node, Operand, Rows
from forebay.memory.unbacked import GradientSum, StoredInBlocks


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of this one are added up."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _key(index: Any) -> Hashable:
    return (index.start, index.stop) if isinstance(index, slice) else id(index)


@dataclass(eq=False)
class _OperandPart:
    """A part of an operand as a leaf of one tile's graph, and its gradient so far."""

    operand: Operand
    index: tuple[Any, ...]
    values: Tensor
    gradient: Tensor | None = None


class _OrdinarySum:
    """The gradient of an operand that is not in a pool."""

    def __init__(self, zeros: Tensor) -> None:
        self._total = zeros

    def add(self, index: tuple[Any, ...], values: Tensor) -> None:
        if index and isinstance(index[0], Tensor):
            self._total[:, index[1]].index_add_(0, index[0], values.to(self._total.dtype))
        else:
            self._total[index].add_(values)

    def result(self) -> Tensor:
        return self._total


class TileReader:
    """The `TileSource` of one pass. It gathers the gradients of the `wanted` operands.

    With `keeps_graph`, parts stay in the operands' graph, as a gradient of a gradient needs.
    """

    def __init__(
        self,
        tensors: Mapping[Operand, Tensor],
        wanted: Collection[Operand] = (),
        *,
        skipped: Node | None = None,
        keeps_graph: bool = False,
    ) -> None:
        self._tensors, self._wanted, self._keeps_graph = tensors, wanted, keeps_graph
        self.skipped = skipped
        self._known: dict[Hashable, Tensor] = {}
        """The current tile's values and selections of rows."""
        self._of_tile: list[_OperandPart] = []
        self._lasting: dict[Hashable, _OperandPart] = {}
        self._sums: dict[Operand, GradientSum] = {}

    def tile(self, node: Node, rows: Rows, columns: slice) -> Tensor:
        if (key := (node, _key(rows), _key(columns))) not in self._known:
            self._known[key] = node.compute(self, rows, columns)
        return self._known[key]

    def select(self, numbers: Tensor | None, rows: Rows) -> Rows:
        if numbers is None:
            return rows
        if (key := (id(numbers), _key(rows))) not in self._known:
            self._known[key] = numbers[rows]
        return self._known[key]

    def part(self, operand: Operand, index: tuple[Any, ...], *, lasts: bool = False) -> Tensor:
        if lasts and (key := (operand, *map(_key, index))) in self._lasting:
            return self._lasting[key].values
        tensor = self._tensors[operand]
        if self._keeps_graph:
            return tensor[index]
        if not isinstance(tensor, StoredInBlocks):
            values = tensor.detach()[index]
        elif lasts and tensor.ndim == 2:
            values = tensor.read_part(*index)
        else:
            values = tensor.detach()[index]
            values = torch.empty(values.shape, dtype=values.dtype, device=values.device).copy_(
                values
            )
        part = _OperandPart(operand, index, values)
        if operand in self._wanted:
            values.requires_grad_()
        if lasts:
            self._lasting[key] = part
        else:
            self._of_tile.append(part)
        return values

    def cut(self, edge: Operand | None, index: tuple[Any, ...], values: Tensor) -> Tensor:
        values = values.detach()
        if edge is not None and edge in self._wanted:
            if self._keeps_graph:
                raise UsageError(
                    "A tiled activation with a hook or a custom function on it has no second "
                    "derivative.\nPass tile=False to fb.offload."
                )
            self._of_tile.append(_OperandPart(edge, index, values.requires_grad_()))
        return values

    def backward(self, values: Tensor, gradient: Tensor) -> None:
        """Carry a tile's gradient to the parts that it was computed from."""
        lasting = list(self._lasting.values())
        parts = [part for part in (*self._of_tile, *lasting) if part.values.requires_grad]
        if not values.requires_grad:
            return
        leaves = [part.values for part in parts]
        found = torch.autograd.grad(values, leaves, gradient.to(values.dtype), allow_unused=True)
        for part, each in zip(parts, found, strict=True):
            if each is None:
                continue
            if part not in lasting:
                self._add(part, each, wide_dtype(each.dtype))
            elif part.gradient is None:
                part.gradient = each.to(wide_dtype(each.dtype), copy=True)
            else:
                part.gradient += each

    def _add(self, part: _OperandPart, gradient: Tensor, dtype: torch.dtype) -> None:
        if (operand := part.operand) not in self._sums:
            like = self._tensors.get(operand)
            if isinstance(like, StoredInBlocks) and like.ndim == 2 and part.gradient is not None:
                self._sums[operand] = like.new_gradient()
            elif like is None or isinstance(like, StoredInBlocks):
                self._sums[operand] = _OrdinarySum(gradient.new_zeros(operand.shape, dtype=dtype))
            else:
                self._sums[operand] = _OrdinarySum(torch.zeros_like(like, dtype=dtype))
        self._sums[operand].add(part.index, gradient)

    def end_tile(self) -> None:
        self._known, self._of_tile = {}, []

    def end_columns(self) -> None:
        for part in self._lasting.values():
            if part.gradient is not None:
                self._add(part, part.gradient, part.values.dtype)
        self._lasting = {}

    def gradients(self) -> dict[Operand, Tensor]:
        return {operand: total.result() for operand, total in self._sums.items()}
