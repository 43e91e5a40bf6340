"""What torch's schema of an operator says about how to run it on pooled tensors."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_FUSED = re.compile(r"_fused_(adamw?|sgd|adagrad)_")
_OVERWRITING = ("copy_", "zero_", "fill_")
_UNTAGGED = ("_to_copy", "copy", "zero", "fill", "lerp")
_FILLS = {"empty_like": None, "zeros_like": 0, "ones_like": 1}


@dataclass(frozen=True)
class Schema:
    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    is_view: bool
    is_composite: bool
    changes_shape: bool
    takes_lists: bool
    """Whether it does the same to each place of several lists."""
    is_elementwise: bool

    @property
    def is_fused(self) -> bool:
        return bool(_FUSED.fullmatch(self.name))

    @property
    def overwrites(self) -> bool:
        return self.name.removeprefix("_foreach_") in _OVERWRITING

    @property
    def is_filled_like(self) -> bool:
        return self.name in _FILLS or self.name == "full_like"

    def fill_value(self, args: tuple[Any, ...]) -> Any:
        return _FILLS[self.name] if self.name in _FILLS else args[1]


@functools.cache
def schema_of(func: Any) -> Schema:
    name, arguments = func.overloadpacket.__name__, func._schema.arguments
    is_fused = bool(_FUSED.fullmatch(name))
    if name.startswith("_foreach_"):
        plain = name.removeprefix("_foreach_").removesuffix("_")
        packet = getattr(aten, plain, None) if plain != "max" else None
        tags = (
            [tag for each in packet.overloads() for tag in getattr(packet, each).tags]
            if packet
            else []
        )
    else:
        plain, tags = name.removesuffix("_"), func.tags
    is_pointwise = is_fused or plain in _UNTAGGED or torch.Tag.pointwise in tags
    return Schema(
        name,
        tuple(each.name for each in arguments),
        tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write),
        is_view=func.is_view or name == "_unsafe_view",
        is_composite=func.has_kernel_for_dispatch_key(
            torch._C.DispatchKey.CompositeImplicitAutograd
        ),
        changes_shape=torch.Tag.inplace_view in func.tags and name != "detach_",
        takes_lists=is_fused or "_foreach_" in name,
        is_elementwise=is_pointwise
        and torch.Tag.nondeterministic_seeded not in tags
        and [str(each.type) for each in func._schema.returns] in ([], ["Tensor"], ["List[Tensor]"]),
    )


@dataclass(frozen=True, eq=False)
class Call:
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        return list(_tensors([*self.args, *self.kwargs.values()]))

    def written(self) -> list[Tensor]:
        schema = schema_of(self.func)
        given = dict(zip(schema.arguments, self.args, strict=False)) | self.kwargs
        return list(_tensors([given.get(name) for name in schema.written]))

    def mapped(self, change: Callable[[Any], Any], kind: Any = Tensor) -> "Call":
        """With each argument of this kind changed, also within lists."""
        kwargs = {name: mapped(value, change, kind) for name, value in self.kwargs.items()}
        return Call(self.func, mapped(self.args, change, kind), kwargs)

    def at(self, place: int) -> "Call":
        """Of an operator that takes lists: the call for just one place in them."""

        def one(name: str, value: Any) -> Any:
            is_list = isinstance(value, list | tuple) or name == "scalars"
            return value[place : place + 1] if is_list else value

        args = map(one, schema_of(self.func).arguments, self.args)
        return Call(self.func, tuple(args), {n: one(n, value) for n, value in self.kwargs.items()})

    def __call__(self) -> Any:
        return self.func(*self.args, **self.kwargs)


def mapped(value: Any, change: Callable[[Any], Any], kind: Any = Tensor) -> Any:
    """torch's `tree_map` leaves a cycle, which would hold every tensor until Python collects it."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(mapped(each, change, kind) for each in value)
    return value


def _tensors(values: list[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(list(value))
