"""A tensor that records what is done to it, so that other libraries' loading code reads nothing."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from forebay.errors import UsageError
from forebay.memory.layouts import Strided
from forebay.memory.unbacked import on_meta
from forebay.memory.weights.sources import Cast, Computed, Joined, Source, View

_aten = torch.ops.aten
_CPU = torch.device("cpu")
_COPIES = (_aten.clone.default, _aten._to_copy.default)
_JOINS = (_aten.cat.default, _aten.stack.default)


class Unread(Tensor):
    """A view of a `Source`. Operators on it give other such tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _source: Source

    def __new__(cls, source: Source, like: Tensor | None = None) -> Self:
        if like is None:
            like = torch.empty(source.shape, dtype=source.dtype, device="meta")
        self: Self = cls._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=_CPU
        )
        self._source = source
        return self

    def source(self) -> Source:
        """Return this tensor's elements."""
        is_all = self.shape == self._source.shape and self.is_contiguous()
        return self._source if is_all else View(self._source, Strided.of(self))

    def _on_meta(self) -> Tensor:
        return on_meta(Strided.of(self), self._source.nbytes)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{'×'.join(map(str, self.shape))} {self.dtype} in a file>"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]

        def run(convert: Any, kind: type[Tensor]) -> Any:
            positional, named = tree_map_only(kind, convert, (args, kwargs))
            return func(*positional, **named)

        def compute() -> Any:
            return run(lambda tensor: tensor.source().load(), cls)

        if func in _COPIES:
            source, dtype = first.source(), kwargs.get("dtype") or first.dtype
            return cls(source if dtype == source.dtype else Cast(source, dtype))
        if func is _aten._unsafe_view.default or (func.is_view and func is not _aten.view.dtype):
            views = run(cls._on_meta, cls)
            return tree_map_only(Tensor, lambda view: cls(first._source, view), views)
        if func._schema.is_mutable and isinstance(first, cls):
            raise UsageError(
                f"This model's weights are converted in place ({func}), which needs them in RAM.\n"
                "Load it with its own from_pretrained, and give that to fb.offload_weights."
            )
        if func._schema.is_mutable or not all(
            isinstance(each, cls) for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)
        ):
            return compute()
        try:
            like = run(cls._on_meta, cls)
        except RuntimeError:  # The result's shape depends on values, or the call is wrong.
            return compute()
        if func in _JOINS:
            axis = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % like.ndim
            return cls(Joined([part.source() for part in first], axis, like))
        return cls(Computed(compute, like)) if isinstance(like, Tensor) else compute()


def take_unread(model: torch.nn.Module) -> dict[Tensor, Source]:
    """Put a meta tensor in the place of each unread one, and return their sources."""
    sources: dict[Tensor, Source] = {}
    for module in model.modules():
        tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers
        for table in tables:
            for name, tensor in table.items():
                if isinstance(tensor, Unread):
                    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                    if table is module._parameters:
                        empty = torch.nn.Parameter(empty, tensor.requires_grad)
                    table[name], sources[empty] = empty, tensor.source()
    return sources
