"""A segment: consecutive steps of forebay's own.

All that a segment will do to a sample follows from the sample's size and key, so it is drawn for
many samples at once, before any is read. The frames of a clip share one draw.
"""

from dataclasses import dataclass

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array, Bytes
from forebay.media.flow.flo import UNKNOWN_ABOVE
from forebay.media.images import MOST_PIXELS, BadMediaError
from forebay.media.taps import WINDOW_SIZE, region
from forebay.transforms._geometric import Geometric
from forebay.transforms._stage import Stage
from forebay.transforms._temporal import StackFrames
from forebay.transforms._values import Normalize, ToTensor, Valued


@dataclass(frozen=True)
class Video:
    """What the frames are, where the planes that a segment gets are those of several frames."""

    channels: int
    is_flow: bool


@dataclass(frozen=True)
class Draw:
    """The parameters of a segment for N samples."""

    rows: list[Array]
    """For each operation, an array with a row for each sample."""
    sizes: Array
    problems: dict[int, str]

    def check(self, at: int) -> None:
        if at in self.problems:
            raise BadMediaError(self.problems[at], of_transform=True)


def _keep_unknown(flow: Array, scaled: Array) -> None:
    if not -UNKNOWN_ABOVE <= flow.min() <= flow.max() <= UNKNOWN_ABOVE:
        np.copyto(scaled, flow, where=np.abs(flow) > UNKNOWN_ABOVE)


class Segment:
    def __init__(self, video: Video | None, *, decodes: bool = False) -> None:
        self.video, self.stacks = video, False
        # Decoded pixels are interleaved, so that even a list with no geometry starts with a stage.
        self.operations: list[Stage | tuple[int, Valued]] = [Stage()] if decodes else []

    def add(self, step: Geometric | Valued | StackFrames, place: int) -> None:
        last = self.operations[-1] if self.operations else None
        if isinstance(step, StackFrames):
            self.stacks = True
        elif isinstance(step, Valued):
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
        return ", ".join([*names, *["StackFrames"] * self.stacks])

    @property
    def makes_floats(self) -> bool:
        return any(op[1]._makes_floats for op in self.operations if not isinstance(op, Stage))

    @property
    def keeps_whole_images(self) -> bool:
        """Whether something as large as the source image is passed between two operations."""
        sized = any(step._output_size or step._resizes for _, step in self.first.steps)
        return len(self.operations) > 1 and not sized

    def video_shape(self, frames: int, channels: int, size: tuple[int, ...]) -> tuple[int, ...]:
        return (frames * channels, *size) if self.stacks else (frames, channels, *size)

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
        return list(region(draw.rows[0][at], self.first.padding))

    def as_one_pass(self) -> tuple[int, Array] | None:
        """The padding and scaling with which `media.crops` does the whole segment, if it can."""
        scaling: Array | None = np.empty((0, 3), np.float32)
        for operation in self.operations[1:]:
            scaling = None if isinstance(operation, Stage) else operation[1]._scaling(3)
        if scaling is None or len(self.operations) > 2 or self.first.paints:
            return None
        return self.first.padding, scaling

    @property
    def first(self) -> Stage:
        assert isinstance(self.operations[0], Stage)
        return self.operations[0]

    def from_decoded(
        self, image: Bytes, top: int, left: int, draw: Draw, at: int, out: Array | None
    ) -> Array:
        """Sample `at` of the draw, from H×W×3 pixels that start at (`top`, `left`)."""
        draw.check(at)
        geometry = draw.rows[0][at]
        if out is not None and len(self.operations) == 1:
            self.first.from_decoded(image, top, left, geometry, out)
            return out
        planes = np.empty((3, *geometry[:, WINDOW_SIZE].tolist()), np.uint8)
        self.first.from_decoded(image, top, left, geometry, planes)
        return self.from_planes(planes, draw, at, out, first=1)

    def from_planes(
        self, planes: Array, draw: Draw, at: int, out: Array | None = None, first: int = 0
    ) -> Array:
        """Sample `at` of the draw, from C×H×W pixels. The last operation writes to `out`."""
        draw.check(at)
        for number, operation in enumerate(self.operations[first:], start=first):
            row = draw.rows[number][at]
            result = out if number == len(self.operations) - 1 else None
            if isinstance(operation, Stage):
                if result is None:
                    result = np.empty((len(planes), *row[:, WINDOW_SIZE].tolist()), planes.dtype)
                is_flow = bool(self.video and self.video.is_flow and len(planes) % 2 == 0)
                for frame in self._frames(len(planes)):
                    operation.from_planes(planes[frame], row, result[frame], is_flow)
            else:
                step = operation[1]
                if result is None:
                    result = np.empty_like(planes, np.float32 if step._makes_floats else None)
                for frame in (
                    [slice(None)] if step._channels == len(planes) else self._frames(len(planes))
                ):
                    step._apply(planes[frame], row, result[frame])
                if isinstance(step, Normalize) and self.video and self.video.is_flow:
                    _keep_unknown(planes, result)
            planes = result
        return planes

    def from_mask(self, mask: Array, draw: Draw, at: int) -> Array:
        draw.check(at)
        for operation, rows in zip(self.operations, draw.rows, strict=True):
            mask = operation.from_mask(mask, rows[at]) if isinstance(operation, Stage) else mask
        return mask

    @property
    def needs_one_size(self) -> bool:
        """Whether pictures of different sizes would get different crops."""
        steps = (step for op in self.operations if isinstance(op, Stage) for _, step in op.steps)
        return next((step._crops for step in steps if step._crops or step._output_size), False)

    def _frames(self, planes: int) -> list[slice]:
        each = self.video.channels if self.video and planes % self.video.channels == 0 else planes
        return [slice(start, start + each) for start in range(0, planes, each)]
