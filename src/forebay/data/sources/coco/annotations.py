"""A COCO JSON file as flat arrays.

Python's objects for an annotation take many times the bytes of its text, so each is compacted as
soon as it is parsed. Segmentations, keypoints and captions are kept only if they are wanted.
"""

import array
import json
import marshal
import math
from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay._system.sizes import GIB
from forebay._system.terminal import count, some, warn
from forebay.data.class_names import parse_label
from forebay.data.sources.coco.boxes import rotated_box
from forebay.data.strings import encode
from forebay.errors import DataError

MOST_JSON_BYTES = 8 * GIB

Id: TypeAlias = int | str

_BULKY = ("segmentation", "keypoints", "caption")
_NO_BOX = (math.nan,) * 4
_EXPECTED = {
    "bbox": "[x, y, width, height]",
    "area": "a number",
    "iscrowd": "0 or 1",
    "rotation": "in degrees under attributes, as CVAT writes it",
}
_FLAGS = {None: 0, 0: 0, 1: 1, "0": 0, "1": 1, "false": 0, "true": 1}
# Later versions write shared objects as references, so equal values could give other bytes.
_MARSHAL_VERSION = 2


class CocoImage(NamedTuple):
    """An entry of the file's `images`."""

    id: Any
    name: str
    size: tuple[int, int] | None
    """Height and width, if the file gives them."""


class _RowNumber(int):
    """An annotation's row number, which replaces the annotation in the parsed document."""

    __slots__ = ()


def as_id(value: Any) -> Id:
    """Normalise an id, so that 7, 7.0 and "7" are equal."""
    return value if type(value) is int else parse_label(str(value).strip())


def _size(entry: dict[str, Any]) -> tuple[int, int] | None:
    height, width = as_id(entry.get("height")), as_id(entry.get("width"))
    is_given = isinstance(height, int) and isinstance(width, int) and min(height, width) > 0
    return (int(height), int(width)) if is_given and max(int(height), int(width)) < 2**31 else None


