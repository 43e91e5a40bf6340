"""Any map-style dataset: call it on threads or in processes, and transform each sample whole."""

import contextlib
import copy
import functools
import os
from typing import Any

from forebay._system.arrays import Array
from forebay._system.terminal import count
from forebay.data.dataset import open
from forebay.data.skip_policy import bad_sample
from forebay.errors import UsageError
from forebay.loader.calls import within_subsets
from forebay.loader.collate import collate
from forebay.loader.memory import Allocate
from forebay.loader.producers.protocol import BadSampleError, BatchChunk, FixedShape, Records
from forebay.loader.sizing import Needs
from forebay.media.images import BadMediaError
from forebay.transforms._plan import Plan
from forebay.transforms._step import Shape


class DatasetProducer:
    """Produces samples by indexing a dataset that is not forebay's."""

    store = None
    shapes: tuple[FixedShape, ...] = ()
    chunk_samples = 32
    draws_from_records = False
    runs_user_code = True

    def __init__(self, dataset: Any, plan: Plan, *, collates: bool, processes: int) -> None:
        self._dataset, self.plan, self._collates = dataset, plan, collates
        self._processes = processes
        ragged, passed = plan.guess(Shape(3, None, False))
        self.needs = Needs(ragged_bytes=ragged, most_ragged_bytes=ragged, intermediate_bytes=passed)

    def describe_sample(self, index: int) -> str:
        return describe_item(self._dataset, index)

    def bad(self, index: int, problem: BadMediaError) -> Exception:
        return bad_sample(self.describe_sample(index), problem, "Fix the sample")

    def extents(self, indices: Array, keys: Array) -> None:
        return None

    def prepare(self, indices: Array, keys: Array, records: list[Records]) -> None:
        return None

    def fill(self, chunk: BatchChunk) -> None:
        chunk.for_rows(range(len(chunk)), "read", functools.partial(self._load, chunk))

    def _load(self, chunk: BatchChunk, row: int) -> None:
        if chunk.send:
            chunk.send(row, None, False)
            return
        dataset, index = self._dataset, int(chunk.indices[row])
        if chunk.wait_for_turn:
            dataset = _with_image_decoded(dataset, index)
            chunk.wait_for_turn()
            if chunk.stopped.is_set():
                return
        chunk.transform(row, read_sample(dataset, index), False, keeps_wrappers=not self._collates)

    def batch(self, arrays: list[Array], samples: list[Any], allocate: Allocate) -> Any:
        return collate(samples, allocate)

    def speeds(self) -> list[tuple[str, bool, str]]:
        why = "read by Python code, and decoded whole; pack it with fb.pack, or pass processes="
        if self._processes:
            where = count(self._processes, "process", "processes")
            why = f"read by Python code in {where}, and decoded whole; pack it with fb.pack"
        return [(type(self._dataset).__name__, False, why)]


def describe_item(dataset: Any, index: int) -> str:
    return f"{type(dataset).__name__}[{index}]"


def read_sample(dataset: Any, index: int) -> Any:
    try:
        return dataset[index]
    except MemoryError:
        raise
    except Exception as error:
        error.add_note(f"Raised by {describe_item(dataset, index)}, while loading sample {index}.")
        raise BadSampleError(error) from None


def _with_image_decoded(dataset: Any, index: int) -> Any:
    """A copy of an `ImageFolder`, or of a `Subset` of one, that has decoded this sample's file."""
    clone = copy.copy(dataset)
    if within_subsets(dataset) is not dataset:
        clone.dataset = _with_image_decoded(dataset.dataset, dataset.indices[index])
        return clone
    with contextlib.suppress(Exception):  # The file fails again when the sample is read.
        image = dataset.loader(dataset.samples[index][0])
        clone.loader = lambda path: image
    return clone


def map_style(data: Any) -> Any:
    if isinstance(data, str | os.PathLike):
        return open(data)
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise UsageError(
            "Loader needs a path, or a dataset with len() and indexing, "
            f"not a {type(data).__name__}."
        )
    if isinstance(data, tuple) and data and all(hasattr(item, "shape") for item in data):
        raise UsageError(
            "A tuple of arrays is not a dataset. Pack it with fb.pack((x, y), dest), or wrap it "
            "in torch's TensorDataset."
        )
    if not len(data):
        raise UsageError("The dataset is empty.")
    return data
