"""Decode the needed part of many files and run their program, in one call without the GIL.

A decoder has the form `decoder(record, request, scratch)`. It writes the request's box at the start
of `scratch`, and says in the request whether it could.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from forebay._system.addresses import address_of, call, expect
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import kernel
from forebay.media import geometry, png
from forebay.media.jpeg import crop
from forebay.media.program import Program, arguments_of, run_views

_MEMBERS, _BOX, _DONE = 0, 4, 8
_DECODER = (np.uint8, 1), (np.int64, 1), (np.uint8, 1)


class FieldFiles(NamedTuple):
    """The files of one field in N records, and their decoder."""

    decoder: Callable[[Bytes, Array, Bytes], None]
    places: Array
    """N×4: the start and size of each file in its record, and those of its crop index."""


@kernel
def decode_jpeg(record: Bytes, request: Array, scratch: Bytes) -> None:
    """Decode a box to h×w×3, using the crop index."""
    start, size, crop_start, crop_size, top, left, bottom, right, _ = request
    data, index = record[start : start + size], record[crop_start : crop_start + crop_size]
    request[_DONE] = crop.decode(data, index, top, left, bottom, right, scratch)


@kernel
def decode_png(record: Bytes, request: Array, scratch: Bytes) -> None:
    """Decode a box to h×w, if the file has one channel of at most eight bits."""
    start, size, _, _, top, left, bottom, right, _ = request
    request[_DONE] = png.class_box(record[start : start + size], top, left, bottom, right, scratch)


def expect_images() -> None:
    """Begin to compile the largest kernels, which every loader of images needs."""
    expect(decode_jpeg, *_DECODER)
    expect(geometry.resample_interleaved, *arguments_of(geometry.resample_interleaved, 1, 1))
    files = (np.uint8, 1), (np.int64, 1), (np.int64, 0), (np.int64, 2)
    calls = (np.bool_, 0), (np.int64, 2), (np.float64, 1)
    rows = (np.int64, 3), (np.int64, 3), (np.int64, 1)
    expect(_fill, *files, *calls, *rows, (np.int64, 2), (np.uint8, 1), (np.bool_, 1))


def fill_crops(
    memory: Bytes,
    starts: Array,
    files: FieldFiles,
    program: Program,
    samples: slice,
    targets: Array,
    scratch: Bytes,
    pending: Array,
) -> None:
    """Fill the arrays at the N×views addresses `targets`, from the records at `starts`.

    Only samples that are `pending` are tried, and those that fail for any reason stay pending. A
    slower path then decodes them or raises an error.
    """
    decoder = address_of(files.decoder, *_DECODER)
    rows = program.bounds[samples], program.boxes[samples], program.work_bytes[samples]
    calls = program.interleaved, program.calls, program.parameters
    _fill(memory, starts, decoder, files.places, *calls, *rows, targets, scratch, pending)


@kernel
def _fill(
    memory: Bytes,
    starts: Array,
    decoder: int,
    members: Array,
    interleaved: bool,
    calls: Array,
    parameters: Array,
    bounds: Array,
    boxes: Array,
    work_bytes: Array,
    targets: Array,
    scratch: Bytes,
    pending: Array,
) -> None:
    request = np.zeros(_DONE + 1, np.int64)
    for row in range(len(starts)):
        if not pending[row] or work_bytes[row] >= len(scratch):
            continue
        top, left, bottom, right = boxes[row, 0]
        for box in boxes[row]:
            top, left = min(top, box[0]), min(left, box[1])
            bottom, right = max(bottom, box[2]), max(right, box[3])
        for at, side in enumerate((top, left, bottom, right)):
            request[_MEMBERS + at], request[_BOX + at] = members[row, at], side
        work, pixels = scratch[: work_bytes[row]], scratch[work_bytes[row] :]
        call(decoder, (memory[starts[row] :], request, pixels))
        if request[_DONE]:
            height, width = bottom - top, right - left
            a, b, c = (height, width, 3) if interleaved else (1, height, width)
            source = np.int64(pixels.ctypes.data), a, b, c, top, left
            done = run_views(source, calls, bounds[row], parameters, 0, targets[row], work)
            pending[row] = not done
