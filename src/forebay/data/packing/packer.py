"""`fb.pack`: write the shards that are not yet committed, then the index, and the manifest last."""

import dataclasses
import functools
import glob
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forebay._system.limits import cpu_share
from forebay._system.local_paths import local_path
from forebay._system.options import check_int
from forebay._system.remote import REQUESTS_AT_ONCE, Location, Url, locate, split_list
from forebay._system.terminal import tell, warn
from forebay.data.codecs.catalogue import has_rows
from forebay.data.codecs.image import expect_loading
from forebay.data.dataset import Dataset, open
from forebay.data.files.folders import is_clutter, is_documentation
from forebay.data.files.refusal import not_in_place
from forebay.data.format import destination, manifest
from forebay.data.packing.runs import pack_records, pack_rows, update_records
from forebay.data.skip_policy import SkipPolicy
from forebay.data.sources.arrow.finder import has_pictures
from forebay.data.sources.catalogue import choose_source
from forebay.data.sources.listing import RowSource, Source
from forebay.data.sources.options import Options, check_in_place, check_options
from forebay.data.sources.path_table.finder import hint_if_paths
from forebay.data.split_names import split_in
from forebay.data.stores.rows import table_of
from forebay.data.suffixes import COMPRESSED_OR_PLAIN_TABLE
from forebay.data.tables.label_map import read_label_map
from forebay.data.tables.schema import Given, TableSpec, read_spec
from forebay.errors import UsageError
from forebay.memory.budget import as_budget

if TYPE_CHECKING:
    from forebay.data.tables.table import Table


