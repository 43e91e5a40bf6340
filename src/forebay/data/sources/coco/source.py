"""Pack images with the annotations in a COCO JSON file, which may be UTF-8 or UTF-16.

Annotations of an image that is not listed raise an error, unless `on_error="skip"` leaves them out.
Two annotations with one id are both kept, with a warning. Two images or categories with one id
raise an error. If categories have different skeletons, flipping keypoints needs the field `labels`.
"""

import os
from typing import Any

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay._system.terminal import some, warn
from forebay.data import marks
from forebay.data.codecs.array import ArrayCodec
from forebay.data.codecs.image import ImageCodec
from forebay.data.codecs.instances import InstancesCodec
from forebay.data.codecs.points import BoxesCodec, KeypointsCodec
from forebay.data.codecs.stored import MemberCodec
from forebay.data.codecs.text import TextCodec
from forebay.data.files.archives import locate_file, locate_in, unwrapped
from forebay.data.labels import UNLABELLED, number
from forebay.data.sources.coco.annotations import CocoFile, Id, as_id
from forebay.data.sources.coco.boxes import check_format
from forebay.data.sources.coco.keypoint_sides import flip_pairs
from forebay.data.sources.coco.pixels import Canvas, Masks, require_pycocotools
from forebay.data.sources.fields import FieldSource, InFile
from forebay.data.sources.in_place import in_folder
from forebay.data.sources.listing import Listing, Source
from forebay.data.sources.named_files import MISSING, NamedFiles, stamp_order
from forebay.data.sources.options import Options
from forebay.data.sources.resizing import Measure
from forebay.data.sources.sample_values import Value
from forebay.data.spec import FlipPairs, Spec
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError

CODECS: dict[str, type[MemberCodec]] = {
    "image": ImageCodec,
    "boxes": BoxesCodec,
    "labels": ArrayCodec,
    "iscrowd": ArrayCodec,
    "image_id": ArrayCodec,
    "area": ArrayCodec,
    "masks": InstancesCodec,
    "keypoints": KeypointsCodec,
    "caption": TextCodec,
}
_JSON_KEYS = {
    "boxes": "bbox",
    "masks": "segmentation",
    "keypoints": "keypoints",
    "caption": "caption",
}
_OF_OBJECTS = ("image", "boxes", "labels", "iscrowd", "image_id")
_OF_CAPTIONS = ("image", "caption", "image_id")
_MOST_CATEGORY_ID = 100_000
_UNKNOWN = -1


def from_coco(source: Any, options: Options, storage: Any) -> Source | None:
    if options.annotations is None:
        return None
    options.allow("COCO", "annotations", "fields", "classes", "exif_rotate", "resize")
    if not all(isinstance(path, str | os.PathLike) for path in (source, options.annotations)):
        raise UsageError(
            "annotations is the path of a JSON file, and goes with a folder of images."
        )
    folder = unwrapped(locate_in(source, storage, options.scratch))
    return Coco(folder, locate_file(options.annotations, storage, options.scratch), options)


