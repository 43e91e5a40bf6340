"""Write the frames of one video into its record, next to each other."""

from collections.abc import Iterable

import numpy as np

from forebay._system.arrays import Array
from forebay.data.fields import FRAME_COLUMNS, VIDEO_COLUMNS, Field
from forebay.data.record import CROP_SUFFIX, Record, check_size
from forebay.data.sources.listing import suffix_of
from forebay.media import images, losses, taps
from forebay.media.flow import codec
from forebay.media.flow.geometry import resample_flow
from forebay.media.images import BadMediaError, Resize
from forebay.media.resample import resample_planes

NAMES_SUFFIX = "names.json"


def add_frames(
    record: Record, field: Field, frames: Iterable[tuple[str, Array | bytes]], resize: Resize
) -> None:
    """`frames` are named, and are H×W×C arrays or the bytes of image files."""
    rows: list[tuple[int, ...]] = []
    coded: list[bytes] = []
    first_name, size, nbytes = "", (0, 0), 0
    for name, frame in frames:
        try:
            if field.type == "pictures":
                found = _add_picture(record, field, f"{len(rows):06d}", name, frame, resize, rows)
            else:
                assert not isinstance(frame, bytes)
                if field.type == "flow":
                    frame = _as_flow(record, name, frame)
                frame = _resized(_checked(field, frame), field, resize)
                coded.append(codec.encode(frame, field.max_error))
                check_size(nbytes := nbytes + len(coded[-1]))
                found = frame.shape[:2]
        except BadMediaError as problem:
            raise BadMediaError(str(problem), name) from None
        if not first_name:
            first_name, size = name, found
        if found != size:
            raise BadMediaError(
                f"has frames of different sizes: {first_name} is {size}, and {name} is {found}"
            )
    if coded:
        start = record.add("fbframes", *coded)
        for data in coded:
            rows.append((start, start + len(data), len(data), 0, record.checksum_of(data)))
            start += len(data)
    record.columns.update(zip(map(field.column, VIDEO_COLUMNS), (len(rows), *size), strict=True))
    record.lists.update(zip(map(field.column, FRAME_COLUMNS), zip(*rows, strict=True), strict=True))


def _add_picture(
    record: Record,
    field: Field,
    number: str,
    name: str,
    frame: Array | bytes,
    resize: Resize,
    rows: list[tuple[int, ...]],
) -> tuple[int, int]:
    if isinstance(frame, bytes):
        image = images.prepare(frame, resize, field.exif_rotate)
        suffix = "jpg" if image.reencoded else suffix_of(name)
    else:
        data = images.as_jpeg(frame, images.resized_size(frame.shape[:2], resize))
        image, suffix = images.prepare(data, None, False), "jpg"
    if image.loss:
        record.losses.setdefault(image.loss, name)
    first_piece = len(record.pieces) + 1
    start = record.add(f"{number}.{suffix}", image.data)
    stop = start + len(image.data)
    if image.crop_index:
        stop = record.add(f"{number}.{CROP_SUFFIX}", image.crop_index) + len(image.crop_index)
    checksum = record.checksum_of(*record.pieces[first_piece:-1])
    rows.append((start, stop, len(image.data), len(image.crop_index), checksum))
    return image.height, image.width


def _as_flow(record: Record, name: str, frame: Array) -> Array:
    if frame.shape[2] != 2 or frame.dtype.kind not in "fi":
        raise BadMediaError(
            f"is {frame.dtype} of shape {frame.shape}, and flow is H×W×2 signed numbers, u and v"
        )
    with np.errstate(over="ignore"):
        flow = frame.astype(np.float32, copy=False)
    if flow is not frame and not np.array_equal(flow, frame, equal_nan=True):
        record.losses.setdefault(losses.DOUBLE_FLOW, name)
    return flow


def _checked(field: Field, frame: Array) -> Array:
    if (frame.dtype.name, [frame.shape[2]]) != (field.dtype, field.shape):
        raise BadMediaError(
            f"has {frame.shape[2]} channels of {frame.dtype}, where the first video has "
            f"{field.shape[0]} of {field.dtype}"
        )
    if frame.size > images.MOST_PIXELS:
        raise BadMediaError(f"is too large: it has over {images.MOST_PIXELS:,} values")
    return frame


def _resized(frame: Array, field: Field, resize: Resize) -> Array:
    before = frame.shape[:2]
    if (after := images.resized_size(before, resize)) == before:
        return frame
    if frame.dtype.kind not in "fiu":
        raise BadMediaError(f"holds {frame.dtype}, which cannot be resized")
    geometry = np.zeros((2, taps.COLUMNS), np.int64)
    geometry[:, taps.BOX_SIZE], geometry[:, taps.FILTER] = before, taps.BILINEAR
    geometry[:, taps.RESIZED] = geometry[:, taps.WINDOW_SIZE] = after
    planes = np.array(frame.transpose(2, 0, 1), np.float32, order="C")
    planes = (resample_flow if field.type == "flow" else resample_planes)(
        planes, geometry, taps.CONSTANT
    )
    return (
        (planes if frame.dtype.kind == "f" else np.rint(planes))
        .astype(frame.dtype)
        .transpose(1, 2, 0)
    )
