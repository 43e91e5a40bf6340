"""Decode, resample and normalise many JPEGs in one call, which never takes the GIL."""

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import kernel
from forebay.media import colour
from forebay.media.checksums import xxh64
from forebay.media.jpeg import crop
from forebay.media.resample import resample_rgb
from forebay.media.taps import WINDOW_SIZE, region


@kernel
def fill_crops(
    memory: Bytes,
    starts: Array,
    records: Array,
    geometries: Array,
    padding: int,
    scaling: Array,
    scratch: Bytes,
    out: Bytes,
) -> Array:
    """Check N records, and fill the rows of `out`, which is the bytes of N×3×H×W.

    The records lie at `starts` in `memory`. A row of `records` is a record's length and checksum,
    the start and size of its JPEG, and those of its crop index. The rows of `scaling` are the means
    and deviations for float32 output; for uint8 it has none. Returns the rows that failed, for any
    reason: a slower path then says why.
    """
    shape = 3, geometries[0, 0, WINDOW_SIZE], geometries[0, 1, WINDOW_SIZE]
    planes = np.empty(shape if len(scaling) else (0, 0, 0), np.uint8)
    failed = np.ones(len(out), np.bool_)
    for row in range(len(out)):
        length, checksum, start, size, crop_start, crop_size = records[row]
        record, geometry = memory[starts[row] : starts[row] + length], geometries[row]
        if crop_size == 0 or xxh64(record) != np.uint64(checksum):
            continue
        data, index = record[start : start + size], record[crop_start : crop_start + crop_size]
        top, left, bottom, right = region(geometry, padding)
        if not crop.decode(data, index, top, left, bottom, right, scratch):
            continue
        image = scratch[: 3 * (bottom - top) * (right - left)].reshape(
            bottom - top, right - left, 3
        )
        target = planes if len(scaling) else out[row].reshape(shape)
        if not resample_rgb(image, top, left, geometry, padding, target):
            continue
        if len(scaling):
            values = out[row].view(np.float32).reshape(shape)
            colour.normalise(planes, 255.0, scaling[0], scaling[1], values)
        failed[row] = False
    return failed.nonzero()[0]
