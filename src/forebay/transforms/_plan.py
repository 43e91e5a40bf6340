"""Compile a list of transforms into the least work that gives its result.

The user's callables cut the list into segments of forebay's own steps. All that a segment will do
to a sample follows from the sample's size and key, so it is drawn for many samples at once, before
any is read. The first stage of the first segment tells the decoder which pixels are needed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array, Bytes
from forebay.errors import UsageError
from forebay.media.images import MOST_PIXELS, BadMediaError
from forebay.media.taps import WINDOW_SIZE, region
from forebay.transforms._custom import Custom, OnPIL, as_planes
from forebay.transforms._geometric import Geometric
from forebay.transforms._stage import Stage
from forebay.transforms._values import Normalize, ToTensor, Valued


@dataclass(frozen=True)
class Draw:
    """The parameters of a segment for N samples."""

    rows: list[Array]
    """For each operation, an array with a row for each sample."""
    sizes: Array
    problems: dict[int, str]


class Segment:
    """Consecutive steps of forebay's own."""

    def __init__(self, *, decodes: bool = False) -> None:
        # Decoded pixels are interleaved, so that even a list with no geometry starts with a stage.
        self.operations: list[Stage | tuple[int, Valued]] = [Stage()] if decodes else []

    def add(self, step: Geometric | Valued, place: int) -> None:
        last = self.operations[-1] if self.operations else None
        if isinstance(step, Valued):
            if isinstance(step, Normalize) and isinstance(last, tuple) and last[1] == ToTensor():
                self.operations.pop()  # Normalize scales uint8 in just the same way.
            self.operations.append((place, step))
        elif not (isinstance(last, Stage) and last.add(step, place)):
            self.operations.append(stage := Stage())
            stage.add(step, place)

    def __str__(self) -> str:
        names = (
            str(op) if isinstance(op, Stage) else type(op[1]).__name__ for op in self.operations
        )
        return ", ".join(names)

    @property
    def makes_floats(self) -> bool:
        return any(op[1]._makes_floats for op in self.operations if not isinstance(op, Stage))

    @property
    def keeps_whole_images(self) -> bool:
        """Whether something as large as the source image is passed between two operations."""
        sized = any(step._output_size or step._resizes for _, step in self._first.steps)
        return len(self.operations) > 1 and not sized

    def output_size(self, size: tuple[int, int] | None) -> tuple[int, int] | None:
        """The size of every result, if there is one. `size` is that of every input, if any."""
        if size is not None:
            height, width = self.draw(np.array([size]), derive(0)).sizes[0].tolist()
            return height, width
        steps = [step for op in self.operations if isinstance(op, Stage) for _, step in op.steps]
        # From a step that gives one size on, every size is known, whatever went in.
        known = any(step._output_size for step in steps)
        return self.output_size((1, 1)) if known else None

    def draw(self, sizes: Array, keys: Array) -> Draw:
        rows, problems = [], dict[int, str]()
        for operation in self.operations:
            if isinstance(operation, Stage):
                view = operation.draw(sizes, keys)
                sizes = view.sizes
                rows.append(view.geometry)
                for at in np.flatnonzero(sizes.prod(axis=1, dtype=float) > MOST_PIXELS).tolist():
                    view.problems[at] = f"would have over {MOST_PIXELS:,} pixels after {operation}"
                problems = view.problems | problems
            else:
                place, step = operation
                rows.append(step._draw(derive(keys, place)))
        return Draw(rows, sizes, problems)

    def region(self, draw: Draw, at: int) -> list[int]:
        """The top, left, bottom and right of the pixels that a sample needs."""
        return list(region(draw.rows[0][at], self._first.padding))

    def as_one_pass(self) -> tuple[int, Array] | None:
        """The padding and scaling with which `media.crops` does the whole segment, if it can."""
        scaling: Array | None = np.empty((0, 3), np.float32)
        for operation in self.operations[1:]:
            scaling = None if isinstance(operation, Stage) else operation[1]._scaling(3)
        if scaling is None or len(self.operations) > 2 or self._first.paints:
            return None
        return self._first.padding, scaling

    @property
    def _first(self) -> Stage:
        assert isinstance(self.operations[0], Stage)
        return self.operations[0]

    def from_decoded(
        self, image: Bytes, top: int, left: int, draw: Draw, at: int, out: Array | None
    ) -> Array:
        """Sample `at` of the draw, from H×W×3 pixels that start at (`top`, `left`)."""
        if at in draw.problems:
            raise BadMediaError(draw.problems[at])
        geometry = draw.rows[0][at]
        if out is not None and len(self.operations) == 1:
            self._first.from_decoded(image, top, left, geometry, out)
            return out
        planes = np.empty((3, *geometry[:, WINDOW_SIZE].tolist()), np.uint8)
        self._first.from_decoded(image, top, left, geometry, planes)
        return self.from_planes(planes, draw, at, out, first=1)

    def from_planes(
        self, planes: Array, draw: Draw, at: int, out: Array | None = None, first: int = 0
    ) -> Array:
        """Sample `at` of the draw, from C×H×W pixels. The last operation writes to `out`."""
        if at in draw.problems:
            raise BadMediaError(draw.problems[at])
        for number, operation in enumerate(self.operations[first:], start=first):
            row = draw.rows[number][at]
            result = out if number == len(self.operations) - 1 else None
            if isinstance(operation, Stage):
                if result is None:
                    result = np.empty((len(planes), *row[:, WINDOW_SIZE].tolist()), planes.dtype)
                operation.from_planes(planes, row, result)
            else:
                step = operation[1]
                if result is None:
                    result = np.empty_like(planes, np.float32 if step._makes_floats else None)
                step._apply(planes, row, result)
            planes = result
        return planes


def _flatten(transform: Any) -> Iterator[Any]:
    if isinstance(transform, list | tuple):
        for step in transform:
            yield from _flatten(step)
    elif transform is not None:
        yield transform


class Plan:
    """A transform list, compiled. With `decodes`, `lead` is the segment that the decoder feeds."""

    def __init__(self, transform: Any, *, decodes: bool) -> None:
        self.lead = Segment(decodes=decodes)
        self.rest: list[Segment | Custom] = []
        segment = self.lead if decodes else None
        for place, step in enumerate(_flatten(transform)):
            if isinstance(step, Geometric | Valued):
                if segment is None:
                    self.rest.append(segment := Segment())
                segment.add(step, place)
            elif isinstance(step, type):
                raise UsageError(f"transform holds the class {step.__name__}. Call it to make one.")
            elif callable(step) or isinstance(step, OnPIL):
                self.rest.append(Custom(step, place))
                segment = None
            else:
                raise UsageError(f"transform holds {step!r}, which is no transform or function.")

    def __str__(self) -> str:
        return ", ".join(filter(None, map(str, [self.lead, *self.rest])))

    @property
    def has_callables(self) -> bool:
        return any(isinstance(part, Custom) for part in self.rest)

    def finish(self, value: Any, key: Array) -> Any:
        """Run what follows the lead on one sample. `key` is an array of its one key."""
        for part in self.rest:
            if isinstance(part, Custom):
                value = part(value, derive(key, part.place))
            else:
                planes = as_planes(value, part)
                value = part.from_planes(planes, part.draw(np.array([planes.shape[1:]]), key), 0)
        return value
