"""Where each field of a store's samples goes, under a plan.

A result whose shape is the same for all samples has an array of the batch, and kernels write
straight into that. Any other result is a value of its sample, and is collated later.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array, Bytes
from forebay.data import marks, timed_marks
from forebay.data.codecs.array import ArrayCodec
from forebay.data.codecs.attached import AttachedCodec
from forebay.data.codecs.mask import MaskCodec
from forebay.data.codecs.protocol import PixelCodec, TimedCodec
from forebay.data.inference import image_candidates, with_first_raster, with_named_rasters
from forebay.data.spec import Field, Path, Role
from forebay.data.stores.protocol import Store
from forebay.errors import DataError
from forebay.loader.producers.protocol import FixedShape
from forebay.media.annotations import FRACTIONS, are_fractions
from forebay.media.program import Program
from forebay.transforms._draws import DrawnViews
from forebay.transforms._plan import Plan
from forebay.transforms._sample import InBatch, Sample
from forebay.transforms._step import Shape
from forebay.transforms._unmarked import has_size
from forebay.transforms._unscaled import UnscaledImage, UnscaledSample

USUAL_SIZE = 512, 512

_SLICE = 1 << 16


@dataclass(frozen=True)
class Slot:
    """Where a view of a field lies in each row of one of the batch's arrays."""

    array: int
    position: int
    views: int
    """The row is shared equally among this many views, of which this one is at `position`."""


@dataclass(eq=False)
class PixelField:
    """A field with pixels, such as an image, a mask or a video."""

    path: Path
    field: Field
    codec: PixelCodec
    lengths: tuple[int, ...] = ()
    """The frames of each view, or 0 where that differs from sample to sample."""
    slots: tuple[Slot | None, ...] = ()
    """For each view."""

    def program(self, draws: DrawnViews) -> Program:
        pixel_format = self.codec.channels, self.codec.dtype, self.codec.interleaved
        return draws.program(self.path, *pixel_format, self.lengths)


def _as_marked(field: Field, value: Any) -> Any:
    if field.role.has_points:
        return marks.Packed(value, field)
    if field.role is Role.RASTER:
        return marks.PackedRaster(value, field.nodata)
    kinds = {Role.MASK: marks.Mask, Role.FLOW: timed_marks.Flow}
    return kinds[field.role](value) if field.role in kinds else value


