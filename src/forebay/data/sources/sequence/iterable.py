"""Samples that can be read only once, such as a generator's, kept until they are packed.

Nothing can be read again after a failure, so pictures are checked and indexed as they come, and a
bad one is known at once.
"""

import copy
import os
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from forebay._system.sizes import MIB
from forebay._system.terminal import count
from forebay.data import marks, timed_marks
from forebay.data.codecs.image import PictureCodec
from forebay.data.sources import raster_values, timed_values
from forebay.data.sources.options import Options
from forebay.data.sources.sample_values import Flat, Value, flatten, prepare, value_of
from forebay.data.sources.spooled_samples import Samples
from forebay.errors import UsageError
from forebay.media.images import BadMediaError

# Samples wait in memory while their pictures are checked. Both limits apply.
_AHEAD_PER_WORKER, _AHEAD_BYTES = 8, 32 * MIB


def is_read_once(source: Any) -> bool:
    """Whether the source can only be iterated. `IterableDataset.__getitem__` only raises."""
    if isinstance(source, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())):
        return True
    is_sequence = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    return isinstance(source, Iterable) and not (is_sequence or isinstance(source, Mapping))


class ReadOnce:
    """Spools an iterable, yielding indices. Read a sample as it is yielded and once later."""

    def __init__(self, source: Iterable[Any], options: Options) -> None:
        if isinstance(source, set | frozenset):
            raise UsageError("A set has no stable order. Give sorted(...) of it.")
        if type(source).__name__.endswith("Loader") and hasattr(source, "__len__"):
            raise UsageError("A loader gives batches. Pack the dataset that it was made from.")
        self._source, self._options = source, options
        self.kept = Samples(options)
        self._current: Flat | BadMediaError | None = None

    def __iter__(self) -> Iterator[int]:
        with ThreadPoolExecutor(self._options.workers, "forebay-pack") as pool:
            for index, sample in enumerate(self._checked(pool)):
                self.kept.append(sample)
                self._current = sample
                yield index
        self._current = None

    def __getitem__(self, index: int) -> Any:
        return self.kept.take(index) if self._current is None else self._current

    def _checked(self, pool: ThreadPoolExecutor) -> Iterator[Flat | BadMediaError]:
        pending: deque[tuple[Future[Flat | BadMediaError] | Flat | BadMediaError, int]] = deque()
        pending_bytes, most_pending = 0, _AHEAD_PER_WORKER * self._options.workers
        for sample in self._copies():
            values = sample.fields.values() if isinstance(sample, Flat) else ()
            is_slow = any(issubclass(value.codec, PictureCodec) for value in values)
            nbytes = sum(_nbytes(value.content) for value in values)
            pending.append((pool.submit(self._prepared, sample) if is_slow else sample, nbytes))
            pending_bytes += nbytes
            while len(pending) > most_pending or pending_bytes > _AHEAD_BYTES:
                oldest, nbytes = pending.popleft()
                pending_bytes -= nbytes
                yield _result(oldest)
        yield from (_result(entry) for entry, _ in pending)

    def _copies(self) -> Iterator[Flat | BadMediaError]:
        read = 0
        try:
            for sample in self._source:
                if not read and isinstance(sample, str | os.PathLike) and os.path.isfile(sample):
                    raise UsageError(
                        "This yields the names of files. Yield samples such as "
                        "(fb.Image(path), label), or give tars or Parquet files as a sorted list."
                    )
                yield _copy(sample)
                read += 1
        except UsageError:
            raise
        except Exception as error:
            error.add_note(f"fb.pack had read {count(read, 'sample')}. None of them is kept.")
            raise

    def _prepared(self, sample: Any) -> Flat | BadMediaError:
        rotate, resize = self._options.upright, self._options.resize
        try:
            for name, value in sample.fields.items():
                if issubclass(value.codec, PictureCodec):
                    field = value.codec.new_field(
                        name, exif_rotate=rotate, tiled=self._options.tiles
                    )
                    stored = prepare(field, value, value.content.source, resize)
                    sample.fields[name] = value._replace(stored=stored)
        except BadMediaError as problem:
            return problem
        return Flat(*sample)


def _nbytes(content: Any) -> int:
    """The memory that a copied value takes: an array, bytes, text, or a mark that holds those."""
    content = getattr(content, "source", content)
    if isinstance(content, tuple):
        return sum(map(_nbytes, content))
    return content.nbytes if isinstance(content, np.ndarray) else sys.getsizeof(content)


def _result(entry: Future[Flat | BadMediaError] | Flat | BadMediaError) -> Flat | BadMediaError:
    return entry.result() if isinstance(entry, Future) else entry


def _copy(sample: Any) -> Flat | BadMediaError:
    """Copy a sample, because a generator may reuse its arrays or files for the next one."""
    if isinstance(sample, BadMediaError):
        return sample
    try:
        flat = flatten(sample)
        values = {name: copy_value(value_of(value)) for name, value in flat.fields.items()}
    except BadMediaError as problem:
        return problem
    return flat._replace(fields=values)


def copy_value(value: Value) -> Value:
    """Copy a value into memory, in a form that can be pickled."""
    content = value.content
    if value.codec.timed:
        content = timed_values.copied(content)
    elif isinstance(content, marks.PictureMark):
        content = type(content)(content._file())
    elif isinstance(content, timed_marks.Flow):
        content._frame()
        source = content._path.read_bytes() if content._path else content.source
        content = timed_marks.Flow(copy.copy(source))
    elif isinstance(content, marks.Raster):
        content = raster_values.copied(content)
    elif isinstance(content, np.ndarray):
        content = content.copy()
    canvas = getattr(value.given, "canvas_size", None)
    given: Any = canvas and types.SimpleNamespace(canvas_size=canvas)
    if isinstance(value.given, marks.Keypoints):  # The mark has the pairs that a flip swaps.
        given = copy.deepcopy(value.given)
    return value._replace(content=content, given=given)
