"""Run a list of kernel calls on a picture, without the GIL between them.

Every kernel that moves or changes pixels has the form `kernel(planes, parameters, out)`: it reads
C×H×W pixels and float64 parameters, and fills `out`, which never overlaps them. A program holds
the calls for each view of each of N samples. Results pass back and forth between the two ends of a
work area, which stays in the CPU's cache, and the last call writes to the view's target, such as a
row of a batch. A kernel that `takes_work` gets the bytes between the two ends.

A view's first call always resamples, and so tells the decoder which pixels are needed.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba import carray

from forebay._system.addresses import Argument, call, pointer
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel
from forebay.media import taps
from forebay.media.images import BadMediaError

Kernel: TypeAlias = Callable[..., None]

# The columns of a call. Dtypes are given by their sizes, and 0 channels stand for the source's.
ADDRESS, SOURCE_BYTES, VALUE_BYTES, CHANNELS, HEIGHT, WIDTH, START, STOP, STRIDE, WORK = range(10)
COLUMNS = 10
NO_WORK = -1  # In the column `WORK`, for a kernel that has no such argument.
DTYPES = {1: np.uint8, 4: np.float32, 8: np.float64}
ALIGNMENT = 64


@functools.cache
def arguments_of(function: Kernel, source_bytes: int, value_bytes: int) -> tuple[Argument, ...]:
    """The arguments of a kernel for pixels of these sizes."""
    assert source_bytes == value_bytes or (source_bytes, value_bytes) == (1, 4)
    arrays = (DTYPES[source_bytes], 3), (np.float64, 1), (DTYPES[value_bytes], 3)
    work = [(np.uint8, 1)] if hasattr(function, "work_bytes") else []
    return (*arrays, *work)


class PlainCrop(NamedTuple):
    """A view that only copies a box of its source, and perhaps mirrors it sideways."""

    top: int
    left: int
    mirror: bool


@dataclass(frozen=True, eq=False)
class Program:
    """The kernel calls for each view of N samples, with the sizes that they need."""

    calls: Array
    """A row for each call. A call's parameters lie `STRIDE` further on for each frame."""
    bounds: Array
    """N×views×2: the first call of each view, and the one after its last."""
    parameters: Array
    boxes: Array
    """N×views×4: the top, left, bottom and right of the pixels that each view needs."""
    results: Array
    """N×views×4: the bytes of a value, the channels, the height and the width of each result."""
    work_bytes: Array
    """For each sample, the size of the work area. For a mask, for each channel."""
    interleaved: bool

    def box(self, sample: int, views: slice) -> list[int]:
        """The pixels that some views of a sample need."""
        sides = list(zip(*self.boxes[sample, views].tolist(), strict=True))
        return [*map(min, sides[:2]), *map(max, sides[2:])]

    def plain_crop(self, sample: int, view: int) -> PlainCrop | None:
        first, stop = self.bounds[sample, view].tolist()
        start = self.calls[first, START]
        down, across = self.parameters[start : start + 2 * taps.COLUMNS].reshape(2, -1).tolist()
        for axis in (down, across):
            is_inside = 0 <= axis[taps.WINDOW_START] <= axis[taps.RESIZED] - axis[taps.WINDOW_SIZE]
            if axis[taps.BOX_SIZE] != axis[taps.RESIZED] or not is_inside:
                return None
        if stop > first + 1 or down[taps.FLIP]:
            return None
        top, left = self.boxes[sample, view, :2].tolist()
        return PlainCrop(top, left, bool(across[taps.FLIP]))

    def dtype(self, value_bytes: int) -> np.dtype:
        """The dtype of the results whose values have this size."""
        return np.dtype(DTYPES[value_bytes])

    def target(self, sample: int, view: int, address: int, frames: int) -> Array:
        """A view's result at an address, as frames×C×H×W."""
        value_bytes, *shape = self.results[sample, view].tolist()
        kind = self.dtype(value_bytes).str
        array = {"data": (address, False), "shape": (frames, *shape), "typestr": kind, "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=array))

    def run(
        self,
        sample: int,
        views: slice,
        frames: Iterable[tuple[Array, int, int]],
        targets: Array,
        work: Bytes,
    ) -> None:
        """Fill the arrays at the addresses `targets`, which are one for each view.

        Each frame is contiguous pixels of the dtype that the program was made for, with the row
        and column at which they start.
        """
        box, bounds = self.box(sample, views), self.bounds[sample, views]
        value_bytes = self.calls[bounds[0, 0], SOURCE_BYTES]
        for frame, (pixels, top, left) in enumerate(frames):
            height, width = pixels.shape[:2] if self.interleaved else pixels.shape[1:]
            if box[0] < top or box[1] < left or box[2] > top + height or box[3] > left + width:
                raise BadMediaError("is damaged: it does not have the size that the index gives")
            assert (pixels.flags.c_contiguous, pixels.itemsize) == (True, value_bytes)
            source: Any = pixels.ctypes.data, *pixels.shape, top, left
            fits = run_views(source, self.calls, bounds, self.parameters, frame, targets, work)
            assert fits


@inline
def _call(row: Array, planes: Array, parameters: Array, out: Array, work: Bytes) -> None:
    if row[WORK] == NO_WORK:
        call(row[ADDRESS], (planes, parameters, out))
    else:
        call(row[ADDRESS], (planes, parameters, out, work))


@kernel
def run_views(
    source: tuple[Any, int, int, int, int, int],
    calls: Array,
    bounds: Array,
    parameters: Array,
    frame: int,
    targets: Array,
    work: Bytes,
) -> bool:
    """Run the calls of each view. Returns false if `work` is too small.

    `source` is the pixels' address, their three sides, and their top and left in the picture.
    """
    start, size = np.int64(work.ctypes.data), len(work) // ALIGNMENT * ALIGNMENT
    for view in range(len(bounds)):
        first, stop = bounds[view]
        address, shape, read = source[0], (source[1], source[2], source[3]), 0
        for number in range(first, stop):
            row = calls[number]
            shift = frame * row[STRIDE]
            values = parameters[row[START] + shift : row[STOP] + shift]
            if number == first:
                values = values.copy()
                values[taps.BOX_START] -= source[4]
                values[taps.COLUMNS + taps.BOX_START] -= source[5]
            result = row[CHANNELS] if row[CHANNELS] else source[1], row[HEIGHT], row[WIDTH]
            nbytes = result[0] * result[1] * result[2] * row[VALUE_BYTES]
            # The input and the result take `read` and `written` bytes at the ends of `work`.
            is_last, is_odd = number == stop - 1, number & 1
            written = 0 if is_last else -(-nbytes // ALIGNMENT) * ALIGNMENT
            if size - read - written < max(row[WORK], 0):
                return False
            target = start + size - written if is_odd else start
            if is_last:
                target = targets[view] + frame * nbytes
            middle = pointer(start + (read if is_odd else written))
            free = carray(middle, (size - read - written,), np.uint8)
            reads, writes = pointer(address), pointer(target)
            if row[VALUE_BYTES] == 1:
                out = carray(writes, result, np.uint8)
                _call(row, carray(reads, shape, np.uint8), values, out, free)
            elif row[VALUE_BYTES] == 8:
                wide = carray(writes, result, np.float64)
                _call(row, carray(reads, shape, np.float64), values, wide, free)
            elif row[SOURCE_BYTES] == 1:
                floats = carray(writes, result, np.float32)
                _call(row, carray(reads, shape, np.uint8), values, floats, free)
            else:
                floats = carray(writes, result, np.float32)
                _call(row, carray(reads, shape, np.float32), values, floats, free)
            address, shape, read = target, result, written
    return True