class BatchLayout:
    """Assigns each field of each view to a fixed-shape array of the batch, where possible."""

    def __init__(self, store: Store, plan: Plan) -> None:
        self._store, self.plan = store, plan
        self.has_tail = any(chain.tail for chain in plan.chains)
        spec = store.spec
        self.fields = [
            (path, replace(f, nodata=cast(PixelCodec, codec).nodata()) if f.is_raster else f, codec)
            for path, f, codec in zip(spec.paths, spec.fields, store.codecs, strict=True)
        ]
        fields = with_named_rasters({path: field for path, field, _ in self.fields})
        self.plain_image = self._find_plain_image(fields.values())
        """The array that the marks may belong to. Only its value says whether it is an image."""
        fields = fields if self.plain_image else with_first_raster(fields)
        ordered = [(path, fields[path], codec) for path, _, codec in self.fields]
        ordered.sort(key=lambda item: item[1].role is not Role.IMAGE)
        self._marked = {path: field for path, field, _ in ordered if field.role is not Role.PLAIN}
        self.pictures = [
            PixelField(path, field, cast(PixelCodec, codec))
            for path, field, codec in ordered
            if field.role.has_pixels and not self.plain_image
        ]
        images = {
            p.path: (p.field, p.codec.channels, p.codec.dtype)
            for p in self.pictures
            if p.field.role is Role.IMAGE
        }
        self._unscaled = [c.head.unscaled(images) if c.head is c.last else () for c in plan.chains]
        self.heads = [
            chain.head.without_ending if unscaled else chain.head
            for chain, unscaled in zip(plan.chains, self._unscaled, strict=True)
        ]
        self.points = [(path, codec) for path, field, codec in ordered if field.role.has_points]
        self.videos = [cast(TimedCodec, p.codec) for p in self.pictures if p.field.timed]
        runs = itertools.groupby(plan.chains, lambda chain: id(chain.clip))
        edges = itertools.accumulate((len(list(run)) for _, run in runs), initial=0)
        self.views_by_clip = list(itertools.starmap(slice, itertools.pairwise(edges)))
        """Adjacent views that take the same frames, which are then decoded once."""
        self.knows_sizes = all(p.codec.sizes(slice(0, 1)) is not None for p in self.pictures)
        self.shapes: list[list[FixedShape]] = [[] for _ in plan.buckets or [None]]
        """For each bucket, or else once: the shape of a sample in each of the batch's arrays."""
        for picture in self.pictures:
            self._assign_slots(picture)
        self._moves = any(entry.step._moves for head in self.heads for entry in head.active)
        self.columns: dict[Path, tuple[int, Callable[[Array], Array]]] = {}
        """The fields that are in no record and go straight to an array of the batch: the array's
        number, and what gives the rows of some samples."""
        if self.pictures and not self.has_tail:
            self._assign_columns()
        self.plain_values = [
            (path, codec)
            for path, field, codec in self.fields
            if field.role is Role.PLAIN and path not in self.columns
        ]
        """The plain fields that are decoded from each sample's record."""
        self._stand_ins = {
            p.path: [slot and InBatch(slot.array) for slot in p.slots] for p in self.pictures
        }
        self._leaves = dict.fromkeys(spec.paths) | {
            path: InBatch(array) for path, (array, _) in self.columns.items()
        }
        self._unstacked: list[Path] | None = None
        self._quick_images: tuple[UnscaledImage, ...] = ()
        self.template: Any = None
        """The structure of a batch, if all of it lies in the arrays."""
        is_fixed = self.pictures and all(all(picture.slots) for picture in self.pictures)
        if is_fixed and len(self.pictures) + len(self.columns) == len(self.fields):
            self.template = plan.finish(self.views({}, self.stand_ins()), derive(0))

    def _find_plain_image(self, fields: Iterable[Field]) -> Path | None:
        """Find the array to treat as the image. If only user functions run, there is none."""
        marked = [field for field in fields if field.role is not Role.PLAIN]
        if not (marked and self.plan.needs_image):
            return None
        if any(field.role is Role.IMAGE or field.timed for field in marked):
            return None
        arrays = [path for path, field, _ in self.fields if field.codec == ArrayCodec.name]
        return next(iter(image_candidates(arrays, self.fields[0][0])), None)

    def whole_sample(self, index: int, record: Bytes) -> Any:
        """Decode a sample in full, with the marks that an unpacked dataset would give it."""
        values = [_as_marked(field, codec.value(index, record)) for _, field, codec in self.fields]
        return self._store.spec.sample(values)

    def _assign_slots(self, picture: PixelField) -> None:
        picture.lengths = (1,) * len(self.heads)
        if picture.field.timed:
            counts = cast(TimedCodec, picture.codec).frame_counts(slice(None))
            frames = 0 if np.ptp(counts) else int(counts[0])
            picture.lengths = tuple(
                c.clip.step._frames if c.clip else frames for c in self.plan.chains
            )
        sizes = {
            (int(extreme(part[:, 0])), int(extreme(part[:, 1])))  # Far faster than along an axis.
            for _, part in self.all_sizes(picture)
            for extreme in (np.min, np.max)
        }
        floats = picture.codec.dtype == np.float32
        source = Shape(picture.codec.channels, sizes.pop() if len(sizes) == 1 else None, floats)
        sources = [source._replace(size=size) for size in self.plan.buckets] or [source]
        for output in self.plan.outputs:
            shapes = [self._output_shape(picture, source, output) for source in sources]
            views = 1 if isinstance(output, int) else output.stop - output.start
            array = self._add_array(*filter(None, shapes)) if all(shapes) else None
            slots = (None if array is None else Slot(array, at, views) for at in range(views))
            picture.slots += tuple(slots)

    def _add_array(self, *shapes: FixedShape) -> int:
        """Add an array with one shape, or one for each bucket, and return its number."""
        for of_bucket, shape in zip(self.shapes, itertools.cycle(shapes)):
            of_bucket.append(shape)
        return len(self.shapes[0]) - 1

    def _output_shape(
        self, picture: PixelField, source: Shape, output: slice | int
    ) -> FixedShape | None:
        if isinstance(output, int):
            return self._fixed_shape(picture, source, output)
        views = range(output.start, output.stop)
        fixed, *others = {self._fixed_shape(picture, source, view) for view in views}
        if fixed is None or others:
            return None
        return FixedShape((len(views), *fixed.shape), fixed.dtype)

    def _assign_columns(self) -> None:
        store = self._store
        for path, field, codec in self.fields:
            if field is store.spec.label:
                array = self._add_array(FixedShape((), np.int64))
                self.columns[path] = array, lambda indices: store.labels[indices]
            # Beside boxes, a field may be their labels, which transforms must see.
            elif field.codec == AttachedCodec.name and not (self.points or self._may_move(field)):
                array = self._add_array(FixedShape(field.shape, np.dtype(field.dtype).type))
                self.columns[path] = array, cast(AttachedCodec, codec).take

    def _may_move(self, field: Field) -> bool:
        """Whether a plain field of fixed shape may have the height and width of a sample."""
        if not (self._moves or self.plan.padding) or len(shape := field.shape) < 2:
            return False
        if not self.knows_sizes or shape[-1] == 4:  # The latter may be unmarked boxes.
            return True
        return any(
            has_size(shape, tuple(size))
            for _, sizes in self.all_sizes(self.pictures[0])
            for size in sizes[np.isin(sizes, shape).all(axis=1)].tolist()
        )

    def _fixed_shape(self, picture: PixelField, source: Shape, view: int) -> FixedShape | None:
        head, role = self.heads[view], picture.field.role
        result = head.result(source._replace(channels=3) if picture.field.is_raster else source)
        if picture.field.is_raster:
            result = source._replace(size=result.size, floats=result.floats and role is Role.IMAGE)
        if role is Role.FLOW and self.pictures[0].field.role is Role.IMAGE:
            result = source._replace(size=result.size)  # Pixel transforms are for the image.
        is_stacked_later = self.has_tail or self.plan.padding or role is Role.MASK
        if is_stacked_later or not (result.size and picture.lengths[view]):
            return None
        shape = head.layout(picture.field, picture.lengths[view], (result.channels, *result.size))
        return FixedShape(shape, np.float32 if result.floats else picture.codec.dtype)

    def guess(self) -> tuple[int, int, int]:
        """Estimate `ragged_bytes`, `most_ragged_bytes` and `intermediate_bytes` of `Needs`."""
        if self.template is not None:
            return 0, 0, 0
        has_others = len(self.pictures) + len(self.columns) < len(self.fields)
        usual = most = self._store.longest_record * has_others
        intermediate_bytes = 0
        for picture in (picture for picture in self.pictures if not all(picture.slots)):
            frames = max(picture.lengths)
            if not all(picture.lengths):
                frames = int(cast(TimedCodec, picture.codec).frame_counts(slice(None)).max())
            (ends, _), (largest, passed) = map(self.plan.guess, self._usual_and_largest(picture))
            if self.plan.padding:
                ends = largest
            usual, most = usual + frames * ends, most + frames * largest
            intermediate_bytes = max(intermediate_bytes, frames * passed * self.has_tail)
        return usual, most, intermediate_bytes

    def _usual_and_largest(self, picture: PixelField) -> tuple[Shape, Shape]:
        """Return a typical shape and the largest. The typical one has twice the mean pixel count,
        so that few batches exceed it."""
        codec, channels = picture.codec, picture.codec.channels
        if np.dtype(codec.dtype).itemsize == 2:  # A `Shape` counts bytes and floats.
            channels *= 2
        (height, width), share = USUAL_SIZE, 1.0
        for part, sizes in itertools.islice(self.all_sizes(picture), 1):
            pixels = np.maximum(sizes.prod(axis=1), 1)
            height, width = sizes[pixels.argmax()].tolist()
            share = min(2 * pixels.mean() / pixels.max(), 1) ** 0.5
            if picture.field.role is Role.MASK:  # Only decoding shows its channels and dtype.
                channels = int((codec.scratch_bytes(part, sizes) / pixels).max()) + 1
                if picture.field.codec == MaskCodec.name:  # Its file has up to 4 bytes a pixel.
                    dtypes = (np.dtype(head.mask_dtype or "u1") for head in self.heads)
                    channels = max(4, *(dtype.itemsize for dtype in dtypes))
        largest = Shape(channels, (height, width), codec.dtype == np.float32)
        return largest._replace(size=(int(share * height) + 1, int(share * width) + 1)), largest

    def all_sizes(self, picture: PixelField) -> Iterator[tuple[slice, Array]]:
        """Yield the sizes of all samples, a slice at a time, if the index has them."""
        for start in range(0, len(self._store), _SLICE):
            if (sizes := picture.codec.sizes(part := slice(start, start + _SLICE))) is not None:
                yield part, sizes

    def sizes(self, indices: Array) -> dict[Path, Array]:
        """Return each field's sizes. Those not in the index are 1×1 until the files are
        measured."""
        indexed = {picture.path: picture.codec.sizes(indices) for picture in self.pictures}
        unknown = partial(np.ones, (len(indices), 2), np.int64)
        return {path: unknown() if sizes is None else sizes for path, sizes in indexed.items()}

    def draw(
        self, keys: Array, sizes: dict[Path, Array], points: dict[Path, list[Array]] | None = None
    ) -> DrawnViews:
        return DrawnViews(self.heads, self._marked, keys, sizes, points if self.points else {})

    def check_boxes(self, path: Path, boxes: list[Array], indices: Array) -> None:
        """Packing refuses boxes in fractions, but the pack may be from a release that did not.

        All samples of such a pack have them, so the first sample with a box stands for the rest.
        """
        at = next((at for at, array in enumerate(boxes) if array.size), 0)
        if self._marked[path].role is Role.BOXES and are_fractions(boxes[at]):
            raise DataError(f"{self._store.describe_sample(int(indices[at]))} has {FRACTIONS}.")

    def move_unmarked(
        self, values: dict[Path, Any], draws: DrawnViews, at: int
    ) -> dict[Path, list[Any]]:
        """Each view of the plain fields that have the size of sample `at` of the draws."""
        if not (self._moves and self.plain_values):
            return {}
        arrays = {p: values[p] for p, _ in self.plain_values if getattr(values[p], "ndim", 0) > 1}
        codec = self.pictures[0].codec
        return draws.move_unmarked(arrays, at, (codec.channels, codec.dtype)) if arrays else {}

    def stand_ins(self) -> dict[Path, list[Any]]:
        """Return the `InBatch` placeholder for each view of each picture, or `None` if no slot."""
        return {path: views.copy() for path, views in self._stand_ins.items()}

    def views(self, values: dict[Path, Any], pixels: dict[Path, list[Any]]) -> list[Sample]:
        """A sample for each view, from its pictures and the values of its other fields."""
        tree, mode = self._tree(values), None if self.videos else "RGB"
        points = {path: values[path] for path, _ in self.points}
        samples = []
        for view in range(len(self.heads)):
            view_pixels = {path: by_view[view] for path, by_view in pixels.items()}
            unmarked = {path: view_pixels.pop(path) for path in pixels if path not in self._marked}
            fields, needs_image = dict(self._marked), self.plan.needs_image
            samples.append(
                Sample(tree, fields, points | view_pixels, mode=mode, needs_image=needs_image)
            )
            samples[-1].follow(unmarked)
            samples[-1].unscaled = self._unscaled[view]
        return samples

    def quick_sample(
        self, values: dict[Path, Any], pixels: dict[Path, list[Any]], points: dict[Path, Array]
    ) -> Any:
        """The sample from `Plan.finish_quickly`, or `None` if it needs `Plan.finish`."""
        if not self.plan.is_quick:
            return None
        if self._unstacked is None:
            views = self.views(values, pixels)
            self._quick_images = self.plan.unscaled_images(views)
            self._unstacked = views[0].unstacked()
        values = values | {path: by_view[0] for path, by_view in pixels.items()}
        finished = self.plan.finish_quickly(self._marked, values, points, self._unstacked)
        if finished is None:
            return None
        sample = self._tree(finished)
        return UnscaledSample(sample, self._quick_images) if self._quick_images else sample

    def _tree(self, values: dict[Path, Any]) -> Any:
        return self._store.spec.sample(list((self._leaves | values).values()))
