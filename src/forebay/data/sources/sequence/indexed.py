"""A dataset whose `__getitem__` computes its samples, which are kept until they are packed.

All that is stored of a sample comes from one call. A few samples are fetched again, only to find
out whether the dataset is random, because a pack would repeat one draw in every epoch.
"""

import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from forebay.data import marks, timed_marks
from forebay.data.sources.options import Options
from forebay.data.sources.sample_values import Flat, Value, flatten, stamp, value_of
from forebay.data.sources.sequence.iterable import copy_value
from forebay.data.sources.spooled_samples import Samples
from forebay.errors import UsageError
from forebay.media.images import BadMediaError

_CHECKED_SAMPLES = 16
# A rare transform seldom shows, so a sample that draws random numbers is fetched more often.
_CHECKS_AFTER_A_DRAW = 16
# Pickling drops an error's cause, so the first errors stay in memory with their tracebacks.
_ERRORS_IN_MEMORY = 32


def read_sample(samples: Any, index: int) -> Flat:
    """Return `samples[index]`. Whatever the dataset raises makes a bad sample."""
    try:
        sample = samples[index]
        if isinstance(sample, Exception) and not isinstance(sample, BadMediaError):
            raise sample
    except MemoryError:
        raise
    except Exception as error:
        raise BadMediaError(f"raised {type(error).__name__}: {error}") from error
    if isinstance(sample, BadMediaError):
        raise sample
    return sample if isinstance(sample, Flat) else flatten(sample)


class SpooledDataset:
    """Spools a dataset, yielding indices. Read a sample as it is yielded and once later."""

    def __init__(self, dataset: Any, options: Options) -> None:
        self._dataset = dataset
        self.kept = Samples(options)
        self._current: Flat | BadMediaError | None = None
        self._errors: dict[int, BadMediaError] = {}

    def __iter__(self) -> Iterator[int]:
        length = len(self._dataset)
        checked = set(np.linspace(0, length - 1, _CHECKED_SAMPLES).astype(int).tolist())
        for index in range(length):
            sample = self._checked_copy(index) if index in checked else self._copy(index)
            if isinstance(sample, BadMediaError) and len(self._errors) < _ERRORS_IN_MEMORY:
                self._errors[index] = sample
            self.kept.append(sample)
            self._current = sample
            yield index
        self._current = None

    def __getitem__(self, index: int) -> Any:
        sample = self.kept.take(index) if self._current is None else self._current
        return self._errors.get(index, sample)

    def _copy(self, index: int) -> Flat | BadMediaError:
        try:
            flat = read_sample(self._dataset, index)
            values = {name: self._copy_value(value_of(v)) for name, v in flat.fields.items()}
        except BadMediaError as problem:
            return problem
        return flat._replace(fields=values)

    def _copy_value(self, value: Value) -> Value:
        """Copy what is in memory, which the dataset may reuse. Files stay where they are."""
        content = value.content
        if isinstance(content, timed_marks.TimedMark) and content._has_files and not content._path:
            with content._reading():
                if not any(isinstance(item, bytes) for item in content._items()):
                    return value
        if isinstance(content, marks.Mark) and content._path:
            return value
        return copy_value(value)

    def _checked_copy(self, index: int) -> Flat | BadMediaError:
        before = _random_state()
        sample = self._copy(index)
        checks = 1 if _random_state() == before else _CHECKS_AFTER_A_DRAW
        first = _stamps(sample)
        for _ in range(checks if first else 0):
            again = _stamps(self._copy(index))
            if again and again != first:
                name = next(name for name in first | again if first.get(name) != again.get(name))
                raise UsageError(
                    f"Sample {index} has another {name} each time that it is read, as with a "
                    "random transform. A pack would repeat one draw in every epoch.\n"
                    "Pack the dataset without that transform, and give the transform to "
                    "fb.Loader(transform=). To store one draw on purpose, pack the generator "
                    "(dataset[i] for i in range(len(dataset)))."
                )
        return sample


def _stamps(sample: Flat | BadMediaError) -> dict[str, Any]:
    """For each field, something that changes with its value. A bad sample has none."""
    if isinstance(sample, BadMediaError):
        return {}
    try:
        return {
            name: (stamp(value), getattr(value.content, "shape", None))
            for name, value in sample.fields.items()
        }
    except BadMediaError:
        return {}


def _random_state() -> tuple[Any, ...]:
    """The state of the global generators of Python, NumPy and PyTorch."""
    torch = sys.modules.get("torch")
    of_torch = torch.get_rng_state().numpy().tobytes() if torch else b""
    return random.getstate(), pickle.dumps(np.random.get_state()), of_torch
