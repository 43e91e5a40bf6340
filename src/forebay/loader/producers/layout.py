"""Where each field of a store's samples goes, under a plan.

A result whose shape is the same for all samples has an array of the batch, and kernels write
straight into that. Any other result is a value of its sample, and is collated later.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array, Bytes
from forebay.data import marks
from forebay.data.codecs.array import ArrayCodec
from forebay.data.codecs.attached import AttachedCodec
from forebay.data.codecs.mask import MaskCodec
from forebay.data.codecs.protocol import PixelCodec, TimedCodec
from forebay.data.inference import IMAGE_PLACES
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

USUAL_SIZE = 512, 512

_SLICE = 1 << 16


@dataclass(frozen=True)
class Place:
    """Where a view of a field lies in each row of one of the batch's arrays."""

    array: int
    offset: int
    nbytes: int


@dataclass(eq=False)
class Picture:
    """A field with pixels."""

    path: Path
    field: Field
    codec: PixelCodec
    lengths: tuple[int, ...] = ()
    """The frames of each view, or 0 where that differs from sample to sample."""
    places: tuple[Place | None, ...] = ()
    """For each view."""

    def program(self, draws: DrawnViews) -> Program:
        codec = self.codec
        return draws.program(
            self.path, codec.channels, codec.dtype, codec.interleaved, self.lengths
        )


def _as_marked(field: Field, value: Any) -> Any:
    if field.role.has_points:
        return marks.Stored(value, field)
    kinds = {Role.MASK: marks.Mask, Role.FLOW: marks.Flow}
    return kinds[field.role](value) if field.role in kinds else value


