"""Rules that extend a formula: element-wise functions, those of a row, and choices of rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from forebay.memory.tiles.evaluation import evaluate
from forebay.memory.tiles.formula import Formula
from forebay.memory.tiles.tensor import (
    TiledTensor,
    column_axis,
    defer,
    formula_of,
    is_deferred,
    is_small,
    ordinary,
    overwrite,
)
from forebay.memory.tiles.tiler import CannotTile, Tiler

# The weights that whole rows need must be in memory at once, with their gradients.
_WHOLE_WEIGHTS_SHARE = 8


def autocast_state(device: torch.device) -> tuple[str, torch.dtype] | None:
    is_on = torch.is_autocast_enabled(device.type)
    return (device.type, torch.get_autocast_dtype(device.type)) if is_on else None


def trial_operand(tensor: Tensor, columns: int = 1) -> Tensor:
    """Return a tiny tensor on which a function raises what it would, and shows its dtype."""
    shape = (1, columns)[max(2 - tensor.ndim, 0) :]
    return torch.ones(shape, dtype=tensor.dtype, device=tensor.device)


def can_have_whole_rows(tiler: Tiler, weight_bytes: int) -> bool:
    return weight_bytes <= max(tiler.budget // _WHOLE_WEIGHTS_SHARE, tiler.weight_parts_bytes)


def as_formula(tensor: Tensor, shape: Sequence[int]) -> Formula:
    """Return any tensor, broadcast to a shape, as a formula."""
    if is_deferred(tensor) and tensor.shape == shape:
        return formula_of(tensor)
    return Formula.reading(ordinary(tensor), shape)


def defer_or_evaluate(
    tiler: Tiler, formula: Formula, shape: Sequence[int], dtype: torch.dtype, *, is_part: bool
) -> Tensor:
    """Return a formula's matrix, which is ordinary if it is a small part of a tiled tensor."""
    if is_part and torch.Size(shape).numel() * dtype.itemsize <= tiler.largest_whole:
        return evaluate(tiler, formula).view(tuple(shape))
    return defer(tiler, formula, shape, dtype)


def _on_tensors(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], list[Tensor]]:
    """Return a call as a function of its tensors, which holds none of them, and those tensors."""
    values = dict(enumerate(args)) | kwargs
    tensors = {key: value for key, value in values.items() if isinstance(value, Tensor)}
    if "out" in values or any(each.layout != torch.strided for each in tensors.values()):
        raise CannotTile
    rest, keys, count = values | dict.fromkeys(tensors), list(tensors), len(args)

    def function(*tiles: Tensor) -> Any:
        given: dict[Any, Any] = rest | dict(zip(keys, tiles, strict=True))
        return func(*[given.pop(position) for position in range(count)], **given)

    return function, list(tensors.values())


def elementwise(tiler: Tiler, func: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("inplace"):
        return elementwise_in_place(tiler, func, *args, **kwargs)
    function, tensors = _on_tensors(func, args, kwargs)
    deferred = [tensor for tensor in tensors if is_deferred(tensor)]
    trials = [trial_operand(tensor) for tensor in tensors]
    if not (deferred and isinstance(outcome := function(*trials), Tensor)):
        raise CannotTile
    keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format)
    if outcome is trials[0] and len(tensors) == 1 and keeps_layout:
        return tensors[0]  # A conversion to the dtype that it has.
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    is_affordable = shape.numel() * outcome.element_size() <= tiler.largest_whole
    has_whole = any(tensor.shape == shape and not is_deferred(tensor) for tensor in tensors)
    if outcome.device != deferred[0].device or (is_affordable and has_whole):
        raise CannotTile
    axis = column_axis(deferred[0]) - deferred[0].ndim
    if axis != -1:
        padded = (
            each[(None,) * (len(shape) - each.ndim)] if each.ndim else each for each in tensors
        )
        tensors = [each.movedim(axis, -1) if each.ndim else each for each in padded]
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    formula = _applied(function, tensors, shape)
    is_part = all(map(is_small, deferred))  # type: ignore[arg-type]
    result = defer_or_evaluate(tiler, formula, shape, outcome.dtype, is_part=is_part)
    return result if axis == -1 else result.movedim(-1, axis)


