"""Keep what is made of pooled weights in their pool, while they are converted for saving.

transformers splits, joins and transposes all weights into their stored form before it writes the
first. Such operators usually give ordinary tensors, which together would be most of the model.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from forebay.memory.schemas import schema_of
from forebay.memory.weights.calls import Call
from forebay.memory.weights.storage import Weights
from forebay.memory.weights.tensor import Pooled, from_pieces, in_order, pooled

_aten = torch.ops.aten


class ResultsInPool(TorchDispatchMode):
    """Inside it, a new tensor that is computed from pooled ones is pooled too.

    Contiguous copies and joins are made in pieces, so they may be larger than the budget.
    """

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not any(issubclass(kind, Pooled) for kind in types):
            return func(*args, **kwargs)
        call = Call(func, schema := schema_of(func), args, kwargs)
        if schema.is_view or schema.written or not call.pooled:
            return func(*args, **kwargs)
        weights = call.pooled[0].stored.weights
        if func is _aten.clone.default and kwargs.get("memory_format") == torch.contiguous_format:
            return from_pieces(in_order(args[0]), args[0], weights, "weights")
        if func in (_aten.cat.default, _aten.stack.default):
            return _joined(func, weights, *args, **kwargs)
        result = func(*args, **kwargs)
        is_large = type(result) is Tensor and result.nbytes >= weights.least_bytes
        is_poolable = is_large and result.device == weights.device and not result.is_sparse
        return pooled(result, weights, "weights", adopt=True) if is_poolable else result


def _joined(func: Any, weights: Weights, tensors: list[Tensor], dim: int = 0) -> Tensor:
    like = func([torch.empty(it.shape, dtype=it.dtype, device="meta") for it in tensors], dim)
    dim %= like.ndim
    if func is _aten.stack.default:
        tensors = [tensor.unsqueeze(dim) for tensor in tensors]
    parts = [tensor for tensor in tensors if tensor.numel()]
    return from_pieces(_pieces_of_join(parts, dim, weights), like, weights, "weights")


def _pieces_of_join(tensors: list[Tensor], dim: int, weights: Weights) -> Iterator[Tensor]:
    if dim == 0:
        yield from itertools.chain.from_iterable(map(in_order, tensors))
        return
    rows = weights.block_elements // sum(tensor[0].numel() for tensor in tensors)
    if not rows:
        for row in zip(*tensors, strict=True):
            yield from _pieces_of_join(list(row), dim - 1, weights)
        return
    for slabs in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
        yield torch.cat(list(_copies(slabs)), dim).reshape(-1)


def _copies(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    return (torch.cat(list(in_order(tensor))).view(tensor.shape) for tensor in tensors)
