"""Read YOLO's `data.yaml`: the classes, the keypoints, and where each split's images are."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from forebay._system.remote import Location
from forebay._system.sizes import MIB
from forebay._system.text import read_whole
from forebay.data import split_names
from forebay.data.spec import FlipPairs
from forebay.errors import DataError

_MOST_BYTES, _MOST_CLASSES, _MOST_POINTS = MIB, 100_000, 10_000
_NOTHING = ("", "~", "null", "None")
# In "images\train", the backslash separates folders. In "\u4eba", a YAML writer has escaped a name.
_SEPARATOR = re.compile(r'\\\\|\\(?!u[\dA-Fa-f]{4}|U[\dA-Fa-f]{8}|x[\dA-Fa-f]{2}|"[^\n]*"|\n\s)')
_NUMBER = re.compile(r"[0-9]{1,9}")


@dataclass(frozen=True)
class Description:
    """What a `data.yaml` says. Its `download` script is never run."""

    file: Location
    path: str
    """The dataset's folder as it is written, or "" for the file's own."""
    splits: dict[str, list[str]]
    """For each split, its folders and its lists of images, as they are written."""
    classes: list[str]
    keypoint_shape: tuple[int, int] | None
    """The points of an object, and 2 or 3 numbers for each."""
    flip_pairs: tuple[FlipPairs, ...]


def read_description(file: Location) -> Description:
    text = _SEPARATOR.sub("/", read_whole(file, _MOST_BYTES))
    try:
        # This loader keeps every value as text, so classes called "no" or "007" keep their names.
        content = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise DataError(
            f"{file}{f', line {mark.line + 1},' if mark else ''} is not YAML: "
            f"{getattr(error, 'problem', None) or 'it cannot be parsed'}.\nCorrect the file."
        ) from None
    given = {
        key.lower(): value
        for key, value in (content.items() if isinstance(content, dict) else ())
        if value not in _NOTHING and value != []
    }
    splits = {
        key: _texts(file, key, value)
        for key, value in given.items()
        if split_names.split_in(key) == key
    }
    if not splits or not {"names", "nc"} & set(given):
        raise DataError(
            f"{file} is not YOLO's description of a dataset.\nThat gives the classes in names:, "
            "and the folders of images in train: and val:."
        )
    shape = _keypoint_shape(file, given.get("kpt_shape"))
    pairs = _flip_pairs(file, given.get("flip_idx"), shape[0]) if shape else ()
    if not isinstance(path := given.get("path", ""), str):
        raise DataError(f"In {file}, path: must be one folder.")
    return Description(file, path, splits, _classes(file, given), shape, pairs)


def _texts(file: Location, key: str, value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) and item.strip() for item in values):
        raise DataError(f"In {file}, {key}: has an entry that is empty or nested.\nCorrect it.")
    return [item.strip() for item in values]


def _numbers(file: Location, key: str, value: Any, most: int) -> list[int]:
    texts = _texts(file, key, value)
    for text in texts:
        if not _NUMBER.fullmatch(text) or int(text) > most:
            raise DataError(
                f"In {file}, {key}: has {text!r:.40}, where a number from 0 to {most:,} belongs."
            )
    return list(map(int, texts))


def _classes(file: Location, given: dict[str, Any]) -> list[str]:
    """The names in the order of their numbers. A number that has none is its own name."""
    names = given.get("names", {})
    if isinstance(names, str):
        raise DataError(
            f"In {file}, names: is the text {names!r:.60}.\nWrite the classes as a list, as in "
            "names: [cat, dog], or one on each line, as in 0: cat, with a space after the colon."
        )
    # Some files write the mapping as a list of its entries: "- 0: cat".
    if names and isinstance(names, list) and all(isinstance(item, dict) for item in names):
        names = {key: name for item in names for key, name in item.items()}
    if isinstance(names, dict):
        numbers = _numbers(file, "names", list(names), _MOST_CLASSES)
        by_number = dict(zip(numbers, _texts(file, "names", list(names.values())), strict=True))
    else:
        by_number = dict(enumerate(_texts(file, "names", names)))
    total = max(by_number, default=-1) + 1
    if "nc" in given:
        stated = _numbers(file, "nc", given["nc"], _MOST_CLASSES)[0]
        if by_number and stated not in (total, len(by_number)):
            raise DataError(
                f"In {file}, nc: is {stated:,}, but names: has {len(by_number):,}.\n"
                "Correct the one that is wrong."
            )
        total = max(total, stated)
    return [by_number.get(number, str(number)) for number in range(total)]


def _keypoint_shape(file: Location, value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    shape = _numbers(file, "kpt_shape", value, _MOST_POINTS)
    if len(shape) != 2 or not shape[0] or shape[1] not in (2, 3):
        raise DataError(
            f"In {file}, kpt_shape: must give the number of points, and 2 for x and y or 3 with "
            "visibility, as in [17, 3]."
        )
    return shape[0], shape[1]


def _flip_pairs(file: Location, value: Any, points: int) -> tuple[FlipPairs, ...]:
    """As `Field.flip_pairs`. `flip_idx` gives the point that each one becomes in a mirror."""
    if value is None:
        return ()
    mirror = _numbers(file, "flip_idx", value, points - 1)
    if len(mirror) != points or any(mirror[other] != at for at, other in enumerate(mirror)):
        raise DataError(
            f"In {file}, flip_idx: must give each of the {points} points the one that it swaps "
            "with, or itself."
        )
    return (tuple((at, other) for at, other in enumerate(mirror) if at < other),)
