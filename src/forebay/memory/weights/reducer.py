"""Average a pooled model's gradients over the ranks, when a backward pass ends.

torch's reducer keeps a second copy of every gradient in its buckets, and starts their collectives
during backward. This one keeps nothing between steps. It waits until backward has ended, so that
all ranks exchange in the order of the parameters, whatever each has used and however often.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from forebay.memory.weights.exchange import Exchange
from forebay.memory.weights.storage import Weights
from forebay.memory.weights.tensor import Pooled, pool_gradient

# The kinds of gradient. Where ranks differ, all take the largest.
_NONE, _SPARSE, _DENSE = range(3)


class Reducer:
    """Takes the place of `DistributedDataParallel.reducer`, for pooled and ordinary parameters.

    The methods have torch's names, since Lightning and Accelerate call them too.
    """

    def __init__(
        self, parameters: Sequence[Tensor], weights: Weights, group: Any, bucket_bytes: int
    ) -> None:
        self._parameters, self._group = parameters, group
        self._weights, self._bucket_bytes = weights, bucket_bytes
        self._is_due = False
        hook = functools.partial(_on_gradient, weakref.ref(self))
        handles = []
        for parameter in parameters:
            if parameter.is_floating_point() or parameter.is_complex():
                is_trained = parameter.requires_grad  # A frozen one may be thawed later.
                handles.append(parameter.requires_grad_().register_post_accumulate_grad_hook(hook))
                parameter.requires_grad_(is_trained)
        self._remove_autograd_hooks = weakref.finalize(self, _remove, handles)

    @functools.cached_property
    def exchange(self) -> Exchange:
        """It is made at its first use, since `init_sync=False` allows no collective before."""
        return Exchange(self._parameters, self._weights, self._group, self._bucket_bytes)

    def prepare_for_forward(self) -> None:
        """There are no buckets to prepare."""

    def _rebuild_buckets(self) -> bool:
        return False

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        """Average after the next backward pass. A forward pass under `no_sync` does not call it."""
        self._is_due = True

    def wait_for_end(self, *_: Any) -> None:
        if self._is_due:
            torch.autograd.Variable._execution_engine.queue_callback(self._at_end)

    def _at_end(self) -> None:
        if not self._is_due:
            return
        # Reentrant checkpointing runs a backward pass of its own inside a node of the outer one.
        if (outer := torch._C._current_autograd_node()) is not None:
            outer.register_hook(self.wait_for_end)
            return
        self._is_due = False
        with torch.no_grad():
            self._average()

    def _average(self) -> None:
        """A parameter that no rank has used keeps `None`, so that the optimizer skips it."""
        kinds = self.exchange.largest([_kind(parameter.grad) for parameter in self._parameters])
        dense: list[Tensor | None] = []
        for parameter, kind in zip(self._parameters, kinds, strict=True):
            if kind == _SPARSE:
                self._average_sparse(parameter)
            dense.append(_dense_gradient(parameter) if kind == _DENSE else None)
        self.exchange.average(dense)

    def _average_sparse(self, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is None:
            rows = torch.empty(1, 0, dtype=torch.int64, device=parameter.device)
            values = parameter.new_empty(0, *parameter.shape[1:])
            gradient = torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=True)
        gradient = gradient / distributed.get_world_size(self._group)
        distributed.all_reduce(gradient, group=self._group)
        _set_gradient(parameter, gradient)


def _on_gradient(reference: weakref.ref[Reducer], parameter: Tensor) -> None:
    if reducer := reference():
        reducer.wait_for_end()


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


def _kind(gradient: Tensor | None) -> int:
    return _NONE if gradient is None else _SPARSE if gradient.is_sparse else _DENSE


def _dense_gradient(parameter: Tensor) -> Tensor | None:
    if (gradient := parameter.grad) is None:
        _set_gradient(parameter, torch.zeros_like(parameter))
    elif gradient.is_sparse:
        _set_gradient(parameter, gradient.to_dense())
    return parameter.grad


def _set_gradient(parameter: Tensor, gradient: Tensor) -> None:
    """Set it as autograd does. A pooled parameter would take an assigned one for the caller's."""
    Tensor.grad.__set__(parameter, gradient)  # type: ignore[union-attr]
    if isinstance(parameter, Pooled):
        pool_gradient(parameter)
