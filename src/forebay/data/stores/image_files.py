import array
import re
from collections import Counter

import numpy as np

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay._system.terminal import count, some
from forebay.data import labels
from forebay.data.codecs.image import ImageCodec
from forebay.data.codecs.label import LabelCodec
from forebay.data.files.folder_layouts import check_not_paired
from forebay.data.files.folders import size_and_stamp, walk
from forebay.data.spec import Spec
from forebay.data.strings import Strings, StringsBuilder
from forebay.data.suffixes import IMAGE_SUFFIXES, UNLISTED_IMAGE_SUFFIXES, suffix_of
from forebay.errors import DataError

# A picture that cannot be decoded is listed too, so that it is reported as a bad sample.
_PICTURES = IMAGE_SUFFIXES | UNLISTED_IMAGE_SUFFIXES

# Pictures that are published beside the class folders to show the dataset, and are not samples.
_COVER = re.compile(
    r"(dataset[-_ ]?)?(cover|preview|banner|logo|teaser|thumbnail|overview|folder|readme)\.\w+",
    re.IGNORECASE,
)


def image_spec(exif_rotate: bool = True) -> Spec:
    return Spec((ImageCodec.new_field("x", exif_rotate=exif_rotate), LabelCodec.new_field("y")))


def list_images(
    root: Location, given: labels.Labels | None = None, classes: list[str] | None = None
) -> tuple[Strings, Array, Array, Array, list[str]]:
    """List a folder's images: their keys, sizes, modification times, labels and class names."""
    if given is None and classes is None:
        check_not_paired(root)
    builder, sizes_and_stamps = StringsBuilder(), array.array("q")
    in_top_folder = Counter[str]()
    other_suffixes, with_other_files = Counter[str](), set[str]()
    for folder, files in walk(root):
        top = folder.partition("/")[0]
        in_top_folder[top] += 0
        for file in files:
            if (suffix := suffix_of(file.name)) not in _PICTURES:
                other_suffixes[suffix] += 1
                with_other_files.add(top)
                continue
            builder.append(folder + file.name)
            sizes_and_stamps.extend(size_and_stamp(file))
            in_top_folder[top] += 1
    keys = builder.finish()
    sizes, stamps = np.frombuffer(sizes_and_stamps, np.int64).reshape(-1, 2).T
    if not len(keys):
        raise _no_images(root, other_suffixes)

    if given is not None:
        numbered = labels.number(labels.look_up(keys, given, classes), classes)
        return keys, sizes, stamps, *numbered
    top_level = in_top_folder.pop("")
    if top_level == len(keys):
        return keys, sizes, stamps, np.full(top_level, labels.UNLABELLED), classes or []
    if classes is None and not all(_COVER.fullmatch(keys[at]) for at in range(top_level)):
        raise DataError(
            f"{root} has {count(top_level, 'image')} that no class folder holds: "
            f"{some([keys[at] for at in range(min(top_level, 3))], top_level)}.\nMove them, or "
            "pack with labels= for every image, or with classes= for just the class folders."
        )
    if top_level:
        kept = np.arange(len(keys)) >= top_level
        keys, sizes, stamps = keys.where(kept), sizes[kept], stamps[kept]
    doubtful = [n for n, images in in_top_folder.items() if not images and n in with_other_files]
    if classes is None and doubtful:
        raise DataError(
            f"{root} has files but no images in {some(doubtful)}, which may not be a class.\n"
            "Move that folder away, or pack with classes= to name the classes."
        )
    names = (name for name, images in in_top_folder.items() for _ in range(images))
    return keys, sizes, stamps, *labels.number(names, classes, in_top_folder)


def _no_images(root: Location, suffixes: Counter[str]) -> DataError:
    found = [f"{files:,} .{suffix}".rstrip(" .") for suffix, files in suffixes.most_common()]
    rest = f" Its files: {some(found)}." if found else ""
    accepted = ", ".join(f".{suffix}" for suffix in sorted(IMAGE_SUFFIXES))
    return DataError(f"{root} holds no images.{rest}\nforebay looks for {accepted}.")
