"""Write a pack's files out again, under their own names."""

import io
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from forebay._system.arrays import Bytes
from forebay._system.atomic import sync_folder, writing
from forebay._system.terminal import Progress, some
from forebay.data.destination import contents
from forebay.data.record import CROP_SUFFIX
from forebay.data.sources.listing import suffix_of
from forebay.data.sources.webdataset import WebDataset, split_name
from forebay.data.store import Store
from forebay.data.verifying import scan
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError


def unpack(store: Store, folder: Path) -> int:
    """Fill a new or empty folder, and return the number of files. A failure leaves it empty."""
    if folder.exists() and (held := contents(folder) if folder.is_dir() else [folder.name]):
        raise UsageError(f"{folder} holds {some(held)}. Unpack into a new or empty folder.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        # Only plain files and folders are made in here, so no name can pass through a link.
        aside = Path(tempfile.mkdtemp(prefix=".forebay-unpacking-", dir=folder))
        try:
            written = _write_all(store, aside)
            if sys.platform != "win32":
                os.sync()  # One flush in place of one for each of a million files.
            for entry in aside.iterdir():
                entry.rename(folder / entry.name)
        finally:
            shutil.rmtree(aside)
        sync_folder(folder)
    return written


def _write_all(store: Store, folder: Path) -> int:
    written = 0
    with Progress("Unpacking", len(store), "samples") as progress:
        for index, record in scan(store):
            try:
                if isinstance(record, BadMediaError):
                    raise record
                for name, data in _files(store, index, record):
                    _write(folder, name, data)
                    written += 1
            except BadMediaError as problem:
                raise DataError(f"{store.place(index)} {problem}.\nNothing was unpacked.") from None
            progress.advance()
    return written


def _write(folder: Path, name: str, data: bytes) -> None:
    forbidden = "\0\\:" if sys.platform == "win32" else "\0"
    if {"", ".", ".."} & set(name.split("/")) or set(forbidden) & set(name):
        raise BadMediaError("has a name that could lead outside the folder")
    try:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as file:
            file.write(data)
    except (FileExistsError, NotADirectoryError):
        raise BadMediaError("has a name that another sample's file has taken") from None


def _files(store: Store, index: int, record: Bytes) -> Iterator[tuple[str, bytes]]:
    assert store.manifest is not None
    image, key = store.fields[0], store.keys[index]
    start, size = (int(store.columns[image.column(part)][index]) for part in ("start", "size"))
    data = record[start : start + size].tobytes()
    now_jpeg = store.manifest.source.resize and data.startswith(b"\xff\xd8")
    yield key + ".jpg" if now_jpeg and suffix_of(key) not in ("jpg", "jpeg") else key, data
    if store.manifest.source.kind != WebDataset.kind:
        return
    try:
        with tarfile.open(fileobj=io.BytesIO(record.data), mode="r:", encoding="utf-8") as tar:
            members = tar.getmembers()[1:]
    except (tarfile.TarError, ValueError):
        raise BadMediaError("is damaged: its tar headers cannot be read") from None
    for member in members:
        if (suffix := split_name(member.name)[1]) != CROP_SUFFIX:
            content = record[member.offset_data : member.offset_data + member.size]
            yield f"{split_name(key)[0]}.{suffix}", content.tobytes()
