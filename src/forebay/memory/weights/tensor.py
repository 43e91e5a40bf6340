"""A tensor whose bytes are in a pool, and how each kind of operator runs on it.

A view has no bytes either, so autograd saves none when it saves a weight. An element-wise operator
on pooled tensors gives a pooled result, and any other an ordinary one.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from forebay.errors import UsageError
from forebay.memory.layouts import Strided
from forebay.memory.weights.deferred import Operator, catch_up, in_blocks, put_off
from forebay.memory.weights.pickling import reduced
from forebay.memory.weights.schemas import Call, Schema, mapped, schema_of
from forebay.memory.weights.storage import Claim, Storage, Weights

UNCOMPILED = "Leave the model uncompiled, or use fb.offload, which moves only activations."
_TRIAL_ELEMENTS = 2


def _has_no_address(*_: Any) -> NoReturn:
    raise UsageError(
        "This tensor is in a pool, so it has no address.\nTo write safetensors, use "
        "fb.save_weights(model, path). For an ordinary copy, call its cpu()."
    )


@dataclass(frozen=True)
class _Address:
    """Libraries compare addresses to find ties. Any other use raises."""

    storage: int
    offset: int
    __index__ = __int__ = __add__ = __mod__ = _has_no_address


class Pooled(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _claim: Claim

    def __new__(cls, storage: Storage, place: Strided) -> "Pooled":
        self: Pooled = cls._make_wrapper_subclass(
            cls,
            place.shape,
            place.strides,
            place.offset,
            dtype=place.dtype,
            device=storage.weights.device,
        )
        self._claim = storage.claim()
        return self

    @property
    def stored(self) -> Storage:
        return self._claim.storage

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback():
            raise UsageError(
                f"torch.compile cannot work on weights that are in a pool.\n{UNCOMPILED}"
            )
        call = Call(func, args, kwargs or {})
        first = next(each for each in call.tensors() if isinstance(each, Pooled))
        with first.stored.weights.lock:
            return _dispatch(call, schema_of(func))

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.device != self.device:
            raise UsageError(
                f"These weights are in a pool for {self.device}, and cannot move to {value.device}."
                "\nGive the Pool that device=, and leave the model where offload_weights puts it."
            )
        own = self.stored
        new = value if isinstance(value, Pooled) else pooled(value, own.weights, own.kind, own)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self._claim = new._claim

    def cpu(self, memory_format: Any = torch.preserve_format) -> Tensor:
        """An ordinary copy in RAM, also from a pool for the CPU."""
        like = torch.empty_like(_on_meta(self), device="cpu", memory_format=memory_format)
        return like.copy_(self)

    def numpy(self, *, force: bool = False) -> Any:
        """A copy, which cannot be written, since that would not change the weight."""
        (array := self.cpu().numpy(force=force)).flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def data_ptr(self) -> Any:
        return _Address(id(self.stored), int(self.storage_offset()) * self.dtype.itemsize)

    untyped_storage = storage = share_memory_ = _has_no_address

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, nn.Parameter):
            return torch._utils._rebuild_parameter, (
                self.detach(),
                self.requires_grad,
                OrderedDict(),
            )
        return reduced(self, self._claim)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{'×'.join(map(str, self.shape))} {self.dtype} in a pool>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        if isinstance(self, nn.Parameter):
            copy = nn.Parameter(copy, self.requires_grad)
            pool_gradients(copy)
        return copy


def pooled(
    tensor: Tensor,
    weights: Weights,
    kind: str,
    parent: Storage | None = None,
    *,
    is_own: bool = False,
) -> Pooled:
    """A copy of a dense tensor. With `is_own`, nothing else uses its memory, which is taken."""
    result = empty_like(tensor, weights, kind, parent)
    if Strided.of(result).strides != tensor.stride():
        tensor = torch.empty_like(tensor).copy_(tensor.detach())
    storage, values = result.stored, _elements(tensor.detach())
    with weights.lock:
        for block in range(len(storage.blocks)):
            storage.put(block, values[storage.part(block)], is_own=is_own)
    return result


def empty_like(
    tensor: Tensor, weights: Weights, kind: str, parent: Storage | None = None, dtype: Any = None
) -> Pooled:
    dtype, strides = dtype or tensor.dtype, torch.empty_like(_on_meta(tensor)).stride()
    storage = Storage(weights, tensor.numel(), dtype, kind, parent)
    return Pooled(storage, Strided(dtype, tensor.shape, strides, 0))


def pool_gradients(parameter: Tensor) -> None:
    """From now on, also if it is frozen and is thawed later."""
    if parameter.is_floating_point():
        is_trained = parameter.requires_grad
        parameter.requires_grad_().register_post_accumulate_grad_hook(pool_gradient)
        parameter.requires_grad_(is_trained)


def pool_gradient(parameter: Tensor, *, is_own: bool = True) -> None:
    assert isinstance(parameter, Pooled)
    gradient, own = parameter.grad, parameter.stored
    if isinstance(gradient, Pooled):
        gradient.stored.relabel("gradients")
    elif (
        type(gradient) is Tensor and gradient.layout == torch.strided and not gradient.requires_grad
    ):
        parameter.grad = pooled(gradient, own.weights, "gradients", own, is_own=is_own)


def in_order(tensor: Tensor) -> Iterator[Tensor]:
    """Any tensor's elements in row-major order, in pieces that each last until the next."""
    if not isinstance(tensor, Pooled):
        yield tensor.detach().reshape(-1)
    elif tensor.is_contiguous() and _covers(tensor):
        yield from in_blocks(tensor.stored)
    else:
        yield tensor.detach().cpu().reshape(-1)


