"""Narrow a source to one split: a `DatasetDict`, a COCO folder, or samples under split folders."""

import dataclasses
import json
import os
import sys
from typing import Any

import numpy as np

from forebay._system.remote import Location, Url, locate
from forebay._system.terminal import some
from forebay.data import split_names
from forebay.data.files.archive_paths import InArchive
from forebay.data.files.archives import locate_in, unwrapped
from forebay.data.files.folder_layouts import split_folders, subfolders
from forebay.data.files.folders import entries
from forebay.data.sources.listing import Source
from forebay.data.sources.options import Options
from forebay.data.suffixes import TAR, suffix_of
from forebay.errors import DataError, UsageError

_SAVED_SPLITS = "dataset_dict.json"


def narrowed(source: Any, options: Options, storage: Any) -> tuple[Any, Options]:
    """The source and options for the finders, with the split taken if it is a source of its own."""
    without = dataclasses.replace(options, split=None)
    datasets = sys.modules.get("datasets")
    kinds = tuple(getattr(datasets, name, ()) for name in ("DatasetDict", "IterableDatasetDict"))
    if isinstance(source, dict) and isinstance(source, kinds):
        parts = {str(name): part for name, part in source.items()}
        kept = split_names.choose(parts, options.split, f"The {type(source).__name__}")
        chosen = [part for name, part in parts.items() if name in kept]
        if not chosen:
            raise DataError(f"The {type(source).__name__} is empty.")
        assert datasets
        return chosen[0] if len(chosen) == 1 else datasets.concatenate_datasets(chosen), without
    if not isinstance(source, str | os.PathLike) or "::" in os.fspath(source):
        return source, options
    if _is_folder(folder := locate(source, storage)) and (folder / _SAVED_SPLITS).is_file():
        return _joined(source, _saved_split(folder, options.split)), without
    return _coco(source, options, storage) or (source, options)


def _is_folder(path: Location) -> bool:
    return not (isinstance(path, Url) and path.is_web) and path.is_dir()


def _joined(given: Any, name: str) -> str:
    return f"{os.fspath(given).rstrip('/')}/{name}"


def _only(names: list[str], what: str, source: object) -> str:
    if len(names) > 1:
        raise UsageError(
            f"{source} has several {what} to pack: {some(names)}.\n"
            "Give the path of each in turn, and join the packs with fb.concat."
        )
    return names[0]


def _saved_split(folder: Location, split: str | None) -> str:
    try:
        names = list(map(str, json.loads((folder / _SAVED_SPLITS).read_bytes())["splits"]))
    except (OSError, ValueError, KeyError, TypeError):
        names = []
    if not names:
        raise DataError(f"{folder / _SAVED_SPLITS} lists no splits. Save the dataset again.")
    return _only(sorted(split_names.choose(names, split, folder)), "splits", folder)


def _opened(given: Any, options: Options, storage: Any) -> tuple[str, Location]:
    """A folder or the top folder of an archive, as text for a finder and as a location."""
    top = locate_in(given, storage, options.scratch)
    folder = unwrapped(top)
    if isinstance(folder, InArchive) and folder is not top:
        return _joined(given, folder.inner), folder
    return os.fspath(given), folder


def _coco(source: Any, options: Options, storage: Any) -> tuple[str, Options] | None:
    """The images and the annotation file of one split of a folder in COCO's layout."""
    split, given = options.split, options.annotations
    if given is None:
        is_labelled = any(map(options.is_given, ("labels", "root", "masks")))
        if split is None or is_labelled or TAR.fullmatch(os.fspath(source)):
            return None
        text, folder = _opened(source, options, storage)
        if not (_is_folder(folder) and _is_folder(folder / "annotations")):
            return None
        if not any(map(_is_instances, (e.name for e in entries(folder / "annotations")))):
            return None
        given = _joined(text, "annotations")
    if not isinstance(given, str | os.PathLike):
        return None
    given, place = _opened(given, options, storage)
    if _is_folder(place):
        name = _annotation_file(place, split)
        given = _joined(given, name)
    elif split is None:
        return None
    elif split_names.split_in(name := place.name):
        split_names.chosen_files([name], split, place)
    text, folder = _opened(source, options, storage)
    has_images = _is_folder(folder) and "images" in subfolders(folder)
    if has_images and split_names.of_folders(subfolders(folder / "images"), lone=True):
        text, folder = _joined(text, "images"), folder / "images"
    names = subfolders(folder) if _is_folder(folder) else []
    # instances_train2017.json describes train2017, and not train2014.
    found = [it for it in names if os.path.splitext(name)[0].endswith(f"_{it}")]
    found = found or (split_folders(folder, split) if names and split else [])
    if found:
        text = _joined(text, _only(found, "folders of images", folder))
    elif not split_names.split_in(name):
        split_names.choose([split_names.split_in(folder.name)], split, folder)
    return text, dataclasses.replace(options, annotations=given, split=None)


def _is_instances(name: str) -> bool:
    return name.startswith("instances_") and suffix_of(name) == "json"


def _annotation_file(folder: Location, split: str | None) -> str:
    names = [entry.name for entry in entries(folder) if suffix_of(entry.name) == "json"]
    if not (names := list(filter(_is_instances, names)) or names):
        raise DataError(f"{folder} holds no JSON file.\nGive annotations= COCO's JSON file.")
    exact = [name for name in names if split and name.endswith(f"_{split}.json")]
    names = exact or [names[at] for at in split_names.chosen_files(names, split, folder)]
    return _only(names, "annotation files", folder)


def only_split(source: Source, options: Options, title: object, own_name: str = "") -> Source:
    """Keep the samples of one split, where their keys have folders such as cat/train/.

    `own_name` is the name of the source itself, which may be that of the split.
    """
    listing, classes = source.listing, options.classes or ()
    folders = {key.rpartition("/")[0] for key in listing.keys}
    splits = split_names.of_nested_folders([name for name in folders if name not in classes])
    if not any(splits.values()):
        split_names.choose([split_names.split_in(own_name)], options.split, title)
        return source
    kept = split_names.choose(splits.values(), options.split, title)
    if kept == set(splits.values()):
        return source
    is_kept = [splits.get(key.rpartition("/")[0], "") in kept for key in listing.keys]
    part = source.only(np.flatnonzero(is_kept))
    part.listing = dataclasses.replace(part.listing, classes=listing.classes)
    return part
