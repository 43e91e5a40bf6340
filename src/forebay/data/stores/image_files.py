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
    """List a folder's images: their keys, sizes, modification times, labels and class names."""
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
    top_level = in_top_folder.pop("")
    if top_level == len(keys):
        return keys, sizes, stamps, np.full(top_level, labels.UNLABELLED), classes or []
    if nested and classes is None:
        check_not_splits(root, list(in_top_folder))
    if top_level:
        warn(
            f"Left out {count(top_level, 'image')} in {root} that no class folder holds: "
            f"{some([keys[at] for at in range(min(top_level, 3))], top_level)}."
        )
        kept = np.arange(len(keys)) >= top_level
        keys, sizes, stamps = keys.where(kept), sizes[kept], stamps[kept]
    if classes is None and (empty := [n for n, images in in_top_folder.items() if not images]):
        warn(f"No images are in {some(empty)} under {root}, but each still counts as a class.")
    names = (name for name, images in in_top_folder.items() for _ in range(images))
    return keys, sizes, stamps, *labels.number(names, classes, in_top_folder)


def _check_suffixes(root: Location, image_count: int, other_suffixes: Counter[str]) -> None:
    def listed(suffixes: list[str]) -> str:
        return some([f"{other_suffixes[suffix]:,} .{suffix}".rstrip(" .") for suffix in suffixes])

    accepted = ", ".join(f".{suffix}" for suffix in sorted(IMAGE_SUFFIXES))
    if not image_count:
        summary = listed([suffix for suffix, _ in other_suffixes.most_common()])
        rest = f" Its files: {summary}." if other_suffixes else ""
        hint = " If `datasets` saved it, pack datasets.load_from_disk(...)."
        saved = hint if "arrow" in other_suffixes else ""
        raise DataError(f"{root} holds no images.{rest}\nforebay looks for {accepted}.{saved}")
    if pictures := sorted(UNLISTED_IMAGE_SUFFIXES & set(other_suffixes)):
        warn(
            f"Left out of {root}: {listed(pictures)}. The images that forebay takes are {accepted}."
        )
