"""List and order the files of a video that is a folder of frames."""

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, TypeAlias

from forebay._system.arrays import Array
from forebay.data.files.folders import entries
from forebay.data.suffixes import suffix_of
from forebay.media.images import BadMediaError

NamedFrames: TypeAlias = Iterable[tuple[str, Array | bytes]]
"""H×W×C arrays, or the bytes of image files."""

_DIGITS = re.compile(r"([0-9]+)")


def frames_in(folder: Path, kinds: Collection[Collection[str]]) -> list[Path]:
    """The folder's frames. `kinds` are sets of suffixes, and the first that matches is used."""
    listed = [entry.name for entry in entries(folder)]
    for endings in kinds:
        if names := in_natural_order(name for name in listed if suffix_of(name) in endings):
            check_numbering(names, "give them as a list")
            return [folder / name for name in names]
    known = ", ".join(ending for endings in kinds for ending in sorted(endings))
    raise BadMediaError(f"holds no frames ({known})")


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sort names by the values of their numbers, so that 2 comes before 10."""
    return sorted(
        names,
        key=lambda name: [
            int(part) if at % 2 else part.lower() for at, part in enumerate(_DIGITS.split(name))
        ],
    )


def check_numbering(names: list[str], otherwise: str) -> None:
    """The last number that changes from name to name must go up in equal steps."""
    if len(names) < 2:
        return
    remedy = f"; if the frames belong together, {otherwise}"
    parts = [_DIGITS.split(os.path.splitext(name)[0].lower()) for name in names]
    for name, pieces in zip(names, parts, strict=True):
        if pieces[::2] != parts[0][::2] or len(pieces) == 1:
            raise BadMediaError(
                f"has frames that are not one numbered series: {names[0]} and "
                f"{name if name != names[0] else names[1]}{remedy}"
            )
    table = [[int(piece) for piece in pieces[1::2]] for pieces in parts]
    changing = [column for column in zip(*table, strict=True) if len(set(column)) > 1]
    numbers = changing[-1] if changing else [0] * len(names)
    steps = [after - before for before, after in itertools.pairwise(numbers)]
    usual = max(min(steps), 1) if len(steps) > 1 else 1
    for at, step in enumerate(steps):
        if step != usual:
            raise BadMediaError(
                f"has a gap in its numbering: {names[at + 1]} follows {names[at]}{remedy}"
            )


def add_each(frames: NamedFrames, add: Callable[[str, Any], tuple[int, ...]]) -> tuple[int, ...]:
    """`add` stores a frame and returns its size, which all must share."""
    first_name, size = "", tuple[int, ...]((0, 0))
    for name, frame in frames:
        try:
            shape = add(name, frame)
        except BadMediaError as problem:
            raise BadMediaError(str(problem), name) from None
        if not first_name:
            first_name, size = name, shape
        if shape != size:
            raise BadMediaError(
                f"has frames of different sizes: {first_name} is {size}, and {name} is {shape}"
            )
    return size
