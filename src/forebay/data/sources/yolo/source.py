"""A dataset in YOLO's layout: a `data.yaml`, folders of images, and a text file for each image."""

import contextlib
import dataclasses
import os
from typing import Any

import numpy as np
import xxhash

from forebay._credentials import redacted
from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay._system.terminal import count, some, tell
from forebay.data import marks, split_names
from forebay.data.files.archives import locate_file
from forebay.data.files.folders import entries, is_documentation
from forebay.data.labels import UNLABELLED
from forebay.data.sources.coco.pixels import require_pycocotools
from forebay.data.sources.coco.source import CODECS
from forebay.data.sources.fields import FieldSource, InFile
from forebay.data.sources.in_place import folder_above, in_folders, prefix_under
from forebay.data.sources.listing import Listing, Source, read_source
from forebay.data.sources.named_files import MISSING, NamedFiles, stamp_order
from forebay.data.sources.options import Options
from forebay.data.sources.yolo.description import Description, read_description
from forebay.data.sources.yolo.files import Part, find_part, label_folder
from forebay.data.sources.yolo.labels import USUAL_FIELDS, LabelReader, check_form, parse
from forebay.data.spec import Spec
from forebay.data.strings import Strings
from forebay.data.suffixes import suffix_of
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError

_KINDS = (*USUAL_FIELDS, "keypoints", "masks")
_FILES_SAMPLED = 100
_NOT_LABELS = ("classes.txt", "labels.txt")


def from_yolo(source: Any, options: Options, storage: Any) -> Source | None:
    if not isinstance(source, str | os.PathLike):
        return None
    if suffix_of(redacted(os.fspath(source)).partition("?")[0]) not in ("yaml", "yml"):
        return None
    if (file := locate_file(source, storage, options.scratch)).is_dir():
        return None
    options.allow("YOLO's layout", "split", "fields", "classes", "resize", "exif_rotate")
    return Yolo(read_description(file), options)


