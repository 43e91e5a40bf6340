"""What steps ask for, for many samples at once, as a list of operations that knows no field.

Crops, flips and padding around one resize are composed into one resampling of each sample. Only
those that compose exactly come together, and whether they do depends on the steps and never on the
picture. Boxes and keypoints are moved step by step. They lie in the records,
so their moves are noted, and made once some samples have been read.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from forebay._keyed import derive, uniform
from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.media import points, taps
from forebay.media.images import MOST_PIXELS
from forebay.media.points import Points
from forebay.media.program import Kernel
from forebay.media.taps import BOX_SIZE, BOX_START, FILTER, FLIP, RESIZED, WINDOW_SIZE, WINDOW_START

Sizes: TypeAlias = Array | tuple[int, int]
"""A height and a width for each sample, or for all. Every pair here is (vertical, horizontal)."""

Move: TypeAlias = Callable[[Sequence[Points], Array, slice], None]
"""Changes the points of some samples, which are that slice of those that it was drawn for."""

# What a sample's resampling holds so far, as bits.
_FIRST, _MOVED, _RESIZED, _CROPPED_SINCE, _PADDED, _PADDED_BY_CROP = 1, 2, 4, 8, 16, 32
_NO_LIMITS = np.empty((0, 2), np.int64)


@dataclass(frozen=True)
class Fill:
    """The colour of what lies outside a picture."""

    image: tuple[float, ...] = (0,)
    mask: float = 0

    @classmethod
    def of(cls, fill: Any) -> "Fill":
        """From a checked argument. Masks get one number too, and 0 in place of several."""
        return fill if isinstance(fill, Fill) else cls(fill, fill[0] if len(fill) == 1 else 0)


@dataclass(frozen=True)
class Padding:
    """How the area outside a picture is filled."""

    mode: str = "constant"
    fill: Fill = Fill()


@dataclass(frozen=True, eq=False)
class Operation:
    samples: Array
    sizes: Array
    """Those of the results."""


@dataclass(frozen=True, eq=False)
class Resample(Operation):
    geometry: Array
    padding: Padding
    mask_filters: Array
    """For each sample and axis, the nearest filter that a mask has in place of the image's."""


@dataclass(frozen=True, eq=False)
class Warp(Operation):
    matrices: Array
    """From the result to the source."""
    filter: int
    fill: Fill


@dataclass(frozen=True, eq=False)
class Pixels(Operation):
    kernel: Kernel
    parameters: Array
    step: object
    takes: Collection[int] | None
    """The numbers of channels that the kernel can work on, if not all."""
    per_channel: int
    """If over 1, the parameters are so many equal parts, one for each channel."""
    channels: int | None
    floats: bool
    flow_kernel: Kernel | None


