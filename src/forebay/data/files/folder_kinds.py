"""Detect what kind of files a folder holds, from their suffixes."""

import itertools
import os
from collections import Counter

from forebay._system.remote import Location
from forebay.data.files.folders import walk
from forebay.data.suffixes import MEDIA_SUFFIXES, SUFFIXES, TAR, suffix_of_file
from forebay.errors import DataError

_FILES_LOOKED_AT = 20_000


def kinds_in(root: Location) -> Counter[str]:
    """How many of the folder's first files are of each kind."""
    found = (file for _, files in walk(root) for file in files)
    counts = Counter(
        "tar" if TAR.fullmatch(file.name) else suffix_of_file(file)
        for file in itertools.islice(found, _FILES_LOOKED_AT)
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


def check_one_kind(root: Location, kind: str) -> None:
    """Raise if packing only the files of `kind` would lose samples of another kind.

    Files that accompany a sample are not samples: a thumbnail or an array with the sample's stem,
    the pictures in a folder of flow, and arrays of statistics in `root`.
    """
    media = MEDIA_SUFFIXES - SUFFIXES[kind]
    for folder, files in walk(root):
        suffixes = {file.name: suffix_of_file(file) for file in files}
        stems = {os.path.splitext(name)[0] for name in suffixes if suffixes[name] in SUFFIXES[kind]}
        if (kind in ("flo", "npy") and stems) or not (folder or stems):
            continue
        for name, suffix in suffixes.items():
            is_statistics = suffix == "npy" and not folder
            if suffix in media and not is_statistics and os.path.splitext(name)[0] not in stems:
                raise DataError(
                    f"{root} is a folder of {kind.removesuffix('s')} files, but also holds "
                    f"{folder}{name}, and a pack holds one kind.\n"
                    "Move the other files away, or give a folder that holds one kind."
                )
