"""Which samples a subset has: by number, by mask, by key, from a list file, or by a split."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from forebay._keyed import derive, permute
from forebay._system.arrays import Array
from forebay._system.options import real, whole
from forebay._system.terminal import count, some
from forebay._system.text import read_whole
from forebay.data.sources.label_file import KEY_HEADINGS, MOST_LIST_BYTES
from forebay.data.sources.labels import key_finder
from forebay.errors import DataError, UsageError

# What may follow a key on its line: a label, after any of the usual separators.
_AFTER_KEY = re.compile(r'"?\s*[\s,;|]')


def choose(which: Any, size: int, keys: Iterable[str]) -> Array:
    if isinstance(which, str | os.PathLike):
        return _from_file(Path(which).expanduser(), key_finder(keys))
    try:
        items = np.asarray(which if hasattr(which, "__array__") else list(which))
    except (TypeError, ValueError):
        raise UsageError("A subset needs indices, keys, a mask or a list file.") from None
    if items.ndim != 1 or not len(items) or (items.dtype == bool and not items.any()):
        raise UsageError("A subset needs a flat list with at least one sample.")
    if items.dtype.kind in "UO" and all(isinstance(item, str | os.PathLike) for item in items):
        find = key_finder(keys)
        found = [find(os.fspath(item)) for item in items]
        if missing := [repr(str(key)) for key, at in zip(items, found, strict=True) if at is None]:
            raise DataError(f"No sample has the key {some(missing)}. See data.key(0) for one.")
        return np.array(found, np.int64)
    if items.dtype == bool and len(items) == size:
        return np.flatnonzero(items)
    if items.dtype.kind not in "iu":
        raise UsageError(f"A subset needs whole numbers, keys, or a mask of {size:,} booleans.")
    if len(items) == size > 2 and items.min() == 0 and items.max() == 1:
        raise UsageError("These are all 0 or 1. If they are a mask, make them booleans.")
    if (outside := (items >= size) | (items.astype(np.int64) < -size)).any():
        raise UsageError(f"There is no sample {items[outside][0]} among {size:,}.")
    return items.astype(np.int64) % size


def _from_file(path: Path, find: Callable[[str], int | None]) -> Array:
    lines = read_whole(path, MOST_LIST_BYTES).split("\n")
    found: list[int] = []
    missing = []
    for number, line in enumerate(lines, start=1):
        line = line.strip().lstrip('"')
        ends = [len(line.rstrip('"')), *reversed([m.start() for m in _AFTER_KEY.finditer(line)])]
        sample = next((at for end in ends if end and (at := find(line[:end])) is not None), None)
        is_heading = not found and line[: ends[-1]].lower() in KEY_HEADINGS
        if sample is not None:
            found.append(sample)
        elif line.strip(",;|\t ") and not (line.startswith("#") or is_heading):
            missing.append(f"line {number} ({line!r:.80})")
    if missing or not found:
        raise DataError(
            f"{path} has {count(len(missing), 'line')} that name no sample of the data, and "
            f"{len(found):,} that do: {some(missing)}.\n"
            "Start each line with a path relative to the source, or with # to pass it over."
        )
    return np.array(found, np.int64)


def held_out(labels: Array, fraction: float, seed: int) -> Array:
    """A mask of this share of the samples, with each class as near to its own share as can be."""
    size = len(labels)
    wanted = round(real("fraction", fraction, 0, 1) * size)
    if not 0 < wanted < size:
        raise UsageError(f"A share of {fraction} of {count(size, 'sample')} leaves one part empty.")
    mixed = permute(derive(1, whole("seed", seed, 0, 2**64 - 1)), np.arange(size), size)
    by_class = mixed[np.argsort(labels[mixed], kind="stable")]
    mask = np.zeros(size, bool)
    mask[by_class[((np.arange(wanted) + 0.5) * (size / wanted)).astype(np.int64)]] = True
    return mask
