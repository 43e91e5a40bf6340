"""What moving its pixels does to flow. Planes are float32, and alternate between u and v."""

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import leaf
from forebay.media.flow.flo import UNKNOWN_ABOVE
from forebay.media.resample import resample_planes
from forebay.media.taps import BOX_SIZE, FLIP, RESIZED

_UNKNOWN = 1e10


@leaf
def negate_u(planes: Array) -> None:
    """Point mirrored flow the other way. Unknown and non-finite values stay as they are."""
    for channel in range(0, len(planes), 2):
        for y in range(planes.shape[1]):
            row = planes[channel, y]
            for x in range(len(row)):
                row[x] = -row[x] if abs(row[x]) <= np.float32(UNKNOWN_ABOVE) else row[x]


def resample_flow(planes: Array, geometry: Array, padding: int) -> Array:
    """`resample_planes`, with vectors in the pixels of the result.

    Unknown values are not blended into known ones. A result is the mean of its known sources, and
    is unknown if those have less than half of the weight.
    """
    scale_v, scale_u = (geometry[:, RESIZED] / geometry[:, BOX_SIZE]).astype(np.float32)
    if (scale_v, scale_u) == (1, 1):
        out = resample_planes(planes, geometry, padding)
    else:
        known = np.abs(planes) <= UNKNOWN_ABOVE
        whole = known.all()
        out = resample_planes(planes if whole else np.where(known, planes, 0), geometry, padding)
        out[0::2] *= scale_u
        out[1::2] *= scale_v
        if not whole:
            weight = 1 - resample_planes((~known).astype(np.float32), geometry, padding)
            out = np.where(weight >= 0.5, out / np.maximum(weight, 0.5), np.float32(_UNKNOWN))
    if geometry[1, FLIP]:
        negate_u(out)
    return out