class Yolo(FieldSource):
    """A source with a sample for each image. An image with no label file has no objects."""

    def __init__(self, description: Description, options: Options) -> None:
        self._file, shape = description.file, description.keypoint_shape
        asked = _fields(options.fields or {}, description)
        labels, classes = _numbered(description, options.classes)
        kept = split_names.choose(description.splits, options.split, self._file)
        written = [it for name, split in description.splits.items() if name in kept for it in split]
        parts = [find_part(description, entry) for entry in dict.fromkeys(written)]
        keys, image_facts, label_facts = self._list(parts, options)
        if shape is None:
            check_form(self._file, self._sampled(label_facts), options.fields is not None)

        # The corners of an oriented box have no left and right.
        details = {"keypoints": {"flip_pairs": description.flip_pairs if shape else ((),)}}
        fields = tuple(
            CODECS[kind].new_field(name, **details.get(kind, {})) for name, kind in asked.items()
        )
        recipe = ascii((asked, shape, options.classes and labels.tolist()))
        seed, facts = xxhash.xxh3_64_intdigest(recipe.encode()), np.c_[image_facts, label_facts]
        stamps = np.array([xxhash.xxh3_64_intdigest(row.tobytes(), seed) >> 1 for row in facts])
        stamp_order(stamps, keys)
        sizes = image_facts[:, 0].clip(0) + label_facts[:, 0].clip(0)
        listing = Listing(keys, sizes, stamps, np.full(len(keys), UNLABELLED), classes)
        listing = in_folders(listing, fields, options, [(self._root, lambda at: [keys[at]])])
        # YOLO's trainers turn a photo upright before they apply its labels.
        options = dataclasses.replace(options, exif_rotate=options.upright)
        super().__init__(Spec(fields, named=True), listing, options)
        self._complete = LabelReader(list(asked.values()), labels, shape, options.upright)

    def _list(self, parts: list[Part], options: Options) -> tuple[Strings, Array, Array]:
        """Return the images' keys, and the sizes and stamps of the images and of their labels."""
        folders = {str(folder): folder for part in parts for folder, _ in part.images}
        labelled = {name: label_folder(folder) for name, folder in folders.items()}
        self._root = folder_above([*folders.values(), *labelled.values()])
        # Keys that start at the file's folder stay the same when a split gains another folder.
        with contextlib.suppress(UsageError):
            prefix_under(self._file.parent, self._root)
            self._root = self._file.parent
        above = {name: prefix_under(self._root, folder) for name, folder in folders.items()}
        beside = {name: prefix_under(self._root, folder) for name, folder in labelled.items()}
        names = [(str(f), name) for part in parts for f, names in part.images for name in names]

        files = NamedFiles(self._root)
        keys = files.find_all((above[f] + name for f, name in names), lambda _: str(self._file))
        image_facts = files.facts(keys)
        self._is_missing = image_facts[:, 0] == MISSING
        stems = (os.path.splitext(key.rpartition("/")[2])[0] for key in keys)
        wanted = (f"{beside[f]}{stem}.txt" for (f, _), stem in zip(names, stems, strict=True))
        self._label_keys = files.find_all(wanted, lambda _: str(self._file))
        label_facts = files.facts(self._label_keys)
        self._has_labels = label_facts[:, 0] != MISSING
        self._is_doubtful = np.zeros(len(keys), bool)
        start = 0
        for part in parts:
            rows = np.arange(start, start := start + sum(len(names) for _, names in part.images))
            label_folders = {beside[str(f)]: labelled[str(f)] for f, _ in part.images}
            self._check_part(part, rows, keys, label_folders, options)
        return keys, image_facts, label_facts

    def _check_part(
        self, part: Part, rows: Array, keys: Strings, folders: dict[str, Location], options: Options
    ) -> None:
        """Refuse to take images as background if their labels may only have been missed."""
        if self._is_missing[rows].all():
            raise DataError(
                f"No image that {part.place} lists exists, such as {self._root / keys[rows[0]]}.\n"
                "Write the paths as they lead from the list's folder."
            )
        if not len(bare := rows[~self._has_labels[rows] & ~self._is_missing[rows]]):
            return
        if not self._has_labels[rows].any():
            raise DataError(
                f"No image of {part.place} has a label file. That of {keys[bare[0]]} belongs in a "
                "folder labels beside the folder images, or else beside the image.\nIf none of "
                "them has objects, add an empty label file for one."
            )
        examples = some([keys[row] for row in bare[:3]], len(bare))
        fact = f"{part.place} has {count(len(bare), 'image')} with no label file: {examples}."
        if part.is_list or not (strays := self._strays(rows, folders)):
            tell(f"{fact} These are packed with no objects.")
        elif options.skips:
            self._is_doubtful[bare] = True
        else:
            raise DataError(
                f"{fact} There are also label files with no image: {some(strays)}.\nName each "
                "label file as its image is named, or move those label files away if the images "
                "have no objects."
            )

    def _strays(self, rows: Array, folders: dict[str, Location]) -> list[str]:
        """The label files in these folders that belong to no image."""
        claimed = {self._label_keys[row] for row in rows}
        return [
            prefix + name
            for prefix, folder in folders.items()
            for name in (entry.name for entry in entries(folder))
            if suffix_of(name) == "txt" and prefix + name not in claimed
            if not (name.lower() in _NOT_LABELS or is_documentation(name))
        ]

    def _sampled(self, label_facts: Array) -> list[Array]:
        """The numbers after the class, from files spread over the whole source."""
        rows, shapes = np.flatnonzero(label_facts[:, 0] > 0), list[Array]()
        for row in rows[:: len(rows) // _FILES_SAMPLED + 1]:
            with contextlib.suppress(BadMediaError):  # It is reported when its sample is built.
                data = bytes(read_source(self._root / self._label_keys[row]))
                shapes += [numbers[1:] for _, numbers in parse(data)]
        return shapes

    def describe_sample(self, index: int) -> str:
        labels = f" (with {self._label_keys[index]})" if self._has_labels[index] else ""
        return f"{self._root / self.listing.keys[index]}{labels}"

    def values(self, index: int) -> list[Any]:
        if self._is_missing[index]:
            raise BadMediaError("does not exist")
        if self._is_doubtful[index]:
            raise BadMediaError("has no label file, and one that has no image may be meant for it")
        image = InFile(marks.Image, self._root / self.listing.keys[index])
        labels = InFile(bytes, self._root / self._label_keys[index])
        return [image, labels if self._has_labels[index] else b""]


def _fields(asked: dict[str, str], description: Description) -> dict[str, str]:
    """What each field holds. As for COCO, a list without the image adds to the usual fields."""
    kinds = list(asked.values())
    if unknown := [kind for kind in kinds if kind not in _KINDS]:
        raise UsageError(f"YOLO has no {some(unknown)}.\nfields may have {', '.join(_KINDS)}.")
    if "masks" in kinds:
        if description.keypoint_shape:
            raise UsageError(f"{description.file} has keypoints, and no polygons to make masks of.")
        require_pycocotools()
    if "image" in kinds:
        return asked
    usual = [*USUAL_FIELDS, *["keypoints"] * bool(description.keypoint_shape)]
    return {kind: kind for kind in usual if kind not in kinds} | asked


def _numbered(description: Description, classes: list[str] | None) -> tuple[Array, list[str]]:
    """The label for each class number of the files, and the names of the labels."""
    if classes is None:
        return np.arange(len(description.classes)), description.classes
    numbers = {name: number for number, name in enumerate(classes)}
    if lacking := [name for name in description.classes if name not in numbers]:
        raise UsageError(f"classes lacks {some(lacking)}, which {description.file} names.")
    return np.array([numbers[name] for name in description.classes]), classes
