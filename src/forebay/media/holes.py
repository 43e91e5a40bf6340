"""What rectangular holes in a picture do to its boxes and keypoints.

Each sample has a row of holes, each as its top, left, height and width. Holes may overlap, and may
be empty. A box or a keypoint that is dropped becomes NaN.
"""

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import inline, leaf
from forebay.media.erasing import rectangle_at

_SIDES = 4
# A side that is a whole number but for rounding errors must not be cut to the pixel before it.
_SLACK = 1e-4


@inline
def _cell(holes: Array, y: int, x: int, bottom: int, right: int) -> tuple[bool, int, int]:
    """Whether a pixel is in a hole, and the row and column before which that stays the same."""
    is_hidden = False
    for at in range(0, len(holes), _SIDES):
        top, left, height, width = rectangle_at(holes, at)
        if y < top:
            bottom = min(bottom, top)
        elif y < top + height:
            bottom = min(bottom, top + height)
            if x < left + width:
                right = min(right, left if x < left else left + width)
                is_hidden |= x >= left
    return is_hidden, bottom, right


@inline
def _pixel(side: float, size: int) -> int:
    return min(max(int(side + _SLACK), 0), size)


@inline
def _shrink(box: Array, holes: Array, size: Array, min_area: float, min_share: float) -> None:
    left, top = _pixel(box[0], size[1]), _pixel(box[1], size[0])
    right, bottom = _pixel(box[2], size[1]), _pixel(box[3], size[0])
    box[0], box[1], box[2], box[3] = right, bottom, left, top
    # The holes' edges cut the box into cells, each of which is all hidden or all visible.
    visible, y = 0, top
    while y < bottom and left < right:
        x, next_y = left, bottom
        while x < right:
            is_hidden, next_y, next_x = _cell(holes, y, x, bottom, right)
            if not is_hidden:
                visible += (next_y - y) * (next_x - x)
                box[0], box[1] = min(box[0], x), min(box[1], y)
                box[2], box[3] = max(box[2], next_x), max(box[3], next_y)
            x = next_x
        y = next_y
    if not visible or visible < min_area or visible / ((bottom - top) * (right - left)) < min_share:
        box[:] = np.nan


@leaf
def shrink_boxes(
    boxes: Array, bounds: Array, holes: Array, sizes: Array, min_area: float, min_share: float
) -> None:
    """Shrink each box to the whole pixels of it that stay visible, or drop it if they are too few.

    `bounds` has the start and stop of each sample's boxes, and `sizes` its height and width.
    """
    for sample in range(len(bounds)):
        for box in boxes[bounds[sample, 0] : bounds[sample, 1]]:
            if not np.isnan(box[0]):
                _shrink(box, holes[sample], sizes[sample], min_area, min_share)


@leaf
def drop_keypoints(keypoints: Array, bounds: Array, holes: Array) -> None:
    """Drop the keypoints that lie in a hole. `bounds` is as for `shrink_boxes`."""
    for sample in range(len(bounds)):
        for point in keypoints[bounds[sample, 0] : bounds[sample, 1]]:
            for at in range(0, holes.shape[1], _SIDES):
                top, left, height, width = rectangle_at(holes[sample], at)
                if left <= point[0] < left + width and top <= point[1] < top + height:
                    point[:] = np.nan
