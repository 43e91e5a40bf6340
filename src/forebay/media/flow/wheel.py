"""Flow as a picture, with the colour wheel of Baker et al. (2011): hue is direction."""

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.media.flow.flo import UNKNOWN_ABOVE

# Red, yellow, green, cyan, blue, magenta and red again, and the steps from each to the next.
_CORNERS = np.array([(1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 1), (1, 0, 0)])
_CORNER_HUES = np.cumsum([0, 15, 6, 4, 11, 13, 6])


def colour_flow(planes: Array) -> Bytes:
    """2×H×W as H×W×3. The fastest motion has full colour, none is white, and unknown is black."""
    known = np.abs(planes).max(axis=0) <= UNKNOWN_ABOVE
    u, v = np.where(known, planes, 0)
    speed = np.hypot(u, v)
    angle = np.arctan2(v, u) % (2 * np.pi) / (2 * np.pi) * _CORNER_HUES[-1]
    hue = np.dstack([np.interp(angle, _CORNER_HUES, channel) for channel in _CORNERS.T])
    strength = speed[..., None] / max(float(speed.max()), 1e-9)
    return np.rint(255 * known[..., None] * (1 - strength * (1 - hue))).astype(np.uint8)  # type: ignore[no-any-return]
