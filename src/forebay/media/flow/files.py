"""One frame of optical flow from a file: `.flo`, `.npy` or KITTI's PNG, told apart by content."""

import numpy as np

from forebay._system.arrays import Array
from forebay.media import png
from forebay.media.flow.flo import UNKNOWN, read_flo
from forebay.media.images import BadMediaError
from forebay.media.npy import read_npy

_KITTI_ZERO = 1 << 15
_KITTI_STEPS_PER_PIXEL = 64


def read_flow(data: bytes) -> Array:
    """Parse a flow file. The result may be a view of `data`, and of any shape for `.npy`."""
    if data.startswith(png.SIGNATURE):
        return _read_kitti(data)
    return read_npy(data) if data.startswith(b"\x93NUMPY") else read_flo(data)


def _read_kitti(data: bytes) -> Array:
    """Parse KITTI's PNG, in which red is u, green is v, and blue says whether they are valid."""
    file = png.parse(data)
    if file and (file.channels, file.depth) != (3, 16):
        raise BadMediaError(
            f"is a PNG with {file.channels} channels of {file.depth} bits, and KITTI's flow has 3 "
            "of 16; give the flow itself, and not a picture of it"
        )
    values = file and png.decode(file, (0, 0, file.height, file.width))
    if values is None:
        raise BadMediaError("is a PNG that is damaged, interlaced or not KITTI's; save it as .flo")
    planes = values.transpose(2, 0, 1)[:2].astype(np.float32, order="C")
    planes -= _KITTI_ZERO
    planes /= _KITTI_STEPS_PER_PIXEL
    np.copyto(planes, UNKNOWN, where=values[..., 2] == 0)
    return planes.transpose(1, 2, 0)
