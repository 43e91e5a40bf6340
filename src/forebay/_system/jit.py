"""The ways in which forebay compiles a function with numba.

numba counts references to arrays with atomic instructions, which in a tight loop cost more than the
work. `_nrt=False` leaves them out, for functions that neither make nor return an array.

Only a kernel that Python calls, or that is called by address, gets machine code and a file in the
cache. What it calls is compiled as a part of it: see `linking`.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from forebay._system import compile_notice
from forebay._system.kernel_cache import KernelCache
from forebay._system.linking import linking_once

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def _callee(function: Callable[..., Any], **options: bool) -> Any:
    """A function that only compiled code can call."""
    return CPUDispatcher(function, {}, {**_OPTIONS, "no_cpython_wrapper": True, **options})


class Kernel(CPUDispatcher):  # type: ignore[misc]
    """A function that is compiled on first use, once for all the processes of a machine."""

    def __init__(self, function: Callable[..., Any], *, makes_arrays: bool) -> None:
        super().__init__(function, {}, {**_OPTIONS, "nogil": True, "_nrt": makes_arrays})
        self._cache = KernelCache(self)

    def __reduce__(self) -> Any:
        is_importable = getattr(sys.modules.get(self.__module__), self.__qualname__, None) is self
        if is_importable and self.__module__ != "__main__":
            return self.__qualname__
        return kernel if self.targetoptions["_nrt"] else leaf, (self.py_func,)

    @functools.cached_property
    def _as_callee(self) -> Any:
        return _callee(self.py_func, _nrt=self.targetoptions["_nrt"])

    @property
    def _numba_type_(self) -> Any:
        """What another kernel calls by this name."""
        return self._as_callee._numba_type_

    def is_ready(self, signature: Any) -> bool:
        """Whether a signature needs no compiling."""
        return signature in self.overloads or self._cache.read(signature) is not None

    def compile(self, signature: Any, *, wait: bool = True) -> Any:
        """Load or compile a signature. Unless `wait`, leave one that another process compiles."""
        with global_compiler_lock:
            if self.is_ready(signature):
                return super().compile(signature)
            with (
                compile_notice.showing(self.__name__),
                self._cache.claim(signature, wait=wait) as is_mine,
                linking_once(self.targetctx.codegen()),
            ):
                return super().compile(signature) if is_mine or wait else None


def kernel(function: Function) -> Function:
    """Compile on first use, run without the GIL, and keep the machine code on disk."""
    return cast(Function, Kernel(function, makes_arrays=True))


def leaf(function: Function) -> Function:
    """A `kernel` that makes no array."""
    return cast(Function, Kernel(function, makes_arrays=False))


def inline(function: Function) -> Function:
    """Compile a small function that makes no array into the kernels that call it."""
    return cast(Function, _callee(function, _nrt=False, forceinline=True))
