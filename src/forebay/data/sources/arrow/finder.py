"""Recognise Parquet files and Hugging Face datasets. Arrow is imported only for those."""

import contextlib
import dataclasses
import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from forebay._credentials import redacted
from forebay._system.remote import Location, Url, locate
from forebay.data.codecs.tokens import INPUT_IDS
from forebay.data.files.folders import walk
from forebay.data.files.patterns import files_named
from forebay.data.files.refusal import not_in_place
from forebay.data.sources.listing import Source
from forebay.data.sources.options import Options
from forebay.data.sources.sequence.iterable import ReadOnce, is_read_once
from forebay.data.sources.sequence.source import Sequence
from forebay.data.split_names import chosen_files
from forebay.data.suffixes import MEDIA_SUFFIXES, PARQUET, TAR, suffix_of
from forebay.errors import DataError, UsageError

if TYPE_CHECKING:
    from forebay.data.sources.arrow.batches import Batches

_MOST_ILLUSTRATIONS = 20  # Such as those of a README.


def from_arrow(source: Any, options: Options, storage: Any) -> Source | None:
    if options.root is not None:
        return None
    if saved := saved_path(source, storage):
        chosen_files([saved.name], options.split, saved)
        options = dataclasses.replace(options, split=None)
        if isinstance(saved, Url):
            from forebay.data.sources.arrow.saved import RemoteArrowFiles

            return _rows(RemoteArrowFiles(saved), options, storage)
        source = load_saved(saved)
    datasets = sys.modules.get("datasets")
    kinds = [getattr(datasets, name, ()) for name in ("Dataset", "IterableDataset")]
    if isinstance(source, tuple(kinds)):
        return _hugging_face(source, options, storage)
    if not (paths := _parquet_files(source, storage)):
        return None
    from forebay.data.sources.arrow.batches import ParquetFiles

    paths = [paths[at] for at in chosen_files(paths, options.split, source)]
    return _rows(ParquetFiles(paths), dataclasses.replace(options, split=None), storage)


def _rows(batches: "Batches", options: Options, storage: Any) -> Source:
    """Rows with sounds, videos, chats or tokens and no image cannot be pairs, so they are dicts."""
    from forebay.data.sources.arrow.columns import every_field
    from forebay.data.sources.arrow.source import ArrowRows

    has_images = any(column.kind == "picture" for column in batches.columns)
    is_open = not options.fields and len(options.target or ()) < 2
    has_tokens = any(column.name == INPUT_IDS for column in batches.columns)
    is_no_pair = has_tokens or _has_media(batches) or _has_lists_of_text(batches)
    if is_open and is_no_pair and not has_images:
        fields = every_field(batches.columns, options.target)
        options = dataclasses.replace(options, fields=fields, target=None)
    return ArrowRows(batches, options, storage)


def saved_path(source: Any, storage: Any) -> Location | None:
    """The path, if the source is an Arrow file or a folder that `save_to_disk` wrote."""
    if not isinstance(source, str | os.PathLike) or "::" in os.fspath(source):
        return None
    folder = locate(source, storage)
    if suffix_of(folder.name) == "arrow" and folder.is_file():
        return folder
    if (isinstance(folder, Url) and folder.is_web) or not folder.is_dir():
        return None
    is_saved = all((folder / name).is_file() for name in ("state.json", "dataset_info.json"))
    return folder if is_saved else None


def load_saved(path: Location) -> Any:
    is_file = path.is_file()
    what = f"{path} " + (
        "is an Arrow file" if is_file else "was written by Hugging Face's save_to_disk"
    )
    if isinstance(path, Url):
        remedy = "Download it" if is_file else "Open it with datasets.load_from_disk"
        raise UsageError(f"{what}.\n{remedy}, and pack the result.")
    try:
        datasets = importlib.import_module("datasets")
    except ImportError:
        raise UsageError(f"{what}.\nInstall the package datasets, which reads it.") from None
    try:
        load = datasets.Dataset.from_file if is_file else datasets.load_from_disk
        return load(str(path.absolute()))
    except (OSError, ValueError, KeyError, IndexError, TypeError) as error:
        remedy = "Save it as Parquet, or fetch it again" if is_file else "Save or fetch it again"
        raise DataError(f"{what}, and cannot be read: {error}.\n{remedy}.") from None


