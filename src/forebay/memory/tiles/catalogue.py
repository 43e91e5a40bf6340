"""Choose the rule for each function of torch that meets a tiled tensor, or that could make one."""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from forebay.errors import UsageError
from forebay.memory.pool import Pool
from forebay.memory.tiles import attention, dropout, elementwise, losses, products, reductions
from forebay.memory.tiles.tensor import (
    TiledTensor,
    allow_whole,
    ordinary,
    replace_tiled,
    tiled_among,
)
from forebay.memory.tiles.tiler import CannotTile, Tiler
from forebay.memory.unbacked import Unbacked

_ELEMENTWISE = """
    abs add addcdiv addcmul celu clamp clamp_max clamp_min clip cos div divide elu eq erf exp expm1
    ge gelu gt hardsigmoid hardswish hardtanh isfinite isinf isnan le leaky_relu lerp log log1p log2
    logical_and logical_not logical_or logsigmoid lt masked_fill maximum minimum mish mul multiply
    nan_to_num ne neg negative pow reciprocal relu relu6 rsqrt rsub selu sigmoid sign silu sin
    softplus sqrt square sub subtract tanh true_divide xlogy
"""
_OPERATORS = "add radd sub rsub mul rmul truediv rtruediv rdiv pow rpow neg abs invert and or xor"
_COMPARISONS = "eq ne lt le gt ge"
_IN_PLACE_OPERATORS = "iadd isub imul itruediv idiv ipow"
_NEED_AN_ADDRESS = """
    numpy __array__ tolist cpu pin_memory data_ptr untyped_storage storage _typed_storage __dlpack__
    __reduce_ex__ __deepcopy__ __repr__ __format__ apply_ map_ map2_ share_memory_ is_shared
"""


def _functions(names: str, form: str = "{}") -> list[Any]:
    """Return what has one of these names in `torch`, `torch.nn.functional` or `Tensor`."""
    places = torch, functional, Tensor
    found = (getattr(place, form.format(name), None) for name in names.split() for place in places)
    return [function for function in found if callable(function)]


def _where(tiler: Tiler, func: Any, first: Any, second: Any, third: Any, /) -> Any:
    return elementwise.elementwise(tiler, func, first, second, third)


def _rules(*pairs: tuple[Callable[..., Any], list[Any]]) -> dict[Any, Callable[..., Any]]:
    return {function: rule for rule, functions in pairs for function in functions}


STARTING_RULES = _rules(
    (products.linear, [functional.linear]),
    (products.matmul, _functions("matmul __matmul__ mm bmm")),
    (products.addmm, _functions("addmm")),
    (attention.attention, [functional.scaled_dot_product_attention]),
)
"""The rules that also apply when all arguments are ordinary tensors."""

_RULES = STARTING_RULES | _rules(
    (elementwise.elementwise, _functions(_ELEMENTWISE)),
    (elementwise.elementwise, _functions(f"{_OPERATORS} {_COMPARISONS}", "__{}__")),
    (elementwise.elementwise, _functions("float double half bfloat16 type")),
    (elementwise.elementwise_in_place, _functions(_ELEMENTWISE, "{}_")),
    (elementwise.elementwise_in_place, _functions(_IN_PLACE_OPERATORS, "__{}__")),
    (_where, _functions("where")),
    (elementwise.convert_like, _functions("to type_as")),
    (elementwise.normalize_rows, [functional.layer_norm, functional.rms_norm]),
    (elementwise.contiguous, _functions("contiguous")),
    (elementwise.reshape, _functions("reshape flatten")),
    (dropout.dropout, [functional.dropout]),
    (reductions.reduce, _functions("sum mean amax amin logsumexp any all")),
    (reductions.extreme, _functions("max min argmax argmin")),
    (reductions.topk, _functions("topk")),
    (reductions.softmax, _functions("softmax log_softmax")),
    (reductions.gather, _functions("gather")),
    (reductions.take_along_dim, _functions("take_along_dim")),
    (reductions.getitem, [Tensor.__getitem__]),
    (losses.class_loss, [functional.cross_entropy, functional.nll_loss]),
    (losses.elementwise_loss, [functional.kl_div, functional.mse_loss, functional.l1_loss]),
    (losses.elementwise_loss, [functional.binary_cross_entropy_with_logits]),
)
_WITH_ADDRESS = {getattr(Tensor, name) for name in _NEED_AN_ADDRESS.split()}
_WRITE_BY_ADDRESS = (Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.data_ptr)
_OBSERVERS = (Tensor.retain_grad, Tensor.register_hook, torch.autograd.grad)

