"""Decode, resample and normalise many JPEGs in one call, which never takes the GIL."""

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import kernel
from forebay.media import colour
from forebay.media.jpeg import crop
from forebay.media.resample import resample_rgb
from forebay.media.taps import WINDOW_SIZE, region


@kernel
def fill_crops(
    memory: Bytes,
    places: Array,
    geometries: Array,
    padding: int,
    scaling: Array,
    scratch: Bytes,
    out: Bytes,
    todo: Array,
) -> None:
    """Fill each row of `out` (the bytes of N×3×H×W) for which `todo` is set, and clear that flag.

    A row of `places` is the start and stop in `memory` of a JPEG, then those of its crop index. The
    rows of `scaling` are the means and deviations for float32 output; for uint8 it has none. An
    image that fails for any reason keeps its flag, for a slower path to say why.
    """
    size = geometries[0, :, WINDOW_SIZE]
    shape = 3, size[0], size[1]
    planes = np.empty(shape if len(scaling) else (0, 0, 0), np.uint8)
    for row in range(len(todo)):
        if not todo[row]:
            continue
        geometry = geometries[row]
        data, index = (
            memory[places[row, 0] : places[row, 1]],
            memory[places[row, 2] : places[row, 3]],
        )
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
        todo[row] = False
