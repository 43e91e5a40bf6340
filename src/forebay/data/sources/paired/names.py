"""List a folder of images or of masks, and pair the two by their names."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from forebay._system.remote import Location, Url
from forebay._system.terminal import some
from forebay.data.files.archives import locate_in, unwrapped
from forebay.data.files.folders import size_and_stamp, walk
from forebay.data.files.origin import address
from forebay.data.labels import folded
from forebay.data.split_names import usual_spelling
from forebay.data.suffixes import IMAGE_SUFFIXES, UNLISTED_IMAGE_SUFFIXES, suffix_of
from forebay.errors import DataError, UsageError

PICTURES = IMAGE_SUFFIXES | UNLISTED_IMAGE_SUFFIXES
PATTERN_HINT = 'a pattern whose * stands for what the two names share, as in masks="gt/*_ids.png"'

_MASK_WORDS = "masks?|segs?|segmentations?|labels?|annotations?|anno?|gt|gtfine|gtcoarse|trimaps?"
_WORDS = f"{_MASK_WORDS}|images?|imgs?|rgb|sat|leftimg8bit|labelids|labeltrainids"
_PREFIX, _SUFFIX = rf"(?:{_WORDS})(?:[-_. ]|(?=\d)|$)", rf"(?:[-_. ]|(?<=\d))(?:{_WORDS})"
_AFFIXES = re.compile(f"^{_PREFIX}|(?:{_SUFFIX}){{1,3}}$")
_MASK_WORD = re.compile(rf"(?<![a-z])(?:{_MASK_WORDS})(?![a-z])")


class Picture(NamedTuple):
    """One listed file."""

    key: str
    """The path from the listed folder."""
    name: str
    """What its partner is found by: the file's name, or the part that a pattern's * matched."""
    size: int
    stamp: int

    @property
    def folder(self) -> str:
        return self.key.rpartition("/")[0]


@dataclass(frozen=True)
class Pictures:
    """The pictures under a folder."""

    root: Location
    files: list[Picture]
    is_pattern: bool = False

    def where(self, is_kept: Callable[[Picture], object]) -> "Pictures":
        return replace(self, files=list(filter(is_kept, self.files)))


def list_pictures(given: Any, storage: Any, scratch: Location | None) -> Pictures:
    """List a folder or an archive, or the files at any depth that match a name with one `*`."""
    text = os.fspath(given)
    above, _, last = text.rpartition("/")
    is_pattern = "*" in last and not os.path.exists(text)
    if is_pattern:
        text = above.removesuffix("**") or "."
    root = unwrapped(locate_in(text, storage, scratch))
    if is_pattern and (last.count("*") > 1 or ("*" in text and not root.exists())):
        raise UsageError(
            f"{root / last} may have one *, in the name of the files. Subfolders are searched too."
        )
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        if isinstance(root, Url) and root.is_web:
            problem = "is on a web server, which cannot list a folder"
        raise DataError(f"{root} {problem}.\nGive a folder or an archive of images or of masks.")
    before, _, after = last.partition("*") if is_pattern else ("", "", "")
    pattern = re.compile(f"{re.escape(before)}(.*){re.escape(after)}", re.DOTALL)
    files = [
        Picture(folder + file.name, match[1], *size_and_stamp(file))
        for folder, found in walk(root)
        for file in found
        if suffix_of(file.name) in PICTURES and (match := pattern.fullmatch(file.name))
    ]
    if not files:
        raise DataError(
            f"{root} holds no pictures{f' named {last}' * is_pattern}.\n"
            f"forebay looks for {', '.join(f'.{suffix}' for suffix in sorted(IMAGE_SUFFIXES))}."
        )
    return Pictures(root, files, is_pattern)


def kept_apart(images: Pictures, masks: Pictures) -> tuple[Pictures, Pictures]:
    """Decide what each file is where the two listings overlap. The narrower listing keeps it."""
    image_top, mask_top = (address(side.root).rstrip("/") + "/" for side in (images, masks))
    if not (image_top.startswith(mask_top) or mask_top.startswith(image_top)):
        return images, masks
    if (len(image_top), images.is_pattern) > (len(mask_top), masks.is_pattern):
        taken = {image_top + file.key for file in images.files}
        masks = masks.where(lambda file: mask_top + file.key not in taken)
    else:
        if image_top == mask_top and not masks.is_pattern:
            masks = masks.where(lambda file: _MASK_WORD.search(file.key.lower()))
        taken = {mask_top + file.key for file in masks.files}
        images = images.where(lambda file: image_top + file.key not in taken)
    if not (images.files and masks.files):
        raise DataError(
            f"The names in {masks.root} do not show which files are images and which are masks.\n"
            f"Name the masks by {PATTERN_HINT}."
        )
    return images, masks


def _stem(file: Picture) -> str:
    """The name without its endings, of which 7.jpg.png has two."""
    stem = file.name
    while suffix_of(stem) in PICTURES:
        stem = os.path.splitext(stem)[0]
    return stem


def _bare_name(file: Picture) -> str:
    return _AFFIXES.sub("", folded(_stem(file)))


def _bare_path(file: Picture) -> tuple[str, ...]:
    """The path without the words that only tell an image from its mask."""
    folders = (_AFFIXES.sub("", part) for part in folded(file.folder).split("/"))
    return *(usual_spelling(part) for part in folders if part), _bare_name(file)


def pair_up(images: Pictures, masks: Pictures) -> dict[Picture, Picture]:
    """Return the mask of each image that has one. Raises if a name leaves a choice.

    The rules go from strict to loose, and each sees only the files that are still unpaired.
    """
    rules: list[Callable[[Picture], object]] = [
        lambda file: (file.folder, file.name),
        lambda file: (file.folder, _stem(file)),
        _bare_path,
    ]
    # The images may be in class folders and the masks all together, or the other way round.
    if any(not any(file.folder for file in side.files) for side in (images, masks)):
        rules.append(_bare_name)
    pairs: dict[Picture, Picture] = {}
    doubtful: list[tuple[list[Picture], list[Picture]]] = []
    for rule in rules:
        taken = set(pairs.values())
        masks_by_name = _grouped((file for file in masks.files if file not in taken), rule)
        for name, alike in _grouped((f for f in images.files if f not in pairs), rule).items():
            if len(found := masks_by_name.get(name, [])) == len(alike) == 1:
                pairs[alike[0]] = found[0]
            elif found:
                doubtful.append((alike, found))
    for alike, found in doubtful:
        if not all(file in pairs for file in alike):
            raise DataError(
                f"The names do not show which of {some([file.key for file in found], shown=5)} in "
                f"{masks.root} is the mask of {some([file.key for file in alike])} in "
                f"{images.root}.\nMove the others away, or give {PATTERN_HINT}."
            )
    return pairs


def _grouped(
    files: Iterable[Picture], rule: Callable[[Picture], object]
) -> dict[object, list[Picture]]:
    groups = defaultdict[object, list[Picture]](list)
    for file in files:
        groups[rule(file)].append(file)
    return groups
