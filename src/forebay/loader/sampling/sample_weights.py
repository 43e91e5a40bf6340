"""Weighted draws: the first sample whose cumulative share of the weights is above a number.

The sums are kept for every 64th sample, and worked out again between. They are added in the
samples' order, so each has the bits of `numpy.cumsum`, which saved states rely on.
"""

from typing import Any

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.jit import kernel
from forebay._system.options import choice
from forebay.data.dataset import Dataset
from forebay.errors import UsageError

_STRIDE, _SLICE = 64, 1 << 16


def weight_bytes(weights: Any, samples: int, data: Dataset | None) -> int:
    """A weight or a label for each sample. A subset takes its labels from all of the store's."""
    is_subset = isinstance(weights, str) and data is not None and data._rows is not None
    return 8 * (samples + samples // _STRIDE + (len(data._store) if data and is_subset else 0))


class SampleWeights:
    """Maps uniform random numbers to samples, in proportion to their weights."""

    def __init__(self, weights: Any, samples: int, data: Dataset | None) -> None:
        self._labels: Array | None = None
        if isinstance(weights, str):
            choice("weights, if it is text,", weights, ["balanced"])
            self._labels = None if data is None else data.labels
            if self._labels is None or self._labels.min() < 0:
                raise UsageError(
                    'weights="balanced" needs a forebay Dataset with a label for every sample. '
                    "Pass an array with a weight for each sample."
                )
            counts = np.zeros(self._labels.max() + 1, np.int64)
            np.add.at(counts, self._labels, 1)
            self._values = np.divide(1, counts, out=np.zeros(len(counts)), where=counts > 0)
        else:
            self._values = _checked(weights, samples)
        self._values /= self._values.max()
        self._sums = np.zeros(-(-samples // _STRIDE))
        for start, sums in self._all_sums(samples):
            before = sums[_STRIDE - 1 :: _STRIDE][: len(self._sums) - start // _STRIDE - 1]
            self._sums[start // _STRIDE + 1 :][: len(before)] = before
        self._total, state = float(sums[-1]), xxhash.xxh3_64()
        for _, sums in self._all_sums(samples):
            state.update((sums / self._total).data)
        self.digest = state.hexdigest()

    def _all_sums(self, samples: int) -> Any:
        total = 0.0
        for start in range(0, samples, _SLICE):
            part = slice(start, start + _SLICE)
            values = self._values[part if self._labels is None else self._labels[part]]
            sums = np.cumsum(np.append(total, values))[1:]
            total = sums[-1]
            yield start, sums

    def samples(self, draws: Array) -> Array:
        return _find(draws, self._sums, self._total, self._values, self._labels)


def _checked(weights: Any, samples: int) -> Array:
    try:
        values = np.asarray(weights).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(f'weights must be numbers or "balanced": {error}.') from None
    if values.shape != (samples,):
        raise UsageError(f"weights must have the shape ({samples},), and has {values.shape}.")
    if not (values.min() >= 0 and 0 < values.max() < np.inf):
        raise UsageError("weights must be finite, not negative and not all zero.")
    return values


@kernel
def _find(draws: Array, sums: Array, total: float, values: Array, labels: Any) -> Array:
    samples = np.empty(len(draws), np.int64)
    for at, draw in enumerate(draws):
        low, high = 0, len(sums)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if sums[middle] / total <= draw else (low, middle)
        sample, running = low * _STRIDE - 1, sums[low]
        while running / total <= draw:
            sample += 1
            running += values[sample if labels is None else labels[sample]]
        samples[at] = sample
    return samples
