"""Rules for matrix products, where tiled tensors begin and where most of them end."""

from typing import Any

import torch
from torch import Tensor

from forebay.memory.tiles.elementwise import autocast_state, can_have_whole_rows
from forebay.memory.tiles.evaluation import Assembly, evaluate
from forebay.memory.tiles.formula import Formula
from forebay.memory.tiles.nodes import Operand, Product
from forebay.memory.tiles.tensor import TiledTensor, defer, formula_of, is_deferred, ordinary
from forebay.memory.tiles.tiler import CannotTile, Tiler
from forebay.memory.unbacked import Unbacked


def is_dense(tiler: Tiler, tensor: Any) -> bool:
    """Return whether a value is a tensor that tiles can be cut from."""
    return (
        (type(tensor) in (Tensor, torch.nn.Parameter) or isinstance(tensor, Unbacked))
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.device == tiler.core.tiers.device
        and not torch._C._are_functorch_transforms_active()
    )


def product_dtype(*tensors: Tensor) -> torch.dtype:
    """Return the dtype in which torch would multiply these tensors."""
    dtypes, autocast = {tensor.dtype for tensor in tensors}, autocast_state(tensors[0].device)
    if not all(dtype.is_floating_point for dtype in dtypes):
        raise CannotTile
    if autocast and torch.float64 not in dtypes:
        return autocast[1]
    if len(dtypes) > 1:
        raise CannotTile
    return dtypes.pop()


def product_formula(
    x: Formula, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *, contracts: bool = False
) -> Formula:
    """Return `x` times the transpose of a weight, or of a stack of weights."""
    outer, inner = weight.shape[-2:]
    period = x.rows // len(weight) if weight.ndim == 3 else 0
    of_weight, of_bias = Operand(weight.shape), None if bias is None else Operand(bias.shape)
    is_nested = bool(x.node.children) and not contracts
    node = Product(
        inner if contracts else outer,
        of_weight,
        of_bias,
        dtype,
        contracts,
        children=[x.node],
        inner=outer if contracts else inner,
        period=period,
        needs_whole_rows=bool(period) or is_nested,
    )
    own = {"weight": (of_weight, weight), "bias": of_bias and (of_bias, bias)}
    return Formula.combining(node, x.rows, x, **own)


def _multiply(
    tiler: Tiler, x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool
) -> Tensor:
    """Return `x` times a weight whose last two axes are outputs and inputs, or the reverse."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    if not all(is_dense(tiler, tensor) and tensor.numel() for tensor in tensors):
        raise CannotTile
    if not x.ndim or weight.ndim < 2 or (weight.ndim > 2 and weight.shape[:-2] != x.shape[:-2]):
        raise CannotTile
    outer, inner = weight.shape[-2:][:: -1 if is_transposed else 1]
    if x.shape[-1] != inner or (bias is not None and bias.shape != (outer,)):
        raise CannotTile
    dtype, rows, shape = product_dtype(*tensors), x.shape[:-1].numel(), (*x.shape[:-1], outer)
    may_defer = tiler.is_watched or isinstance(x, TiledTensor)
    is_large = may_defer and tiler.should_tile(rows, inner, outer, dtype.itemsize)
    if not (is_large or is_deferred(x) or tiler.needs_blocks(weight)):
        raise CannotTile
    is_nested = is_large and is_deferred(x)
    if is_nested and not can_have_whole_rows(tiler, formula_of(x).weight_bytes + weight.nbytes):
        x = ordinary(x, "linear")  # It is narrower than the result, which then stays in tiles.
    weight = ordinary(weight.mT if is_transposed else weight)
    weight = weight.flatten(0, -3) if weight.ndim > 3 else weight
    bias = None if bias is None else ordinary(bias)
    if not is_deferred(x):
        source = Formula.reading(ordinary(x).reshape(-1, inner), (rows, inner))
    elif is_large:
        source = formula_of(x)
    else:
        return contract(tiler, formula_of(x), weight, bias, dtype).view(shape)
    formula = product_formula(source, weight, bias, dtype)
    return defer(tiler, formula, shape, dtype) if is_large else evaluate(tiler, formula).view(shape)


def contract(
    tiler: Tiler, x: Formula, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Multiply a formula by a weight now, as a sum over the blocks of its columns."""
    total = evaluate(tiler, product_formula(x, weight, None, dtype, contracts=True), Assembly.ADD)
    return (total if bias is None else total.add_(bias.to(dtype))).to(dtype)


def linear(tiler: Tiler, func: Any, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    if getattr(weight, "ndim", 0) != 2:
        raise CannotTile
    return _multiply(tiler, input, weight, bias, is_transposed=False)


def matmul(tiler: Tiler, func: Any, input: Tensor, other: Tensor, /) -> Tensor:
    axes = {"mm": 2, "bmm": 3}.get(func.__name__)
    if axes and {getattr(tensor, "ndim", 0) for tensor in (input, other)} != {axes}:
        raise CannotTile
    return _multiply(tiler, input, other, None, is_transposed=True)


def addmm(tiler: Tiler, func: Any, input: Tensor, mat1: Tensor, mat2: Tensor, /) -> Tensor:
    if {getattr(tensor, "ndim", 0) for tensor in (mat1, mat2)} != {2}:
        raise CannotTile
    return _multiply(tiler, mat1, mat2, input, is_transposed=True)
