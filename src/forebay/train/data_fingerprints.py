"""Fingerprints of what a loader's data holds, taken in bounded time.

A pack has checksums. Any other dataset is asked for samples from all over it, in blocks that double
in size, until all are read or a second has passed. Its random generators are seeded for that and
put back afterwards. Each block is read twice, and a field that differs between the two readings is
left out, since no later run could repeat it. A copy is read where one can be made, so that the
dataset's counters and caches stay as they are.
"""

import contextlib
import copy
import functools
import io
import itertools
import math
import os
import random
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from forebay.data.dataset import Dataset, as_dataset
from forebay.data.format.manifest import digest
from forebay.loader.loader import Loader
from forebay.loader.view import view_of
from forebay.train.fingerprints import Fingerprints, digest_of

_SECONDS, _FIRST_BLOCK = 1.0, 8
_MOST_BYTES, _STRETCHES = 1 << 28, 256
_GOLDEN = (math.sqrt(5) - 1) / 2
_DEEPEST, _MOST_ITEMS = 5, 64
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_SHAREABLE = (str, bytes, int, float, np.generic, np.ndarray, Tensor, PurePath, range, *_GENERATORS)


def of_data(name: str, loader: Any) -> Fingerprints:
    """Fingerprint a loader of any kind, a list of batches, or one of forebay's datasets."""
    return {f"{name}{part}": digests for part, digests in _of_loader(loader).items()}


def _of_loader(loader: Any) -> Fingerprints:
    data = getattr(loader, "dataset", loader)
    if dataset := as_dataset(data):
        return _of_dataset(dataset)
    if type(data) is TensorDataset:
        return {"'s tensors": [digest_of(list(map(_stretches, data.tensors)))]}
    is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if not is_indexed or isinstance(data, IterableDataset) or _holds_a_stream(data):
        return _of_attributes(data)
    # A dataset of the user's may fail in any way. Training reports that, or skips the sample.
    with contextlib.suppress(Exception):
        if getattr(loader, "num_workers", 0) and hasattr(loader, "worker_init_fn"):
            return _in_worker(loader)
        if (view := view_of(loader)) and view.arguments["processes"]:
            data = copy.deepcopy(data)  # A file that it opened here could not be pickled.
        with contextlib.suppress(TypeError):
            data = _separate(data, _DEEPEST)
        return _of_samples(data)
    return {}


def _holds_a_stream(data: Any) -> bool:
    """Whether reading a sample may take it from an iterator, which would not give it again."""
    if isinstance(data, Subset):
        return _holds_a_stream(data.dataset)
    values = getattr(data, "__dict__", {}).values()
    return any(isinstance(item, Iterator) and not isinstance(item, io.IOBase) for item in values)


def _separate(value: Any, depth: int) -> Any:
    """Copy a dataset's attributes and containers, but share its arrays and transforms.

    It raises `TypeError` for a dataset that holds anything else, such as an open file, since the
    attributes may have to keep in step with that.
    """
    if value is None or callable(value) or isinstance(value, _SHAREABLE):
        return value
    if depth and type(value) in (list, tuple, dict, set):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        if isinstance(first, torch.utils.data.Dataset) and isinstance(value, list):
            return [_separate(item, depth - 1) for item in value]
        _separate(first, depth - 1)
        return copy.copy(value)
    is_plain = not (hasattr(type(value), "__del__") or bool(getattr(value, "__slots__", None)))
    if not (depth and is_plain and hasattr(value, "__getitem__")):
        raise TypeError
    clone = object.__new__(type(value))
    vars(clone).update({name: _separate(item, depth - 1) for name, item in vars(value).items()})
    return clone


def _of_dataset(data: Dataset) -> Fingerprints:
    fingerprints = {"": [data._identity], "'s classes": [digest_of(data.classes)]}
    if data._store.is_packed:
        return fingerprints
    # The identity of a folder has only the names and sizes of its files.
    files = _read_blocks(len(data), lambda at: digest(data._store.read(data._row(at))), twice=False)
    return fingerprints | {"'s files": files.get("", [])}


