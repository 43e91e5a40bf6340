"""`fb.offload_weights`: put a model's parameters into a pool."""

import itertools
import os
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from forebay._system.arrays import return_freed_memory
from forebay._system.held_signals import held_signals
from forebay._system.local_paths import local_path
from forebay.errors import UsageError
from forebay.memory.layouts import Strided, count_owners
from forebay.memory.pool import Pool
from forebay.memory.tiles.catalogue import tiler_of
from forebay.memory.unbacked import watch_data_assignments
from forebay.memory.weights import checkpoints
from forebay.memory.weights.ddp import note_small_model
from forebay.memory.weights.large import LargePooled
from forebay.memory.weights.optimizers import REPLACEMENT, watch_optimizers
from forebay.memory.weights.pretrained import take_generation_config
from forebay.memory.weights.saving import watch_savers
from forebay.memory.weights.sharing import is_part_of_flat_buffer
from forebay.memory.weights.sources import Source
from forebay.memory.weights.storage import Weights
from forebay.memory.weights.tensor import Pooled, empty_like, pool_gradient, pool_gradients, pooled
from forebay.memory.weights.wrappers import refuse_wrapper, watch_wrappers

Model = TypeVar("Model", bound=nn.Module)
_Places: TypeAlias = list[tuple[str, nn.Module]]
"""A tensor's full names, with the modules that hold it."""

_of_pools: weakref.WeakValueDictionary[int, Weights] = weakref.WeakValueDictionary()


def weights_of(model: nn.Module) -> Weights | None:
    """If it is in a pool."""
    return next((p.stored.weights for p in model.parameters() if isinstance(p, Pooled)), None)


def offload_weights(
    model: Model, pool: Pool, *, checkpoint: str | os.PathLike[str] | None = None
) -> Model:
    """Keep a model's weights, gradients and optimizer state in a pool.

        model = fb.offload_weights(model, fb.Pool(memory="2GB"))
        optimizer = torch.optim.AdamW(model.parameters())   # any loop, unchanged

    The model is changed in place, moved to the pool's device, and returned.

    Args:
        checkpoint: A safetensors file, or a folder of shards, to read weights from on demand. The
            model may then be built on the "meta" device, so that it never has to fit in RAM.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"offload_weights takes a torch module, not a {type(model).__name__}.")
    if not isinstance(pool, Pool):
        raise UsageError(f"offload_weights takes a Pool, such as fb.Pool(memory={pool!r:.40}).")
    weights = weights_in(pool)
    for module in model.modules():
        refuse_wrapper(module)
    if weights_of(model) not in (None, weights):
        raise UsageError("This model's weights are in another pool already.")
    _check_parameters(_places(model), weights)
    path = None if checkpoint is None else local_path(checkpoint, "checkpoint=")
    stored = {} if path is None else checkpoints.match(model, path)
    empty = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    if empty and path is None:
        raise UsageError(
            f'{empty[0]} is on the "meta" device, so it has no values. Give checkpoint=.'
        )
    checkpoints.compute_unsaved(model, stored)
    if path is not None:
        take_generation_config(model, path)
    fill(model, weights, stored)
    return model.to(weights.device)


def weights_in(pool: Pool) -> Weights:
    """Return what a pool's weights share, or raise if it cannot hold any."""
    if pool._narrows:
        raise UsageError("Weights keep their dtype, so their pool cannot have precision=.")
    pool._core.check()
    return _of_pools.get(id(pool)) or _of_pools.setdefault(id(pool), Weights(pool))


def fill(model: nn.Module, weights: Weights, stored: Mapping[Tensor, Source]) -> None:
    """Give tensors their `stored` values, and pool the large parameters that have values."""
    places = _places(model)
    _check_parameters(places, weights)
    large = [each for each in places if _is_worth_it(each, weights)]
    large = [each for each in large if each in stored or not each.is_meta]
    watch_optimizers()
    watch_savers()
    watch_wrappers()
    watch_data_assignments()
    for tensor, source in stored.items():
        if not _is_worth_it(tensor, weights):
            _load(tensor, source, places[tensor])
    tiler = tiler_of(weights.pool)
    # Parameters may be tied by sharing their memory.
    ties: dict[Any, list[Tensor]] = defaultdict(list)
    for parameter in large:
        ties[parameter.untyped_storage()._cdata, Strided.of(parameter)].append(parameter)
    for first, *others in ties.values():
        source_of = next((stored[each] for each in (first, *others) if each in stored), None)
        values = _values(first, source_of, weights)
        tiler.pooled_weight_bytes += values.nbytes
        modules = [module for each in (first, *others) for _, module in places[each]]
        is_sparse = any(isinstance(m, nn.Embedding) or _are_experts(first, m) for m in modules)
        if tiler.needs_blocks(values) or (is_sparse and values.nbytes > tiler.largest_whole):
            values = LargePooled(values.stored, values.place)
        for parameter in (first, *others):
            with held_signals:
                _replace(parameter, values.detach(), places[parameter])
    if weights_of(model) is None:
        note_small_model(model, weights)
    return_freed_memory()


