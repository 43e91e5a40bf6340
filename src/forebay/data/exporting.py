"""The files that one record stands for: their names and bytes."""

import io
import json
import tarfile
from collections.abc import Iterator

from forebay._system.arrays import Bytes
from forebay.data.record import CROP_SUFFIX
from forebay.data.samples import decode_frame, frame_members, member
from forebay.data.sources.frames import NAMES_SUFFIX
from forebay.data.sources.listing import suffix_of
from forebay.data.sources.webdataset import split_name
from forebay.data.store import Store
from forebay.media import images
from forebay.media.flow.flo import write_flo
from forebay.media.images import BadMediaError
from forebay.media.npy import write_npy


def files_of(store: Store, index: int, record: Bytes) -> Iterator[tuple[str, bytes]]:
    assert store.manifest is not None
    field, key, kind = store.fields[0], store.key(index), store.manifest.source.kind
    if field.is_video:
        yield from _frames(store, index, record)
    elif store.has_images and kind != "sequence":
        yield _image_file(store, key, member(store, field, index, record).tobytes())
        others = _members(record)[1:] if kind == "webdataset" else []
        yield from (
            (f"{split_name(key)[0]}.{end}", data.tobytes())
            for end, data in others
            if end != CROP_SUFFIX
        )
    else:
        yield from (
            (f"{key}.{suffix}", data.tobytes())
            for suffix, data in _members(record)
            if not suffix.endswith(CROP_SUFFIX)
        )


def _image_file(store: Store, name: str, data: bytes) -> tuple[str, bytes]:
    now_jpeg = store.manifest and store.manifest.source.resize and data.startswith(b"\xff\xd8")
    return name + ".jpg" if now_jpeg and suffix_of(name) not in ("jpg", "jpeg") else name, data


def _members(record: Bytes) -> list[tuple[str, Bytes]]:
    try:
        with tarfile.open(fileobj=io.BytesIO(record.data), mode="r:", encoding="utf-8") as tar:
            return [
                (split_name(m.name)[1], record[m.offset_data : m.offset_data + m.size]) for m in tar
            ]
    except (tarfile.TarError, ValueError):
        raise BadMediaError("is damaged: its tar headers cannot be read") from None


def _frames(store: Store, index: int, record: Bytes) -> Iterator[tuple[str, bytes]]:
    assert store.manifest is not None
    field, key, kind = store.fields[0], store.key(index), store.manifest.source.kind
    frames = frame_members(store, field, index, record)
    if kind == "video":  # The frames come back, and not the file that they were decoded from.
        names = [
            f"{number:06d}.{'jpg' if field.type == 'pictures' else 'png'}"
            for number in range(len(frames))
        ]
    else:
        try:
            names = list(map(str, json.loads(dict(_members(record))[NAMES_SUFFIX].tobytes())))
        except (KeyError, TypeError, ValueError, RecursionError):
            names = []
    if len(names) != len(frames):
        raise BadMediaError("is damaged: its frames have no names")
    for name, data in zip(names, frames, strict=True):
        path = name if key == "." else f"{key}/{name}"
        if field.type == "pictures":
            yield _image_file(store, path, data.tobytes())
        else:
            is_rgb = kind == "video" and (field.dtype, field.shape) == ("uint8", [3])
            write = write_flo if kind == "flo" else images.as_png if is_rgb else write_npy
            yield path, write(decode_frame(store, field, index, data))