def pack(
    source: Any,
    dest: str | os.PathLike[str],
    *,
    split: str | None = None,
    resize: int | tuple[int, int] | None = None,
    max_error: float | None = None,
    labels: Mapping[Any, int | str] | str | os.PathLike[str] | None = None,
    classes: Sequence[str] | None = None,
    frames: bool = False,
    flow: bool | None = None,
    allow_gaps: bool = False,
    exif_rotate: bool | None = None,
    on_error: str = "raise",
    max_errors: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
    target: str | int | Sequence[str] | None = None,
    like: Dataset | str | os.PathLike[str] | None = None,
    label_map: Mapping[Any, Any] | None = None,
    fields: Mapping[str, str] | Sequence[str] | None = None,
    root: str | os.PathLike[str] | None = None,
    annotations: str | os.PathLike[str] | None = None,
    masks: str | os.PathLike[str] | None = None,
    tiles: bool = False,
    video: str | None = None,
    fps: float | None = None,
    quality: float | None = None,
    tokenizer: Any = None,
    copy: bool | None = None,
    update: bool = False,
) -> Dataset:
    """Convert a dataset to a pack, forebay's format for fast loading, and open the pack.

        data = fb.pack("imagenet/train", "train.fb")

    Call it again to resume after an interruption. A finished pack of the same source is reused.

    Args:
        source: A folder, zip or compressed tar of images, video files, or folders of `.flo` or
            `.npy` frames. WebDataset tars or Parquet files, as a file, folder, pattern or list. A
            Hugging Face dataset. YOLO's `data.yaml`. A table: a DataFrame, or CSV, TSV or Parquet
            files. A tuple of arrays or `.npy` files. Any iterable of tuples or dicts that hold
            arrays, numbers, bytes, text, nested dicts, or marked fields such as `fb.Image`.
        dest: A new or empty folder, or a URL.
        split: The split to pack, such as "train". Required if the source has several. "train+val"
            joins two splits, and "all" joins all of them.
        resize: Shrink larger images and frames to this short side, or resize all to (height,
            width). Images and video files are then stored as JPEG. Masks, boxes, keypoints, flow
            and rasters are resized with their image.
        max_error: The largest error allowed in a frame's float32 values. The default is lossless.
        labels: A mapping or CSV file with each key's class name or number, to replace folder names.
        classes: The class names, in the order of their numbers. By default they are sorted.
        frames: Treat each folder of images as one video.
        flow: Whether two-channel `.npy` frames are optical flow, whose values flips and resizes
            must adjust. Required for such frames.
        allow_gaps: Accept a video whose frame numbers have gaps.
        exif_rotate: Photos and videos are rotated upright unless this is `False`. `True` also
            declares that masks, boxes and keypoints refer to the upright image.
        on_error: "raise" an error at the first bad file or table row, or "skip" it and list it in
            `skipped.jsonl`.
        max_errors: The most files or rows to skip. The default is 1%, and at least 20.
        workers: The number of threads. The default is this process's share of the CPUs.
        executor: An executor that writes each shard as a task. Its workers need access to `source`
            and `dest`.
        storage_options: Options for fsspec, if `source`, `dest` or `like` is a URL.
        target: A table's column to predict, by name or by number from 1. In a table of images or
            image paths, several columns give a float32 vector.
        like: Encode a table with the features of this training pack, or of a folder with
            `schema.yaml`, `metadata.json` and `features.yaml`.
        label_map: For a table, a mapping from other spellings of labels to their classes.
        fields: A mapping from each field of a dict sample to its column, or to its extension in a
            tar. For COCO and YOLO, the fields to keep: `["image", "boxes", "labels", "masks"]`.
        root: The folder or archive that the paths in a table are relative to.
        annotations: The COCO JSON file for the images in `source`.
        masks: A folder of masks, or a pattern such as "masks/*_labelIds.png". Masks are paired with
            images by name, and samples are dicts of `image` and `mask`.
        tiles: Store lossless images and masks as tiles, so that a crop reads and decodes only the
            tiles that it overlaps. No pixel changes, and JPEGs are not tiled.
        video: "copy" stores videos as they are encoded. "h264" re-encodes them, with loss, for fast
            random clips. "frames" stores separate frames. For video files the default is "copy", or
            "h264" with `resize` or `fps`. A finished pack keeps its format by default.
        fps: Resample video files to this constant frame rate.
        quality: x264's CRF for "h264", from 1 to 51. Lower is better and larger. The default is 26,
            lowered for any video file whose PSNR would be under 33 dB.
        tokenizer: A transformers tokenizer, or its name or folder. It tokenizes rows with `text`,
            `prompt` and `completion`, or `messages`, from JSON Lines, Parquet, a Hugging Face
            dataset or a list. Samples have `input_ids` and `labels`, with -100 for prompts and for
            all but the assistant's turns. Use `fields` for columns with other names.
        copy: `False` writes only an index, and samples are read from the source files. By default a
            new pack copies the samples, and a finished pack is left as it is.
        update: Write only the samples that were added, removed, changed or relabelled since `dest`
            was packed. Pass the same options as before. Class numbers do not change, and datasets
            that are already open keep the old samples.
    """
    options = check_options(
        *(resize, max_error, labels, classes, frames, allow_gaps, exif_rotate, flow),
        *(fields, target, root, annotations, video, fps, quality, split, tokenizer),
        masks=masks,
        tiles=tiles,
        in_place=copy is not None and not copy,
    )
    if isinstance(executor, type) or not (executor is None or hasattr(executor, "submit")):
        raise UsageError(f"executor must be a concurrent.futures.Executor, not {executor!r}.")
    folder = locate(dest, storage_options)
    origin = _first_path(source, storage_options)
    if workers is None:
        # Threads that wait for a network can be many, and an executor brings its own parallelism.
        workers = REQUESTS_AT_ONCE if isinstance(origin, Url) else 1 if executor else cpu_share()
    workers = max(check_int("workers", workers, 0, 1024), 1)
    if origin and f"{_resolved(folder)}/".startswith(f"{_resolved(origin)}/"):
        raise UsageError(f"{folder} is inside the source {origin}. Put the pack beside it.")
    destination.check_destination(folder)
    SkipPolicy(on_error, max_errors, 1)  # Reject bad values before the source is read.
    finished = manifest.read_manifest(folder) if destination.is_finished(folder) else None
    updates = bool(update) and finished is not None
    if finished and (updates or finished.generation) and exif_rotate is None:
        options = dataclasses.replace(options, exif_rotate=_kept_orientation(finished))
    options = dataclasses.replace(
        options,
        scratch=folder,
        only_listing=finished is not None and not updates,
        finished_fields=finished.spec.fields if finished else (),
        skips=on_error == "skip",
        workers=workers,
    )
    if copy is None and finished and finished.root:
        options = check_in_place(dataclasses.replace(options, in_place=True))
    is_for_table = target is not None or like is not None
    if is_for_table and is_plain_table(source, options, storage_options):
        options.allow("A table", "target", "split")
        if options.tiles:
            raise UsageError("A table cannot take tiles.")
        if options.in_place:
            raise not_in_place("A table's cells are parsed and stored as numbers")
        if options.target and len(options.target) > 1:
            raise UsageError("A table has one target. Several go with pictures, or with root=.")
        target = options.target[0] if options.target else None
        table = _table(source, storage_options, on_error, max_errors, split)
        table.choose_rows([] if target is None else [str(target)])
        if like is None and (hint := hint_if_paths(table, target)):
            tell(hint)
        if isinstance(like, str | os.PathLike):
            path = locate(like, storage_options)  # A pack, or a local folder with a schema.
            like = open(path) if isinstance(path, Url) or destination.is_finished(path) else path
        _pack_any_table(table, target, like, read_label_map(label_map), folder, executor)
        return open(folder)
    if like is not None or label_map:
        raise UsageError("like and label_map go with a table.")
    chosen = choose_source(source, options, storage_options)
    if options.in_place and not (isinstance(chosen, Source) and chosen.listing.root):
        raise not_in_place("This source's values are not stored as they lie in its files")
    if has_rows(chosen.spec):
        assert isinstance(chosen, RowSource)
        policy = SkipPolicy(on_error, max_errors, chosen.samples)
        pack_rows(chosen, folder, policy, executor, split)
    else:
        assert isinstance(chosen, Source)
        policy = SkipPolicy(on_error, max_errors, len(chosen.listing.keys))
        if executor is None:  # A cluster's driver is unlikely to load what it packs.
            expect_loading(chosen.spec)
        if updates:
            relist = functools.partial(_with_classes, source, options, storage_options)
            update_records(chosen, folder, options, policy, executor, relist)
        else:
            pack_records(chosen, folder, options, policy, executor)
        return open(folder, root=chosen.listing.root)  # That root has the source's credentials.
    return open(folder)


