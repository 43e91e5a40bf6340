"""Any map-style data set: call it on threads or in processes, and transform each sample whole."""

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
from forebay.loader.producers.protocol import BadSampleError, Chunk, FixedShape, Records
from forebay.loader.sizing import Needs
from forebay.media.images import BadMediaError
from forebay.transforms._plan import Plan
from forebay.transforms._step import Shape


class DatasetProducer:
    store = None
    shapes: tuple[FixedShape, ...] = ()
    chunk_samples = 32
    draws_from_records = False
    runs_user_code = True

    def __init__(self, dataset: Any, plan: Plan, *, collates: bool, processes: int) -> None:
        self._dataset, self.plan, self._collates = dataset, plan, collates
        self._processes = processes
        ragged_bytes, intermediate_bytes = plan.guess(Shape(3, None, False))
        self.needs = Needs(
            ragged_bytes=ragged_bytes,
            most_ragged_bytes=ragged_bytes,
            intermediate_bytes=intermediate_bytes,
        )

    def place(self, index: int) -> str:
        return place_in(self._dataset, index)

    def bad(self, index: int, problem: BadMediaError) -> Exception:
        return bad_sample(self.place(index), problem, "Mend the sample")

    def extents(self, indices: Array, keys: Array) -> None:
        return None

    def prepare(self, indices: Array, keys: Array, records: Records | None) -> None:
        return None

    def fill(self, chunk: Chunk) -> None:
        chunk.each(range(len(chunk)), "read", functools.partial(self._load, chunk))

    def _load(self, chunk: Chunk, row: int) -> None:
        if chunk.send:
            chunk.send(row, None, False)
            return
        dataset, index = self._dataset, int(chunk.indices[row])
        if chunk.wait_for_turn:
            dataset = _with_image_decoded(dataset, index)
            chunk.wait_for_turn()
            if chunk.stopped.is_set():
                return
        sample = read_sample(dataset, index)
        chunk.worker.begin("transform", index)
        key = chunk.keys[row : row + 1]
        options = {"keeps_wrappers": not self._collates}
        chunk.keep(row, self.plan.apply(sample, key, chunk.scratch.reserve, **options))

    def batch(self, arrays: list[Array], samples: list[Any], allocate: Allocate) -> Any:
        return collate(samples, allocate)

    def speeds(self) -> list[tuple[str, bool, str]]:
        why = "is read by Python code, and decoded whole; pack it with fb.pack, or pass processes="
        if self._processes:
            where = count(self._processes, "process", "processes")
            why = f"is read by Python code in {where}, and decoded whole; pack it with fb.pack"
        return [(type(self._dataset).__name__, False, why)]


def place_in(dataset: Any, index: int) -> str:
    return f"{type(dataset).__name__}[{index}]"


def read_sample(dataset: Any, index: int) -> Any:
    try:
        return dataset[index]
    except MemoryError:
        raise
    except Exception as error:
        error.add_note(f"Raised by {place_in(dataset, index)}, while loading sample {index}.")
        raise BadSampleError(error) from None


def _with_image_decoded(dataset: Any, index: int) -> Any:
    """A copy of an `ImageFolder`, or of a `Subset` of one, that has decoded this sample's file."""
    twin = copy.copy(dataset)
    if within_subsets(dataset) is not dataset:
        twin.dataset = _with_image_decoded(dataset.dataset, dataset.indices[index])
        return twin
    with contextlib.suppress(Exception):  # The file fails again when the sample is read.
        image = dataset.loader(dataset.samples[index][0])
        twin.loader = lambda path: image
    return twin


def map_style(data: Any) -> Any:
    if isinstance(data, str | os.PathLike):
        return open(data)
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise UsageError(
            f"Loader needs a path, or a data set with len() and indexing, "
            f"not a {type(data).__name__}."
        )
    if isinstance(data, tuple) and data and all(hasattr(item, "shape") for item in data):
        raise UsageError(
            "A tuple of arrays is not a data set. Pack it with fb.pack((x, y), dest), or wrap it "
            "in torch's TensorDataset."
        )
    if not len(data):
        raise UsageError("The data set is empty.")
    return data
