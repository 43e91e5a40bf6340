"""Find the images that a `data.yaml` names, and the label file of each.

The paths in these files are often those of the machine that wrote them. So a path that leads
nowhere is looked for beside the file, by as long an end of it as can be found there.
"""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from forebay._credentials import redacted
from forebay._system.remote import Location, Url
from forebay._system.sizes import GIB
from forebay._system.text import read_whole
from forebay.data.files.archive_paths import InArchive
from forebay.data.files.folders import walk
from forebay.data.files.origin import address
from forebay.data.sources.paired.names import PICTURES
from forebay.data.sources.yolo.description import Description
from forebay.data.split_names import split_in
from forebay.data.suffixes import suffix_of
from forebay.errors import DataError

_ABSOLUTE = re.compile(r"/|~/|[A-Za-z]:/|[A-Za-z][\w+.-]+://")
_IMAGE_FOLDERS = ("images", "jpegimages")


@dataclass
class Part:
    """The images of one entry of a split: a folder, or a list in a text file."""

    place: Location
    is_list: bool
    images: list[tuple[Location, list[str]]] = field(default_factory=list)
    """Runs of file names, each with their folder."""


def is_web(path: Location) -> bool:
    return isinstance(path, Url) and path.is_web


def find_part(description: Description, entry: str) -> Part:
    place = _find(description, entry, [])
    if suffix_of(place.name) == "txt":
        part = Part(place, True, _listed(description, place))
    elif place.is_dir():
        part = Part(place, False)
        for folder, files in walk(place):
            if names := [file.name for file in files if suffix_of(file.name) in PICTURES]:
                part.images.append((place / folder.rstrip("/") if folder else place, names))
    else:
        raise DataError(
            f"{description.file} names {place}, which is not a folder that can be listed.\n"
            "Name a folder of images, or a .txt file with the path of an image on each line."
        )
    if not part.images:
        raise DataError(f"{description.file} names {place}, which has no images.")
    return part


def _listed(description: Description, file: Location) -> list[tuple[Location, list[str]]]:
    runs: list[tuple[Location, list[str]]] = []
    folders: dict[str, Location] = {}
    for line in read_whole(file, GIB).splitlines():
        if not (path := line.strip().strip('"').replace("\\", "/")) or path.startswith("#"):
            continue
        above, name = posixpath.split(path)
        if above not in folders:
            folders[above] = _find(description, above, [file])
        if not runs or runs[-1][0] is not folders[above]:
            runs.append((folders[above], []))
        runs[-1][1].append(name)
    return runs


def _find(description: Description, written: str, lists: list[Location]) -> Location:
    """The file or folder that a path stands for. `lists` has the list that it is written in."""
    for places in _readings(description, written, [file.parent for file in lists]):
        # A web server cannot say whether a folder exists, so the first reading stands.
        is_blind = is_web(description.file) and suffix_of(written) != "txt"
        found = {address(it): it for it in places if it and (is_blind or it.exists())}
        if len(found) > 1 and not is_blind:
            raise DataError(
                f"In {(*lists, description.file)[0]}, {redacted(written)} could be "
                f"{' or '.join(found)}.\nWrite the path as it leads from {description.file.parent}."
            )
        if found:
            return next(iter(found.values()))
    under = f" under {redacted(description.path)}" if description.path else ""
    raise DataError(
        f"{(*lists, description.file)[0]} names {redacted(written)}{under}, which does not exist."
        f"\nSet path: in {description.file.name} to the dataset's folder, and write the other "
        "paths as they lead from there."
    )


def _readings(
    description: Description, written: str, nearby: list[Location]
) -> Iterator[list[Location | None]]:
    """What a path may stand for, the likeliest first. Those in one list are equally likely."""
    home = description.file.parent
    for folder in nearby:
        yield [_joined(folder, written)]
    if base := _joined(home, description.path):
        # Roboflow writes ../train/images for a folder that is beside the file.
        yield [_joined(base, written), _joined(base, written.removeprefix("../"))]
    is_absolute = bool(_ABSOLUTE.match(written))
    own = [part for part in written.split("/") if part not in ("", ".", "..")]
    above = [] if is_absolute else description.path.split("/")
    parts = [part for part in above if part not in ("", ".", "..")] + own
    # A lone "images" could be the folder of any split.
    is_telling = bool(own) and bool(split_in(own[-1]))
    shortest = len(own) if not (is_absolute or nearby) else min(len(own), 1 if is_telling else 2)
    for start in range(len(parts) - shortest + 1):
        yield [_joined(home, "/".join(parts[start:]))]
    if isinstance(home, Path):
        yield [_joined(Path.cwd(), posixpath.join(description.path, written))]


def _joined(folder: Location, path: str) -> Location | None:
    """Follow a path from a folder. A file in an archive or at a URL never leads to local files."""
    if isinstance(folder, Path) and (path.startswith(("/", "~/")) or not _ABSOLUTE.match(path)):
        return Path(address(folder / os.path.expanduser(path)))
    if f"{path}/".startswith(f"{folder}/"):
        path = path[len(str(folder)) :].lstrip("/")
    if _ABSOLUTE.match(path):
        return None
    for name in posixpath.normpath(path).split("/"):
        if name == ".." and _is_top(folder):
            return None
        folder = folder if name == "." else folder.parent if name == ".." else folder / name
    return folder


def _is_top(folder: Location) -> bool:
    if isinstance(folder, InArchive):
        return not folder.inner
    return not folder.name or ("://" in str(folder) and "/" not in str(folder).split("://")[-1])


def label_folder(images: Location) -> Location:
    """The folder with `labels` in place of the last `images`. Without one, labels lie beside."""
    folder, below = images, list[str]()
    while not _is_top(folder):
        if folder.name.lower() in _IMAGE_FOLDERS:
            for name in ("labels", "Labels"):
                labels = folder.parent / "/".join([name, *below])
                if is_web(labels) or labels.is_dir():
                    return labels
            break
        folder, below = folder.parent, [folder.name, *below]
    return images
