"""Tell which kind of source the first argument of `fb.pack` is."""

import os
import re
from typing import Any

from forebay._system.remote import Location, locate, matches
from forebay._system.terminal import some, warn
from forebay.data.manifest import INDEX_NAME
from forebay.data.sources.arrays import Arrays, is_array
from forebay.data.sources.image_folder import ImageFolder
from forebay.data.sources.kinds import TAR, commonest, kinds_in
from forebay.data.sources.listing import RowSource, Source
from forebay.data.sources.options import Options
from forebay.data.sources.sequence import Sequence
from forebay.data.sources.video_folder import VideoFolder
from forebay.data.sources.walking import walk
from forebay.data.sources.webdataset import WebDataset
from forebay.errors import DataError, UsageError

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def choose_source(source: Any, options: Options, storage: Any = None) -> Source | RowSource:
    if is_array(source) and not hasattr(source, "columns"):
        return Arrays((source,), options)
    if hasattr(source, "columns"):
        raise UsageError("Name the DataFrame's column to predict, with target=.")
    if isinstance(source, str | os.PathLike):
        if (path := locate(source, storage)).is_dir():
            return _folder(path, options)
        return WebDataset(_tars(os.fspath(source), storage), options)
    if (
        isinstance(source, list)
        and source
        and all(isinstance(s, str | os.PathLike) for s in source)
    ):
        if all(map(is_array, source)):
            return Arrays(tuple(source), options)
        if any(TAR.fullmatch(str(name)) or os.path.exists(name) for name in source[:2]):
            return WebDataset(
                [tar for name in source for tar in _tars(os.fspath(name), storage)], options
            )
    if (
        isinstance(source, tuple)
        and source
        and all(is_array(part) or isinstance(part, list | range) for part in source)
    ):
        if is_array(source[0]):
            return Arrays(source, options)
        if len(lengths := {len(part) for part in source}) > 1:
            raise UsageError(f"The fields must be equally long, and have {sorted(lengths)} items.")
        return Sequence(list(zip(*source, strict=True)), options)
    if (
        hasattr(source, "__len__")
        and hasattr(source, "__getitem__")
        and not hasattr(source, "keys")
    ):
        return Sequence(source, options)
    raise UsageError(
        f"Cannot pack a {type(source).__name__}. Give a folder, WebDataset tars, a tuple of "
        "arrays, or a sequence of samples."
    )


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


def _tars(text: str, storage: Any) -> list[Location]:
    """The tar at `path`, or those that a wildcard or a range such as {000..146} stands for."""
    if (path := locate(text, storage)).exists():
        if not TAR.fullmatch(path.name):
            raise DataError(
                f"{path} is neither a folder nor a .tar file. A table needs its target."
            )
        return [path]
    if span := _RANGE.search(text):
        numbers = (f"{n:0{len(span[1])}d}" for n in range(int(span[1]), int(span[2]) + 1))
        names = (text[: span.start()] + number + text[span.end() :] for number in numbers)
        return [tar for name in names for tar in _tars(name, storage)]
    if tars := [match for match in matches(path) if TAR.fullmatch(match.name)]:
        return tars
    raise DataError(f"{path} does not exist.")
