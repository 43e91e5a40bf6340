"""Decode the needed part of many JPEGs and run their program, in one call without the GIL."""

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import kernel
from forebay.media.jpeg import crop
from forebay.media.program import Program, run_views


def fill_crops(
    memory: Bytes,
    starts: Array,
    members: Array,
    program: Program,
    samples: slice,
    targets: Array,
    scratch: Bytes,
    pending: Array,
) -> None:
    """Fill the arrays at the N×views addresses `targets`, from the records at `starts`.

    A row of `members` is the start and size of a record's JPEG, and those of its crop index. Only
    samples that are `pending` are tried, and those that fail for any reason stay so: a slower path
    then decodes them, or says why it cannot.
    """
    own = program.bounds[samples], program.boxes[samples], program.work_bytes[samples]
    calls = program.calls, program.parameters
    _fill(memory, starts, members, *calls, *own, targets, scratch, pending)


@kernel
def _fill(
    memory: Bytes,
    starts: Array,
    members: Array,
    calls: Array,
    parameters: Array,
    bounds: Array,
    boxes: Array,
    work_bytes: Array,
    targets: Array,
    scratch: Bytes,
    pending: Array,
) -> None:
    for row in range(len(starts)):
        start, size, crop_start, crop_size = members[row]
        if not pending[row] or crop_size == 0 or work_bytes[row] >= len(scratch):
            continue
        top, left, bottom, right = boxes[row, 0]
        for box in boxes[row]:
            top, left = min(top, box[0]), min(left, box[1])
            bottom, right = max(bottom, box[2]), max(right, box[3])
        record = memory[starts[row] :]
        data, index = record[start : start + size], record[crop_start : crop_start + crop_size]
        work, pixels = scratch[: work_bytes[row]], scratch[work_bytes[row] :]
        if crop.decode(data, index, top, left, bottom, right, pixels):
            source = np.int64(pixels.ctypes.data), bottom - top, right - left, 3, top, left
            done = run_views(source, calls, bounds[row], parameters, 0, targets[row], work)
            pending[row] = not done