class Layout:
    def __init__(self, store: Store, plan: Plan) -> None:
        self._store, self.plan = store, plan
        self.heads = [chain.head for chain in plan.chains]
        self.has_tail = any(chain.tail for chain in plan.chains)
        spec = store.spec
        self.fields = list(zip(spec.paths, spec.fields, store.codecs, strict=True))
        ordered = sorted(self.fields, key=lambda each: each[1].role is not Role.IMAGE)
        self._marked = {path: field for path, field, _ in ordered if field.role is not Role.PLAIN}
        self.plain_image = self._find_plain_image()
        """The array that the marks may belong to. Only its value says whether it is an image."""
        self.pictures = [
            Picture(path, field, cast(PixelCodec, codec))
            for path, field, codec in ordered
            if field.role.has_pixels and not self.plain_image
        ]
        self.points = [(path, codec) for path, field, codec in ordered if field.role.has_points]
        self.videos = [cast(TimedCodec, p.codec) for p in self.pictures if p.field.timed]
        runs = itertools.groupby(plan.chains, lambda chain: id(chain.clip))
        edges = itertools.accumulate((len(list(run)) for _, run in runs), initial=0)
        self.views_by_clip = list(itertools.starmap(slice, itertools.pairwise(edges)))
        """Adjacent views that take the same frames, which are then decoded once."""
        self.knows_sizes = all(p.codec.sizes(slice(0, 1)) is not None for p in self.pictures)
        self.shapes: list[FixedShape] = []
        for picture in self.pictures:
            self._place(picture)
        self._moves = any(entry.step._moves for head in self.heads for entry in head.active)
        self._plain = [path for path, field, _ in self.fields if field.role is Role.PLAIN]
        self.columns: dict[Path, tuple[int, Callable[[Array], Array]]] = {}
        """The fields that are in no record and go straight to an array of the batch: the array's
        number, and what gives the rows of some samples."""
        if self.pictures and not self.has_tail:
            self._place_columns()
        self._unstacked: list[Path] | None = None
        self.template: Any = None
        """The structure of a batch, if all of it lies in the arrays."""
        is_fixed = self.pictures and all(all(picture.places) for picture in self.pictures)
        if is_fixed and len(self.pictures) + len(self.columns) == len(self.fields):
            self.template = plan.finish(self.views({}, self.stand_ins()), derive(0))

    def _find_plain_image(self) -> Path | None:
        """With no step but the user's own functions, an array stays just as it was stored."""
        marked = self._marked.values()
        if not (marked and self.plan.needs_image):
            return None
        if any(field.role is Role.IMAGE or field.timed for field in marked):
            return None
        arrays = (path for path, field, _ in self.fields if field.codec == ArrayCodec.name)
        return next((path for path in arrays if path in IMAGE_PLACES), None)

    def whole_sample(self, index: int, record: Bytes) -> Any:
        """Decoded, and marked as a data set that is not packed would give it."""
        values = [_as_marked(field, codec.value(index, record)) for _, field, codec in self.fields]
        return self._store.spec.sample(values)

    def _place(self, picture: Picture) -> None:
        picture.lengths = (1,) * len(self.heads)
        if picture.field.timed:
            counts = cast(TimedCodec, picture.codec).frame_counts(slice(None))
            whole = 0 if np.ptp(counts) else int(counts[0])
            picture.lengths = tuple(
                c.clip.step._frames if c.clip else whole for c in self.plan.chains
            )
        extremes = [(*each.min(0), *each.max(0)) for _, each in self.all_sizes(picture)]
        sizes = {(int(row[at]), int(row[at + 1])) for row in extremes for at in (0, 2)}
        floats = picture.codec.dtype == np.float32
        source = Shape(picture.codec.channels, sizes.pop() if len(sizes) == 1 else None, floats)
        for output in self.plan.outputs:
            views = [output] if isinstance(output, int) else range(output.start, output.stop)
            fixed, *others = {self._fixed_shape(picture, source, view) for view in views}
            if fixed is None or others:
                picture.places += (None,) * len(views)
                continue
            array, nbytes = len(self.shapes), fixed.nbytes
            picture.places += tuple(Place(array, n * nbytes, nbytes) for n in range(len(views)))
            axis = () if isinstance(output, int) else (len(views),)
            self.shapes.append(FixedShape((*axis, *fixed.shape), fixed.dtype))

    def _place_columns(self) -> None:
        store = self._store
        for path, field, codec in self.fields:
            if field is store.spec.label:
                self.columns[path] = len(self.shapes), lambda indices: store.labels[indices]
                self.shapes.append(FixedShape((), np.int64))
            # Beside boxes, a field may be their labels, which steps must see.
            elif field.codec == AttachedCodec.name and not (self.points or self._may_move(field)):
                self.columns[path] = len(self.shapes), cast(AttachedCodec, codec).take
                self.shapes.append(FixedShape(field.shape, np.dtype(field.dtype).type))

    def _may_move(self, field: Field) -> bool:
        """Whether a plain field of fixed shape may have the height and width of a sample."""
        if not self._moves or len(shape := field.shape) < 2:
            return False
        if not self.knows_sizes or shape[-1] == 4:  # The latter may be unmarked boxes.
            return True
        return any(
            has_size(shape, tuple(size))
            for _, sizes in self.all_sizes(self.pictures[0])
            for size in sizes[np.isin(sizes, shape).all(axis=1)].tolist()
        )

    def _fixed_shape(self, picture: Picture, source: Shape, view: int) -> FixedShape | None:
        head, role = self.heads[view], picture.field.role
        result = head.result(source)
        if role is Role.FLOW and self.pictures[0].field.role is Role.IMAGE:
            result = source._replace(size=result.size)  # Pixel steps are for the image.
        if self.has_tail or role is Role.MASK or not (result.size and picture.lengths[view]):
            return None
        shape = head.layout(picture.field, picture.lengths[view], (result.channels, *result.size))
        return FixedShape(shape, np.float32 if result.floats else np.uint8)

    def guess(self) -> tuple[int, int, int]:
        """As `Needs.loose`, `Needs.most_loose` and `Needs.between`."""
        if self.template is not None:
            return 0, 0, 0
        has_others = len(self.pictures) + len(self.columns) < len(self.fields)
        usual = most = self._store.longest_record * has_others
        intermediate_bytes = 0
        for picture in (picture for picture in self.pictures if not all(picture.places)):
            frames = max(picture.lengths)
            if not all(picture.lengths):
                frames = int(cast(TimedCodec, picture.codec).frame_counts(slice(None)).max())
            (ends, _), (largest, passed) = map(self.plan.guess, self._usual_and_largest(picture))
            usual, most = usual + frames * ends, most + frames * largest
            intermediate_bytes = max(intermediate_bytes, frames * passed * self.has_tail)
        return usual, most, intermediate_bytes

    def _usual_and_largest(self, picture: Picture) -> tuple[Shape, Shape]:
        """The first has twice the mean of the pixels, so that few batches have more."""
        codec, channels = picture.codec, picture.codec.channels
        (height, width), share = USUAL_SIZE, 1.0
        for part, sizes in itertools.islice(self.all_sizes(picture), 1):
            pixels = np.maximum(sizes.prod(axis=1), 1)
            height, width = sizes[pixels.argmax()].tolist()
            share = min(2 * pixels.mean() / pixels.max(), 1) ** 0.5
            if picture.field.role is Role.MASK:  # Only decoding shows its channels and dtype.
                channels = int((codec.scratch_bytes(part, sizes) / pixels).max()) + 1
                if picture.field.codec == MaskCodec.name:  # Its file has up to 4 bytes a pixel.
                    channels = max(
                        4, *(np.dtype(h.mask_dtype or "u1").itemsize for h in self.heads)
                    )
        largest = Shape(channels, (height, width), codec.dtype == np.float32)
        return largest._replace(size=(int(share * height) + 1, int(share * width) + 1)), largest

    def all_sizes(self, picture: Picture) -> Iterator[tuple[slice, Array]]:
        """Those of every sample, a slice at a time, if the index has them."""
        for start in range(0, len(self._store), _SLICE):
            if (sizes := picture.codec.sizes(part := slice(start, start + _SLICE))) is not None:
                yield part, sizes

    def sizes(self, indices: Array) -> dict[Path, Array]:
        """Where the index has none, they are 1×1 until the files have been measured."""
        found = {picture.path: picture.codec.sizes(indices) for picture in self.pictures}
        return {
            p: np.ones((len(indices), 2), np.int64) if s is None else s for p, s in found.items()
        }

    def draw(
        self, keys: Array, sizes: dict[Path, Array], points: dict[Path, list[Array]] | None = None
    ) -> DrawnViews:
        return DrawnViews(self.heads, self._marked, keys, sizes, points if self.points else {})

    def check_boxes(self, path: Path, boxes: list[Array], indices: Array) -> None:
        """Packing refuses boxes in fractions, but the pack may be from a release that did not.

        All samples of such a pack have them, so the first sample with a box stands for the rest.
        """
        at = next((at for at, each in enumerate(boxes) if each.size), 0)
        if self._marked[path].role is Role.BOXES and are_fractions(boxes[at]):
            raise DataError(f"{self._store.place(int(indices[at]))} has {FRACTIONS}.")

    def move_unmarked(
        self, values: dict[Path, Any], draws: DrawnViews, at: int
    ) -> dict[Path, list[Any]]:
        """Each view of the plain fields that have the size of sample `at` of the draws."""
        if not self._moves:
            return {}
        arrays = {p: values[p] for p in self._plain if getattr(values.get(p), "ndim", 0) > 1}
        codec = self.pictures[0].codec
        return draws.move_unmarked(arrays, at, (codec.channels, codec.dtype)) if arrays else {}

    def stand_ins(self) -> dict[Path, list[Any]]:
        """For each view of each picture: what stands for it in a sample, if it has a place."""
        return {p.path: [at and InBatch(at.array) for at in p.places] for p in self.pictures}

    def views(self, values: dict[Path, Any], pixels: dict[Path, list[Any]]) -> list[Sample]:
        """A sample for each view, from its pictures and the values of its other fields."""
        tree, mode = self._tree(values), None if self.videos else "RGB"
        points = {path: values[path] for path, _ in self.points}
        samples = []
        for view in range(len(self.heads)):
            own = {path: each[view] for path, each in pixels.items()}
            unmarked = {path: own.pop(path) for path in pixels if path not in self._marked}
            fields, needs_image = dict(self._marked), self.plan.needs_image
            samples.append(Sample(tree, fields, points | own, mode=mode, needs_image=needs_image))
            samples[-1].follow(unmarked)
        return samples

    def quick_sample(
        self, values: dict[Path, Any], pixels: dict[Path, list[Any]], points: dict[Path, Array]
    ) -> Any:
        """The sample from `Plan.finish_quickly`, or `None` if it needs `Plan.finish`."""
        if not self.plan.is_quick:
            return None
        if self._unstacked is None:
            self._unstacked = self.views(values, pixels)[0].unstacked()
        values = values | {path: views[0] for path, views in pixels.items()}
        finished = self.plan.finish_quickly(self._marked, values, points, self._unstacked)
        return None if finished is None else self._tree(finished)

    def _tree(self, values: dict[Path, Any]) -> Any:
        given = [
            InBatch(self.columns[path][0]) if path in self.columns else values.get(path)
            for path, _, _ in self.fields
        ]
        return self._store.spec.sample(given)
