"""The stacked matrices of a mixture of experts, used an expert at a time, as their gradients are.

The weight is experts×rows×columns, or a transposed view of that. Here it is read as one tall matrix
in the order of its storage, so that `parts` can read it and add up its gradient.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from forebay.memory.tiles.catalogue import tiler_of
from forebay.memory.weights.parts import PooledGradient, read_part
from forebay.memory.weights.tensor import Pooled

_GROUPED = (getattr(functional, "grouped_mm", None), getattr(torch, "_grouped_mm", None))


def by_experts(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a function that takes stacked matrices, or return `NotImplemented`."""
    given = {name: value for name, value in kwargs.items() if value is not None}
    if func is Tensor.__getitem__ and _is_stack(args[0]):
        weight, index = args
        is_numbers = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
        if weight.is_contiguous() and (is_numbers or type(index) is int):
            return _Choice.apply(weight, torch.as_tensor(index))
    elif func in _GROUPED and len(args) > 1 and _is_stack(args[1]):
        ends = args[2] if len(args) > 2 else given.pop("offs", None)
        is_plain = not given and all(each is None for each in args[3:]) and ends is not None
        if is_plain and args[0].ndim == 2 and len(ends) == len(args[1]) and _fit(*args[:2]):
            return _GroupedProduct.apply(args[0], args[1], ends.tolist())
    elif func is torch.bmm and len(args) == 2 and not given and _is_stack(args[1]):
        input, weight = args
        if torch.is_autocast_enabled(device := weight.device.type):
            input, weight = (each.to(torch.get_autocast_dtype(device)) for each in args)
        if input.ndim == 3 and len(input) == len(weight) and _fit(input, weight):
            ends = [input.shape[1] * (expert + 1) for expert in range(len(input))]
            rows = _GroupedProduct.apply(input.flatten(0, 1), weight, ends)
            return rows.unflatten(0, input.shape[:2])
    return NotImplemented


def _is_stack(weight: Any) -> bool:
    if not isinstance(weight, Pooled) or weight.ndim != 3:
        return False
    return weight.is_contiguous() or weight.mT.is_contiguous()


def _fit(input: Tensor, weight: Tensor) -> bool:
    return input.shape[-1] == weight.shape[1] and input.dtype == weight.dtype


class _Stack:
    """A stack of matrices as one tall matrix."""

    def __init__(self, weight: Tensor) -> None:
        self.is_transposed = not weight.is_contiguous()
        stored = weight.detach().mT if self.is_transposed else weight.detach()
        self.shape = stored.shape
        matrix = stored.flatten(0, 1)
        assert isinstance(matrix, Pooled)
        self.matrix, self.columns = matrix, slice(0, self.shape[2])

    def parts(self, expert: int) -> Iterator[tuple[slice, tuple[slice, slice]]]:
        """Yield ranges of an expert's rows, each with its index in the tall matrix."""
        _, height, width = self.shape
        most = tiler_of(self.matrix.stored.weights.pool).largest_whole
        step, top = max(most // (width * self.matrix.itemsize), 1), expert * height
        for start in range(0, height, step):
            stop = min(start + step, height)
            yield slice(start, stop), (slice(top + start, top + stop), self.columns)

    def groups(self, ends: list[int]) -> Iterator[tuple[slice, slice, tuple[slice, slice]]]:
        """Yield each of `parts` after the rows of the input that go to its expert, if any do."""
        for expert, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
            if start < stop:
                yield from ((slice(start, stop), *part) for part in self.parts(expert))

    def shaped(self, total: PooledGradient) -> Tensor:
        gradient = total.result().view(self.shape)
        return gradient.mT if self.is_transposed else gradient


class _GroupedProduct(torch.autograd.Function):
    """`grouped_mm`: the input's rows up to each of `ends` are multiplied by the next expert."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Pooled, ends: list[int]) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.ends, ctx.pools_gradients, stack = ends, True, _Stack(weight)
        result = torch.zeros(len(input), weight.shape[2], dtype=input.dtype, device=input.device)
        with torch.autocast(input.device.type, enabled=False):
            for tokens, rows, index in stack.groups(ends):
                part = read_part(stack.matrix, *index)
                if stack.is_transposed:
                    result[tokens, rows] = input[tokens] @ part.T
                else:
                    result[tokens] += input[tokens, rows] @ part
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        stack, (wants_input, wants_weight, _) = _Stack(weight), ctx.needs_input_grad
        of_input = torch.zeros(input.shape, dtype=input.dtype, device=input.device)
        total = PooledGradient(stack.matrix)
        with torch.autocast(input.device.type, enabled=False):
            for tokens, rows, index in stack.groups(ctx.ends):
                if wants_input and stack.is_transposed:
                    of_input[tokens] += gradient[tokens, rows] @ read_part(stack.matrix, *index)
                elif wants_input:
                    of_input[tokens, rows] = gradient[tokens] @ read_part(stack.matrix, *index).T
                if wants_weight:
                    left, right = (gradient, input) if stack.is_transposed else (input, gradient)
                    total.add(index, left[tokens, rows].T @ right[tokens])
        return (
            of_input if wants_input else None,
            stack.shaped(total) if wants_weight else None,
            None,
        )


class _Choice(torch.autograd.Function):
    """`weight[numbers]`, as an ordinary copy of those experts."""

    @staticmethod
    def forward(ctx: Any, weight: Pooled, numbers: Tensor) -> Tensor:
        ctx.stack, ctx.pools_gradients = (stack := _Stack(weight)), True
        ctx.experts = [range(len(weight))[number] for number in numbers.flatten().tolist()]
        shape = weight.shape[1:]
        result = torch.empty(*numbers.shape, *shape, dtype=weight.dtype, device=weight.device)
        for matrix, expert in zip(result.view(-1, *shape), ctx.experts, strict=True):
            for rows, index in stack.parts(expert):
                matrix[rows] = read_part(stack.matrix, *index)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        stack = ctx.stack
        total = PooledGradient(stack.matrix)
        for matrix, expert in zip(gradient.reshape(-1, *stack.shape[1:]), ctx.experts, strict=True):
            for rows, index in stack.parts(expert):
                total.add(index, matrix[rows])
        return stack.shaped(total), None
