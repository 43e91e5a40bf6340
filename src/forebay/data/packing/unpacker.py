"""Write a pack's files out again, under their own names.

Boxes, keypoints, rasters and instance masks become `.npy` files, and flow becomes `.flo`. A video
becomes a video file or a folder of frames. An image that `resize=` made a JPEG gets `.jpg` added.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import numpy as np

from forebay._system.arrays import Bytes
from forebay._system.atomic import sync_folder, writing
from forebay._system.sizes import MIB
from forebay._system.terminal import Progress, some
from forebay.data.codecs.stored import Exported, Files
from forebay.data.format.destination import contents
from forebay.data.sources.webdataset.samples import split_name
from forebay.data.stores.pack import Pack
from forebay.data.stores.protocol import Store, mismatch
from forebay.data.stores.rows import RowPack
from forebay.data.stores.tiled_record import TiledRecord
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError


def unpack(store: Pack | RowPack, folder: Path) -> int:
    """Fill a new or empty folder, and return the number of files. A failure leaves it empty."""
    if folder.exists() and (names := contents(folder) if folder.is_dir() else [folder.name]):
        raise UsageError(f"{folder} holds {some(names)}. Unpack into a new or empty folder.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        # Only plain files and folders are made in here, so no name can pass through a link.
        staging = Path(tempfile.mkdtemp(prefix=".forebay-unpacking-", dir=folder))
        try:
            written = _write_all(store, staging)
            os.sync()  # One flush in place of one for each of a million files.
            for entry in staging.iterdir():
                entry.rename(folder / entry.name)
        finally:
            shutil.rmtree(staging)
        sync_folder(folder)
    return written


def _files(store: Pack, index: int, record: Bytes) -> Files:
    source = store.manifest.source
    facts = source.kind, bool(source.resize), bool(store.manifest.root)
    tiles = None
    if store.has_heads and not len(record):  # It is large, and was checked but not kept.
        tiles = cast(Bytes, TiledRecord(store, index, record))
        record = tiles[0 : store.head_lengths(np.array([index])).item()]
    sample = Exported(index, store.key(index), record, *facts, tiles)
    for codec in store.codecs:
        yield from codec.export(sample)
    if source.kind == "webdataset":  # Members that are no field are kept after the image.
        stem = split_name(sample.key)[0]
        yield from ((f"{stem}.{ending}", data.tobytes()) for ending, data in sample.members[1:])


def _write_all(store: Pack | RowPack, folder: Path) -> int:
    if isinstance(store, RowPack):
        return _write_rows(store, folder)
    written, fields = 0, store.spec.fields
    keeps = any(field.timed for field in fields) or not any(field.tiled for field in fields)
    with Progress("Unpacking", len(store), "samples") as progress:
        for index, record in store.scan_records(keeps=keeps):
            try:
                if isinstance(record, BadMediaError):
                    raise record
                for name, data in _files(store, index, record):
                    _write(folder, name, data)
                    written += 1
            except BadMediaError as problem:
                raise _failure(store, index, problem) from None
            progress.advance()
    return written


def _write(folder: Path, name: str, data: bytes | Iterable[bytes]) -> None:
    if {"", ".", ".."} & set(name.split("/")) or "\0" in name:
        raise BadMediaError("has a name that could lead outside the folder")
    try:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
    except (FileExistsError, NotADirectoryError):
        raise BadMediaError("has a name that another sample's file has taken") from None


def _write_rows(store: RowPack, folder: Path) -> int:
    """A `.npy` file for each field, in the order of the samples."""
    fields = store.spec.fields
    paths = [folder / f"{field.name}.npy" for field in fields]
    for path, field in zip(paths, fields, strict=True):
        shape = (len(store), *field.shape)
        with path.open("xb") as file:
            header = {"descr": np.dtype(field.dtype).str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            # Zeros, so that a full disk is an error here and not a signal in the memory map.
            for left in range(len(store) * field.nbytes, 0, -MIB):
                file.write(bytes(min(left, MIB)))
    arrays = [np.load(path, "r+") for path in paths]
    for indices, rows, intact in store.scan_rows():
        if not intact.all():
            raise _failure(store, int(indices[intact.argmin()]), mismatch())
        for array, field, start in zip(arrays, fields, store.layout.starts, strict=False):
            values = rows[:, start : start + field.nbytes].copy().reshape(-1).view(field.dtype)
            array[indices] = values.reshape(len(rows), *field.shape)
    for array in arrays:
        array.flush()
    return len(paths)


def _failure(store: Store, index: int, problem: BadMediaError) -> DataError:
    return DataError(f"{store.describe_sample(index)} {problem}.\nNothing was unpacked.")