def _kept_orientation(finished: manifest.Manifest) -> bool | None:
    """An update stores new photos like the old ones, which earlier releases did not turn."""
    return None if any(field.exif_rotate for field in finished.spec.fields) else False


def _with_classes(source: Any, options: Options, storage: Any, classes: list[str]) -> Source:
    chosen = choose_source(source, dataclasses.replace(options, classes=classes), storage)
    assert isinstance(chosen, Source)
    return chosen


def _first_path(source: Any, storage: Any) -> Location | None:
    if not isinstance(source, str | os.PathLike):
        return None
    is_list = isinstance(source, str) and not os.path.exists(source)
    return locate(split_list(os.fspath(source))[0] if is_list else source, storage)


def _resolved(path: Location) -> str:
    return path.resolve().as_posix() if isinstance(path, Path) else str(path)


def is_plain_table(source: Any, options: Options, storage: Any) -> bool:
    """Whether this is a table whose cells are features, and neither pictures nor their paths."""
    if any(map(options.is_given, ("root", "annotations", "masks", "fields", "tokenizer"))):
        return False
    return is_table(_first_path(source, storage) or source) and not has_pictures(source, storage)


def is_table(source: Any) -> bool:
    """Whether this is a DataFrame, a file, a pattern, or a folder of just tables."""
    if not isinstance(source, str | os.PathLike | Url):
        return hasattr(source, "columns")
    path = locate(source)
    if not path.is_dir():
        return path.is_file() or glob.has_magic(str(path))
    names = (entry.name for entry in path.iterdir() if not is_clutter(entry.name))
    names = (name for name in names if not is_documentation(name))
    names = (name for name in names if not name.startswith("_"))
    tables = (
        COMPRESSED_OR_PLAIN_TABLE.fullmatch(name)
        or (("=" in name or split_in(name)) and (path / name).is_dir() and is_table(path / name))
        for name in names
    )
    return bool(next(tables, False)) and all(tables)


def _table(
    source: Any, storage: Any, on_error: str, max_errors: int | None, split: str | None
) -> "Table":
    from forebay.data.tables.bad_rows import Skipped
    from forebay.data.tables.table import Table

    return Table(
        source, as_budget(None).nbytes, storage, Skipped(on_error, max_errors), split=split
    )


def _pack_any_table(
    table: "Table",
    target: Any,
    like: Any,
    label_map: dict[str, str],
    folder: Location,
    executor: Executor | None,
) -> None:
    from forebay.data.tables.inference import describe, infer

    if like is None:
        spec = infer(table, Given(), str(target), label_map)
        tell("\n".join(describe(spec)))
    elif target is not None:
        raise UsageError("Give target or like, not both: like has its own target.")
    elif not isinstance(like, Dataset):
        spec = read_spec(local_path(like, "like="))
    elif expander := table_of(like._store):
        spec = expander.spec
    else:
        raise UsageError("like must be a pack of a table.")
    pack_table(table, spec, label_map, folder, executor)
    for note in table.notes:
        warn(note)


def pack_table(
    table: "Table",
    spec: TableSpec,
    label_map: dict[str, str],
    folder: Location,
    executor: Executor | None = None,
) -> None:
    from forebay.data.tables.source import staged

    with staged(table, spec, label_map, folder) as source:
        policy = table.skipped.policy(source.samples)
        texts, skipped = tuple(source.table), table.skipped.found
        pack_rows(source, folder, policy, executor, table.split, texts, skipped)
