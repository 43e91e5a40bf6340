"""From a record's bytes to the sample, as `data[i]` gives it."""

from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.terminal import warn
from forebay.data.fields import FRAME_COLUMNS, PICTURE_TYPES, Field
from forebay.data.store import Store
from forebay.media import images, marked
from forebay.media.flow import codec
from forebay.media.images import BadMediaError
from forebay.media.npy import read_npy


def decode_sample(store: Store, index: int, record: Bytes) -> Any:
    """The sample, which shares no memory with `record`. Raises `BadMediaError`."""
    if store.rows:
        values = row_values(store, record)
    else:
        values = [_value(store, field, index, record) for field in store.fields]
    return store.sample_of(list(map(_as_given, store.fields, values)))


def _as_given(field: Field, value: Any) -> Any:
    """Labels become ints, and arrays with no axis become numbers."""
    if field.type == "label":
        return int(value)
    return value[()] if isinstance(value, np.ndarray) else value


def row_values(store: Store, record: Bytes) -> list[Array]:
    assert store.rows is not None
    first, *others = store.rows.values(record)
    return [store.table(first[None])[0] if store.table else first, *others]


def member(store: Store, field: Field, index: int, record: Bytes) -> Bytes:
    start, size = (int(store.columns[field.column(part)][index]) for part in ("start", "size"))
    return record[start : start + size]


def _value(store: Store, field: Field, index: int, record: Bytes) -> Any:
    if field.type == "label":
        return store.labels[index]
    if field.is_video:
        frames = frame_members(store, field, index, record)
        first = decode_frame(store, field, index, frames[0])
        video = np.empty((len(frames), *first.shape), first.dtype)
        for number, data in enumerate(frames):
            video[number] = decode_frame(store, field, index, data) if number else first
        return video
    data = member(store, field, index, record)
    if field.type in PICTURE_TYPES:
        if store.manifest is None:
            warn_of_loss(store, data)
        return marked.decode(field.type, data, field.exif_rotate)
    if field.type == "array":
        return read_npy(data).copy()
    return (
        data.tobytes() if field.type == "bytes" else data.tobytes().decode(errors="surrogateescape")
    )


def warn_of_loss(store: Store, data: Bytes) -> None:
    """For a folder that is not packed. The text names no file, so that Python shows it once."""
    if lost := images.loss(data):
        warn(f"A file in {store.path} {lost} Packing the folder names the file.")


def frame_members(store: Store, field: Field, index: int, record: Bytes) -> list[Bytes]:
    """The stored bytes of each frame of a video."""
    rows = slice(*store.first_frames[index : index + 2])
    starts, _, sizes, *_ = (store.take(field.column(part), rows).tolist() for part in FRAME_COLUMNS)
    return [record[start : start + size] for start, size in zip(starts, sizes, strict=True)]


def decode_frame(store: Store, field: Field, index: int, data: Bytes) -> Array:
    """H×W×C."""
    height, width = (int(store.columns[field.column(side)][index]) for side in ("height", "width"))
    if field.type != "pictures":
        box = [0, 0, height, width]
        return codec.decode(data, (height, width), box, field.shape[0], np.dtype(field.dtype))
    pixels = images.decode(data, field.exif_rotate)
    if pixels.shape[:2] != (height, width):
        raise BadMediaError("is damaged: a frame does not have the size that the index gives")
    return pixels
