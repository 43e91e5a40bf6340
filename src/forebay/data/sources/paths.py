"""The source that a path, a pattern or a list of them names: a folder, or WebDataset tars."""

import os
from typing import Any

from braceexpand import braceexpand

from forebay._system.remote import Location, Url, locate, matches, redacted, split_list
from forebay._system.terminal import some, warn
from forebay.data.format.manifest import INDEX_NAME
from forebay.data.sources.image_folder import ImageFolder
from forebay.data.sources.kinds import TAR, commonest, kinds_in
from forebay.data.sources.listing import Source
from forebay.data.sources.options import Options
from forebay.data.sources.tree import walk
from forebay.data.sources.video_folder import VideoFolder
from forebay.data.sources.webdataset import WebDataset
from forebay.errors import DataError, UsageError


def from_paths(source: Any, options: Options, storage: Any) -> Source | None:
    if isinstance(source, str | os.PathLike):
        first, *others = _entries(os.fspath(source))
        if not others and (path := locate(first, storage)).is_dir():
            return _folder(path, options)
        return WebDataset(_tars(os.fspath(source), storage), options)
    if not isinstance(source, list) or not all(isinstance(s, str | os.PathLike) for s in source):
        return None
    if not any(TAR.fullmatch(redacted(str(name))) or os.path.exists(name) for name in source[:2]):
        return None
    return WebDataset([tar for name in source for tar in _tars(os.fspath(name), storage)], options)


def _folder(path: Location, options: Options) -> Source:
    if (path / INDEX_NAME).exists():
        raise UsageError(f"{path} is a pack already. To pack it another way, unpack it first.")
    kinds = kinds_in(path)
    kind = commonest(kinds)
    if kind == "tar":
        return WebDataset(
            [
                path / (folder + file.name)
                for folder, files in walk(path)
                for file in files
                if TAR.fullmatch(file.name)
            ],
            options,
        )
    if others := [other for other in kinds if other not in (kind, "tar")]:
        warn(
            f"{path} is packed as a folder of {kind.removesuffix('s')} files. "
            f"Its {some(others)} files are left out."
        )
    if kind == "images" and not options.frames:
        return ImageFolder(path, options)
    return VideoFolder(path, kind, options)


def _entries(text: str) -> list[str]:
    return [text] if os.path.exists(text) else split_list(text)


def _tars(text: str, storage: Any) -> list[Location]:
    """The tars that `::` lists, braces such as {000..146} or {a,b}, and wildcards stand for."""
    return [
        tar
        for entry in _entries(text)
        for name in _expanded(entry, storage)
        for tar in _matching(locate(name, storage))
    ]


def _expanded(text: str, storage: Any) -> list[str]:
    try:
        names = list(braceexpand(text, escape=False))
    except ValueError:  # A brace with no partner is part of a name.
        return [text]
    if names == [text] or _is_web(path := locate(text, storage)):
        return names
    return [text] if path.exists() else names


def _is_web(path: Location) -> bool:
    return isinstance(path, Url) and path.is_web


def _matching(path: Location) -> list[Location]:
    if _is_web(path) and "." not in path.name and "*" not in path.name:
        raise DataError(
            f"{path} names no .tar file, and a web server's folders are not searched.\n"
            "Name the tars, as in train-{000..146}.tar, or download the folder."
        )
    if path.exists():
        if not TAR.fullmatch(path.name):
            raise DataError(
                f"{path} is neither a folder nor a .tar file. A table needs its target."
            )
        return [path]
    if tars := [match for match in matches(path) if TAR.fullmatch(match.name)]:
        return tars
    raise DataError(f"{path} does not exist.")
