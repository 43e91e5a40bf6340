"""Rules that reduce or search the columns of a tiled tensor.

Each tile gives a few numbers for each of its rows. Ordinary operators then finish on those, so
autograd needs no formula of ours for a reduction's gradient.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from forebay.memory.tiles.elementwise import (
    can_have_whole_rows,
    elementwise,
    map_rows,
    pick_rows,
    trial_operand,
)
from forebay.memory.tiles.evaluation import Assembly, evaluate
from forebay.memory.tiles.formula import Formula
from forebay.memory.tiles.reader import wide_dtype
from forebay.memory.tiles.tensor import TiledTensor, column_axis, formula_of, ordinary
from forebay.memory.tiles.tiler import CannotTile, Tiler

# Each picked value has an index, so picking many columns would take more than the tensor whole.
_FEW_SHARE = 16


def columns_last(tensor: Tensor, dim: Any) -> Tensor:
    """Return a view with the axis `dim` last, if that is the axis of the columns."""
    if not isinstance(dim, int) or (axis := column_axis(tensor)) not in (dim, dim + tensor.ndim):
        raise CannotTile
    return tensor.movedim(axis, -1)


def shifted_sums(tile: Tensor) -> list[Tensor]:
    """Return each row's largest value, and the sum of the exponentials of the rest below it."""
    tile = tile.to(wide_dtype(tile.dtype))
    # A block of columns may be masked out altogether, and -inf minus itself is NaN.
    largest = tile.detach().amax(1, keepdim=True).nan_to_num(nan=math.nan)
    return [largest, (tile - largest).exp_().sum(1, keepdim=True)]


