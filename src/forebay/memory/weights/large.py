"""Embeddings and output layers that are used a block at a time, as their gradients are."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from forebay.memory.keywords import all_keywords
from forebay.memory.tiles.catalogue import STARTING_RULES, by_rule, tiler_of
from forebay.memory.weights.experts import by_experts
from forebay.memory.weights.parts import PooledGradient, read_part
from forebay.memory.weights.tensor import Pooled, pooled, refuse_compiling


class LargePooled(Pooled):
    """A pooled matrix whose whole gradient must not be made outside the pool.

    Only these watch the functions above autograd, since that costs time on every call.
    """

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = all_keywords(func, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            weight = next((value for value in args if isinstance(value, cls)), None)
            if weight is None or torch.compiler.is_compiling():
                return func(*args, **kwargs)
            if func is functional.embedding and _is_plain_lookup(*args, **kwargs):
                return _look_up(*args, **kwargs)
            if (result := by_experts(func, args, kwargs)) is not NotImplemented:
                return result
            if func in STARTING_RULES:
                tiler = tiler_of(weight.stored.weights.pool)
                if (result := by_rule(tiler, func, args, kwargs)) is not NotImplemented:
                    return result
                if weight.requires_grad and torch.is_grad_enabled():
                    args = [_PoolsGradient.apply(it) if it is weight else it for it in args]
            return func(*args, **kwargs)


class _PoolsGradient(torch.autograd.Function):
    """Moves a gradient into the pool at once. Autograd holds a tied one until its other use."""

    @staticmethod
    def forward(ctx: Any, weight: Pooled) -> Tensor:
        ctx.storage = weight.stored
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        if type(gradient) is not Tensor or gradient.requires_grad:
            return gradient
        return pooled(gradient, ctx.storage.weights, "gradients", ctx.storage)


def _is_plain_lookup(
    input: Tensor, weight: Tensor, max_norm: Any = None, sparse: bool = False, **options: Any
) -> bool:
    is_dense = type(input) is Tensor and not input.is_nested and input.device == weight.device
    has_numbers = input.dtype in (torch.int32, torch.int64) and input.numel() > 0
    is_matrix = isinstance(weight, Pooled) and weight.ndim == 2
    return is_dense and has_numbers and is_matrix and max_norm is None and not sparse


def _look_up(
    input: Tensor,
    weight: Pooled,
    padding_idx: Any = None,
    scale_grad_by_freq: bool = False,
    **_: Any,
) -> Tensor:
    refuse_compiling()
    padding = -1 if padding_idx is None else range(len(weight))[padding_idx]
    rows: Tensor = _Lookup.apply(weight, input, padding, scale_grad_by_freq)
    return rows


def _by_blocks(weight: Pooled, numbers: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield the ranges of rows that hold some of `numbers`, each with the positions of those."""
    count, width = weight.shape
    height = max(weight.stored.weights.block_elements // width, 1)
    on_host = numbers.cpu()
    if not 0 <= on_host.min() <= on_host.max() < count:
        raise IndexError("index out of range in self")
    blocks, positions = (on_host // height).sort(stable=True)
    for group in positions.split(blocks.unique_consecutive(return_counts=True)[1].tolist()):
        wanted = on_host[group]
        yield slice(int(wanted.min()), int(wanted.max()) + 1), group.to(numbers.device)


class _Lookup(torch.autograd.Function):
    """`embedding`, with the same values and gradients to the bit."""

    @staticmethod
    def forward(ctx: Any, weight: Pooled, input: Tensor, padding: int, scales: bool) -> Tensor:
        ctx.save_for_backward(input)
        ctx.weight, ctx.options, ctx.pools_gradients = weight.detach(), (padding, scales), True
        numbers, columns = input.flatten(), slice(0, weight.shape[1])
        result = torch.empty(*input.shape, columns.stop, dtype=weight.dtype, device=weight.device)
        for rows, positions in _by_blocks(weight, numbers):
            part = read_part(weight, rows, columns, sweeps=False)
            result.view(-1, columns.stop)[positions] = part[numbers[positions] - rows.start]
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        numbers, weight, (padding, scales) = ctx.saved_tensors[0].flatten(), ctx.weight, ctx.options
        gradient = gradient.reshape(len(numbers), -1)
        dense = torch.ops.aten.embedding_dense_backward
        if torch.is_grad_enabled():
            return dense(gradient, numbers, len(weight), padding, scales), None, None, None
        total = PooledGradient(weight, sweeps=False)
        for rows, positions in _by_blocks(weight, numbers):
            skipped = padding - rows.start if rows.start <= padding < rows.stop else -1
            local, count = numbers[positions] - rows.start, rows.stop - rows.start
            part = dense(gradient[positions], local, count, skipped, scales)
            total.add((rows, slice(0, part.shape[1])), part)
        return total.result(), None, None, None
