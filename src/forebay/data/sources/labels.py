"""From what a source calls each sample to class numbers, under `labels=` and `classes=`."""

import array
import numbers
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from forebay._system.arrays import Array
from forebay._system.terminal import count, some
from forebay.data.strings import Strings
from forebay.errors import DataError, UsageError

Label: TypeAlias = int | str

UNLABELLED = -1
MOST_CLASSES = 2_000_000


def check_classes(classes: Sequence[str] | None) -> list[str] | None:
    if classes is None:
        return None
    if isinstance(classes, str | set) or not isinstance(classes, Iterable):
        raise UsageError(f"classes must be a list of names, in their order, not {classes!r}.")
    names = [str(name) for name in classes]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise UsageError(f"classes holds {some(repeated)} more than once.")
    return names


def look_up(keys: Strings, labels: Mapping[Any, Label]) -> Iterator[Label]:
    """Each key's entry in `labels`, which may leave out extensions and use backslashes."""
    if not isinstance(labels, Mapping):
        raise UsageError(f"labels must map keys to labels, and is a {type(labels).__name__}.")
    table = {posixpath.normpath(str(key).replace("\\", "/")): y for key, y in labels.items()}
    missing = []
    for key in keys:
        label = table.get(key, table.get(posixpath.splitext(key)[0]))
        if label is None:
            missing.append(key)
        else:
            yield label
    if missing:
        raise DataError(
            f"labels has no entry for {count(len(missing), 'sample')}: {some(missing)}.\n"
            f"Its keys, such as {some(list(table)[:1]) or '(none)'}, must be paths relative to "
            "the source. Give -1 to a sample with no label."
        )


def number(
    labels: Iterable[Label], classes: list[str] | None, also: Iterable[str] = ()
) -> tuple[Array, list[str]]:
    """Class numbers, and the names of the classes.

    Labels that are numbers stay as they are. Names are numbered by their place in `classes`, or
    else in sorted order, together with the names in `also`, which have no sample.
    """
    distinct: dict[Any, int] = {}
    codes = array.array("q", (distinct.setdefault(label, len(distinct)) for label in labels))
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
    places: dict[Any, int] = {name: place for place, name in enumerate(classes)}
    table = np.array([places.get(label, label) for label in distinct], np.int64)
    return table[np.frombuffer(codes, np.int64)], classes
