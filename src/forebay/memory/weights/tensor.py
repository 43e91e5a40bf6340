"""A tensor whose bytes are in a pool, as Python code sees it.

A view has no bytes either, so autograd saves none when it saves a weight.
"""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from forebay.errors import UsageError
from forebay.memory.layouts import Strided
from forebay.memory.unbacked import GradientSum, on_meta
from forebay.memory.weights import parts
from forebay.memory.weights.addresses import Address, StorageOutline, has_no_address
from forebay.memory.weights.deferred import store_casts
from forebay.memory.weights.dispatch import dispatch
from forebay.memory.weights.pickling import reduced
from forebay.memory.weights.pieces import fill_from, row_major
from forebay.memory.weights.sharing import ordinary_alias, storage_shared_with
from forebay.memory.weights.storage import Storage, Weights
from forebay.memory.weights.views import StorageView, dense_order, elements

UNCOMPILED = "Leave the model uncompiled, or use fb.offload, which moves only activations."
_GRAD: Any = Tensor.grad


def refuse_compiling() -> None:
    if torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback():
        raise UsageError(f"torch.compile cannot work on weights that are in a pool.\n{UNCOMPILED}")


class Pooled(StorageView):
    """A weight, gradient or optimizer state whose values are in a pool."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    has_users_gradient = False
    """Whether the caller has assigned `grad`, which then stays the caller's tensor."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        refuse_compiling()
        return dispatch(func, args, kwargs or {})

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
        with self.stored.weights:
            if not isinstance(value, Pooled):
                storage = storage_shared_with(value, self.stored)
                value = Pooled(storage, Strided.of(value)._replace(offset=0))
            store_casts(value.stored, writes=False)  # After `model.half()`, the old dtype goes.
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
            self.claim, self.stored = value.claim, value.stored
            self.place, self.order = value.place, value.order

    def _set_grad(self, value: Tensor | None) -> None:
        _GRAD.__set__(self, value)
        self.has_users_gradient = value is not None and not isinstance(value, Pooled)

    grad = property(_GRAD.__get__, _set_grad, _GRAD.__delete__)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        source, *rest = *args, *kwargs.values(), None
        is_recorded = self.requires_grad and torch.is_grad_enabled()
        if len(rest) != 1 or not isinstance(source, Tensor) or is_recorded:
            return super().set_(*args, **kwargs)
        self.data = source
        torch.autograd.graph.increment_version(self)
        return self

    def ordinary_alias(self) -> Tensor:
        return ordinary_alias(self)

    def read_part(self, rows: slice, columns: slice) -> Tensor:
        return parts.read_part(self, rows, columns)

    def new_gradient(self) -> GradientSum:
        return parts.PooledGradient(self)

    def revision(self) -> Hashable:
        return weakref.ref(self.stored), self.stored.writes

    def cpu(self, memory_format: Any = torch.preserve_format) -> Tensor:
        """Return an ordinary copy in RAM, also from a pool for the CPU."""
        like = on_meta(self.place, self.stored.nbytes)
        return torch.empty_like(like, device="cpu", memory_format=memory_format).copy_(self)

    def numpy(self, *, force: bool = False) -> Any:
        """Return a copy that is read-only, since writing to it would not change the weight."""
        (array := self.cpu().numpy(force=force)).flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def data_ptr(self) -> Any:
        return Address(id(self.stored), self.place.offset * self.dtype.itemsize)

    def untyped_storage(self) -> Any:
        return StorageOutline(self.claim)

    storage = share_memory_ = __dlpack__ = apply_ = map_ = map2_ = has_no_address

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, nn.Parameter):
            arguments = self.detach(), self.requires_grad, OrderedDict[str, Any]()
            return torch._utils._rebuild_parameter, arguments
        if self.place.is_conj or self.place.is_neg:
            return self.cpu().__reduce_ex__(protocol)
        return reduced(self, self.claim)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.ndim == 0:
            return repr(self.detach().cpu())
        return f"<{'×'.join(map(str, self.shape))} {self.dtype} in a pool>"

    def __format__(self, format_spec: str) -> str:
        return format(self.detach().item() if self.ndim == 0 else repr(self), format_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if isinstance(self, nn.Parameter):
            pool_gradients(parameter := nn.Parameter(self.detach().clone(), self.requires_grad))
            return parameter
        # As in plain torch, the copies of tensors that share a storage share one too.
        if (key := id(storage := self.stored)) not in memo:
            flat = Pooled(storage, Strided(storage.dtype, (storage.count,), (1,), 0))
            memo[key] = flat.clone()
        values = memo[key]
        is_pooled = isinstance(values, Pooled)
        copy = Pooled(values.stored, self.place) if is_pooled else self.place.view(values)
        return copy.requires_grad_(self.requires_grad)


def pooled(
    tensor: Tensor,
    weights: Weights,
    kind: str,
    parent: Storage | None = None,
    *,
    adopt: bool = False,
) -> Pooled:
    """Return a pooled copy of a tensor. With `adopt`, its memory is taken over if it can be."""
    tensor = tensor.detach()
    result = empty_like(tensor, weights, kind, parent)
    if result.place.strides != tensor.stride() or tensor.is_neg() or tensor.is_conj():
        tensor = torch.empty_like(tensor).copy_(tensor)
    with weights:
        result.stored.fill(elements(tensor), adopt=adopt)
    return result


def from_pieces(pieces: Iterable[Tensor], like: Tensor, weights: Weights, kind: str) -> Pooled:
    """Return a contiguous tensor of the shape and dtype of `like`, with these elements."""
    result = empty_like(torch.empty(like.shape, dtype=like.dtype, device="meta"), weights, kind)
    fill_from(result.stored, pieces)
    return result


def empty_like(
    tensor: Tensor, weights: Weights, kind: str, parent: Storage | None = None
) -> Pooled:
    place = Strided(tensor.dtype, tensor.shape, tensor.stride(), 0)
    if not dense_order(place):
        place = Strided.of(torch.empty_like(tensor, device="meta"))
    return Pooled(Storage(weights, tensor.numel(), tensor.dtype, kind, parent), place)


def pool_gradients(parameter: Tensor) -> None:
    """Pool a parameter's gradients from now on, also if it is frozen and is thawed later."""
    if isinstance(parameter, Pooled) and parameter.is_floating_point():
        is_trained = parameter.requires_grad
        parameter.requires_grad_().register_post_accumulate_grad_hook(pool_gradient)
        parameter.requires_grad_(is_trained)


def pool_gradient(parameter: Tensor, *, adopt: bool = True) -> None:
    assert isinstance(parameter, Pooled)
    gradient, storage = parameter.grad, parameter.stored
    if isinstance(gradient, Pooled):
        gradient.stored.relabel("gradients")
    elif (
        type(gradient) is Tensor
        and gradient.layout == torch.strided
        and not (gradient.requires_grad or parameter.has_users_gradient)
    ):
        parameter.grad = pooled(gradient, storage.weights, "gradients", storage, adopt=adopt)


def in_order(tensor: Tensor) -> Iterator[Tensor]:
    """Yield any tensor's elements in row-major order, in pieces."""
    if not isinstance(tensor, Pooled):
        yield tensor.detach().reshape(-1)
    elif tensor.dtype == tensor.stored.dtype and not (tensor.is_conj() or tensor.is_neg()):
        yield from row_major(tensor.stored, tensor.place)
    else:
        yield tensor.detach().cpu().reshape(-1)