class Coco(FieldSource):
    """A source over a folder of images and a JSON file in COCO's format."""

    def __init__(self, folder: Location, annotations: Location, options: Options) -> None:
        asked = options.fields or {}
        if unknown := [kind for kind in asked.values() if kind not in CODECS]:
            raise UsageError(f"COCO has no {some(unknown)}.\nfields may have {', '.join(CODECS)}.")
        if "masks" in asked.values():
            require_pycocotools()
        files = NamedFiles(folder)
        self._folder, self._rotate = folder, options.exif_rotate
        self._file = file = CocoFile(
            annotations, [_JSON_KEYS.get(t, t) for t in asked.values()], options.skips
        )
        is_captions = file.present == {"caption"}
        if "image" not in asked.values():
            if is_captions and "caption" not in asked.values():
                self._file = file = CocoFile(annotations, ["caption"], options.skips)
            usual = _OF_CAPTIONS if is_captions else _OF_OBJECTS
            asked = {kind: kind for kind in usual if kind not in asked.values()} | asked
        self._kinds = list(asked.values())
        self._check_present()
        self._has_boxes = bool({"boxes", "iscrowd", "area"} & set(self._kinds))
        if "boxes" in self._kinds:
            _check_boxes(file)
        self._labels, classes = np.empty(0, np.int64), list[str]()
        if "labels" in self._kinds:
            self._labels, classes = _number(file, options.classes)
        elif options.classes is not None:
            raise UsageError("classes needs the field labels.")
        ids = (as_id(image.id) for image in file.images)
        self._has_numbers = all(isinstance(key, int) and abs(key) < 2**63 for key in ids)
        codecs = CODECS if self._has_numbers else CODECS | {"image_id": TextCodec}
        details = {"keypoints": {"flip_pairs": self._flip_pairs(asked.get("labels") == "labels")}}
        fields = tuple(
            codecs[kind].new_field(name, **details.get(kind, {})) for name, kind in asked.items()
        )
        listed = self._list(files, classes)
        listing = in_folder(listed, fields, options, folder, lambda at: [listed.keys[at]])
        super().__init__(Spec(fields, named=True), listing, options)

    def _flip_pairs(self, has_labels: bool) -> tuple[FlipPairs, ...]:
        """As `Field.flip_pairs`, from the names that the categories give their keypoints."""
        file, swaps = self._file, {}
        for category, points in file.keypoint_counts.items():
            names: Any = file.keypoint_names.get(category)
            if (pairs := flip_pairs(names)) is None or len(names) != points:
                return ()
            swaps[category] = pairs
        if len(set(swaps.values())) < 2:
            return tuple(set(swaps.values()))
        if not has_labels:
            return ()
        by_label: dict[int, FlipPairs] = {}
        for category, label in zip(file.category_ids, self._labels.tolist(), strict=True):
            if category in swaps and by_label.setdefault(label, swaps[category]) != swaps[category]:
                return ()
        return tuple(by_label.get(label, ()) for label in range(int(self._labels.max()) + 1))

    def _check_present(self) -> None:
        file = self._file
        for kind in self._kinds if len(file.rows) else ():
            if (key := _JSON_KEYS.get(kind)) and key not in file.present:
                available = [name for name, key in _JSON_KEYS.items() if key in file.present]
                raise DataError(
                    f"No annotation in {file.path} has any {key}.\nGive another file, or name what "
                    f"this one has: fields={['image', *available]}."
                )

    def _list(self, files: NamedFiles, classes: list[str]) -> Listing:
        file = self._file
        names = (image.name for image in file.images)
        keys = files.find_all(names, lambda at: f"{file.path}, images[{at}]")
        sizes, stamps = files.facts(keys).T
        self._missing = sizes == MISSING
        if self._missing.all():
            raise DataError(
                f"No image of {file.path} is in {self._folder}. It names {file.images[0].name}. "
                f"{files.contents()}\nGive the folder that each file_name starts from."
            )
        sizes = sizes.clip(0)
        for at, image in enumerate(file.images):
            rows = file.rows_of(at)
            state = xxhash.xxh3_64(ascii((int(stamps[at]), image, self._kinds)).encode())
            labels = self._labels[file.category_codes[rows]] if len(self._labels) else rows[:0]
            for values in (file.boxes[rows], file.areas[rows], file.iscrowd[rows], labels):
                state.update(values.tobytes())
            state.update(b"".join([b"%d" % file.most_keypoints, *map(file.raw, rows.tolist())]))
            stamps[at] = state.intdigest() >> 1
        stamp_order(stamps, keys)
        return Listing(keys, sizes, stamps, np.full(len(keys), UNLABELLED), classes)

    def describe_sample(self, index: int) -> str:
        key, image = self.listing.keys[index], self._file.images[index]
        return f"{self._folder / key} (image {image.id} of {self._file.path})"

    def values(self, index: int) -> list[Any]:
        if self._missing[index]:
            raise BadMediaError("does not exist")
        file, rows = self._file, self._file.rows_of(index)
        for row in rows.tolist() if self._has_boxes and file.faults else ():
            if row in file.faults:
                raise BadMediaError(f"has {file.title(row)}, {file.faults[row]}")
        path = self._folder / self.listing.keys[index]
        return [self._value(kind, index, rows, path) for kind in self._kinds]

    def _value(self, kind: str, index: int, rows: Array, path: Location) -> Any:
        file, image = self._file, self._file.images[index]
        canvas = Canvas(image.size, self._rotate, len(rows) > 0)
        match kind:
            case "image":
                # The image's size matters only to annotations with coordinates.
                if not {"boxes", "masks", "keypoints", "area"} & set(self._kinds):
                    return InFile(marks.Image, path)
                return InFile(canvas.image, path)
            case "boxes":
                boxes = file.boxes[rows]
                boxes[:, 2:] += boxes[:, :2]
                return marks.Boxes(boxes.astype(np.float32))
            case "labels":
                return self._labels_of(rows)
            case "iscrowd":
                return file.iscrowd[rows]
            case "area":
                return Value(ArrayCodec, file.areas[rows].astype(np.float32), Measure.AREA)
            case "image_id":
                return np.int64(as_id(image.id)) if self._has_numbers else str(image.id)
            case "masks":
                pairs = [
                    (file.title(row), file.bulky(row, "segmentation")) for row in rows.tolist()
                ]
                return Masks((pairs, canvas), path)
            case "keypoints":
                return self._keypoints(rows)
        return "\n".join(map(self._caption, rows.tolist()))

    def _labels_of(self, rows: Array) -> Array:
        file = self._file
        labels: Array = self._labels[file.category_codes[rows]]
        for row in rows[labels == _UNKNOWN].tolist():
            raise BadMediaError(
                f"has {file.title(row)}, whose category_id "
                f"{file.category_ids[file.category_codes[row]]} is not among the categories"
            )
        return labels

    def _keypoints(self, rows: Array) -> marks.Keypoints:
        """The objects' keypoints, padded with NaN for categories that have fewer."""
        file = self._file
        points = np.full((len(rows), file.most_keypoints, 2), np.nan)
        for instance, row in zip(points, rows.tolist(), strict=True):
            try:
                given = np.array(file.bulky(row, "keypoints") or [], np.float64).reshape(-1, 3)
                # Pairs with no visibility would otherwise pass as fewer triples.
                if not ((given[:, 2] >= 0) & (given[:, 2] <= 3)).all():
                    raise ValueError
                instance[: len(given)] = np.where(given[:, 2:] > 0, given[:, :2], np.nan)
            except (TypeError, ValueError, OverflowError):
                raise BadMediaError(
                    f"has {file.title(row)}, whose keypoints are not a flat list of x, y and "
                    "visibility"
                ) from None
        return marks.Keypoints(points)

    def _caption(self, row: int) -> str:
        if not isinstance(caption := self._file.bulky(row, "caption"), str):
            raise BadMediaError(f"has {self._file.title(row)}, whose caption is not text")
        return " ".join(caption.encode(errors="replace").decode().strip().splitlines())


