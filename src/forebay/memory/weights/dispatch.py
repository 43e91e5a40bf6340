"""Choose how each operator runs on pooled tensors.

An element-wise operator on pooled tensors gives a pooled result, and any other an ordinary one.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from forebay._system.held_signals import held_signals
from forebay.errors import ForebayError
from forebay.memory.layouts import Strided
from forebay.memory.schemas import schema_of
from forebay.memory.unbacked import on_meta
from forebay.memory.weights import elementwise
from forebay.memory.weights.calls import Call, map_results, replace_arguments
from forebay.memory.weights.deferred import in_blocks
from forebay.memory.weights.oversize import run_oversize
from forebay.memory.weights.resident import run_resident
from forebay.memory.weights.sharing import ordinary_alias, stop_sharing
from forebay.memory.weights.views import StorageView, dense_order, elements, run_view
from forebay.memory.weights.whole import run_whole, shape_change_error

# In evaluation, torch's transformer layers pass all their weights to one of these.
_LAYERS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")


def dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    schema = schema_of(func)
    if schema.is_view and not schema.is_composite and isinstance(args[0], StorageView):
        return run_view(func, args[0], args[1:], kwargs)
    call = Call(func, schema, args, kwargs)
    return _run_on_lists(call) if schema.takes_lists else _run(call)


def _run_on_lists(call: Call) -> Any:
    schema, count, results = call.schema, len(call.args[0]), []
    # Ctrl-C must not leave only some of the tensors updated, which it does not in plain torch.
    with held_signals if schema.written else contextlib.nullcontext():
        if schema.name.startswith("_foreach_"):  # torch leaves this to the kernel.
            torch.autograd.graph.increment_version(call.written())
        try:
            for position in range(count):
                results.append(_run(call.at(position)))
        except ForebayError as error:
            if results and schema.written:
                error.add_note(
                    f"{schema.name} has updated the first {len(results)} of its {count} tensors."
                )
            raise
    return None if schema.returns_nothing else [each for part in results for each in part]


def _run(call: Call) -> Any:
    schema = call.schema
    if not call.pooled:
        return call.run({})
    if not schema.is_trusted:
        if schema.is_composite and not any(tensor.is_nested for tensor in call.ordinary):
            # Under inference_mode, operators arrive before torch has taken them apart.
            return _run_kernel(call, DispatchKey.CompositeImplicitAutograd, {})
        if schema.name in _LAYERS:
            return _run_layer(call)
    if schema.changes_shape:
        return _run_shape_change(call)
    first, written = call.pooled[0], call.written()
    for tensor in written:
        if isinstance(tensor, StorageView):
            tensor.stored.writes += 1
    is_aligned = (schema.is_elementwise or schema.is_filled_like) and elementwise.can_defer(
        call, written
    )
    can_defer = is_aligned and schema.is_elementwise
    is_cast = schema.name == "_to_copy" and call.kwargs.get("dtype") not in (None, first.dtype)
    is_read = schema.is_trusted and not (written or schema.needs_no_values)
    if (can_defer or is_read) and not is_cast:
        result = run_resident(call, written, is_elementwise=can_defer)
        if result is not NotImplemented:
            return result
    with first.stored.weights:
        for tensor in call.pooled:
            tensor.stored.enter_pool()
            if not stop_sharing(tensor.stored):
                return _run_on_alias(call, tensor)
        if can_defer:
            return (
                elementwise.run_cast(call)
                if is_cast
                else elementwise.run_elementwise(call, written)
            )
        if is_aligned:
            return elementwise.run_filled_like(call)
        if schema.needs_no_values:
            return _run_without_values(call)
        if schema.name == "copy_" and _copy_out(*call.args[:2]):
            return call.args[0]
        fits = first.stored.weights.can_hold({tensor.stored for tensor in call.pooled})
        if not fits and (result := run_oversize(call, written)) is not NotImplemented:
            return result
        return run_whole(call, written)


def _run_kernel(call: Call, key: DispatchKey, replacements: dict[int, Tensor]) -> Any:
    """Run a C++ kernel that only calls other operators, each of which comes back to `dispatch`."""
    args, kwargs = replace_arguments(call.args, call.kwargs, replacements)
    return call.func._op_dk(key, *args, **kwargs)


def _run_layer(call: Call) -> Any:
    """Need one matrix at a time, as in training. The kernel reads the other tensors directly."""
    copies = {
        id(tensor): torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(
            tensor
        )
        for tensor in call.pooled
        if tensor.ndim != 2
    }
    source = call.args[0]
    key = ("NestedTensor" if source.is_nested else "") + source.device.type.upper()
    return _run_kernel(call, getattr(DispatchKey, key), copies)


def _run_shape_change(call: Call) -> Any:
    if isinstance(call.args[0], StorageView):
        raise shape_change_error(call.schema.name)
    if call.schema.name == "set_":
        return call.run({id(tensor): ordinary_alias(tensor) for tensor in call.pooled})
    return _run_without_values(call)


def _run_on_alias(call: Call, tensor: StorageView) -> Any:
    """Run an operator again, with an ordinary tensor for one whose memory is shared."""
    alias = ordinary_alias(tensor)
    args, kwargs = replace_arguments(call.args, call.kwargs, {id(tensor): alias})
    result = _run(Call(call.func, call.schema, args, kwargs))
    return map_results(result, lambda each: tensor if each is alias else each)


def _run_without_values(call: Call) -> Any:
    """Run an operator such as `new_zeros` or `rand_like`, which reads only shapes and dtypes."""
    first = call.pooled[0]
    if call.schema.name.startswith("new_"):
        return call.run({id(first): torch.empty(0, dtype=first.dtype, device=first.device)})
    if call.schema.needs_no_values:
        call.kwargs = call.kwargs | {"device": call.kwargs.get("device") or first.device}
    return call.run({id(each): on_meta(each.place, each.stored.nbytes) for each in call.pooled})


def _copy_out(target: Tensor, source: Tensor) -> bool:
    """Copy into an ordinary tensor of the same layout, by blocks. Returns whether that could be."""
    if type(target) is not Tensor or target.layout != torch.strided:
        return False
    assert isinstance(source, StorageView)
    if source.order is None or source.order != dense_order(Strided.of(target)):
        return False
    for block, values in enumerate(in_blocks(source.stored)):
        elements(target)[source.stored.part(block)] = values
    return True
