"""Many small reads in one call, without the GIL. From Python, each costs more than its copy."""

import numpy as np
from numba import types

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import leaf

pread = types.ExternalFunction(
    "pread", types.intp(types.intc, types.uintp, types.uintp, types.int64)
)


@leaf
def read_many(
    descriptors: Array, limits: Array, spans: Array, page: int, memory: Bytes, done: Array
) -> int:
    """Read each span that ends within its file's limit, and return the bytes read.

    A row of `spans` starts with a file's number, an offset, a length, and where in `memory` the
    page of that offset goes. One that fails or comes short is not `done`, and raises nothing.
    """
    total = 0
    for at in range(len(spans)):
        file, offset, length = spans[at, 0], spans[at, 1], spans[at, 2]
        start, done[at] = spans[at, 3] + offset % page, False
        if descriptors[file] < 0 or offset + length > limits[file] or start + length > len(memory):
            continue
        address = np.uintp(memory.ctypes.data) + np.uintp(start)
        if pread(descriptors[file], address, np.uintp(length), offset) == length:
            total, done[at] = total + length, True
    return total
