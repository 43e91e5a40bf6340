"""Run a formula over all of its tiles, forwards and backwards."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forebay.memory.tiles.formula import Formula
from forebay.memory.tiles.grid import TileGrid, plan_grid
from forebay.memory.tiles.nodes import Node, Operand, Product
from forebay.memory.tiles.reader import TileReader, wide_dtype
from forebay.memory.tiles.tiler import Tiler


class Assembly(enum.Enum):
    """How the results of the tiles make one tensor."""

    PLACE = "side by side, as the matrix itself"
    ADD = "summed over the blocks of columns, in at least float32"
    STACK = "along a middle axis, with one entry for each block of columns"


@dataclass(frozen=True)
class _Pass:
    """All that backward needs of a formula, except for its tensors."""

    tiler: Tiler
    node: Node
    rows: int
    operands: tuple[Operand, ...]
    assembly: Assembly

    @functools.cached_property
    def grid(self) -> TileGrid:
        return plan_grid(self.tiler, Formula(self.node, self.rows, {}))

    def tiles(self, reader: TileReader) -> Iterator[tuple[Tensor, tuple[Any, ...]]]:
        """Yield each tile's values, with their place in the result."""
        self.tiler.share.make_room(self.grid.nbytes)
        for block, columns in enumerate(self.grid.columns):
            place = {Assembly.PLACE: columns, Assembly.ADD: slice(None), Assembly.STACK: block}
            for rows in self.grid.rows:
                yield reader.tile(self.node, rows, columns), (rows, place[self.assembly])
                reader.end_tile()
                self.tiler.core.make_room_for_operator()
            reader.end_columns()

    def forward(self, tensors: dict[Operand, Tensor]) -> Tensor:
        result = None
        with _in_tiles(), torch.no_grad():
            for values, index in self.tiles(TileReader(tensors)):
                result = self._new_result(values) if result is None else result
                if self.assembly is Assembly.ADD:
                    result[index].add_(values)
                else:
                    result[index] = values
        assert result is not None
        return result

    def _new_result(self, values: Tensor) -> Tensor:
        if self.assembly is Assembly.ADD:
            return values.new_zeros(self.rows, values.shape[1], dtype=wide_dtype(values.dtype))
        if self.assembly is Assembly.STACK:
            return values.new_empty(self.rows, len(self.grid.columns), values.shape[1])
        return values.new_empty(self.rows, self.node.columns)

    def backward(
        self, tensors: dict[Operand, Tensor], wanted: set[Operand], gradient: Tensor
    ) -> dict[Operand, Tensor]:
        if self.assembly is Assembly.PLACE:
            gradient = gradient.reshape(self.rows, self.node.columns)
        if torch.is_grad_enabled():
            return self._backward_with_graph(tensors, wanted, gradient)
        skipped = self.node if isinstance(self.node, Product) else None
        reader = TileReader(tensors, wanted, skipped=skipped)
        with _in_tiles(), torch.enable_grad(), _unhooked():
            for values, index in self.tiles(reader):
                reader.backward(values, gradient[index].detach())
                del values
            return reader.gradients()

    def _backward_with_graph(
        self, tensors: dict[Operand, Tensor], wanted: set[Operand], gradient: Tensor
    ) -> dict[Operand, Tensor]:
        """For `create_graph=True`, which keeps every tile until the second backward pass."""
        self.tiler.note_whole("create_graph", self.rows * self.node.columns * gradient.itemsize)
        with _in_tiles():
            # One operand may derive from another, whose gradient must not count that path.
            tensors = {key: tensor.view_as(tensor) for key, tensor in tensors.items()}
            tiles = self.tiles(TileReader(tensors, wanted, keeps_graph=True))
            pairs = [(values, gradient[at].to(values.dtype)) for values, at in tiles]
            keys = [key for key in tensors if key in wanted]
            outputs, gradients = zip(*pairs, strict=True)
            if not (keys and outputs[0].requires_grad):
                return {}
            leaves = [tensors[key] for key in keys]
            found = torch.autograd.grad(
                outputs, leaves, gradients, create_graph=True, allow_unused=True
            )
        return dict(zip(keys, found, strict=True))


@contextlib.contextmanager
def _in_tiles() -> Iterator[None]:
    """Nodes know their own dtypes, and no mode or subclass needs to see their calls."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield


def _unhooked() -> contextlib.AbstractContextManager[None]:
    """Keep a tile's short-lived graph out of the pool, if backward runs inside `fb.offload`."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


class _InTiles(torch.autograd.Function):
    """Links a result to a formula's tensors. `changed` is the result of an operator in place."""

    @staticmethod
    def forward(
        ctx: Any, work: _Pass, make: Callable[[], Tensor], changed: Tensor | None, *tensors: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.work, ctx.formula_node, ctx.pools_gradients = work, work.node, True
        pairs = zip(work.operands, tensors, strict=True)
        ctx.save_for_backward(*(tensor for operand, tensor in pairs if not operand.is_edge))
        if changed is not None:
            ctx.mark_dirty(changed)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        operands, found = ctx.work.operands, {}
        if gradient is not None:
            saved = (operand for operand in operands if not operand.is_edge)
            needs = zip(operands, ctx.needs_input_grad[3:], strict=True)
            wanted = {operand for operand, is_needed in needs if is_needed}
            tensors = dict(zip(saved, ctx.saved_tensors, strict=True))
            found = ctx.work.backward(tensors, wanted, gradient)
        return None, None, None, *map(found.get, operands)


def _pass_over(tiler: Tiler, formula: Formula, assembly: Assembly) -> _Pass:
    return _Pass(tiler, formula.node, formula.rows, tuple(formula.tensors), assembly)


def evaluate(tiler: Tiler, formula: Formula, assembly: Assembly = Assembly.PLACE) -> Tensor:
    """Run a formula now, and return an ordinary tensor that autograd can go back through."""
    # A checkpoint repeats its forward pass during backward, when the block may have ended.
    is_in_step = tiler.open_blocks or torch._C._current_graph_task_id() != -1
    formula.check_unchanged(may_wait=not is_in_step)
    work = _pass_over(tiler, formula, assembly)
    make = functools.partial(work.forward, formula.tensors)
    result: Tensor = _InTiles.apply(work, make, None, *formula.tensors.values())
    return result


def link(
    tiler: Tiler, formula: Formula, make: Callable[[], Tensor], changed: Tensor | None = None
) -> Tensor:
    """Return the tensor from `make`, with the gradient function of the formula's matrix."""
    work = _pass_over(tiler, formula, Assembly.PLACE)
    result: Tensor = _InTiles.apply(work, make, changed, *formula.tensors.values())
    return result
