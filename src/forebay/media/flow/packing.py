"""The kernels of the frame codec: 32-bit integers to bit planes, and back into a crop.

Each value has the one above it subtracted, and the difference is folded so that small ones of
either sign are small. A *block* is 16 differences along a row. It is stored as its width (the bits
that its largest needs) and that many 16-bit words, each holding one bit of all 16. Smooth flow
has widths of 0 to 2, and a vector unpacks a word in two instructions. Differences wrap around, so
any 32 bits come back as they were.
"""

import numpy as np

from forebay import _simd as simd
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel, leaf
from forebay.media.flow.flo import UNKNOWN_ABOVE

BLOCK = 16
WIDEST = 32

# Up to here, float32 holds every whole number.
_MOST_STEPS = 2.0**24


@leaf
def quantise(planes: Array, step: np.float32, max_error: float, out: Array, escaped: Array) -> int:
    """Round each value to a number of steps, and return how many values are not good.

    A value is good if what the decoder will compute is within `max_error` of it. The others are
    flagged in `escaped`, and repeat the number above them, which costs no bits.
    """
    count = 0
    for channel in range(len(planes)):
        for y in range(planes.shape[1]):
            values, steps, flags = planes[channel, y], out[channel, y], escaped[channel, y]
            in_row = 0
            for x in range(len(values)):
                value = np.float64(values[x])
                nearest = np.rint(value / step)
                good = (abs(value) <= UNKNOWN_ABOVE) & (abs(nearest) < _MOST_STEPS)
                good &= abs(np.float64(np.float32(nearest) * step) - value) <= max_error
                steps[x] = np.int32(nearest if good else 0.0)
                flags[x] = not good
                in_row += not good
            for x in range(len(values) if in_row and y else 0):
                if flags[x]:
                    steps[x] = out[channel, y - 1, x]
            count += in_row
    return count


@kernel
def pack_planes(values: Array, widths: Bytes, words: Array) -> int:
    """Pack C×H×W int32. Returns the number of words."""
    blocks = -(-values.shape[2] // BLOCK)
    folded, nothing = np.zeros(blocks * BLOCK, np.int32), np.zeros(values.shape[2], np.int32)
    block = count = 0
    for channel in range(len(values)):
        for y in range(values.shape[1]):
            row, above = values[channel, y], values[channel, y - 1] if y else nothing
            for x in range(len(row)):
                difference = np.int32(row[x] - above[x])
                folded[x] = (difference << 1) ^ (difference >> 31)
            for start in range(0, len(folded), BLOCK):
                vector = simd.load_integers(folded, start, BLOCK)
                widths[block] = width = simd.bit_length(vector)
                for bit in range(width):
                    words[count + bit] = simd.low_bits(vector >> bit)
                block, count = block + 1, count + width
    return count


@kernel
def unpack_box(
    widths: Bytes,
    words: Array,
    frame: tuple[int, int],
    top: int,
    left: int,
    step: np.float32,
    mirror: bool,
    out: Array,
) -> bool:
    """Fill `out` (C×h×w float32) with a box of a frame of the given height and width.

    Numbers are multiplied by `step`. With a `step` of 0 they are the bits of the output. Returns
    false if the widths and words do not make such a frame.
    """
    (channels, rows, columns), (height, width) = out.shape, frame
    blocks = -(-width // BLOCK)
    if (
        not (0 <= top <= height - rows and 0 <= left <= width - columns)
        or len(widths) != channels * height * blocks
    ):
        return False
    first, last = left // BLOCK, -(-(left + columns) // BLOCK)
    running = np.empty(blocks * BLOCK, np.int32)
    shown = running[left : left + columns]
    count = 0
    for channel in range(channels):
        running[:] = 0
        for y in range(height):
            at, start, widest = (channel * height + y) * blocks, count, 0
            for block in range(blocks):
                bits = widths[np.uintp(at + block)]
                start += bits if block < first else 0
                count, widest = count + bits, max(widest, bits)
            if widest > WIDEST or count > len(words):
                return False
            if y >= top + rows:
                continue
            for block in range(first, last):
                bits = widths[np.uintp(at + block)]
                if bits:
                    _add_block(words, start, bits, running, block * BLOCK)
                    start += bits
            if y >= top:
                _write_row(shown, step, mirror, out[channel, y - top])
    return count == len(words)


@inline
def _add_block(words: Array, start: int, bits: int, running: Array, at: int) -> None:
    sign = simd.spread_bits(words[np.uintp(start)], BLOCK)
    half = sign - sign
    for bit in range(1, bits):
        half = half + (simd.spread_bits(words[np.uintp(start + bit)], BLOCK) << (bit - 1))
    simd.store(running, at, simd.load_integers(running, at, BLOCK) + (half ^ sign * -1))


@inline
def _write_row(numbers: Array, step: np.float32, mirror: bool, out: Array) -> None:
    size = len(out)
    if step and mirror:
        for x in range(size):
            out[x] = np.float32(numbers[np.uintp(size - 1 - x)]) * step
    elif step:
        for x in range(size):
            out[x] = np.float32(numbers[x]) * step
    elif mirror:
        for x in range(size):
            out[x] = np.int32(numbers[np.uintp(size - 1 - x)]).view(np.float32)
    else:
        for x in range(size):
            out[x] = np.int32(numbers[x]).view(np.float32)
