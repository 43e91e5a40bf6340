"""What forebay knows of one of torch's operators, which decides how it runs on unbacked tensors."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tag

_FUSED_OPTIMIZER = re.compile(r"_fused_(adamw?|sgd|adagrad)_")
_OVERWRITING = ("copy_", "zero_", "fill_")
_POINTWISE_WITHOUT_TAG = ("_to_copy", "copy", "zero", "fill", "lerp")
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_VIEWS_WITHOUT_TAG = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
FILLS = {"empty_like": None, "zeros_like": 0, "ones_like": 1}
# A schema may hide a write, as those of collectives do. It is believed only for these operators,
# and for those that torch tags as pointwise, as reductions or as part of its core set.
_TRUSTED = re.compile(
    r"(add|badd)?b?m[mv]|_addmm_activation|dot|matmul|linear|equal|_local_scalar_dense"
    r"|(conv[123]d|convolution|embedding|_embedding_bag|index|index_select|mkldnn_rnn_layer)"
    r"(_backward|_forward_only)?|(native_|cudnn_|_fused_)?(layer|group|rms|batch)_norm(_backward)?"
    r"|(linalg_vector_)?norm|sum|stack|isnan|isinf|allclose|isclose"
)
_TRUSTED_TAGS = {Tag.pointwise, Tag.core, getattr(Tag, "reduction", Tag.core)}
_HIDDEN_WRITES = ("running_mean", "running_var")


@dataclass(frozen=True, slots=True)
class Schema:
    """The facts about one overload of an operator."""

    name: str
    arguments: tuple[str, ...]
    written: tuple[tuple[int, str], ...]
    """The positions and names of the arguments that it is known to write to."""
    is_trusted: bool
    """Whether it is known to write to no other argument, and to return no alias of one."""
    is_view: bool
    is_composite: bool
    changes_shape: bool
    takes_lists: bool
    """Whether it does the same to each position of several lists."""
    is_elementwise: bool
    overwrites: bool
    """Whether it does not read the old values of its first argument."""
    divides: bool
    is_filled_like: bool
    needs_no_values: bool
    returns_nothing: bool


@functools.cache
def schema_of(func: Any) -> Schema:
    name, arguments = func.overloadpacket.__name__, func._schema.arguments
    is_aten = func.namespace == "aten"
    is_fused = is_aten and bool(_FUSED_OPTIMIZER.fullmatch(name))
    takes_lists = is_fused or (is_aten and "_foreach_" in name)
    plain = name.removeprefix("_foreach_").removesuffix("_")
    tags = _tags_of_overloads(plain) if name.startswith("_foreach_") else set(func.tags)
    is_pointwise = is_fused or plain in _POINTWISE_WITHOUT_TAG or Tag.pointwise in tags
    returns = [str(each.type) for each in func._schema.returns]
    is_view = is_aten and (func.is_view or name in _VIEWS_WITHOUT_TAG)
    return Schema(
        name,
        tuple(each.name for each in arguments),
        written=tuple(
            (position, each.name)
            for position, each in enumerate(arguments)
            if (each.alias_info and each.alias_info.is_write) or each.name in _HIDDEN_WRITES
        ),
        is_trusted=is_aten
        and not is_view
        and bool(is_pointwise or tags & _TRUSTED_TAGS or _TRUSTED.fullmatch(plain)),
        is_view=is_view,
        is_composite=torch._C._dispatch_has_kernel_for_dispatch_key(
            func.name(), "CompositeImplicitAutograd"
        ),
        changes_shape=Tag.inplace_view in tags and name != "detach_",
        takes_lists=takes_lists,
        is_elementwise=is_aten
        and is_pointwise
        and Tag.nondeterministic_seeded not in tags
        and returns in ([], ["Tensor"], ["List[Tensor]"]),
        overwrites=name.removeprefix("_foreach_") in _OVERWRITING,
        divides=plain in _DIVISIONS,
        is_filled_like=is_aten and (name in FILLS or name == "full_like"),
        needs_no_values=is_aten and (name.startswith("new_") or name.endswith("_like")),
        returns_nothing=not returns,
    )


def _tags_of_overloads(name: str) -> set[Tag]:
    """`_foreach_max` is a reduction, though one overload of `max` is pointwise."""
    packet: Any = getattr(torch.ops.aten, name, None) if name != "max" else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return {tag for overload in overloads for tag in overload.tags}
