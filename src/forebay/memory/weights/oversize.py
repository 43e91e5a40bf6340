"""Run operators other than products on pooled tensors that the budget cannot hold whole."""

from typing import Any

import torch
from torch import Tensor

from forebay.memory.weights.calls import Call
from forebay.memory.weights.deferred import in_blocks
from forebay.memory.weights.pieces import read_span
from forebay.memory.weights.views import StorageView

# For these, the result over all elements is the same operator's over the blocks' results.
_REDUCTIONS = ("linalg_vector_norm", "norm", "sum", "max", "min", "amax", "amin", "any", "all")
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


def run_oversize(call: Call, written: list[Tensor]) -> Any:
    """Run an operator without its pooled operands whole, or return `NotImplemented`."""
    first, name = call.pooled[0], call.schema.name
    is_aligned = first.order is not None and all(each.order == first.order for each in call.pooled)
    if is_aligned and name == _UNSCALE:
        for values in in_blocks(first.stored):  # On copies, only to look for infinities.
            call.run({id(first): values.clone()})
        first.mul_(call.args[2].reshape(()))
        return None
    if is_aligned and call.schema.is_elementwise and (copies := _laid_out(call, written)):
        return call.run(copies)
    if any(isinstance(tensor, StorageView) for tensor in written) or not call.schema.is_trusted:
        return NotImplemented
    if is_aligned and name == "equal" and len(call.pooled) == 2:
        return all(map(torch.equal, *(in_blocks(tensor.stored) for tensor in call.pooled)))
    if is_aligned and _reduces_all(call):
        results = [call.run({id(first): values}) for values in in_blocks(first.stored)]
        scalars = [result[0] if call.schema.takes_lists else result for result in results]
        return call.run({id(first): torch.stack(scalars)})
    # A small view is cheap to copy. Beside a whole copy that the caller holds, so is any other.
    most = max([first.stored.weights.core.budget.nbytes // 2, *(t.nbytes for t in call.ordinary)])
    spans = [tensor.place.span * tensor.dtype.itemsize for tensor in call.pooled]
    if max(spans) > most or any(tensor.dtype != tensor.stored.dtype for tensor in call.pooled):
        return NotImplemented
    return call.run({id(each): read_span(each.stored, each.place) for each in call.pooled})


def _laid_out(call: Call, written: list[Tensor]) -> dict[int, Tensor]:
    """Copy the ordinary operands of an operator in place into the pooled ones' layout, in which it
    runs by blocks. PEFT merges an adapter by adding a transposed matrix."""
    if not written or not all(isinstance(tensor, StorageView) for tensor in written):
        return {}
    place = call.pooled[0].place
    return {
        id(other): other.new_empty_strided(place.shape, place.strides).copy_(other)
        for other in call.ordinary
        if other.layout == torch.strided
        and other.shape == place.shape
        and other.stride() != place.strides
    }


def _reduces_all(call: Call) -> bool:
    if call.schema.name.removeprefix("_foreach_") not in _REDUCTIONS or call.ordinary:
        return False
    given = dict(zip(call.schema.arguments, call.args, strict=False)) | call.kwargs
    counts_nonzero = 0 in (given.get("ord"), given.get("p"))
    has_axes = given.get("dim") not in (None, []) or given.get("keepdim")
    return len(call.pooled) == 1 and not (counts_nonzero or has_axes)