def _are_experts(tensor: Tensor, module: nn.Module) -> bool:
    """Return whether this is a stack of matrices, one for each expert of a mixture."""
    is_mixture = hasattr(module, "num_experts") or "Experts" in type(module).__name__
    return is_mixture and tensor.ndim == 3


def _places(model: nn.Module) -> dict[Tensor, _Places]:
    places = defaultdict(list)
    for named in model.named_parameters, model.named_buffers:
        for name, tensor in named(remove_duplicate=False):
            if nn.parameter.is_lazy(tensor):
                raise UsageError(f"{name} has no shape yet. Run a batch through the model first.")
            places[tensor].append((name, model.get_submodule(name.rpartition(".")[0])))
    return places


def _check_parameters(places: dict[Tensor, _Places], weights: Weights) -> None:
    large = [tensor for tensor in places if _is_worth_it(tensor, weights)]
    # A matrix can be used in blocks, and so can a stack of experts.
    whole = [
        each for each in large if each.ndim != 2 and not _are_experts(each, places[each][0][1])
    ]
    for largest in sorted(whole, key=lambda tensor: tensor.nbytes)[-1:]:
        weights.require(largest.nbytes, largest.element_size(), places[largest][0][0])
    weights.require(0, 1, "a pool of weights")
    _refuse_overlaps(places, large)
    _refuse_flat_buffers(places, large)


def _refuse_flat_buffers(places: dict[Tensor, _Places], large: list[Tensor]) -> None:
    """A write to such a buffer would not reach the weights in the pool."""
    in_model = Counter(tensor.untyped_storage()._cdata for tensor in places if _is_plain(tensor))
    for tensor in filter(is_part_of_flat_buffer, large):
        if count_owners(tensor) > in_model[tensor.untyped_storage()._cdata]:
            raise UsageError(
                f"{places[tensor][0][0]} is a view of a larger tensor that is held outside the "
                "model, and a pool cannot keep them as one.\nDelete that tensor first, or give "
                "each weight a clone() of its part."
            )


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def _refuse_overlaps(places: dict[Tensor, _Places], large: list[Tensor]) -> None:
    """Only parameters that are the same view of their memory stay tied in a pool."""
    moving, spans = set(large), defaultdict(list)
    for tensor in places:
        if _is_plain(tensor) and tensor.numel():
            place, width = Strided.of(tensor), tensor.element_size()
            span = place.offset * width, (place.offset + place.span) * width, tensor
            spans[tensor.untyped_storage()._cdata].append(span)
    for sharing in spans.values():
        for (start, stop, one), (begin, end, other) in itertools.combinations(sharing, 2):
            if start >= end or begin >= stop or not (one in moving or other in moving):
                continue
            if not (one in moving and other in moving and Strided.of(one) == Strided.of(other)):
                raise UsageError(
                    f"{places[one][0][0]} and {places[other][0][0]} share their memory in a way "
                    "that a pool cannot keep.\nHold one parameter and take the view in forward, "
                    "or clone() one of them if they are not meant to be tied."
                )


def _is_worth_it(tensor: Tensor, weights: Weights) -> bool:
    is_plain = type(tensor) is nn.Parameter and tensor.layout == torch.strided
    return is_plain and not tensor.is_complex() and tensor.nbytes >= weights.least_bytes


def _values(parameter: Tensor, source: Source | None, weights: Weights) -> Pooled:
    if source is None:
        return pooled(parameter, weights, "weights")
    values = source.pooled(weights, parameter.dtype)
    if parameter.is_contiguous():
        return values
    (rearranged := empty_like(parameter, weights, "weights")).copy_(values)
    return rearranged


def _load(tensor: Tensor, source: Source, places: _Places) -> None:
    """Into a tensor that stays as it is: a small one, a buffer, or one that is pooled already."""
    if not tensor.is_meta:
        weights = tensor.stored.weights if isinstance(tensor, Pooled) else None
        tensor.detach().copy_(source.pooled(weights) if weights else source.load())
    elif isinstance(tensor, nn.Parameter):
        _replace(tensor, source.load(tensor.dtype), places)
    else:
        vars(values := source.load(tensor.dtype)).update(vars(tensor))
        for name, module in places:
            setattr(module, name.rpartition(".")[2], values)


def _replace(old: Tensor, values: Tensor, places: _Places) -> None:
    """The object stays the same if torch allows that, so that whoever holds it has the new one."""
    new: Tensor
    new, gradient, old.grad = nn.Parameter(values, old.requires_grad), old.grad, None
    hooks = old._backward_hooks, old._post_accumulate_grad_hooks
    vars(new).update(vars(old))
    try:
        torch.utils.swap_tensors(old, new)
        new = old
    except RuntimeError:  # A graph or a weak reference holds it.
        for name, module in places:
            setattr(module, name.rpartition(".")[2], new)
        setattr(old, REPLACEMENT, weakref.ref(new))
    if any(hooks):
        new._backward_hooks, new._post_accumulate_grad_hooks = hooks
    if isinstance(new, Pooled):
        pool_gradients(new)
        new.grad = None if gradient is None else gradient.to(new.device)
        if gradient is not None and _is_plain(gradient):
            new.has_users_gradient = is_part_of_flat_buffer(gradient)
        pool_gradient(new, adopt=False)
