"""Keep a pack's class numbers when an update brings classes that are new or sorted otherwise."""

import contextlib
import dataclasses
from collections.abc import Callable

import numpy as np

from forebay._system.remote import Location
from forebay._system.terminal import some
from forebay.data.labels import UNLABELLED
from forebay.data.sources.listing import Source
from forebay.errors import UsageError


def keep_class_numbers(
    source: Source,
    packed: list[str],
    given: list[str] | None,
    with_classes: Callable[[list[str]], Source],
    folder: Location,
) -> Source:
    """Return the source, numbered with the `packed` classes first and its new ones after them.

    `given` is the user's `classes=`, and `with_classes` lists the source again with other ones.
    """
    found, known = source.listing.classes, set(packed)
    classes = [*packed, *(name for name in found if name not in known)]
    numbers = {name: number for number, name in enumerate(classes)}
    fixed = f"The classes of {folder} are {some(packed)}, and an update keeps their numbers."
    repack = "or delete the pack to pack anew."
    if packed and given is None and known.isdisjoint(found):
        has = (
            f"The source has none of them, but {some(found)}." if found else "The source has none."
        )
        if found and found == [str(number) for number in range(len(found))]:
            has = "The source's labels are numbers, which may be those or new classes."
        raise UsageError(
            f"{fixed} {has}\nGive the source and the labels= that it was packed with, name every "
            f"class in classes= with the old ones first, {repack}"
        )
    if classes[: len(found)] != found:
        if given is not None:
            raise UsageError(f"{fixed}\nList them first in classes=, in that order, {repack}")
        if source.spec.label is None:  # The numbers are inside the samples, as for boxes.
            with contextlib.suppress(UsageError):
                source = with_classes(classes)
            if source.listing.classes != classes:
                raise UsageError(
                    f"{fixed} The source has {some(found)}.\nGive it the pack's order, {repack}"
                )
    table = np.array([*(numbers[name] for name in source.listing.classes), UNLABELLED])
    labels = table[source.listing.labels]
    source.listing = dataclasses.replace(source.listing, labels=labels, classes=classes)
    return source
