"""Turn a source's labels into class numbers, following `labels=` and `classes=`."""

import array
import numbers
import os
import posixpath
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from forebay._system.arrays import Array
from forebay._system.local_paths import local_path
from forebay._system.terminal import count, some
from forebay.data.class_names import Spellings, parse_label
from forebay.data.strings import Strings
from forebay.data.suffixes import without_video_suffix
from forebay.data.tables.label_file import read_label_file
from forebay.errors import DataError, UsageError

Label: TypeAlias = int | str
Labels: TypeAlias = Mapping[Any, Label] | str | os.PathLike[str]

UNLABELLED = -1
MOST_CLASSES = 2_000_000

_MOST_UNNAMED = 100_000


def check_classes(classes: Sequence[str] | None) -> list[str] | None:
    if classes is None:
        return None
    if isinstance(classes, str | set) or not isinstance(classes, Iterable):
        raise UsageError(f"classes must be a list of names, in their order, not {classes!r}.")
    names = [str(name) for name in classes]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise UsageError(f"classes holds {some(repeated)} more than once.")
    return names


def _normal(key: object) -> str:
    return posixpath.normpath(str(key).replace("\\", "/"))


def folded(name: str) -> str:
    """Normalize case and accents. macOS stores accents decomposed, and most editors composed."""
    return unicodedata.normalize("NFC", name).casefold()


def key_finder(keys: Iterable[str]) -> Callable[[str], int | None]:
    """Return a function that finds a sample by name. The extension and letter case are optional."""
    exact: dict[str, int] = {}
    inexact: dict[str, list[int]] = {}
    for sample, key in enumerate(keys):
        if exact.setdefault(key, sample) == sample:
            for name in {(full_name := folded(key)), posixpath.splitext(full_name)[0]}:
                inexact.setdefault(name, []).append(sample)

    def find(name: str) -> int | None:
        if (name := _normal(name)) in exact:
            return exact[name]
        # A list of video files also names the folders of their frames.
        samples = inexact.get(name := folded(name)) or inexact.get(without_video_suffix(name), [])
        return samples[0] if len(samples) == 1 else None

    return find


def keys_like(names: Iterable[str], keys: Iterable[str]) -> dict[int, str]:
    """The keys that `key_finder` could find for these names, by their samples."""
    wanted = {folded(_normal(name)) for name in names}
    wanted |= {without_video_suffix(name) for name in wanted}
    return {
        sample: key
        for sample, key in enumerate(keys)
        if (full_name := folded(key)) in wanted or posixpath.splitext(full_name)[0] in wanted
    }


def look_up(keys: Strings, labels: Labels, classes: list[str] | None = None) -> list[Label]:
    """Each key's entry in `labels`."""
    find, spellings = key_finder(keys), Spellings(classes=classes)
    if isinstance(labels, str | os.PathLike):
        title = str(labels)
        by_sample = read_label_file(local_path(labels, "labels="), find, spellings)
    elif isinstance(labels, Mapping):
        title, by_sample = "labels", {}
        for key, label in labels.items():
            # A key as the source spells it outweighs those that only resemble it.
            if (at := find(key)) is None or (key != keys[at] and keys[at] in labels):
                continue
            if at in by_sample and by_sample[at] != label:
                raise DataError(
                    f"labels gives {keys[at]} both {by_sample[at]!r} and, as {key!r}, {label!r}.\n"
                    "Keep one of them."
                )
            if isinstance(label, str):
                spellings.label(label, f"labels[{key!r}]")
            by_sample[at] = label
    else:
        raise UsageError(
            f"labels must be a mapping or a CSV file, and is a {type(labels).__name__}."
        )
    if missing := [key for sample, key in enumerate(keys) if sample not in by_sample]:
        raise DataError(
            f"{title} has no entry for {count(len(missing), 'sample')}: {some(missing)}.\n"
            "Name each by its path relative to the source. Give -1 to a sample with no label."
        )
    return [by_sample[sample] for sample in range(len(keys))]


def as_classes(y: Array | None, classes: list[str] | None) -> tuple[Array | None, list[str]]:
    """Class numbers and names, if `y` is a column of whole numbers that could be those."""
    most = _MOST_UNNAMED if classes is None else len(classes)
    is_integer_column = y is not None and y.ndim == 1 and y.dtype.kind in "iu"
    if y is not None and is_integer_column and UNLABELLED <= y.min() <= y.max() < most:
        if y.min() == UNLABELLED and (y.all() if classes is None else str(UNLABELLED) in classes):
            # Here -1 may be a class, and `number` decides that.
            distinct, codes = np.unique(y, return_inverse=True)
            class_numbers, classes = number(distinct.tolist(), classes)
            return class_numbers[codes], classes
        return y.astype(np.int64), classes or [str(number) for number in range(int(y.max()) + 1)]
    if classes is not None:
        raise UsageError(f"classes needs samples (x, y), where y is from -1 to {most - 1}.")
    return None, []


def number(
    labels: Iterable[Label], classes: list[str] | None, also: Iterable[str] = ()
) -> tuple[Array, list[str]]:
    """Class numbers, and the names of the classes.

    Labels that are numbers stay as they are. Names are numbered by their position in `classes`, or
    else in sorted order, together with the names in `also`, which have no sample.
    """
    seen: dict[Any, int] = {}
    codes = array.array("q", (seen.setdefault(label, len(seen)) for label in labels))
    distinct = list(seen)
    # A file cannot say whether 10 is a class's number or its name, but `classes` can.
    spelled = {str(parse_label(name)): name for name in classes or ()}
    spelled |= {name: name for name in classes or ()}
    if classes and set(map(str, distinct)) <= {*spelled, str(UNLABELLED)}:
        distinct = [spelled.get(str(label), UNLABELLED) for label in distinct]
    elif classes is None and set(distinct) == {UNLABELLED, 1}:
        raise DataError(
            "The labels are -1 and 1, and -1 could be a class or mean no label.\n"
            'For two classes, pass classes=["-1", "1"]. To leave '
            'the samples of -1 without a label, pass classes=["0", "1"].'
        )
    names = {label for label in distinct if isinstance(label, str)}
    given = [label for label in distinct if not isinstance(label, str) and label != UNLABELLED]
    for label in given:
        if not isinstance(label, numbers.Integral) or not 0 <= int(label) < MOST_CLASSES:
            raise DataError(
                f"The label {label!r} is neither a class name nor a whole number from -1 "
                f"(no label) to {MOST_CLASSES - 1:,}."
            )
    if names and given:
        raise DataError(f"The labels mix names and numbers: {min(names)!r} and {given[0]}.")
    highest = int(max(given, default=UNLABELLED))
    if classes is None:
        classes = sorted({*names, *also}) or [str(label) for label in range(highest + 1)]
    if unknown := sorted(names - set(classes)):
        raise UsageError(f"classes lacks {some(unknown)}. It must name every class of the source.")
    if highest >= len(classes):
        raise UsageError(f"classes has {count(len(classes), 'name')}, but a label is {highest}.")
    class_numbers: dict[Any, int] = {name: index for index, name in enumerate(classes)}
    table = np.array([class_numbers.get(label, label) for label in distinct], np.int64)
    return table[np.frombuffer(codes, np.int64)], classes
