"""List a folder of images with their classes, to read it in place or to pack it."""

import array
from collections import Counter

import numpy as np

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay._system.terminal import count, some, warn
from forebay.data import labels
from forebay.data.codecs.image import ImageCodec
from forebay.data.codecs.label import LabelCodec
from forebay.data.files.folders import size_and_stamp, walk
from forebay.data.spec import Spec
from forebay.data.strings import Strings, StringsBuilder
from forebay.data.suffixes import IMAGE_SUFFIXES, UNLISTED_IMAGE_SUFFIXES, suffix_of
from forebay.errors import DataError

_SPLITS = frozenset({"train", "training", "val", "valid", "validation", "test", "testing", "eval"})


def image_spec(exif_rotate: bool = False) -> Spec:
    return Spec((ImageCodec.new_field("x", exif_rotate=exif_rotate), LabelCodec.new_field("y")))


def check_not_splits(root: Location, names: list[str]) -> None:
    if {name.lower() for name in names} <= _SPLITS:
        usual = next((name for name in names if name.lower().startswith("train")), names[0])
        raise DataError(
            f"{root} holds {some(names)}, which look like splits and not classes.\n"
            f"Give one of them, such as {root / usual}."
        )


def list_images(
    root: Location, given: labels.Labels | None = None, classes: list[str] | None = None
) -> tuple[Strings, Array, Array, Array, list[str]]:
    """The images' keys, sizes, modification times and labels, and the names of the classes."""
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

    if given is not None:
        numbered = labels.number(labels.look_up(keys, given), classes)
        return keys, sizes, stamps, *numbered
    loose = in_top_folder.pop("")
    if loose == len(keys):
        return keys, sizes, stamps, np.full(loose, labels.UNLABELLED), classes or []
    if nested and classes is None:
        check_not_splits(root, list(in_top_folder))
    if loose:
        warn(
            f"Left out {count(loose, 'image')} in {root} that no class folder holds: "
            f"{some([keys[at] for at in range(min(loose, 3))], loose)}."
        )
        kept = np.arange(len(keys)) >= loose
        keys, sizes, stamps = keys.where(kept), sizes[kept], stamps[kept]
    if classes is None and (empty := [n for n, held in in_top_folder.items() if not held]):
        warn(f"No images are in {some(empty)} under {root}, but each still counts as a class.")
    names = (name for name, held in in_top_folder.items() for _ in range(held))
    return keys, sizes, stamps, *labels.number(names, classes, in_top_folder)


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
    if pictures := sorted(UNLISTED_IMAGE_SUFFIXES & set(others)):
        warn(f"Left out of {root}: {listed(pictures)}. The images that forebay takes are {taken}.")