def _stretches(tensor: Tensor) -> list[Tensor]:
    """All of a tensor, or evenly spaced rows of a large one."""
    if tensor.layout != torch.strided or tensor.nbytes <= _MOST_BYTES:
        return [tensor]
    rows = max(len(tensor) * _MOST_BYTES // tensor.nbytes // _STRETCHES, 1)
    starts = np.unique(np.linspace(0, len(tensor) - rows, _STRETCHES).astype(int))
    return [tensor[start : start + rows] for start in starts.tolist()]


def _of_attributes(iterable: Any) -> Fingerprints:
    """Fingerprint an iterable's attributes, since iterating may exhaust it or advance its epoch."""
    fingerprints: Fingerprints = {}
    for name, value in getattr(iterable, "__dict__", {}).items():
        items = value[:_MOST_ITEMS] if isinstance(value, list | tuple) else [value]
        if isinstance(value, Loader | DataLoader | Dataset | torch.utils.data.Dataset):
            fingerprints |= of_data(f"'s {name}", value)
        elif arrays := [a for a in items if isinstance(a, Tensor | np.ndarray) and a.ndim]:
            fingerprints[f"'s {name}"] = [digest_of(list(map(_unordered, arrays)))]
    return fingerprints


def _unordered(array: Any) -> list[str]:
    """Digests of the rows, sorted, because an iterable may shuffle its arrays in place."""
    if len(array) > _MOST_ITEMS * _STRETCHES or array.nbytes > _MOST_BYTES:
        return [str(tuple(array.shape))]
    return sorted(map(digest_of, array))


def _of_samples(data: Any) -> Fingerprints:
    generators = [vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator]
    generators += {id(rng): rng for rng in _generators_in(data, _DEEPEST, set())}.values()
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        seeders = [_keep_state(generator, stack) for generator in generators]
        warnings.simplefilter("ignore")  # Training gives the dataset's warnings.
        return _read_blocks(len(data), data.__getitem__, twice=True, seeders=seeders)


def _start_worker(start: Callable[[int], None], data: Any, number: int) -> None:
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", data)
    start(number)


def _in_worker(loader: DataLoader[Any]) -> Fingerprints:
    """Read in a worker, since all workers would share a file that was opened lazily here."""
    start = loader.worker_init_fn
    reading: DataLoader[Any] = DataLoader(
        [loader.dataset],  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=_of_samples,  # It gets the one "sample", which is the dataset, in the worker.
        num_workers=1,
        timeout=loader.timeout,
        worker_init_fn=start and functools.partial(_start_worker, start, loader.dataset),
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
    )
    (fingerprints,) = reading
    return dict(fingerprints)


def _read_blocks(
    length: int, read: Callable[[int], Any], *, twice: bool, seeders: Sequence[Any] = ()
) -> Fingerprints:
    stride = next(n for n in itertools.count(int(length * _GOLDEN)) if math.gcd(n, length) == 1)
    digests: Fingerprints = defaultdict(list)
    unrepeatable: set[str] = set()
    deadline, start = time.monotonic() + _SECONDS, 0
    while start < length:
        stop, readings = min(max(2 * start, _FIRST_BLOCK), length), []
        for _ in range(1 + twice):
            for seed in seeders:
                seed()
            fields: Fingerprints = defaultdict(list)
            for position in range(start, stop):
                if start and time.monotonic() > deadline:
                    return {name: digests[name] for name in digests if name not in unrepeatable}
                for name, value in _fields(read, position * stride % length):
                    fields[name].append(value)
            readings.append(fields)
        first, last = readings[0], readings[-1]
        unrepeatable |= {name for name in first | last if first[name] != last[name]}
        for name in first if not start else list(digests):
            digests[name].append(digest("".join(first[name]).encode()))
        start = stop
    return {name: digests[name] for name in digests if name not in unrepeatable}


def _fields(read: Callable[[int], Any], index: int) -> list[tuple[str, str]]:
    try:
        sample = read(index)
    except Exception:  # Training reports a bad sample, or skips it.
        return []
    if isinstance(sample, Mapping | tuple | list) and len(sample) <= _MOST_ITEMS:
        items = sample.items() if isinstance(sample, Mapping) else enumerate(sample)
        return [(f"'s field {name}", digest_of(_without_folder(value))) for name, value in items]
    return [("", digest_of(sample))]


def _without_folder(value: Any) -> Any:
    """Strip the folder from an absolute path, since a resumed job's files may have moved."""
    return os.path.basename(value) if isinstance(value, str) and os.path.isabs(value) else value


def _generators_in(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """The random generators among the attributes of a dataset and of its transforms."""
    if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        yield value
    elif depth and id(value) not in seen and not isinstance(value, type):
        seen.add(id(value))
        inner = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        for item in itertools.islice(
            inner.values() if isinstance(inner, dict) else inner, _MOST_ITEMS
        ):
            yield from _generators_in(item, depth - 1, seen)


def _keep_state(generator: Any, stack: contextlib.ExitStack) -> Callable[[], object]:
    """Have `stack` put the generator's state back, and return a function that seeds it."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        stack.callback(setattr, bits, "state", bits.state)
        return functools.partial(setattr, bits, "state", type(bits)(0).state)
    if isinstance(generator, random.Random):
        stack.callback(generator.setstate, generator.getstate())
    else:
        stack.callback(generator.set_state, generator.get_state())
    is_torchs = isinstance(generator, torch.Generator)
    return functools.partial(generator.manual_seed if is_torchs else generator.seed, 0)
