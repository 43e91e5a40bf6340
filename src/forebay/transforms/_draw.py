"""Record what transforms do to many samples, as operations that apply to any field.

Crops, flips and padding around one resize are merged into one resampling of each sample, if the
result is exact. That depends on the transforms and never on the image. Boxes and keypoints are
moved once per transform. They are stored in the records, so their moves are deferred until read.
"""

from collections.abc import Callable, Collection, Sequence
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
from forebay.transforms._recorded import Fill, Operation, Padding, Pixels, Resample, Transpose, Warp

Sizes: TypeAlias = Array | tuple[int, int]
"""A height and a width for each sample, or for all. Every pair here is (vertical, horizontal)."""

Move: TypeAlias = Callable[[Sequence[Points], Array, slice], None]
"""Moves the points of some samples. The slice selects those samples' drawn parameters."""

# These flags say what a sample's pending resampling includes.
_FIRST, _MOVED, _RESIZED, _CROPPED_SINCE, _PADDED, _PADDED_BY_CROP = 1, 2, 4, 8, 16, 32
_NO_LIMITS = np.empty((0, 2), np.int64)


class OperationList:
    """The operations recorded for N samples. A `Draw` adds operations for a subset of them."""

    def __init__(
        self, sizes: Array, located: Sequence[Points] | None, first_sizes: Array | None = None
    ) -> None:
        """`located` is `None` if the samples have boxes or keypoints that are yet to be read."""
        self.first_sizes = sizes if first_sizes is None else first_sizes
        self.operations: list[Operation] = []
        self.has_points = located is None or bool(located)
        self.points = [field.copy() for field in located or ()]
        self.moves: list[tuple[Array, Move]] = []
        """The deferred moves of points, each with the indices of its samples."""
        self.problems: dict[int, str] = {}
        """Why a sample cannot be transformed."""
        self.mirrored = np.zeros(len(sizes), bool)
        """Whether each sample has been flipped an odd number of times."""
        self.needs_flip_pairs = True
        """Whether it is an error to mirror keypoints whose left and right are not known."""
        self.geometry = _identity_geometry(sizes)
        self.mask_filters = np.full((len(sizes), 2), taps.NEAREST)
        # Decoded pixels are interleaved and may be a region, so all start with a resampling.
        self.flags = np.full(len(sizes), _FIRST, np.uint8)
        self.paddings, self.padded_with = [Padding()], np.zeros(len(sizes), np.intp)

    def resample(self, samples: Array) -> None:
        """Append the samples' pending resamplings to `operations`."""
        if not len(samples := samples[self.flags[samples] != 0]):
            return
        kinds = 2 * self.padded_with[samples] + (self.flags[samples] & _FIRST)
        for kind in set(kinds.tolist()):
            group = samples[kinds == kind]
            geometry = self.geometry[group]
            sizes = geometry[..., WINDOW_SIZE]
            padding = self.paddings[kind // 2]
            self.operations.append(
                Resample(group, sizes, geometry, padding, self.mask_filters[group])
            )
            self.geometry[group] = _identity_geometry(sizes)
        self.flags[samples] = self.padded_with[samples] = 0

    def move(self, located: Sequence[Points], first: int = 0) -> None:
        """Apply the deferred moves to the points of the samples from `first` on."""
        for samples, move in self.moves if located else ():
            start, stop = samples.searchsorted((first, first + len(located[0].bounds) - 1)).tolist()
            if start < stop:
                move(located, samples[start:stop] - first, slice(start, stop))

    def flush(self) -> None:
        """Apply the deferred moves now, if the points have been read."""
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


def _identity_geometry(sizes: Array) -> Array:
    geometry = np.zeros((len(sizes), 2, taps.COLUMNS), np.int64)
    geometry[..., BOX_SIZE] = geometry[..., RESIZED] = geometry[..., WINDOW_SIZE] = sizes
    return geometry


def _take_window(geometry: Array, chosen: Array | slice) -> None:
    """Make the window the box, so that what was cropped away is out of reach."""
    geometry[chosen, :, BOX_START] += geometry[chosen, :, WINDOW_START]
    geometry[chosen, :, WINDOW_START] = 0
    geometry[chosen, :, BOX_SIZE] = geometry[chosen, :, RESIZED] = geometry[chosen, :, WINDOW_SIZE]


def _boxes(step: object, located: Sequence[Points], samples: Array) -> tuple[Array, Array]:
    boxes = [field for field in located if field.box_format]
    if len(boxes) != 1:
        raise UsageError(
            f"{type(step).__name__} needs a sample with one fb.Boxes, and it has {len(boxes)}."
        )
    return boxes[0].values, boxes[0].bounds[samples[:, None] + np.arange(2)]


class Draw:
    """Some samples, each with the key from which one transform draws its parameters."""

    def __init__(
        self, drawn: OperationList, samples: Array, keys: Array, cuts: bool = True
    ) -> None:
        self._drawn, self._samples, self.keys, self._cuts = drawn, samples, keys, cuts

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def sizes(self) -> Array:
        """Each sample's height and width after the transforms so far."""
        return self._drawn.geometry[self._samples, :, WINDOW_SIZE]

    @property
    def first_sizes(self) -> Array:
        """The height and width of each sample's first picture, before this run of transforms."""
        sizes: Array = self._drawn.first_sizes[self._samples]
        return sizes

    def uniform(self, count: int) -> Array:
        """Return `count` numbers from 0 to 1 for each sample. A second call repeats them."""
        return uniform(self.keys, count)

    def derived(self, number: int) -> "Draw":
        """Return the same samples with derived keys, for independent random draws."""
        return Draw(self._drawn, self._samples, derive(self.keys, number), self._cuts)

    def where(self, chosen: Array) -> "Draw":
        """Select the samples at which a boolean mask is true."""
        return Draw(self._drawn, self._samples[chosen], self.keys[chosen], self._cuts)

    def allow_unknown_sides(self) -> None:
        """Let mirrored keypoints keep their order, if their field has no `flip_pairs`."""
        self._drawn.needs_flip_pairs = False

    def leaving_boxes_whole(self) -> "Draw":
        """Return the same samples, for crops and warps that do not cut boxes to the image."""
        return Draw(self._drawn, self._samples, self.keys, cuts=False)

    def sometimes(self, p: float) -> "Draw":
        """Select each sample with probability `p`, by the first of its `uniform` numbers."""
        return self.where(self.uniform(1)[:, 0] < p)

    def refuse(self, chosen: Array, problem: Callable[[tuple[int, int]], str]) -> None:
        """Mark samples as bad. `problem` maps a size to the text after the sample's name."""
        for at in np.flatnonzero(chosen).tolist():
            height, width = self._drawn.geometry[self._samples[at], :, WINDOW_SIZE].tolist()
            self._drawn.problems.setdefault(int(self._samples[at]), problem((height, width)))

    def crop(self, starts: Array, sizes: Sizes, padding: Padding | None = None) -> None:
        """Keep a part of each image. It may reach outside only with `padding`."""
        self._window(starts, sizes, padding, _PADDED_BY_CROP if padding else 0)

    def pad(self, before: Array, sizes: Sizes, padding: Padding) -> None:
        """Put each image on a canvas of `sizes`, at the offset `before` from the top left."""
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
        """Resize each image. `filters` is a name, or each sample's index into `taps.FILTERS`."""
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
        self,
        matrices: Array,
        filters: Array | str,
        fill: Fill,
        sizes: Sizes | None = None,
        *,
        padding_mode: str = "constant",
        for_points: tuple[Array, Array] | None = None,
    ) -> None:
        """Warp each image by a 3×3 matrix that maps a result's (x, y, 1) to the source.

        Pixel centres are at +0.5, as in Pillow's `Image.transform`. `filters` is as for `resize`.
        The results have `sizes`, or else the sizes so far. Boxes and keypoints move by the inverse,
        or by the two arrays of matrices `for_points`, which map the source to the result.
        """
        if not len(self):
            return
        drawn, samples, matrices = self._drawn, self._samples, np.asarray(matrices, np.float64)
        drawn.resample(samples)
        if sizes is not None:
            drawn.geometry[samples] = _identity_geometry(np.broadcast_to(sizes, (len(self), 2)))
        sizes = self.sizes
        if isinstance(filters, str):
            filters = np.full(len(self), taps.FILTERS.index(filters))
        for kind in set(filters.tolist()):
            chosen = filters == kind
            drawn.operations.append(
                Warp(samples[chosen], sizes[chosen], matrices[chosen], kind, fill, padding_mode)
            )
        if drawn.has_points:
            self._note_move(*(for_points or (points.inverted(matrices),) * 2), sizes)

    def transpose(self) -> None:
        """Swap the rows and the columns, which also mirrors the image."""
        if not len(self):
            return
        drawn, samples, sizes = self._drawn, self._samples, self.sizes[:, ::-1].copy()
        drawn.resample(samples)
        drawn.geometry[samples] = _identity_geometry(sizes)
        drawn.mirrored[samples] ^= True
        matrices = np.tile(np.eye(3)[[1, 0, 2]], (len(self), 1, 1))
        drawn.operations.append(Transpose(samples, sizes, matrices, taps.NEAREST, Fill()))
        if drawn.has_points:
            self._note_move(matrices, matrices, _NO_LIMITS)

    def _move_points(
        self, scales: Any, shifts: Any, *, cuts: bool = False, keypoint_shift: Any = 0
    ) -> None:
        if self._drawn.has_points:
            both = np.zeros((2, len(self), 3, 3))
            both[..., (1, 0), (1, 0)], both[..., (1, 0), 2], both[..., 2, 2] = scales, shifts, 1
            both[1, :, 1::-1, 2] += keypoint_shift
            self._note_move(both[0], both[1], self.sizes if cuts else _NO_LIMITS)

    def _note_move(self, for_boxes: Array, for_keypoints: Array, limits: Array) -> None:
        limits = limits if self._cuts else _NO_LIMITS

        def move(located: Sequence[Points], samples: Array, part: slice) -> None:
            for field in located:
                matrices = for_boxes if field.box_format else for_keypoints
                points.move(field.values, field.bounds, samples, matrices[part], limits[part])

        self._drawn.moves.append((self._samples, move))

    def boxes(self, step: object) -> tuple[Array, Array]:
        """All boxes, which may be changed in place, and the start and stop of each sample's.

        A transform that draws from them says so in `_reads_boxes`.
        """
        self._drawn.flush()
        return _boxes(step, self._drawn.points, self._samples)

    def change_boxes(self, step: object, change: Callable[[Array, Array, Array], None]) -> None:
        """Defer a call of `change` with the current result of `boxes` and the samples' sizes."""
        if not self._drawn.has_points:
            self.boxes(step)
        sizes = self.sizes

        def move(located: Sequence[Points], samples: Array, part: slice) -> None:
            change(*_boxes(step, located, samples), sizes[part])

        self._drawn.moves.append((self._samples, move))

    def change_points(self, move: Move) -> None:
        """Defer a change of all boxes and keypoints, if the samples have any."""
        if self._drawn.has_points:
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
        on_masks: bool = False,
    ) -> None:
        """Run a kernel on each sample's images, or with `on_masks` on its masks instead.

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
        kind = takes, per_channel, channels, floats, flow_kernel, on_masks
        self._drawn.operations.append(Pixels(self._samples, self.sizes, kernel, table, step, *kind))
