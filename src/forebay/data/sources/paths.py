"""Recognise a folder, an archive or WebDataset tars from a path, a pattern or a list."""

import dataclasses
import glob
import os
from typing import Any

from forebay._credentials import redacted
from forebay._system.remote import Location
from forebay._system.terminal import some
from forebay.data import split_names
from forebay.data.files.archive_paths import InArchive, stretch_of
from forebay.data.files.archives import as_folder, locate_file, unwrapped
from forebay.data.files.folder_kinds import check_one_kind, commonest, kinds_in
from forebay.data.files.folder_layouts import above_splits, split_folders, subfolders
from forebay.data.files.folders import entries, walk
from forebay.data.files.patterns import files_named, listed
from forebay.data.files.spool import Spool
from forebay.data.files.tars import Tar
from forebay.data.format.destination import has_index
from forebay.data.sources.folders.images import ImageFolder
from forebay.data.sources.folders.videos import VideoFolder
from forebay.data.sources.listing import Source
from forebay.data.sources.options import Options
from forebay.data.sources.path_table.finder import from_metadata
from forebay.data.sources.splits import only_split
from forebay.data.sources.webdataset.dicts import WebDatasetFields
from forebay.data.sources.webdataset.pairs import WebDataset
from forebay.data.sources.webdataset.samples import is_archived_folder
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
    return _shards(named, options, source)


def _from_text(text: str, options: Options, storage: Any) -> Source:
    if len(listed(text)) > 1:
        return _shards(_named(text, options, storage), options, text)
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
    if not is_alone:
        return _shards(files, options, text)
    tars = _tars(files, options)
    if options.fields is None and is_archived_folder(tars[0]):
        return _archived(InArchive(tars[0]), options)
    return only_split(_webdataset(tars, _unsplit(options)), options, path, path.name)


def _unsplit(options: Options) -> Options:
    return dataclasses.replace(options, split=None)


def _shards(files: list[Location], options: Options, source: object) -> Source:
    """WebDataset tars, whose splits are in the names of the tars or else in those of members."""
    if any(split_names.of_files([str(file) for file in files])):
        files = [files[at] for at in split_names.chosen_files(files, options.split, source)]
        return _webdataset(_tars(files, options), _unsplit(options))
    return only_split(_webdataset(_tars(files, options), _unsplit(options)), options, source)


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
    if has_index(path):
        raise UsageError(f"{path} is a pack already. To pack it another way, unpack it first.")
    if options.labels is None:
        path = above_splits(path)
    names = split_folders(path, options.split, options.classes or ())
    if (described := from_metadata(path, _unsplit(options) if names else options)) is not None:
        return only_split(described, options, path) if names else described
    if len(names) == 1:
        folder = path / names[0]
        # Unpacking an archive of one split often leaves train/train/.
        is_repeated = subfolders(folder) == names
        return _folder(folder / names[0] if is_repeated else folder, _unsplit(options))
    kinds = kinds_in(path)
    kind = commonest(kinds)
    if kind == "tar":
        named = [
            path / (folder + file.name)
            for folder, files in walk(path)
            for file in files
            if TAR.fullmatch(file.name)
        ]
        return _shards(named, options, path)
    if names and options.labels is None:
        raise UsageError(
            f"The folders {some(names)} in {path} cannot be packed as one.\n"
            "Pack each of them, and join the packs with fb.concat."
        )
    if set(kinds) - {kind, "tar"}:
        check_one_kind(path, kind)
    plain = _unsplit(options)
    is_images = kind == "images" and not options.frames
    source = ImageFolder(path, plain) if is_images else VideoFolder(path, kind, plain)
    return only_split(source, options, path, path.absolute().name)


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
    tars = [Tar(file, options.scratch, spool) for file in files]
    for tar in tars if options.in_place else ():
        stretch_of(InArchive(tar))  # Refuse a compressed tar before any is read.
    return tars


def _webdataset(tars: list[Tar], options: Options) -> Source:
    """Open the tars lazily, so that the options are checked before any tar is read."""
    kind = WebDataset if options.fields is None else WebDatasetFields
    return kind((tar.plain for tar in tars), options)
