"""How a kernel asks for a buffer that grows with the area of the image.

Kernels allocate only rows and tables. For more, a kernel takes a fourth argument, `work`, and
declares its size with `takes_work`. Programs count those bytes, so the memory budget covers them.
"""

from collections.abc import Callable
from typing import NamedTuple

from forebay._system.arrays import Array
from forebay._system.jit import Function


class Inputs(NamedTuple):
    """The inputs of a kernel for N samples, from which its work size is computed."""

    parameters: Array
    sizes: Array
    """N×2 heights and widths. They are zero for a view's first call, which always resamples."""
    channels: int
    value_bytes: int


def takes_work(nbytes: Callable[[Inputs], Array]) -> Callable[[Function], Function]:
    """Give a kernel `work`: uninitialised bytes, at least as many as `nbytes` gives its sample."""

    def declare(kernel: Function) -> Function:
        vars(kernel)["work_bytes"] = nbytes
        return kernel

    return declare
