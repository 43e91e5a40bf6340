import copy
import heapq
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, Subset, default_collate

from forebay.diagnosis.watching import Watched
from forebay.errors import UsageError
from forebay.loader.view import LoaderView, view_of
from forebay.train.tracing import tensors_in

Value = TypeVar("Value")


def with_keys(loader: Iterable[Any]) -> Iterator[tuple[Any, list[Any] | None, Any]]:
    """Yield each batch with its samples' keys and indices, or `None` if positions serve."""
    if isinstance(loader, Watched):
        loader = loader._iterable
    key = _key_in(getattr(loader, "dataset", None))
    for batch, indices in _indexed(loader):
        yield batch, None if indices is None else list(map(key, indices)), indices


def in_dataset_order(values: Iterable[tuple[int, Value]]) -> Iterator[tuple[int, Value]]:
    """Sort values by their samples' indices. Each is yielded once all before it have come."""
    waiting: list[tuple[int, int, Value]] = []
    following = 0
    for arrival, (index, value) in enumerate(values):
        heapq.heappush(waiting, (index, arrival, value))
        while waiting and waiting[0][0] <= following:
            index, _, value = heapq.heappop(waiting)
            following = max(following, index + 1)
            yield index, value
    yield from ((index, value) for index, _, value in sorted(waiting))


def _indexed(loader: Any) -> Iterator[tuple[Any, Any]]:
    data, view = getattr(loader, "dataset", None), view_of(loader)
    if view and (collate := view.arguments["collate"]):
        with view.copy(collate=_KeepingOrder(collate)) as ordered:
            view = LoaderView(ordered)
            for batches in ordered:
                yield from _pair_with_keys(batches, view.last_indices.tolist())
    elif view:
        yield from ((batch, view.last_indices.tolist()) for batch in loader)
    elif isinstance(loader, DataLoader) and not isinstance(data, IterableDataset):
        yield from _with_indices(loader)
    elif isinstance(data, IterableDataset) or _is_sequential(loader):
        yield from ((batch, None) for batch in loader)
    else:
        raise _unknown_order(loader)


def _key_in(data: Any) -> Callable[[Any], Any]:
    """Return the function from index to key. A subset uses the keys of its full dataset."""
    if isinstance(data, Subset):
        parent_key = _key_in(data.dataset)
        return lambda index: parent_key(data.indices[index])
    key: Callable[[Any], Any] | None = getattr(data, "key", None)
    if callable(key):
        return key
    return lambda index: operator.index(index) if hasattr(index, "__index__") else index


def _is_sequential(loader: Any) -> bool:
    return isinstance(getattr(loader, "sampler", None), SequentialSampler | None)


def _with_indices(loader: DataLoader[Any]) -> Iterator[tuple[Any, Any]]:
    """Draw the sampler's order once, and have a copy of the loader follow it."""
    if loader.batch_sampler is None and _is_sequential(loader):  # The dataset holds batches.
        return ((batch, None) for batch in loader)
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    order = list(getattr(loader, name))
    if not all(isinstance(indices, Iterable) for indices in order):
        raise _unknown_order(loader)
    fixed = copy.copy(loader)
    vars(fixed).update({name: order, "in_order": True, "_iterator": None})
    if loader.batch_sampler is None or loader.collate_fn is default_collate:
        return zip(fixed, order, strict=True)
    fixed.collate_fn = _KeepingOrder(loader.collate_fn)
    return (pair for both in zip(fixed, order, strict=True) for pair in _pair_with_keys(*both))


class _KeepingOrder:
    """Collates into a list of one batch or, if `collate` reorders samples, of one per sample."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> list[Any]:
        if not isinstance(samples, list):  # The dataset's `__getitems__` has made the batch.
            return [self._collate(samples)]
        batch, backwards = (self._collate(_copied(order)) for order in (samples, samples[::-1]))
        pairs = zip(tensors_in(batch), tensors_in(backwards), strict=False)
        if all(_are_mirrored(*pair) for pair in pairs if pair[0].shape[:1] == (len(samples),)):
            return [batch]
        return [self._collate([sample]) for sample in samples]


def _copied(samples: list[Any]) -> Any:
    """Copy the samples, since a collate function may change them in place."""
    return tree_map_only(np.ndarray, np.copy, tree_map_only(torch.Tensor, torch.clone, samples))


def _are_mirrored(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.layout != torch.strided or first.shape != second.shape:
        return False
    return torch.allclose(first, second.flip(0), rtol=0, atol=0, equal_nan=True)


def _pair_with_keys(batches: list[Any], keys: Any) -> Iterable[tuple[Any, Any]]:
    return zip(batches, [keys] if len(batches) == 1 else [[key] for key in keys], strict=True)


def _unknown_order(loader: Any) -> UsageError:
    return UsageError(
        f"fb.predict cannot tell which samples are in each batch of this {type(loader).__name__}, "
        "so it cannot give the answers their keys.\nPass a loader that does not shuffle."
    )