def has_pictures(source: Any, storage: Any) -> bool:
    """Whether the source is Parquet with media, or an Arrow file, and so not a plain table."""
    if (saved := saved_path(source, storage)) and saved.is_file():
        return True
    with contextlib.suppress(DataError):  # The table reader will report the error.
        return _holds_pictures(_parquet_files(source, storage))
    return False


def _holds_pictures(paths: list[Location]) -> bool:
    from forebay.data.sources.arrow.batches import ParquetFiles

    with contextlib.suppress(DataError):
        return bool(paths) and _has_media(ParquetFiles(paths))
    return False


def _has_media(batches: "Batches") -> bool:
    return any(column.kind == "picture" or column.is_file for column in batches.columns)


def _has_lists_of_text(batches: "Batches") -> bool:
    return any(column.kind == "other" and column.lengths for column in batches.columns)


def _hugging_face(data: Any, options: Options, storage: Any) -> Source:
    """Read a dataset by columns, or by samples if it has a transform, no features or no image."""
    from forebay.data.sources.arrow.batches import HuggingFace
    from forebay.data.sources.arrow.source import ArrowRows

    has_columns = data.features and getattr(data, "format", {}).get("type") != "custom"
    if options.in_place and not (has_columns and hasattr(data, "__len__")):
        raise not_in_place(
            "A dataset that is streamed or has a transform makes its values as it goes",
            "pack its Parquet files, or drop its transform with reset_format()",
        )
    if has_columns:
        batches = HuggingFace(data)
        if options.in_place:
            return _rows(batches, options, storage)
        if options.fields or options.target or _has_media(batches) or _has_lists_of_text(batches):
            return _rows(batches, options, storage)
        label = next((c for c in batches.columns if c.name == "label" and c.kind == "class"), None)
        names = list(label.classes) if label and len(batches.columns) > 1 else None
        if names and options.classes != names and set(options.classes or ()) & set(names):
            # Only `ArrowRows` can renumber the classes.
            fields = {column.name: column.name for column in batches.columns}
            return ArrowRows(batches, dataclasses.replace(options, fields=fields), storage)
        options = dataclasses.replace(options, classes=options.classes or names)
    elif options.fields or options.target:
        raise UsageError(
            "fields and target choose among the columns of a dataset that has features and no "
            "transform.\nGive map() its features=, or leave the transform to the loader."
        )
    return Sequence(ReadOnce(data, options) if is_read_once(data) else data, options)


def _parquet_files(source: Any, storage: Any) -> list[Location]:
    names = source if isinstance(source, list) else [source]
    if not (names and all(isinstance(name, str | os.PathLike) for name in names)):
        return []
    first = os.fspath(names[0])
    if source is names[0] and "::" not in first and (folder := locate(first, storage)).is_dir():
        return _in_folder(folder)
    if not PARQUET.fullmatch(redacted(first)) and not (source is names[0] and first[-1:] == "*"):
        return []
    paths = [path for name in names for path in files_named(os.fspath(name), storage)]
    return paths if all(PARQUET.fullmatch(path.name) for path in paths) else []


def _in_folder(root: Location) -> list[Location]:
    """A folder's Parquet files, unless they only describe the media or tars beside them."""
    paths, media = [], 0
    for folder, files in walk(root):
        for file in files:
            media += suffix_of(file.name) in MEDIA_SUFFIXES or bool(TAR.fullmatch(file.name))
            if media > _MOST_ILLUSTRATIONS:
                return []
            if PARQUET.fullmatch(file.name):
                paths.append(root / (folder + file.name))
    return paths if not (paths and media) or _holds_pictures(paths) else []
