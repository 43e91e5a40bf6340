"""The ways in which forebay compiles a function with numba.

numba counts references to arrays with atomic instructions, which in a tight loop cost more than the
work. `_nrt=False` leaves them out, for functions that neither make nor return an array.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def _cached(function: Function, **options: bool) -> Function:
    try:
        compiled = numba.njit(function, nogil=True, error_model="numpy", cache=True, **options)
    except RuntimeError:
        # Neither the install folder nor the home folder is writable, as in many containers.
        compiled = numba.njit(function, nogil=True, error_model="numpy", **options)
    return cast(Function, compiled)


def kernel(function: Function) -> Function:
    """Compile on first use, run without the GIL, and keep the machine code on disk."""
    return _cached(function, _nrt=True)


def leaf(function: Function) -> Function:
    """A `kernel` that makes no array."""
    return _cached(function, _nrt=False)


def inline(function: Function) -> Function:
    """Compile a small function that makes no array into the kernels that call it."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(function, error_model="numpy", _nrt=False, **options))
