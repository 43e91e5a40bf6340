"""The kernel that swaps rows and columns, in the form that a program calls."""

from forebay import _simd as simd
from forebay._system.addresses import flat
from forebay._system.arrays import Array
from forebay._system.jit import leaf

_TILE = simd.TILE


@leaf
def transpose(planes: Array, parameters: Array, out: Array) -> None:
    """Transpose any number of planes, a tile at a time so that both sides stay in the cache."""
    channels, height, width = planes.shape
    for channel in range(channels):
        source, target = flat(planes[channel]), flat(out[channel])
        for top in range(0, height, _TILE):
            for left in range(0, width, _TILE):
                bottom, right = min(top + _TILE, height), min(left + _TILE, width)
                if out.itemsize == 1 and bottom - top == right - left == _TILE:
                    start, first = top * width + left, left * height + top
                    simd.transpose_tile(source, start, width, target, first, height)
                    continue
                for x in range(left, right):
                    for y in range(top, bottom):
                        target[x * height + y] = source[y * width + x]
