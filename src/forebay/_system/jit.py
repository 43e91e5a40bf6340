"""The ways in which forebay compiles a function with numba.

numba counts references to arrays with atomic instructions, which in a tight loop cost more than the
work. `_nrt=False` leaves them out, for functions that neither make nor return an array.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])


class _Cache(FunctionCache):  # type: ignore[misc]
    """numba's disk cache, made to treat a full disk or a damaged file as a cache miss."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # A pickle that is cut short may raise anything.
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)


def _cached(function: Function, **options: bool) -> Function:
    compiled = numba.njit(function, nogil=True, error_model="numpy", **options)
    # In many containers, neither the install folder nor the home folder is writable.
    with contextlib.suppress(RuntimeError):
        compiled._cache = _Cache(function)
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