def _on_meta(tensor: Tensor, count: int | None = None) -> Tensor:
    if count is None:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    whole = torch.empty(count, dtype=tensor.dtype, device="meta")
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _elements(tensor: Tensor) -> Tensor:
    """Those of a dense tensor, in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,))


def _covers(tensor: Pooled) -> bool:
    """Whether it has each element of its storage, once."""
    storage = tensor.stored
    is_all = tensor.numel() == storage.count and tensor.dtype == storage.dtype
    return is_all and (
        tensor.is_contiguous() or torch.empty_like(_on_meta(tensor)).stride() == tensor.stride()
    )


def _dispatch(call: Call, schema: Schema) -> Any:
    first = call.args[0] if call.args else None
    if schema.changes_shape and isinstance(first, Pooled):
        raise UsageError(
            f"{schema.name} changes a tensor's shape in place, and this one is in a pool.\n"
            "Do that before offload_weights, or use the form that returns a new tensor."
        )
    if schema.is_view and schema.is_composite:  # Under inference_mode. It may be a copy after all.
        return call.func.decompose(*call.args, **call.kwargs)
    if schema.is_view and isinstance(first, Pooled) and schema.name != "_neg_view":
        return _view(call, first)
    if schema.takes_lists and len(first or ()) > 1:
        results = [_dispatch(call.at(place), schema) for place in range(len(call.args[0]))]
        return None if results[0] is None else [each for own in results for each in own]
    operands = [each for each in call.tensors() if isinstance(each, Pooled)]
    if not operands:
        return call()
    if schema.name.startswith("new_") or (
        schema.name.endswith("_like") and "meta" in str(call.kwargs.get("device"))
    ):
        return call.mapped(lambda t: _without_values(t, schema), Pooled)()
    if schema.name == "copy_" and _copy_out(*call.args[:2]):
        return first
    if (schema.is_elementwise or schema.is_filled_like) and _is_aligned(call, operands):
        return (_filled if schema.is_filled_like else _elementwise)(call, schema, operands)
    return _run_whole(call, schema, operands)


def _copy_out(target: Tensor, source: Tensor) -> bool:
    """Into an ordinary tensor of the same layout, a block at a time. Returns whether it was."""
    is_alike = (target.shape, target.stride()) == (source.shape, source.stride())
    if isinstance(target, Pooled) or not (
        isinstance(source, Pooled) and is_alike and _covers(source)
    ):
        return False
    for block, values in enumerate(in_blocks(source.stored)):
        _elements(target)[source.stored.part(block)] = values
    return True


def _without_values(tensor: Pooled, schema: Schema) -> Tensor:
    is_like = schema.name.endswith("_like")
    return _on_meta(tensor) if is_like else torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def _view(call: Call, first: Pooled) -> Any:
    storage = first.stored
    count = storage.count * storage.dtype.itemsize // first.dtype.itemsize
    shapes = call.func(_on_meta(first, count), *call.args[1:], **call.kwargs)
    is_other = first.is_inference() != torch.is_inference_mode_enabled()
    with torch.inference_mode(first.is_inference()) if is_other else contextlib.nullcontext():
        return mapped(shapes, lambda like: Pooled(storage, Strided.of(like)))


def _is_scalar(tensor: Tensor) -> bool:
    return not isinstance(tensor, Pooled) and tensor.numel() == 1 and tensor.ndim <= 1


def _is_aligned(call: Call, operands: list[Pooled]) -> bool:
    """Whether an element is at the same place in each tensor, and all that is written is pooled."""
    first, written = operands[0], call.written()
    weights, kwargs = first.stored.weights, call.kwargs
    formats = (
        None,
        torch.preserve_format,
        torch.contiguous_format if first.is_contiguous() else None,
    )
    if (
        kwargs.get("memory_format") not in formats
        or kwargs.get("device") not in (None, first.device)
        or kwargs.get("layout") not in (None, torch.strided)
        or kwargs.get("pin_memory")
        or not all(isinstance(each, Pooled) for each in written)
        or not all(each.stored.weights is weights and _covers(each) for each in operands)
    ):
        return False
    return all(
        (isinstance(each, Pooled) or (written and type(each) in (Tensor, nn.Parameter)))
        and each.layout == torch.strided
        and each.shape == first.shape
        and (each.stride() == first.stride() or (each.is_contiguous() and first.is_contiguous()))
        for each in call.tensors()
        if not _is_scalar(each)
    )


def _filled(call: Call, schema: Schema, operands: list[Pooled]) -> Pooled:
    own = operands[0].stored
    result = empty_like(operands[0], own.weights, own.kind, own, call.kwargs.get("dtype"))
    if (value := schema.fill_value(call.args)) is not None:
        storage = result.stored
        put_off(Operator(lambda blocks, _: blocks[storage].fill_(value), {storage: True}))
    return result


class _Ordinary(NamedTuple):
    """An operand that is not pooled."""

    elements: Tensor


def _elementwise(call: Call, schema: Schema, operands: list[Pooled]) -> Any:
    first, written = operands[0], call.written()
    writes = dict.fromkeys((each.stored for each in operands), False)
    writes |= {each.stored: True for each in written if isinstance(each, Pooled)}

    def stand_in(tensor: Tensor) -> Any:
        if isinstance(tensor, Pooled):
            return tensor.stored
        # An optimiser changes its count of steps and its rate in place.
        own = tensor.detach()
        return own.clone() if _is_scalar(tensor) else _Ordinary(_elements(own))

    kept = call.mapped(stand_in)  # It holds no claim, so that temporaries are seen to be dropped.

    def run(blocks: dict[Storage, Tensor], part: slice) -> Any:
        def block(own: Storage | _Ordinary) -> Tensor:
            return blocks[own] if isinstance(own, Storage) else own.elements[part]

        result = kept.mapped(block, Storage | _Ordinary)()
        return result[0] if isinstance(result, list) else result

    result = None
    if (
        not schema.is_fused
    ):  # A trial gives the result's dtype, and raises now what would be raised.
        ones = {s: torch.ones(_TRIAL_ELEMENTS, dtype=s.dtype, device=first.device) for s in writes}
        trial, own = run(ones, slice(_TRIAL_ELEMENTS)), first.stored
        result = None if written else empty_like(first, own.weights, own.kind, own, trial.dtype)
    is_replaced = schema.overwrites and sum(e.stored is first.stored for e in operands) == 1
    made = None if result is None else result.stored
    put_off(Operator(run, writes, made, first.stored if is_replaced else None))
    if not all(isinstance(each, Pooled) or _is_scalar(each) for each in call.tensors()):
        catch_up(first.stored)  # An ordinary tensor may change, or take memory, while it waits.
    if not call.func._schema.returns:
        return None
    return written[0] if written else [result] if schema.takes_lists else result


def _run_whole(call: Call, schema: Schema, operands: list[Pooled]) -> Any:
    writes = dict.fromkeys((each.stored for each in operands), False)
    writes |= {each.stored: True for each in call.written() if isinstance(each, Pooled)}
    sizes = [(storage.count, storage.dtype.itemsize) for storage in writes]
    operands[0].stored.weights.require(sizes, f"{schema.name} on these weights")
    for storage in writes:
        catch_up(storage)
    with contextlib.ExitStack() as locks:
        values = {s: locks.enter_context(s.whole(writes=flag)) for s, flag in writes.items()}
        real = {id(each): Strided.of(each).view(values[each.stored]) for each in operands}
        result = call.mapped(lambda each: real[id(each)], Pooled)()
    given = {id(real[id(each)]): each for each in operands}
    return mapped(result, lambda each: given.get(id(each), each))
