"""Recognise a folder, an archive or WebDataset tars from a path, a pattern or a list."""

import glob
import os
from typing import Any

from forebay._credentials import redacted
from forebay._system.remote import Location
from forebay._system.terminal import some, warn
from forebay.data.files.archive_paths import InArchive
from forebay.data.files.archives import as_folder, locate_file, unwrapped
from forebay.data.files.folder_kinds import commonest, kinds_in
from forebay.data.files.folders import entries, walk
from forebay.data.files.patterns import files_named, listed
from forebay.data.files.spool import Spool
from forebay.data.files.tars import Tar
from forebay.data.format.manifest import INDEX_NAME
from forebay.data.sources.folders.images import ImageFolder
from forebay.data.sources.folders.videos import VideoFolder
from forebay.data.sources.listing import Source
from forebay.data.sources.options import Options
from forebay.data.sources.webdataset.dicts import WebDatasetFields
from forebay.data.sources.webdataset.pairs import WebDataset
from forebay.data.suffixes import TAR, suffix_of
from forebay.errors import DataError, UsageError


def from_paths(source: Any, options: Options, storage: Any) -> Source | None:
    if isinstance(source, str | os.PathLike):
        return _from_text(os.fspath(source), options, storage)
    if not isinstance(source, list) or not all(isinstance(s, str | os.PathLike) for s in source):
        return None
    if not any(TAR.fullmatch(redacted(str(name))) or os.path.exists(name) for name in source[:2]):
        return None
    named = [file for name in source for file in _named(os.fspath(name), options, storage)]
    return _webdataset(_tars(named, options), options)


def _from_text(text: str, options: Options, storage: Any) -> Source:
    if len(listed(text)) > 1:
        return _webdataset(_tars(_named(text, options, storage), options), options)
    path = locate_file(text, storage, options.scratch)
    if isinstance(path, InArchive) and not glob.has_magic(path.inner) and "{" not in path.inner:
        path = _inside(path)
    if path.is_dir():
        return _folder(path, options)
    is_found = isinstance(path, InArchive) and path.is_file()
    files = [path] if is_found else _named(text, options, storage)
    is_alone = [file.name for file in files] == [path.name]
    if is_alone and suffix_of(path.name) == "zip":
        return _archived(as_folder(files[0], options.scratch), options)
    tars = _tars(files, options)
    if is_alone and options.fields is None and tars[0].is_compressed:
        has_labels = any(suffix_of(name) == "cls" for name in tars[0].members.names)
        if not has_labels:
            return _archived(InArchive(tars[0]), options)
    return _webdataset(tars, options)


def _named(text: str, options: Options, storage: Any) -> list[Location]:
    return files_named(text, storage, TAR.fullmatch, options.scratch)


def _inside(path: InArchive) -> Location:
    """Resolve a path into an archive, which may omit the folders that wrap all of its files."""
    if path.exists():
        return path
    folder = unwrapped(InArchive(path.archive))
    assert isinstance(folder, InArchive)
    wrappers = folder.inner.split("/")
    for depth in range(len(wrappers)):
        below = InArchive(path.archive) / "/".join([*wrappers[: depth + 1], path.inner])
        if below.exists():
            return below
    contents = some([entry.name for entry in entries(folder)]) or "nothing"
    raise DataError(f"{path} does not exist. {folder} holds {contents}.")


def _archived(top: Location, options: Options) -> Source:
    return _folder(unwrapped(top, options.classes or ()), options)


def _folder(path: Location, options: Options) -> Source:
    if (path / INDEX_NAME).exists():
        raise UsageError(f"{path} is a pack already. To pack it another way, unpack it first.")
    kinds = kinds_in(path)
    kind = commonest(kinds)
    if kind == "tar":
        named = [
            path / (folder + file.name)
            for folder, files in walk(path)
            for file in files
            if TAR.fullmatch(file.name)
        ]
        return _webdataset(_tars(named, options), options)
    if others := [other for other in kinds if other not in (kind, "tar")]:
        warn(
            f"{path} is packed as a folder of {kind.removesuffix('s')} files. "
            f"Its {some(others)} files are left out."
        )
    if kind == "images" and not options.frames:
        return ImageFolder(path, options)
    return VideoFolder(path, kind, options)


def _tars(files: list[Location], options: Options) -> list[Tar]:
    for file in files:
        if suffix_of(file.name) == "zip":
            raise DataError(
                f"{file} is a zip, and only tars can be packed from a list.\n"
                "Pack each zip, and join the packs with fb.concat."
            )
        if not TAR.fullmatch(file.name):
            raise DataError(
                f"{file} is neither a folder nor a .tar or .zip file. A table needs its target."
            )
    spool = Spool(options.scratch)
    return [Tar(file, options.scratch, spool) for file in files]


def _webdataset(tars: list[Tar], options: Options) -> Source:
    """Open the tars lazily, so that the options are checked before any tar is read."""
    kind = WebDataset if options.fields is None else WebDatasetFields
    return kind((tar.plain for tar in tars), options)
