import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay.data.spec import Field, Path, Role
from forebay.errors import UsageError
from forebay.media import program16
from forebay.media.images import BadMediaError
from forebay.media.points import Points
from forebay.media.program import Program
from forebay.transforms._draw import OperationList
from forebay.transforms._fused import Fused
from forebay.transforms._mirroring import Mirrored
from forebay.transforms._pasted.tv_tensors import ImageType
from forebay.transforms._recorded import Pixels
from forebay.transforms._roles import PixelSource, assemble, blends, changes
from forebay.transforms._sample import Reserve
from forebay.transforms._unmarked import move_as_mask, of_size, refuse_unmarked_points, title

_UNMARKED = Field("", "", Role.MASK)


def _scaled(points: Points, factors: Array) -> Points:
    """Scale each sample's points by its (vertical, horizontal) factors."""
    by_row = np.repeat(factors[:, ::-1], np.diff(points.bounds), axis=0)
    values = points.values * np.tile(by_row, points.values.shape[1] // 2)
    return dataclasses.replace(points, values=values)


def _program(views: Sequence[OperationList], source: PixelSource, dtype: np.dtype) -> Program:
    program = assemble(views, source)
    if dtype not in program16.DTYPES:
        return program
    ends_in_floats = [
        any(isinstance(op, Pixels) and op.floats and changes(op, source) for op in view.operations)
        for view in views
    ]
    return program16.Program16.of(program, dtype, source.channels, ends_in_floats)


def _refuse_to_blend(views: Sequence[OperationList], path: Path, nodata: float) -> None:
    if any(blends(operation) for view in views for operation in view.operations):
        raise UsageError(
            f"The raster{f' in {title(path)}' if path else ''} has pixels of {nodata:g}, which its "
            'file declares to mean "no data", and a resize or a warp would blend them into real '
            'values.\nGive that transform interpolation="nearest", use resize= in fb.pack, '
            "or give the raster as a float32 array with NaN in its gaps."
        )


class DrawnViews:
    """What each view's transforms do to each field of N samples.

    `sizes` has the N×2 sizes of each field with pixels, and `points` each sample's value of the
    others. Unless a transform reads boxes, that may be `None`, and be given to `moved_points`
    later.
    """

    def __init__(
        self,
        views: Sequence[Fused],
        fields: Mapping[Path, Field],
        keys: Array,
        sizes: Mapping[Path, Array],
        points: Mapping[Path, Sequence[Array]] | None,
        image_type: ImageType = "unknown",
    ) -> None:
        if any(field.timed and field.role is Role.IMAGE for field in fields.values()):
            image_type = "Video"
        views = [view.for_type(image_type) for view in views]
        self._views, self._fields = views, fields
        self._has_image = any(field.role is Role.IMAGE for field in fields.values())
        self._programs: dict[tuple[Path, PixelSource], Program] = {}
        given = None if points is None else self._located(points)
        self._sizes = first = next(iter(sizes.values()))
        self._shared = shared = [view.draw(first, keys, given) for view in views]
        self._drawn = dict.fromkeys(sizes, shared)
        self.problems: dict[int, str] = {}
        for path, size in sizes.items():
            if len(differing := np.flatnonzero((size != first).any(axis=1))):
                # A transform may draw from the boxes, which lie on the first picture.
                scaled = given and [_scaled(rows, size / first) for rows in given]
                self._drawn[path] = [view.draw(size, keys, scaled, first) for view in views]
            for at in differing.tolist() if any(view.needs_one_size for view in views) else ():
                self.problems[at] = (
                    f"has pictures of the sizes {[tuple(s[at].tolist()) for s in (first, size)]}, "
                    "which one crop cannot fit; start with a Resize to (height, width)"
                )
            for drawn in self._drawn[path]:
                self.problems = drawn.problems | self.problems

    def _located(self, points: Mapping[Path, Sequence[Array]]) -> list[Points]:
        fields = (self._fields[path] for path in points)
        formats = (field.box_format if field.role is Role.BOXES else "" for field in fields)
        return list(map(Points.of, points.values(), formats))

    def check(self, at: int) -> None:
        if at in self.problems:
            raise BadMediaError(self.problems[at], of_transform=True)

    def program(
        self, path: Path, channels: int, dtype: Any, interleaved: bool, frames: tuple[int, ...]
    ) -> Program:
        """Return the cached program for a field's pixels. Masks ignore `channels`."""
        field, dtype = self._fields.get(path, _UNMARKED), np.dtype(dtype)
        role = field.role
        source = PixelSource(role, channels, dtype.itemsize, interleaved, frames)
        if field.is_raster:
            source = dataclasses.replace(source, role=Role.RASTER, is_main=role is Role.IMAGE)
            if dtype in program16.DTYPES:
                source = dataclasses.replace(source, value_bytes=4, largest=np.iinfo(dtype).max)
        elif role is Role.MASK or (role is Role.FLOW and self._has_image):
            channels = 0 if role is Role.MASK else channels
            source = dataclasses.replace(source, channels=channels, is_main=False)
        elif role is Role.FLOW and (channels % 2 or source.value_bytes != 4):
            source = dataclasses.replace(source, role=Role.IMAGE)  # A function has replaced it.
        if (path, source) not in self._programs:
            if field.nodata is not None:
                _refuse_to_blend(self._drawn[path], path, field.nodata)
            self._programs[path, source] = _program(
                self._drawn.get(path, self._shared), source, dtype
            )
        return self._programs[path, source]

    def transform(
        self,
        path: Path,
        at: int,
        pixels: Array,
        top: int = 0,
        left: int = 0,
        *,
        reserve: Reserve | None = None,
    ) -> list[Array]:
        """Return each view of a field's decoded pixels, whose last axes are height and width."""
        field = self._fields.get(path, _UNMARKED)
        is_mask, dtype = field.role is Role.MASK, pixels.dtype
        channels = pixels.shape[-3] if pixels.ndim > 2 else 1
        if is_mask:
            channels = int(np.prod(pixels.shape[:-2]))
            planes = pixels.view(np.uint8) if dtype.kind == "b" else pixels
            planes = planes if planes.dtype == np.uint8 else planes.astype(np.float64)
            frames = planes.reshape(1, channels, *pixels.shape[-2:])
        else:
            is_stacked = field.timed and pixels.ndim == 3 and field.shape
            channels = field.shape[0] if is_stacked and not channels % field.shape[0] else channels
            frames = pixels.reshape(-1, channels, *pixels.shape[-2:])
        turned = frames.transpose(0, 2, 3, 1)
        interleaved = not is_mask and channels == 3 and dtype == "u1" and turned.flags.c_contiguous
        program = self.program(
            path, channels, frames.dtype, interleaved, (len(frames),) * len(self._views)
        )
        outs = [
            np.empty((len(frames), depth or channels, height, width), program.dtype(nbytes))
            for nbytes, depth, height, width in program.results[at].tolist()
        ]
        work = np.empty(program.work_bytes[at] * (channels if is_mask else 1), np.uint8)
        if reserve:  # Pages are not resident until they are written.
            reserve(2 * frames.nbytes + work.nbytes + sum(out.nbytes for out in outs))
        targets = np.array([out.ctypes.data for out in outs])
        if not isinstance(program, program16.Program16):  # That copies only the box that it reads.
            frames = np.ascontiguousarray(turned if interleaved else frames)
        regions = ((frame, top, left) for frame in frames)
        program.run(at, slice(None), regions, targets, work)
        results = []
        for view, out in zip(self._views, outs, strict=True):
            if is_mask:
                mask = out.reshape(*pixels.shape[:-2], *out.shape[2:]).astype(dtype, copy=False)
                results.append(
                    mask.astype((field is not _UNMARKED and view.mask_dtype) or dtype, copy=False)
                )
            else:
                is_flat = pixels.ndim == 3 or view.stacks
                results.append(out.reshape(-1, *out.shape[2:]) if is_flat else out)
        return results

    def is_mirrored(self, at: int) -> bool:
        return any(drawn.mirrored[at] for drawn in self._shared)

    def move_unmarked(
        self, values: Mapping[Path, Any], at: int, image: tuple[int, Any]
    ) -> dict[Path, list[Array]]:
        """Return each view of the unmarked values that have the size of the first image.

        `image` is the number of channels and the dtype of that image.
        """
        refuse_unmarked_points(values.items(), "The transform")
        size = tuple(self._sizes[at].tolist())
        return {
            p: move_as_mask(p, values[p], size, image, functools.partial(self.transform, p, at))
            for p in of_size(values.items(), size)
        }

    def moved_points(
        self, points: Mapping[Path, Sequence[Array]], first: int = 0
    ) -> list[dict[Path, list[Array]]]:
        """For each view, the rows of the samples from `first` on. Dropped boxes are NaN."""
        if not points:
            return [{}] * len(self._shared)
        views, count = [], len(next(iter(points.values())))
        for drawn in self._shared:
            if drawn.points:
                located = [field.part(first, count) for field in drawn.points]
            else:
                drawn.move(located := self._located(points), first)
            moved = {path: field.as_given() for path, field in zip(points, located, strict=True)}
            for path in (path for path in points if self._fields[path].role is Role.KEYPOINTS):
                if not (drawn.needs_flip_pairs or self._fields[path].flip_pairs):
                    continue
                for at in np.flatnonzero(drawn.mirrored[first : first + count]).tolist():
                    moved[path][at] = moved[path][at].view(Mirrored)
            views.append(moved)
        return views