def join_sums(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return two terms that add up to each row's log-sum-exp, from its blocks' `shifted_sums`.

    They are kept apart because subtracting the first from a logit is exact, and their sum is not.
    """
    shifts, sums = blocks[..., 0].detach(), blocks[..., 1]
    largest = shifts.amax(1, keepdim=True)
    return largest, (sums * (shifts - largest).exp()).sum(1, keepdim=True).log()


def _log_sum_exp(tiler: Tiler, moved: Tensor) -> list[Tensor]:
    formula = formula_of(moved).apply(lambda tile: torch.cat(shifted_sums(tile), 1), temporaries=2)
    terms = join_sums(evaluate(tiler, formula, Assembly.STACK))
    return [term.view(*moved.shape[:-1], 1) for term in terms]


def reduce(
    tiler: Tiler,
    func: Any,
    input: Tensor,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Tensor:
    """Reduce over the columns, and over any other axes."""
    name, axis = (
        {"max": "amax", "min": "amin"}.get(func.__name__, func.__name__),
        column_axis(input),
    )
    dims = [dim] if isinstance(dim, int) else list(dim or range(input.ndim))
    if not {axis, axis - input.ndim} & set(dims):
        raise CannotTile
    options = {} if dtype is None else {"dtype": dtype}
    outcome = getattr(torch, name)(trial_operand(input), -1, **options)
    moved, operator = input.movedim(axis, -1), getattr(torch, "sum" if name == "mean" else name)
    if name == "logsumexp" and input.is_floating_point():
        blocks = torch.add(*_log_sum_exp(tiler, moved))
    elif name == "logsumexp":
        raise CannotTile
    else:
        options = {"dtype": wide_dtype(outcome.dtype)} if operator is torch.sum else {}
        formula = formula_of(moved).apply(lambda tile: operator(tile, 1, True, **options))
        blocks = evaluate(tiler, formula, Assembly.STACK).view(*moved.shape[:-1], -1)
    result: Tensor = operator(blocks.movedim(-1, axis), dims, keepdim)
    if name == "mean":
        result = result / (input.numel() // result.numel())
    return result.to(outcome.dtype)


def _search(
    tiler: Tiler, input: Tensor, dim: Any, find: Callable[[Tensor], Sequence[Tensor]]
) -> tuple[Tensor, Tensor]:
    """Return the values and columns that `find` picks, first in each block and then among those."""
    moved = columns_last(input, dim)
    if not input.is_floating_point():
        raise CannotTile

    def search_block(columns: slice, tile: Tensor) -> Tensor:
        values, places = find(tile)
        return torch.cat([values.double(), (places + columns.start).double()], 1)

    formula = formula_of(moved).apply(search_block, takes_columns=True)
    values, places = (
        half.flatten(1) for half in evaluate(tiler, formula, Assembly.STACK).chunk(2, 2)
    )
    best, chosen = find(values)
    found = best.to(input.dtype), places.detach().gather(1, chosen).long()
    first, second = (each.view(*moved.shape[:-1], -1).movedim(-1, dim) for each in found)
    return first, second


def extreme(tiler: Tiler, func: Any, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """`max`, `min`, `argmax` and `argmin`."""
    name = func.__name__
    if isinstance(dim, Tensor) and name in ("max", "min"):
        return elementwise(tiler, func, input, dim)
    if dim is None and name in ("max", "min"):
        return reduce(tiler, func, input)
    operator, is_index = getattr(torch, name[-3:]), name.startswith("arg")
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_index):
        found = _search(tiler, input, dim, lambda tile: operator(tile, 1, True))
    values, places = (each if keepdim else each.squeeze(dim) for each in found)
    return places if is_index else getattr(torch.return_types, name)((values, places))


def topk(
    tiler: Tiler,
    func: Any,
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> Any:
    if not 0 < k <= columns_last(input, dim).shape[-1]:
        raise CannotTile

    has_fillers = False

    def find(tile: Tensor) -> Sequence[Tensor]:
        nonlocal has_fillers
        if tile.shape[1] < k:  # Every block must give as many, so a narrow one gives fillers.
            has_fillers, filler = True, -math.inf if largest else math.inf
            tile = torch.nn.functional.pad(tile, (0, k - tile.shape[1]), value=filler)
        return tile.topk(k, 1, largest)

    values, places = _search(tiler, input, dim, find)
    if has_fillers and values.isinf().any():  # A filler may then have been chosen.
        raise CannotTile
    return torch.return_types.topk((values, places))


def softmax(
    tiler: Tiler,
    func: Any,
    input: Tensor,
    dim: Any = None,
    dtype: Any = None,
    *,
    _stacklevel: int = 3,
) -> Tensor:
    """`softmax` and `log_softmax`."""
    moved, is_log = columns_last(input, dim), func.__name__ == "log_softmax"
    if can_have_whole_rows(tiler, formula_of(moved).weight_bytes):
        return map_rows(tiler, lambda tile: func(tile, -1, dtype=dtype), [moved]).movedim(-1, dim)
    result_dtype = func(trial_operand(input), -1, dtype=dtype).dtype
    moved = moved if dtype is None else elementwise(tiler, Tensor.to, moved, dtype)

    def normalize(tile: Tensor, largest: Tensor, log_sum: Tensor) -> Tensor:
        logarithms = tile - largest - log_sum
        return (logarithms if is_log else logarithms.exp()).to(result_dtype)

    result: Tensor = elementwise(tiler, normalize, moved, *_log_sum_exp(tiler, moved))
    return result.movedim(-1, dim)


def values_at(columns: slice, tile: Tensor, index: Tensor) -> Tensor:
    """Return the values at the columns `index`, and zeros for those that are in other blocks."""
    index = index.expand(len(tile), -1) - columns.start
    is_inside = (index >= 0) & (index < tile.shape[1])
    return tile.gather(1, index * is_inside).where(is_inside, 0)


def index_formula(index: Tensor, shape: Sequence[int]) -> Formula:
    """Return numbers of columns as a formula. One that is out of range raises, as in torch."""
    index = index.reshape(-1, index.shape[-1])
    torch.empty(1, device=index.device).expand(len(index), shape[-1]).gather(1, index)
    return Formula.reading(index, (len(index), shape[-1]), whole_row=True)


def _gather(tiler: Tiler, formula: Formula, index: Tensor, dtype: torch.dtype) -> Tensor:
    if not (dtype.is_floating_point and index.numel()):
        raise CannotTile
    wanted = index_formula(index, (formula.rows, formula.node.columns))
    picked = formula.apply(values_at, wanted, takes_columns=True)
    return evaluate(tiler, picked, Assembly.ADD).view(index.shape).to(dtype)


def gather(tiler: Tiler, func: Any, input: Tensor, dim: int, index: Tensor) -> Tensor:
    moved = columns_last(input, dim)
    if index.ndim != input.ndim:
        raise CannotTile
    index = ordinary(index).movedim(dim, -1)
    moved = moved[tuple(slice(side) for side in index.shape[:-1])]
    if moved.shape[:-1] != index.shape[:-1]:
        raise CannotTile
    return _gather(tiler, formula_of(moved), index, input.dtype).movedim(-1, dim)


def take_along_dim(
    tiler: Tiler, func: Any, input: Tensor, indices: Tensor, dim: Any = None
) -> Tensor:
    moved = columns_last(input, dim)
    if indices.ndim != input.ndim or indices.movedim(dim, -1).shape[:-1] != moved.shape[:-1]:
        raise CannotTile
    return gather(tiler, func, input, dim, indices.where(indices >= 0, indices + moved.shape[-1]))


def getitem(tiler: Tiler, func: Any, input: TiledTensor, index: Any) -> Tensor:
    """Indexing by tensors, which picks rows, a few columns, or one value of each row."""
    items = index if type(index) is tuple else (index,)
    *leading, last = items or (None,)
    is_every_row = len(leading) == input.ndim - 1 and all(
        type(item) is slice and item == slice(None) for item in leading
    )
    if isinstance(last, list | Tensor) and (
        is_every_row or (len(leading) == 1 and leading[0] is ...)
    ):
        columns = torch.arange(input.shape[-1], device=input.device)[last]
        if columns.ndim == 1 and columns.numel() * _FEW_SHARE <= input.shape[-1]:
            return _gather(
                tiler, formula_of(input), columns.expand(*input.shape[:-1], -1), input.dtype
            )
    tensors = [item for item in items if isinstance(item, Tensor) and item.ndim]
    if not (tensors and input.ndim > 1) or any(isinstance(each, TiledTensor) for each in items):
        raise CannotTile
    if any(not isinstance(item, Tensor | slice | int) or type(item) is bool for item in items):
        raise CannotTile
    axes = sum(item.ndim if getattr(item, "dtype", 0) == torch.bool else 1 for item in items)
    numbers = torch.arange(input.shape[:-1].numel(), device=input.device).view(input.shape[:-1])
    if axes < input.ndim:
        return pick_rows(tiler, input, numbers[items])
    if isinstance(last, slice) and last == slice(None) and axes == input.ndim:
        return pick_rows(tiler, input, numbers[items[:-1]])
    if not len(tensors) == len(items) == input.ndim or {each.dtype for each in tensors} != {
        torch.long
    }:
        raise CannotTile
    rows, columns = torch.broadcast_tensors(numbers[items[:-1]], last.to(input.device))
    columns = columns.where(columns >= 0, columns + input.shape[-1]).unsqueeze(-1)
    return _gather(tiler, formula_of(input, rows.flatten()), columns, input.dtype).squeeze(-1)
