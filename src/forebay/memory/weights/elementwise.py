"""Turn a call of an element-wise operator into a deferred one, where that gives the same result."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from forebay.errors import ForebayError
from forebay.memory.layouts import Strided
from forebay.memory.schemas import FILLS, schema_of
from forebay.memory.weights.calls import Call, replace_arguments
from forebay.memory.weights.deferred import Operator, Ordinary, defer, flush, store_casts
from forebay.memory.weights.views import StorageView, dense_order, elements

_TRIAL_ELEMENTS = 2


def _is_scalar(tensor: Tensor) -> bool:
    return tensor.numel() == 1 and tensor.ndim <= 1


def can_defer(call: Call, written: list[Tensor]) -> bool:
    """Return whether each element is at the same place in all operands, and only pooled ones are
    written. An ordinary operand of full size is accepted only by an operator in place."""
    first = call.pooled[0]
    order, weights = first.order, first.stored.weights
    if order is None or (call.kwargs and not _keeps_layout(first, call.kwargs)):
        return False
    for tensor in call.pooled:
        if tensor.order != order or tensor.stored.weights is not weights:
            return False
    for target in written:
        if not isinstance(target, StorageView):
            return False
    for other in call.ordinary:
        if type(other) not in (Tensor, nn.Parameter) or other.layout != torch.strided:
            return False
        is_alike = written and other.device in (first.device, torch.device("cpu"))
        if not (_is_scalar(other) or (is_alike and dense_order(Strided.of(other)) == order)):
            return False
    # Whether a division of integers raises depends on the values, which a trial cannot show.
    return not call.schema.divides or all(each.is_floating_point() for each in call.pooled)


def _keeps_layout(first: Tensor, kwargs: dict[str, Any]) -> bool:
    memory_format = kwargs.get("memory_format")
    is_kept = memory_format in (None, torch.preserve_format) or (
        memory_format == torch.contiguous_format and first.is_contiguous()
    )
    return (
        is_kept
        and kwargs.get("device") in (None, first.device)
        and kwargs.get("layout") in (None, torch.strided)
        and not kwargs.get("pin_memory")
    )


def run_filled_like(call: Call) -> StorageView:
    """Run `zeros_like` or one of its kind."""
    first = call.pooled[0]
    result = first.with_new_storage(call.kwargs.get("dtype") or first.dtype)
    if (value := FILLS.get(call.schema.name, call.args[-1])) is not None:
        fill = torch.ops.aten.fill_.Scalar
        run_elementwise(Call(fill, schema_of(fill), (result, value), {}), [result])
    return result


def run_cast(call: Call) -> StorageView:
    """Convert to another dtype. The result has no blocks until one of the two is written."""
    first = call.pooled[0]
    store_casts(source := first.stored, writes=False)
    result = first.with_new_storage(call.kwargs["dtype"])
    result.stored.source = first.claim
    source.casts = [*(cast for cast in source.casts if cast()), weakref.ref(result.stored)]
    return result


@functools.cache
def _trial_operand(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(_TRIAL_ELEMENTS, dtype=dtype, device=device)


def run_elementwise(call: Call, written: list[Any]) -> Any:
    first, schema = call.pooled[0], call.schema
    device = first.stored.weights.device
    # The queued call holds storages and no tensors, so a temporary is seen to have been dropped.
    kept: dict[int, Any] = {}
    trial, storages, ordinary = {}, {}, []
    for tensor in call.pooled:
        kept[id(tensor)], storages[tensor.stored] = tensor.stored, False
        trial[id(tensor)] = _trial_operand(tensor.place.dtype, device)
    for other in call.ordinary:
        if _is_scalar(other):  # An optimizer changes its count of steps and its rate in place.
            kept[id(other)] = other.detach().clone()
        else:
            kept[id(other)] = operand = Ordinary(elements(other.detach()))
            trial[id(other)] = _trial_operand(other.dtype, other.device)
            ordinary.append(operand)
    # A trial on two elements gives the result's dtype, and raises now what would be raised later.
    outcome = call.run(trial)
    operator = Operator(call.func, *replace_arguments(call.args, call.kwargs, kept), storages)
    if written:
        result = written[0]
        for target in written:
            storages[target.stored] = True
        if schema.overwrites and (len(call.pooled) == 1 or len(storages) > 1):
            operator.overwritten = result.stored
    else:
        result = first.with_new_storage((outcome[0] if schema.takes_lists else outcome).dtype)
        operator.result = operator.overwritten = result.stored
        storages[result.stored] = True
    if ordinary:
        operator.ordinary = ordinary
        _run_at_once(operator, first)
    else:
        defer(operator)
    return call.shaped_result(result)


def _run_at_once(operator: Operator, first: StorageView) -> None:
    """Run an operator with ordinary operands, which could change while it waited in a queue.

    Once it is queued, the operator must take effect, so a failure cannot be raised from here. The
    operator then waits with copies of those operands, and the next use of its tensors raises. No
    second operator can stall meanwhile, which bounds the memory of such copies.
    """
    weights = first.stored.weights
    if stalled := weights.stalled and weights.stalled():
        flush(stalled)
    weights.stalled = None
    queue = defer(operator)
    try:
        queue.run()
    except (ForebayError, MemoryError, torch.OutOfMemoryError):
        weights.stalled = weakref.ref(first.stored)
        for operand in operator.ordinary:
            operand.elements = operand.elements.clone()