def _number(file: CocoFile, classes: list[str] | None) -> tuple[Array, list[str]]:
    """The label for each of the file's category codes, and the names of the classes."""
    names = file.categories or {key: str(key) for key in file.category_ids if key != "None"}
    labels: dict[Id, Any]
    if classes is not None:
        used = [key for key in file.category_ids if key in names]
        labels = dict(zip(used, number((names[key] for key in used), classes)[0], strict=True))
    elif odd := [k for k in names if not (isinstance(k, int) and 0 <= k <= _MOST_CATEGORY_ID)]:
        labels, classes = {key: at for at, key in enumerate(names)}, list(names.values())
        warn(
            f"{file.path} has the category id {odd[0]!r}, which is not a number from 0 to "
            f"{_MOST_CATEGORY_ID:,}. The labels count from 0 in the order of its categories.\n"
            "To choose their order, list their names in classes=."
        )
    else:
        labels = {key: key for key in names}
        classes = [names.get(key, str(key)) for key in range(max(map(int, names), default=-1) + 1)]
    return np.array([labels.get(key, _UNKNOWN) for key in file.category_ids], np.int64), classes


def _check_boxes(file: CocoFile) -> None:
    sizes = np.array([image.size or (np.inf, np.inf) for image in file.images])[:, ::-1]
    is_as_written = ~np.isnan(file.boxes[file.rows, 0]) & ~np.isin(file.rows, file.rotated)
    rows, owners = file.rows[is_as_written], file.owners[is_as_written]
    check_format(str(file.path), file.boxes[rows], file.areas[rows], sizes[owners])