class CocoFile:
    """A parsed COCO file. Annotations are rows in file order, and `rows_of` gives an image's."""

    def __init__(self, path: Location, wanted: Collection[str], skips: bool = False) -> None:
        """`wanted` are those of "segmentation", "keypoints" and "caption" to keep.

        With `skips`, annotations of images that the file does not list are left out.
        """
        self._skips = skips
        self.rotated: list[int] = []
        """The rows whose box encloses a rotated one."""
        self.path, self._wanted = path, [key for key in _BULKY if key in wanted]
        self.present: set[str] = set()
        """The keys under which some annotation has something."""
        self.faults: dict[int, str] = {}
        """What is wrong with the box, area or iscrowd of a row."""
        self.most_keypoints = 0
        self.keypoint_counts: dict[Id, int] = {}
        """For each category that has keypoints, the most that one of its objects has."""
        self._image_codes: dict[Id, int] = {}
        self._category_codes: dict[Id, int] = {}
        self._integers, self._floats = array.array("q"), array.array("d")
        self._bulk, self._ends = bytearray(), array.array("q", [0])

        document = self._parse()
        self.images = self._entries(document, "images", CocoImage, "an id and a file_name")
        listed = self._entries(document, "annotations", _RowNumber, "an image_id")
        categories = self._entries(document, "categories", dict, "an id")
        self.categories = self._categories(categories)
        self.keypoint_names = {as_id(item["id"]): item.get("keypoints") for item in categories}
        integers = np.frombuffer(self._integers, np.int64).reshape(-1, 4)
        floats = np.frombuffer(self._floats, np.float64).reshape(-1, 5)
        self._ids, images, self.category_codes, self.iscrowd = integers.T
        self.boxes, self.areas = floats[:, :4], floats[:, 4]
        self.category_ids = list(self._category_codes)
        """The id that each of `category_codes` stands for."""
        self._group(np.array(listed, np.int64), images)

    def _parse(self) -> dict[str, Any]:
        path = self.path
        try:
            if path.stat().st_size > MOST_JSON_BYTES:
                raise DataError(
                    f"{path} is larger than the limit of {MOST_JSON_BYTES // GIB} GiB.\n"
                    "Split it, pack each part, and join them with fb.concat."
                )
            data = path.read_bytes()
            text = data.decode(json.detect_encoding(data))
            del data
            document = json.loads(text, object_hook=self._compact)
        except OSError as error:
            raise DataError(f"Could not read {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise DataError(f"{path} is not UTF-8 text.\nGive COCO's JSON, as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not JSON: {error}.\nFix it, or fetch it again.") from None
        if isinstance(document, list) and document and isinstance(document[0], _RowNumber):
            raise DataError(
                f"{path} is a list of results, with no images.\nGive the dataset's own file, "
                "which has images, annotations and categories."
            )
        if not (isinstance(document, dict) and document.get("images")):
            keys = list(document) if isinstance(document, dict) else []
            contents = f" It has {some(keys, shown=8)}." if keys else ""
            raise DataError(
                f"{path} lists no images.{contents}\n"
                "Give a file in COCO's format, with images, annotations and categories."
            )
        return document

    def _compact(self, entry: dict[str, Any]) -> Any:
        if "segments_info" in entry:
            raise DataError(
                f"{self.path} has panoptic annotations, which are not read.\nGive the file of "
                "instances, or pack the PNG files as masks from a table of paths."
            )
        is_object = "category_id" in entry or "bbox" in entry
        if "image_id" in entry and (is_object or "file_name" not in entry):
            return self._add(entry)
        name = entry.get("file_name")
        if name is None and isinstance(url := entry.get("coco_url"), str):  # As in LVIS.
            name = "/".join(url.split("/")[-2:])
        if isinstance(name, str) and entry.get("id") is not None:
            self._check_text(name, str(entry["id"]))
            return CocoImage(entry["id"], name, _size(entry))
        return entry

    def _check_text(self, *texts: str) -> None:
        """JSON's escapes can spell half of a surrogate pair, which cannot be stored."""
        try:
            for text in texts:
                encode(text)
        except UnicodeEncodeError as error:
            raise DataError(
                f"In {self.path}, {error.object!r:.100} has half of a character.\nFix that text."
            ) from None

    def _add(self, entry: dict[str, Any]) -> _RowNumber:
        row, get = _RowNumber(len(self._ends) - 1), entry.get
        self.present.update(key for key in ("bbox", *_BULKY) if get(key))
        box: tuple[float, ...] = _NO_BOX
        area, iscrowd, key = math.nan, 0, "bbox"
        try:
            left, top, width, height = map(float, get(key) if type(get(key)) is list else ())  # type: ignore[arg-type]
            if not (width >= 0 and height >= 0 and abs(left) + abs(top) + width + height < 1e30):
                raise ValueError
            box, key = (left, top, width, height), "area"
            area = width * height if get(key) in (None, "", []) else float(entry[key])
            iscrowd, key = _FLAGS[get(key := "iscrowd")], "rotation"
            if enclosing := rotated_box(entry, box):
                box = enclosing
                self.rotated.append(row)
        except (TypeError, ValueError, KeyError, OverflowError):
            self.faults[row] = f"whose {key} is {get(key)!r:.60}, and not {_EXPECTED[key]}"
        images, categories, id_ = self._image_codes, self._category_codes, as_id(get("id"))
        self._integers.extend(
            (
                id_ if isinstance(id_, int) and 0 <= id_ < 2**63 else -1,
                images.setdefault(as_id(entry["image_id"]), len(images)),
                categories.setdefault(as_id(get("category_id")), len(categories)),
                iscrowd,
            )
        )
        self._floats.extend((*box, area))
        if self._wanted:
            self._bulk += marshal.dumps(tuple(map(get, self._wanted)), _MARSHAL_VERSION)
            if isinstance(points := get("keypoints"), list):
                self.most_keypoints = max(self.most_keypoints, len(points) // 3)
                if any(points):
                    category, counts = as_id(get("category_id")), self.keypoint_counts
                    counts[category] = max(counts.get(category, 0), len(points) // 3)
        self._ends.append(len(self._bulk))
        return row

    def _entries(self, document: dict[str, Any], key: str, kind: type, needs: str) -> list[Any]:
        if not isinstance(entries := document.get(key) or [], list):
            raise DataError(f"In {self.path}, {key} is not a list.\nGive a file in COCO's format.")
        for at, entry in enumerate(entries):
            if not isinstance(entry, kind) or (kind is dict and "id" not in entry):  # type: ignore[operator]
                raise DataError(
                    f"In {self.path}, {key}[{at}] is {entry!r:.100}.\nEach entry needs {needs}."
                )
        return entries

    def _categories(self, entries: list[dict[str, Any]]) -> dict[Id, str]:
        names: dict[Id, str] = {}
        for entry in entries:
            key = as_id(entry["id"])
            name = str(key if entry.get("name") in (None, "") else entry["name"]).strip()
            self._check_text(name)
            if names.setdefault(key, name) != name:
                raise DataError(
                    f"In {self.path}, the categories {names[key]!r} and {name!r} both have the id "
                    f"{key!r}.\nGive each an id of its own."
                )
        return names

    def _group(self, rows: Array, image_codes: Array) -> None:
        indices: dict[Id, int] = {}
        for at, image in enumerate(self.images):
            if (first := indices.setdefault(as_id(image.id), at)) != at:
                raise DataError(
                    f"In {self.path}, the images {self.images[first].name} and {image.name} both "
                    f"have the id {image.id!r}.\nGive each an id of its own."
                )
        owners = np.array([indices.get(key, -1) for key in self._image_codes], np.int64)
        owners = owners[image_codes[rows]]
        if strays := int(np.count_nonzero(owners < 0)):
            unknown = [repr(key) for key in self._image_codes if key not in indices]
            fact = (
                f"In {self.path}, images lacks the image_id of {count(strays, 'annotation')}: "
                f"{some(unknown)}."
            )
            if strays == len(rows):
                raise DataError(f"{fact}\nIts own ids are such as {self.images[0].id!r}.")
            if not self._skips:
                raise DataError(
                    f'{fact}\nAdd those images, or pass on_error="skip" to leave these out.'
                )
            warn(f"{fact} Such annotations are left out.")
        elif not len(rows) and len(image_codes):
            raise DataError(
                f"{self.path} has annotations, but not in a list called annotations.\n"
                "Move them to that list, beside images and categories."
            )
        elif not len(rows):
            warn(f"{self.path} has no annotations.")
        ids = np.sort(self._ids[rows])
        if len(twice := np.unique(ids[1:][(ids[1:] == ids[:-1]) & (ids[1:] >= 0)])):
            warn(
                f"In {self.path}, several annotations have the same id: {some(twice.tolist())}. "
                "All are packed, but pycocotools would take one in place of the others."
            )
        order = np.argsort(owners, kind="stable")[strays:]
        self.rows, self.owners = rows[order], owners[order]
        """The rows that belong to an image, sorted by image, and each one's index in `images`."""
        self._firsts = np.searchsorted(self.owners, np.arange(len(self.images) + 1))

    def rows_of(self, image: int) -> Array:
        return self.rows[self._firsts[image] : self._firsts[image + 1]]

    def title(self, row: int) -> str:
        return f"the annotation {self._ids[row]}" if self._ids[row] >= 0 else "an annotation"

    def raw(self, row: int) -> bytearray:
        """The serialised segmentation, keypoints and caption of a row, which `bulky` decodes."""
        return self._bulk[self._ends[row] : self._ends[row + 1]]

    def bulky(self, row: int, key: str) -> Any:
        return marshal.loads(self.raw(row))[self._wanted.index(key)]
