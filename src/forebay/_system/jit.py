"""The two ways in which forebay compiles a function with numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first use, run without the GIL, and keep the machine code on disk."""
    try:
        compiled = numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:
        # Neither the install folder nor the home folder is writable, as in many containers.
        compiled = numba.njit(function, nogil=True, error_model="numpy")
    return cast(Function, compiled)


def inline(function: Function) -> Function:
    """Compile a small function into the kernels that call it."""
    return cast(Function, numba.njit(function, error_model="numpy", forceinline=True))
