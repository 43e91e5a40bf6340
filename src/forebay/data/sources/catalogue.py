"""Choose the source for the first argument of `fb.pack`. Plain tables are handled by the packer.

To add a source, write a module beside this one and list its finder in `_FINDERS`. A finder returns
`None` for an argument that it does not recognise. The first finder to return a source wins.
"""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from forebay.data.codecs.catalogue import TILED_CODECS
from forebay.data.files.archives import check_not_compressed
from forebay.data.files.patterns import listed
from forebay.data.sources import arrays, paths, splits
from forebay.data.sources.arrow import finder as arrow_finder
from forebay.data.sources.coco import source as coco
from forebay.data.sources.listing import RowSource, Source
from forebay.data.sources.options import Options
from forebay.data.sources.paired import source as paired
from forebay.data.sources.path_table import finder as path_table
from forebay.data.sources.sequence.iterable import ReadOnce, is_read_once
from forebay.data.sources.sequence.source import Sequence
from forebay.data.sources.text import source as text
from forebay.data.sources.yolo import source as yolo
from forebay.errors import UsageError


def _from_sequence(source: Any, options: Options, storage: Any) -> Source | None:
    if arrays.is_columns(source):
        if len(lengths := {len(part) for part in source}) > 1:
            raise UsageError(f"The fields must be equally long, and have {sorted(lengths)} items.")
        return Sequence(list(zip(*source, strict=True)), options)
    if is_read_once(source):
        return Sequence(ReadOnce(source, options), options)
    is_sequence = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    return Sequence(source, options) if is_sequence and not hasattr(source, "keys") else None


_FINDERS: tuple[Callable[[Any, Options, Any], Source | RowSource | None], ...] = (
    paired.from_masks,
    yolo.from_yolo,
    text.from_text,
    coco.from_coco,
    arrow_finder.from_arrow,
    path_table.from_path_table,
    arrays.from_arrays,
    paths.from_paths,
    _from_sequence,
)


def _with_tiles(source: Source | RowSource) -> Source | RowSource:
    """Mark the source's images and masks, which `add_picture` then stores as tiles."""
    fields = tuple(
        dataclasses.replace(field, tiled=True) if field.codec in TILED_CODECS else field
        for field in source.spec.fields
    )
    if not any(field.tiled for field in fields):
        raise UsageError("tiles=True is for images and masks, and these samples have none.")
    source.spec = dataclasses.replace(source.spec, fields=fields)
    return source


def choose_source(source: Any, options: Options, storage: Any = None) -> Source | RowSource:
    is_explained = any(map(options.is_given, ("root", "fields", "tokenizer")))
    if hasattr(source, "columns") and not (is_explained or text.is_frame_of_tokens(source)):
        raise UsageError(
            "Name the DataFrame's column to predict, with target=. If a column has the paths of "
            "images, pass root= too. If it has their bytes, save it as Parquet and pack that."
        )
    if options.in_place and isinstance(holder := options.root or source, str | os.PathLike):
        check_not_compressed(listed(os.fspath(holder))[0], storage)
    source, options = splits.narrowed(source, options, storage)
    for find in _FINDERS:
        if (chosen := find(source, options, storage)) is not None:
            return _with_tiles(chosen) if options.tiles else chosen
    if callable(source):
        raise UsageError(f"Cannot pack a {type(source).__name__}. Call it, and give the result.")
    raise UsageError(
        f"Cannot pack a {type(source).__name__}. Give the path of a folder, an archive or a table, "
        "a tuple of arrays, or a sequence or an iterable of samples."
    )
