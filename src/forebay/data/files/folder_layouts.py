"""Recognise subfolders that are not classes: splits, and images beside their masks."""

import itertools
import os
import re
from collections.abc import Collection

from forebay._system.remote import Location
from forebay.data import split_names
from forebay.data.files.folders import entries, walk
from forebay.errors import DataError

_IMAGES = re.compile(r"(.*[^a-z]|jpeg|png|left)?(images?|imgs?)(tr|ts|8bit|[^a-z].*)?")
_MAYBE_IMAGES = re.compile(r"rgb|photos?|pictures?|inputs?|frames?|data|originals?|raw|scans?")
_TARGETS = re.compile(
    r"(.*[^a-z]|ped)?(masks?|labels?|annotations?|anns?|segs?|segmentations?|gts?|ground.?truths?"
    r"|trimaps?|targets?|depths?|mattes?)(tr|ts|fine|class|object|[^a-z].*)?"
)
_FILES_COMPARED, _SUBFOLDERS_CHECKED, _MOST_WRAPPERS = 2000, 3, 4


def subfolders(folder: Location) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def above_splits(root: Location) -> Location:
    """The folder that holds the splits, if it is the only one in `root`. Otherwise `root`."""
    folder = root
    for _ in range(_MOST_WRAPPERS):
        if len(names := subfolders(folder)) != 1:
            return folder if split_names.of_folders(names) else root
        folder = folder / names[0]
    return root


def split_folders(root: Location, split: str | None, classes: Collection[str] = ()) -> list[str]:
    """The folders in `root` that hold `split`. Empty if `root` is not divided into splits."""
    names = [name for name in subfolders(root) if name not in classes]
    splits = split_names.of_folders(names, lone=split is not None and len(names) <= 2)
    if not (splits := _with_same_classes(root, names) | splits):
        return []
    if split in names and split_names.usual_spelling(split) not in splits.values():
        return [split]
    usual = min(splits, key=lambda name: not splits[name].startswith("train"))
    kept = split_names.choose(splits.values(), split, root, root / usual)
    return [name for name in splits if splits[name] in kept]


def _with_same_classes(root: Location, names: list[str]) -> dict[str, str]:
    """The splits whose names differ in other words too, such as train_augmented/ and test/.

    They are told from classes such as train/ and test_tube/ by having subfolders in common.
    """
    splits = {name: split for name in names if (split := split_names.split_in(name))}
    if len(set(splits.values())) < 2 or 2 * len(splits) <= len(names):
        return {}
    shared = set.intersection(*(set(subfolders(root / name)) for name in splits))
    return splits if len(shared) > 1 else {}


def check_not_paired(root: Location) -> None:
    """Raise if folders that would become classes hold images and the targets for those images."""
    names = subfolders(root)
    _check_siblings(root, names)
    for name in names[:_SUBFOLDERS_CHECKED]:
        _check_siblings(root / name, subfolders(root / name))


def _check_siblings(folder: Location, names: list[str]) -> None:
    targets = [name for name in names if _TARGETS.fullmatch(name.lower())]
    others = [name for name in names if name not in targets]
    for target, other in itertools.product(targets, others):
        if _are_paired(folder, other, target, is_only_pair=len(names) == 2):
            raise DataError(
                f"In {folder}, {target}/ seems to hold the targets for the images in {other}/, so "
                "these folders are not classes.\n"
                f'For masks, pack {folder / other} with masks="{folder / target}". For YOLO, give '
                "its data.yaml, and for COCO, pass annotations=. For the images alone, give "
                f"{folder / other}. If the folders are classes, pack them with classes=."
            )


def _are_paired(folder: Location, images: str, targets: str, *, is_only_pair: bool) -> bool:
    if _IMAGES.fullmatch(images.lower()):
        return True
    is_likely = bool(_MAYBE_IMAGES.fullmatch(images.lower()))
    if not (is_likely or is_only_pair):
        return False
    ours, theirs = _file_names(folder / images), _file_names(folder / targets)
    stems = {os.path.splitext(name)[0] for name in ours}
    matching = [name for name in theirs if _stems(name) & stems]
    # Two classes, such as face/ and mask/, may number their files alike, but in the same format.
    differ = is_likely or set(ours).isdisjoint(matching)
    return differ and 2 * len(matching) > len(theirs)


def _stems(name: str) -> set[str]:
    """The stems of the images that a target may belong to: 7_mask.png belongs to 7.jpg."""
    stem = os.path.splitext(name)[0]
    return {stem, re.sub(r"[-_.][A-Za-z]+$", "", stem)}


def _file_names(folder: Location) -> list[str]:
    names = (file.name for _, files in walk(folder) for file in files)
    return list(itertools.islice(names, _FILES_COMPARED))