_signature = functools.cache(inspect.signature)
_tilers: weakref.WeakKeyDictionary[Pool, Tiler] = weakref.WeakKeyDictionary()


def tiler_of(pool: Pool) -> Tiler:
    return _tilers.get(pool) or _tilers.setdefault(pool, Tiler(pool._core, call))


def by_rule(tiler: Tiler, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a function in tiles, or return `NotImplemented` if no rule covers the call."""
    if not (rule := _RULES.get(func)):
        return NotImplemented
    try:
        _signature(rule).bind(tiler, func, *args, **kwargs)
    except TypeError:
        return NotImplemented
    with torch._C.DisableTorchFunction():
        try:
            return rule(tiler, func, *args, **kwargs)
        except CannotTile:
            return NotImplemented


def call(tiler: Tiler, func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run any function of torch that has a tiled tensor among its arguments."""
    name = getattr(func, "__name__", "an operator")
    is_foreign = any(kind is not Tensor and not issubclass(kind, Unbacked) for kind in types)
    outer, tiler.function_name = tiler.function_name, name.strip("_")
    try:
        if not is_foreign and (result := by_rule(tiler, func, args, kwargs)) is not NotImplemented:
            return result
        if _must_alias(func, args[0] if args else None, kwargs):
            with torch._C.DisableTorchFunction():
                allow_whole(args[0])
                args[0].source.whole(name)
            if func is Tensor.cpu:
                return args[0]
        if func not in _OBSERVERS and (
            is_foreign or func in _WITH_ADDRESS or _only_reads(name, kwargs)
        ):
            with torch._C.DisableTorchFunction():
                args, kwargs = replace_tiled((tuple(args), kwargs), _made_ordinary)
            if not tiled_among(args, kwargs):
                return func(*args, **kwargs)
        if func in _OBSERVERS:
            for tensor in tiled_among(args[1:2], kwargs.get("inputs")) or tiled_among(args[0]):
                tensor.source.node.is_observed = True
        elif func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise UsageError(
                "This activation is computed in tiles, so it has no data to replace.\n"
                "Use copy_(), or pass tile=False to fb.offload."
            )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    finally:
        tiler.function_name = outer


def _must_alias(func: Any, first: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call would go wrong on a copy of a tiled tensor, or apart from its history."""
    if not isinstance(first, TiledTensor):
        return False
    if func is Tensor.cpu:  # torch returns the tensor itself.
        return first.is_cpu and first.requires_grad and torch.is_grad_enabled() and not kwargs
    return func in _WRITE_BY_ADDRESS


def _made_ordinary(tensor: TiledTensor) -> Tensor:
    allow_whole(tensor)
    return ordinary(tensor)


def _only_reads(name: str, kwargs: dict[str, Any]) -> bool:
    return "out" not in kwargs and not kwargs.get("inplace") and _returns_new_tensors(name)


@functools.cache
def _returns_new_tensors(name: str) -> bool:
    """Whether the function of this name needs values, and neither writes nor returns a view.

    Such a function can be given an ordinary copy of a small part, whose gradient is small too.
    """
    if name.startswith(("_", "new_")) or name.endswith(("_like", "_as", "dropout")):
        return False
    if (packet := getattr(torch.ops.aten, name, None)) is None or not callable(packet):
        return False
    schemas = [getattr(packet, overload)._schema for overload in packet.overloads()]
    results = [
        each
        for schema in schemas
        if not any(argument.is_out for argument in schema.arguments)
        for each in schema.returns
    ]
    makes_tensor = any("Tensor" in str(each.type) for each in results)
    return makes_tensor and not any(each.alias_info for each in results)
