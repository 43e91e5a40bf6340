"""A folder of images, usually with a folder for each class."""

import array
import copy
import dataclasses
from collections import Counter
from typing import Self

import numpy as np

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay._system.terminal import count, some, warn
from forebay.data.codecs.image import ImageCodec
from forebay.data.codecs.label import LabelCodec
from forebay.data.codecs.preparing import prepare_image
from forebay.data.format.record import Record
from forebay.data.format.strings import StringsBuilder
from forebay.data.sources import labels
from forebay.data.sources.kinds import SUFFIXES
from forebay.data.sources.listing import Listing, read_source, suffix_of
from forebay.data.sources.options import Options
from forebay.data.sources.tree import size_and_stamp, walk
from forebay.data.spec import Spec
from forebay.errors import DataError

IMAGE_SUFFIXES = SUFFIXES["images"]

_OTHER_PICTURES = frozenset({"avif", "gif", "heic", "heif", "jfif", "jp2", "jpe", "jxl", "pbm"})
_SPLITS = frozenset({"train", "training", "val", "valid", "validation", "test", "testing", "eval"})


def image_spec(options: Options) -> Spec:
    image = ImageCodec.new_field("x", exif_rotate=options.exif_rotate)
    return Spec((image, LabelCodec.new_field("y")))


class ImageFolder:
    kind = "images"

    def __init__(self, root: Location, options: Options) -> None:
        options.allow("A folder of images", "resize", "labels", "classes", "exif_rotate")
        self._root, self._options = root, options
        self.spec = image_spec(options)
        self.listing = _list(root, options)

    def only(self, samples: Array) -> Self:
        part = copy.copy(self)
        part._root, part.listing = self._root.absolute(), self.listing.only(samples)
        part._options = dataclasses.replace(self._options, labels=None)
        return part

    def place(self, index: int) -> str:
        return str(self._root / self.listing.keys[index])

    def build(self, index: int, record: Record) -> None:
        key = self.listing.keys[index]
        data = bytes(read_source(self._root / key))
        image = prepare_image(data, self._options.resize, self._options.exif_rotate)
        ImageCodec.add_file(record, self.spec.fields[0], suffix_of(key), image)
        LabelCodec.add(record, self.listing.labels[index])


def check_not_splits(root: Location, names: list[str]) -> None:
    if {name.lower() for name in names} <= _SPLITS:
        usual = next((name for name in names if name.lower().startswith("train")), names[0])
        raise DataError(
            f"{root} holds {some(names)}, which look like splits and not classes.\n"
            f"Give one of them, such as {root / usual}."
        )


def _list(root: Location, options: Options) -> Listing:
    builder, sizes_and_stamps = StringsBuilder(), array.array("q")
    in_top_folder = Counter[str]()
    other_suffixes = Counter[str]()
    nested = False
    for folder, files in walk(root):
        top, _, below = folder.partition("/")
        in_top_folder[top] += 0
        nested |= bool(below)
        for file in files:
            if (suffix := suffix_of(file.name)) not in IMAGE_SUFFIXES:
                other_suffixes[suffix] += 1
                continue
            builder.append(folder + file.name)
            sizes_and_stamps.extend(size_and_stamp(file))
            in_top_folder[top] += 1
    keys = builder.finish()
    sizes, stamps = np.frombuffer(sizes_and_stamps, np.int64).reshape(-1, 2).T
    _check_suffixes(root, len(keys), other_suffixes)

    if options.labels is not None:
        numbered = labels.number(labels.look_up(keys, options.labels), options.classes)
        return Listing(keys, sizes, stamps, *numbered)
    loose = in_top_folder.pop("")
    if loose == len(keys):
        return Listing(
            keys, sizes, stamps, np.full(loose, labels.UNLABELLED), options.classes or []
        )
    if nested and options.classes is None:
        check_not_splits(root, list(in_top_folder))
    if loose:
        warn(
            f"Left out {count(loose, 'image')} in {root} that no class folder holds: "
            f"{some([keys[at] for at in range(min(loose, 3))], loose)}."
        )
        kept = np.arange(len(keys)) >= loose
        keys, sizes, stamps = keys.where(kept), sizes[kept], stamps[kept]
    if options.classes is None and (empty := [n for n, held in in_top_folder.items() if not held]):
        warn(f"No images are in {some(empty)} under {root}, but each still counts as a class.")
    names = (name for name, held in in_top_folder.items() for _ in range(held))
    return Listing(keys, sizes, stamps, *labels.number(names, options.classes, in_top_folder))


def _check_suffixes(root: Location, found: int, others: Counter[str]) -> None:
    def listed(suffixes: list[str]) -> str:
        return some([f"{others[suffix]:,} .{suffix}".rstrip(" .") for suffix in suffixes])

    taken = ", ".join(f".{suffix}" for suffix in sorted(IMAGE_SUFFIXES))
    if not found:
        rest = (
            f" Its files: {listed([suffix for suffix, _ in others.most_common()])}."
            if others
            else ""
        )
        saved = " If `datasets` saved it, pack datasets.load_from_disk(...)." * ("arrow" in others)
        raise DataError(f"{root} holds no images.{rest}\nforebay looks for {taken}.{saved}")
    if pictures := sorted(_OTHER_PICTURES & set(others)):
        warn(f"Left out of {root}: {listed(pictures)}. The images that forebay takes are {taken}.")
