"""Run a program on 16-bit whole numbers, with the kernels for float32.

float32 holds every such number exactly, so whatever only moves pixels keeps their values. Only the
box that the program reads is converted. Results are rounded to the nearest and clipped to the
dtype's range, unless a transform has made floats of them.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.sizes import round_up
from forebay.media.program import ALIGNMENT, Program

DTYPES = np.dtype(np.uint16), np.dtype(np.int16)

_FLOAT_BYTES = 4


@dataclass(frozen=True, eq=False)
class Program16(Program):
    """A program whose source is of `integers`, and whose work area also holds the floats."""

    integers: np.dtype

    @classmethod
    def of(
        cls, floats: Program, integers: np.dtype, bands: int, ends_in_floats: Sequence[bool]
    ) -> "Program16":
        """Wrap a program for float32. `ends_in_floats` has an entry for each view."""
        results = floats.results.copy()
        results[:, np.logical_not(ends_in_floats), 0] = integers.itemsize
        sides = floats.boxes[..., 2:].max(axis=1) - floats.boxes[..., :2].min(axis=1)
        values = bands * sides.prod(axis=1) + results[..., 1:].prod(axis=2).max(axis=1)
        work_bytes = floats.work_bytes + (_FLOAT_BYTES * values // ALIGNMENT + 2) * ALIGNMENT
        changed = {"results": results, "work_bytes": work_bytes, "integers": integers}
        return cls(**vars(floats) | changed)

    def dtype(self, value_bytes: int) -> np.dtype:
        is_integer = value_bytes == self.integers.itemsize
        return self.integers if is_integer else super().dtype(value_bytes)

    def run(
        self,
        sample: int,
        views: slice,
        frames: Iterable[tuple[Array, int, int]],
        targets: Array,
        work: Bytes,
    ) -> None:
        """As `Program.run`, for one frame, which may have any strides."""
        ((pixels, top, left),) = frames
        for view, address in zip(range(self.bounds.shape[1])[views], targets.tolist(), strict=True):
            first_row, first_column, bottom, right = self.boxes[sample, view].tolist()
            box = pixels[:, first_row - top : bottom - top, first_column - left : right - left]
            (out,) = self.target(sample, view, address, 1)
            if crop := self.plain_crop(sample, view):
                np.copyto(out, box[..., ::-1] if crop.mirror else box)
                continue
            source, rest = _floats(box.shape, work)
            np.copyto(source, box)
            result, rest = _floats(out.shape, rest) if out.dtype == self.integers else (out, rest)
            region, target = (source, first_row, first_column), np.array([result.ctypes.data])
            super().run(sample, slice(view, view + 1), [region], target, rest)
            if result is not out:
                limits = np.iinfo(self.integers)
                np.clip(result, limits.min, limits.max, out=result)
                np.rint(result, out=out, casting="unsafe")


def _floats(shape: tuple[int, ...], work: Bytes) -> tuple[Array, Bytes]:
    """An array at the start of `work`, and the bytes that are left."""
    nbytes = round_up(_FLOAT_BYTES * math.prod(shape), ALIGNMENT)
    return np.ndarray(shape, np.float32, work), work[nbytes:]