class OperationList:
    """All that has been asked for N samples, of which a `Draw` shows some."""

    def __init__(self, sizes: Array, located: Sequence[Points] | None) -> None:
        """`located` is `None` if the samples have boxes or keypoints that are yet to be read."""
        self.operations: list[Operation] = []
        self.has_points = located is None or bool(located)
        self.points = [each.copy() for each in located or ()]
        self.moves: list[tuple[Array, Move]] = []
        """What is yet to be done to the points, each time for some samples."""
        self.problems: dict[int, str] = {}
        """Why a sample cannot be transformed."""
        self.mirrored = np.zeros(len(sizes), bool)
        """Whether each sample has been flipped an odd number of times."""
        self.geometry = _whole(sizes)
        self.mask_filters = np.full((len(sizes), 2), taps.NEAREST)
        # Decoded pixels are interleaved and may be a region, so all start with a resampling.
        self.flags = np.full(len(sizes), _FIRST, np.uint8)
        self.paddings, self.padded_with = [Padding()], np.zeros(len(sizes), np.intp)

    def resample(self, samples: Array) -> None:
        """End the resampling of those of the samples that have one under way."""
        if not len(samples := samples[self.flags[samples] != 0]):
            return
        kinds = 2 * self.padded_with[samples] + (self.flags[samples] & _FIRST)
        for kind in set(kinds.tolist()):
            own = samples[kinds == kind]
            geometry = self.geometry[own]
            sizes = geometry[..., WINDOW_SIZE]
            padding = self.paddings[kind // 2]
            self.operations.append(Resample(own, sizes, geometry, padding, self.mask_filters[own]))
            self.geometry[own] = _whole(sizes)
        self.flags[samples] = self.padded_with[samples] = 0

    def move(self, located: Sequence[Points], first: int = 0) -> None:
        """Make the moves on the points of the samples from `first` on."""
        for samples, move in self.moves if located else ():
            start, stop = samples.searchsorted((first, first + len(located[0].bounds) - 1)).tolist()
            if start < stop:
                move(located, samples[start:stop] - first, slice(start, stop))

    def flush(self) -> None:
        """Make the moves, if the points were given."""
        if self.points:
            self.move(self.points)
            self.moves.clear()

    def finish(self) -> None:
        self.resample(np.arange(len(self.flags)))
        self.flush()
        for operation in self.operations:
            if not isinstance(operation, Pixels):
                is_huge = operation.sizes.prod(axis=1, dtype=float) > MOST_PIXELS
                for sample in operation.samples[is_huge].tolist():
                    self.problems.setdefault(sample, f"would have over {MOST_PIXELS:,} pixels")


def _whole(sizes: Array) -> Array:
    geometry = np.zeros((len(sizes), 2, taps.COLUMNS), np.int64)
    geometry[..., BOX_SIZE] = geometry[..., RESIZED] = geometry[..., WINDOW_SIZE] = sizes
    return geometry


def _take_window(geometry: Array, chosen: Array | slice) -> None:
    """Make the window the box, so that what was cropped away is out of reach."""
    geometry[chosen, :, BOX_START] += geometry[chosen, :, WINDOW_START]
    geometry[chosen, :, WINDOW_START] = 0
    geometry[chosen, :, BOX_SIZE] = geometry[chosen, :, RESIZED] = geometry[chosen, :, WINDOW_SIZE]


def _boxes(step: object, located: Sequence[Points], samples: Array) -> tuple[Array, Array]:
    found = [each for each in located if each.box_format]
    if len(found) != 1:
        raise UsageError(
            f"{type(step).__name__} needs a sample with one fb.Boxes, and it has {len(found)}."
        )
    return found[0].values, found[0].bounds[samples[:, None] + np.arange(2)]


class Draw:
    """Some samples, each with the key from which one step draws its parameters."""

    def __init__(self, drawn: OperationList, samples: Array, keys: Array) -> None:
        self._drawn, self._samples, self.keys = drawn, samples, keys

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def sizes(self) -> Array:
        """Each sample's height and width after the steps so far."""
        return self._drawn.geometry[self._samples, :, WINDOW_SIZE]

    def uniform(self, count: int) -> Array:
        """So many numbers from 0 to 1 for each sample. A second call gives the same."""
        return uniform(self.keys, count)

    def derived(self, number: int) -> "Draw":
        """The same samples with other keys, for a step or a part of one."""
        return Draw(self._drawn, self._samples, derive(self.keys, number))

    def where(self, chosen: Array) -> "Draw":
        """The samples at which a boolean mask is true."""
        return Draw(self._drawn, self._samples[chosen], self.keys[chosen])

    def sometimes(self, p: float) -> "Draw":
        """Each sample with probability `p`, by the first of its `uniform` numbers."""
        return self.where(self.uniform(1)[:, 0] < p)

    def refuse(self, chosen: Array, problem: Callable[[tuple[int, int]], str]) -> None:
        """`problem` gets a sample's size, and completes a sentence that starts with its name."""
        for at in np.flatnonzero(chosen).tolist():
            height, width = self._drawn.geometry[self._samples[at], :, WINDOW_SIZE].tolist()
            self._drawn.problems.setdefault(int(self._samples[at]), problem((height, width)))

    def crop(self, starts: Array, sizes: Sizes, padding: Padding | None = None) -> None:
        """Keep a part of each picture. It may reach outside only with `padding`."""
        self._window(starts, sizes, padding, _PADDED_BY_CROP if padding else 0)

    def pad(self, before: Array, sizes: Sizes, padding: Padding) -> None:
        """Put each picture on a canvas of these sizes, so far from its top and left."""
        self._window(-before, sizes, padding, 0)

    def _window(self, starts: Array, sizes: Sizes, padding: Padding | None, flag: int) -> None:
        drawn, samples = self._drawn, self._samples
        # New padding would show the pixels that were cropped away, or replace other padding.
        ends = _PADDED | _CROPPED_SINCE if padding else _PADDED_BY_CROP
        drawn.resample(samples[drawn.flags[samples] & ends != 0])
        flags, geometry = drawn.flags[samples], drawn.geometry[samples]
        _take_window(geometry, flags & (_RESIZED | _PADDED) == 0)
        mirrored = geometry[..., WINDOW_SIZE] - starts - sizes
        geometry[..., WINDOW_START] += np.where(geometry[..., FLIP], mirrored, starts)
        geometry[..., WINDOW_SIZE] = sizes
        flags[flags & _RESIZED != 0] |= _CROPPED_SINCE
        if padding:
            drawn.padded_with[samples], flag = len(drawn.paddings), flag | _PADDED
            drawn.paddings.append(padding)
        drawn.flags[samples], drawn.geometry[samples] = flags | _MOVED | flag, geometry
        self._move_points(1, -starts, cuts=True)

    def resize(self, sizes: Sizes, filters: Array | str, mask_filter: str = "nearest") -> None:
        """`filters` is a name, or for each sample an index into `taps.FILTERS`."""
        drawn, samples = self._drawn, self._samples
        drawn.resample(samples[drawn.flags[samples] & (_RESIZED | _PADDED) != 0])
        geometry = drawn.geometry[samples]
        _take_window(geometry, slice(None))
        geometry[..., RESIZED] = geometry[..., WINDOW_SIZE] = sizes
        kinds = taps.FILTERS.index(filters) if isinstance(filters, str) else filters[:, None]
        flips = geometry[..., FLIP]
        geometry[..., FILTER] = taps.after_flips(kinds, flips)
        drawn.mask_filters[samples] = taps.after_flips(taps.FILTERS.index(mask_filter), flips)
        drawn.flags[samples] |= _MOVED | _RESIZED
        drawn.geometry[samples] = geometry
        if drawn.has_points:
            self._move_points(geometry[..., RESIZED] / geometry[..., BOX_SIZE], 0)

    def flip(self, axis: int) -> None:
        """Reverse the rows (0) or the columns (1)."""
        self._drawn.geometry[self._samples, axis, FLIP] ^= 1
        self._drawn.mirrored[self._samples] ^= True
        self._drawn.flags[self._samples] |= _MOVED
        if self._drawn.has_points:
            along = np.arange(2) == axis
            # A box's sides lie between pixels, and a keypoint is a pixel's number.
            self._move_points(1 - 2 * along, self.sizes * along, keypoint_shift=-1 * along)

    def warp(
        self, matrices: Array, filters: Array | str, fill: Fill, sizes: Sizes | None = None
    ) -> None:
        """Show at each (x, y, 1) of the result what a sample's 3×3 matrix maps it to.

        Pixel centres are at +0.5, as in Pillow's `Image.transform`. `filters` is as for `resize`.
        The results have `sizes`, or else the sizes so far.
        """
        if not len(self):
            return
        drawn, samples, matrices = self._drawn, self._samples, np.asarray(matrices, np.float64)
        drawn.resample(samples)
        if sizes is not None:
            drawn.geometry[samples] = _whole(np.broadcast_to(sizes, (len(self), 2)))
        sizes = self.sizes
        if isinstance(filters, str):
            filters = np.full(len(self), taps.FILTERS.index(filters))
        for kind in set(filters.tolist()):
            own = filters == kind
            drawn.operations.append(Warp(samples[own], sizes[own], matrices[own], kind, fill))
        if drawn.has_points:
            forward = points.inverted(matrices)
            self._note_move(forward, forward, sizes)

    def _move_points(
        self, scales: Any, shifts: Any, *, cuts: bool = False, keypoint_shift: Any = 0
    ) -> None:
        if self._drawn.has_points:
            both = np.zeros((2, len(self), 3, 3))
            both[..., (1, 0), (1, 0)], both[..., (1, 0), 2], both[..., 2, 2] = scales, shifts, 1
            both[1, :, 1::-1, 2] += keypoint_shift
            self._note_move(both[0], both[1], self.sizes if cuts else _NO_LIMITS)

    def _note_move(self, for_boxes: Array, for_keypoints: Array, limits: Array) -> None:
        def move(located: Sequence[Points], samples: Array, part: slice) -> None:
            for each in located:
                matrices = for_boxes if each.box_format else for_keypoints
                points.move(each.values, each.bounds, samples, matrices[part], limits[part])

        self._drawn.moves.append((self._samples, move))

    def boxes(self, step: object) -> tuple[Array, Array]:
        """All boxes, which may be changed in place, and the start and stop of each sample's.

        A step that draws from them says so in `_reads_boxes`.
        """
        self._drawn.flush()
        return _boxes(step, self._drawn.points, self._samples)

    def change_boxes(self, step: object, change: Callable[[Array, Array, Array], None]) -> None:
        """Later, give `change` what `boxes` would return now, and the samples' sizes."""
        if not self._drawn.has_points:
            self.boxes(step)
        sizes = self.sizes

        def move(located: Sequence[Points], samples: Array, part: slice) -> None:
            change(*_boxes(step, located, samples), sizes[part])

        self._drawn.moves.append((self._samples, move))

    def pixels(
        self,
        step: object,
        kernel: Kernel,
        *parameters: Any,
        takes: Collection[int] | None = None,
        per_channel: int = 1,
        channels: int | None = None,
        floats: bool = False,
        flow_kernel: Kernel | None = None,
    ) -> None:
        """Run a kernel on each sample's images.

        Each of `parameters` is a number, one for each sample, or a matrix with one row or with a
        row for each sample. The kernel gets them one after another. `channels` is the number that
        it gives, if that changes, and `floats` says that it makes float32 of uint8.
        """
        if not len(self):
            return
        columns = [np.asarray(value, np.float64) for value in parameters]
        widths = [column.shape[1] if column.ndim == 2 else 1 for column in columns]
        table, start = np.empty((len(self), sum(widths))), 0
        for column, width in zip(columns, widths, strict=True):
            table[:, start : start + width] = column.reshape(-1, width)
            start += width
        self._drawn.resample(self._samples)
        kind = takes, per_channel, channels, floats, flow_kernel
        self._drawn.operations.append(Pixels(self._samples, self.sizes, kernel, table, step, *kind))