def _applied(
    function: Callable[..., Tensor], tensors: list[Tensor], shape: torch.Size, **how: Any
) -> Formula:
    if not any(is_deferred(tensor) and tensor.shape == shape for tensor in tensors):
        raise CannotTile
    first, *others = (as_formula(tensor, shape) for tensor in tensors)
    device = next(tensor.device for tensor in tensors if tensor.ndim)
    return first.apply(function, *others, autocast=autocast_state(device), **how)


def elementwise_in_place(tiler: Tiler, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    function, tensors = _on_tensors(func, args, kwargs)
    target = tensors[0]
    if not (isinstance(target, TiledTensor) and (old := target.source.formula)):
        raise CannotTile
    # A write to a view, or to a tensor with hooks, must be left to autograd's own bookkeeping.
    is_own = getattr(target.grad_fn, "formula_node", None) is old.node and torch.is_grad_enabled()
    is_all = target.numel() == target.source.count and target.shape[-1:] == (old.node.columns,)
    has_history = any(tensor.requires_grad for tensor in old.tensors.values())
    if (
        not (is_all and target.is_contiguous() and target._base is None)
        or (not is_own and (target.requires_grad or has_history))
        or old.node.is_observed
        or torch.broadcast_shapes(*(tensor.shape for tensor in tensors)) != target.shape
    ):
        raise CannotTile
    function(*map(trial_operand, tensors))

    def on_copy(first: Tensor, *others: Tensor) -> Any:
        return function(first.clone(), *others)

    return overwrite(target, _applied(on_copy, tensors, target.shape))


def convert_like(tiler: Tiler, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`to` and `type_as`, where another tensor only gives its dtype and device."""
    if args and isinstance(args[0], Tensor):
        func, args = Tensor.to, (args[0].device, args[0].dtype, *args[1:])
    if kwargs.get("copy"):
        raise CannotTile
    return elementwise(tiler, func, input, *args, **kwargs)


def normalize_rows(
    tiler: Tiler,
    func: Any,
    input: Tensor,
    normalized_shape: Sequence[int],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """`layer_norm` and `rms_norm` over the last axis."""
    function, tensors = _on_tensors(func, (input, tuple(normalized_shape), *args), kwargs)
    if tuple(normalized_shape) != input.shape[-1:] or any(each.ndim != 1 for each in tensors[1:]):
        raise CannotTile
    return map_rows(tiler, function, tensors)


def map_rows(tiler: Tiler, function: Callable[..., Tensor], tensors: list[Tensor]) -> Tensor:
    """Defer a function that needs whole rows of its first tensor, and keeps their length."""
    shape = tensors[0].shape
    if not can_have_whole_rows(tiler, formula_of(tensors[0]).weight_bytes):
        raise CannotTile
    dtype = function(*(trial_operand(tensor, shape[-1]) for tensor in tensors)).dtype
    formula = _applied(function, tensors, shape, needs_whole_rows=True, temporaries=2)
    return defer_or_evaluate(tiler, formula, shape, dtype, is_part=is_small(tensors[0]))  # type: ignore[arg-type]


def contiguous(tiler: Tiler, func: Any, input: TiledTensor) -> Tensor:
    if input.is_contiguous():
        return input
    formula = formula_of(input)
    return defer_or_evaluate(tiler, formula, input.shape, input.dtype, is_part=is_small(input))


def reshape(tiler: Tiler, func: Any, input: TiledTensor, *args: Any, **kwargs: Any) -> Any:
    """`reshape` and `flatten`, which copy if no view has the new shape."""
    if any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
        raise CannotTile
    like = torch.empty_strided(input.shape, input.stride(), device="meta")
    change = functools.partial(func, **kwargs)
    is_view = torch._C._is_alias_of(like, change(like, *args))  # type: ignore[attr-defined]
    return change(input if is_view else contiguous(tiler, func, input), *args)


def pick_rows(tiler: Tiler, input: TiledTensor, picked: Tensor) -> Tensor:
    """Return the rows of a tiled tensor whose numbers are in `picked`, in the shape of that."""
    if not picked.numel():
        raise CannotTile
    formula, shape = formula_of(input, picked.flatten()), (*picked.shape, input.shape[-1])
    return defer_or_evaluate(tiler, formula, shape, input.dtype, is_part=True)
