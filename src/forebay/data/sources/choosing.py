"""Tell which kind of source the first argument of `fb.pack` is."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from forebay.data.manifest import INDEX_NAME
from forebay.data.sources.image_folder import IMAGE_SUFFIXES, ImageFolder
from forebay.data.sources.listing import Source, suffix_of
from forebay.data.sources.options import Options
from forebay.data.sources.walking import entries, walk
from forebay.data.sources.webdataset import WebDataset
from forebay.errors import DataError, UsageError

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_TAR = re.compile(r".*\.(tar|tgz|tar\.\w+)", re.IGNORECASE)


def choose_source(source: Any, options: Options) -> Source:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_dir():
            return _folder(path, options)
        return WebDataset(_tars(path), options)
    if (
        isinstance(source, list)
        and source
        and all(isinstance(s, str | os.PathLike) for s in source)
    ):
        return WebDataset([tar for name in source for tar in _tars(Path(name))], options)
    raise UsageError(
        f"Cannot pack a {type(source).__name__}. Give a folder of images, or WebDataset tars."
    )


def _folder(path: Path, options: Options) -> Source:
    if (path / INDEX_NAME).exists():
        raise UsageError(f"{path} is a pack already. To pack it another way, unpack it first.")
    tars = [Path(entry) for entry in entries(path) if _TAR.fullmatch(entry.name)]
    names = (file.name for _, files in walk(path) for file in files)
    if tars and not any(suffix_of(name) in IMAGE_SUFFIXES for name in names):
        return WebDataset(tars, options)
    return ImageFolder(path, options)


def _tars(path: Path) -> list[Path]:
    """The tar at `path`, or those that a wildcard or a range such as {000..146} stands for."""
    text = str(path)
    if path.exists():
        if not _TAR.fullmatch(path.name):
            raise DataError(f"{path} is neither a folder nor a .tar file.")
        return [path]
    if span := _RANGE.search(text):
        numbers = (f"{n:0{len(span[1])}d}" for n in range(int(span[1]), int(span[2]) + 1))
        names = (text[: span.start()] + number + text[span.end() :] for number in numbers)
        return [tar for name in names for tar in _tars(Path(name))]
    if matches := sorted(glob.glob(text)):
        return [tar for match in matches for tar in _tars(Path(match))]
    raise DataError(f"{path} does not exist.")
