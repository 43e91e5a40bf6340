"""The soft edge that torchvision gives a tensor in a bilinear warp.

Pillow keeps the edge of the picture sharp. torchvision takes the pixels outside the source as
black, so the edge fades over one pixel. If there is a fill, it then blends that result with the
fill by the share of the taps that were inside. Elsewhere the two agree, so the warp kernels do as
Pillow does, and `soften` then calculates only the pixels along the edge again.
"""

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import inline, leaf


@inline
def _blend_inside(plane: Array, down: float, across: float) -> tuple[float, float]:
    """The weighted sum of the taps that lie inside the plane, and the sum of their weights."""
    top, left = int(np.floor(down)), int(np.floor(across))
    total = share = 0.0
    for row in range(max(top, 0), min(top + 2, plane.shape[0])):
        for column in range(max(left, 0), min(left + 2, plane.shape[1])):
            weight = (1 - abs(down - row)) * (1 - abs(across - column))
            total, share = total + weight * plane[row, column], share + weight
    return total, share


@leaf
def soften(planes: Array, matrix: Array, fill: Array, blends_fill: bool, out: Array) -> None:
    """Recompute the edge pixels. `matrix` is nine numbers that map `out` to the source."""
    channels, height, width = planes.shape
    for y in range(out.shape[1]):
        for x in range(out.shape[2]):
            depth = matrix[6] * (x + 0.5) + matrix[7] * (y + 0.5) + matrix[8]
            across = (matrix[0] * (x + 0.5) + matrix[1] * (y + 0.5) + matrix[2]) / depth - 0.5
            down = (matrix[3] * (x + 0.5) + matrix[4] * (y + 0.5) + matrix[5]) / depth - 0.5
            is_inside = 0 <= down <= height - 1 and 0 <= across <= width - 1
            if is_inside or not (-1 < down < height and -1 < across < width):
                continue
            for channel in range(channels):
                value, share = _blend_inside(planes[channel], down, across)
                if blends_fill:
                    colour = fill[channel % len(fill)]
                    value = (value - colour) * share + colour
                out[channel, y, x] = np.rint(value) if out.itemsize == 1 else value
