"""Detect what kind of files a folder holds, from their suffixes."""

import itertools
from collections import Counter

from forebay._system.remote import Location
from forebay.data.files.folders import walk
from forebay.data.suffixes import SUFFIXES, TAR, suffix_of

_FILES_LOOKED_AT = 20_000


def kinds_in(root: Location) -> Counter[str]:
    """How many of the folder's first files are of each kind."""
    names = (file.name for _, files in walk(root) for file in files)
    counts = Counter(
        "tar" if TAR.fullmatch(name) else suffix_of(name)
        for name in itertools.islice(names, _FILES_LOOKED_AT)
    )
    kinds = {
        kind: sum(counts[suffix] for suffix in suffixes) for kind, suffixes in SUFFIXES.items()
    }
    return +Counter(kinds | {"tar": counts["tar"]})


def commonest(kinds: Counter[str]) -> str:
    """An earlier kind wins unless a later one has twice its files: n frames give n-1 of flow."""
    most = max(kinds.values(), default=0)
    return next((kind for kind, count in kinds.items() if 2 * count >= most), "images")


def folder_kind(root: Location) -> str:
    return commonest(kinds_in(root))
