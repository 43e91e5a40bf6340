"""A digest of everything that goes into a kernel's machine code.

numba's own cache looks only at the file that holds a kernel, so it misses a change to a function
or a constant in another file. This digest follows the names that the kernel uses, through all the
functions that it calls. A change to anything else in their files, such as a comment, keeps it.
"""

import dis
import functools
import hashlib
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.extending import _Intrinsic

# The versions of these stand for their code.
_LIBRARIES = frozenset({"numba", "llvmlite", "numpy", *sys.stdlib_module_names})
_VERSIONS = numba.__version__, llvmlite.__version__, np.__version__, sys.version_info[:2]
_COMPILER = "forebay._system.jit", "forebay._system.linking"
_STARTED = time.time()


def fingerprint(kernel: Callable[..., Any]) -> bytes:
    parts = [repr(_VERSIONS), *map(_source, _COMPILER), *_describe(kernel, set())]
    return hashlib.sha256("\0".join(parts).encode()).digest()


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@functools.cache
def _source(module: str) -> str:
    """The digest of a module's file."""
    try:
        path = Path(sys.modules[module].__file__ or "")
        text, changed = path.read_bytes(), path.stat().st_mtime
    except (KeyError, AttributeError, OSError):
        return module
    # A file that was edited while this process ran may no longer be what the process imported.
    is_edited = _STARTED < changed <= time.time()
    return hashlib.sha256(text).hexdigest() + (repr(_STARTED) if is_edited else "")


@functools.cache
def _names(code: CodeType) -> list[tuple[str, ...]]:
    """The global names that some code reads, each with the attributes that follow it."""
    names: list[tuple[str, ...]] = []
    follows = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            names.append((instruction.argval,))
            follows = True
        elif follows and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names[-1] += (instruction.argval,)
        elif instruction.opname != "EXTENDED_ARG":
            follows = False
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))
    return list(dict.fromkeys([*names, *inner]))


def _used(function: FunctionType) -> Iterator[Any]:
    """The values that a function takes from outside itself."""
    yield function.__defaults__
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    for name, *attributes in _names(function.__code__):
        value = function.__globals__.get(name)
        while attributes and isinstance(value, ModuleType) and not _is_library(value.__name__):
            value = getattr(value, attributes.pop(0), None)
        yield value


def _describe(value: Any, seen: set[Any]) -> Iterator[str]:
    """Text that is the same in every process, and differs if the value compiles differently."""
    if isinstance(value, numba.core.dispatcher.Dispatcher):
        yield repr(sorted(value.targetoptions.items()))
        yield from _describe(value.py_func, seen)
    elif isinstance(value, _Intrinsic):
        # The file also registers the operators of the types that its intrinsics return.
        yield _source(value._defn.__module__)
        yield from _describe(value._defn, seen)
    elif isinstance(value, FunctionType) and not _is_library(value.__module__):
        yield value.__qualname__
        if value not in seen:
            seen.add(value)
            yield from _describe((value.__code__, *_used(value)), seen)
    elif isinstance(value, CodeType):
        parameters = value.co_varnames[: value.co_argcount]  # A caller may pass them by name.
        yield f"{value.co_code.hex()} {value.co_names} {parameters}"
        yield from _describe(value.co_consts, seen)
    elif isinstance(value, tuple | list):
        yield f"{len(value)} {getattr(value, '_fields', '')}"
        for item in value:
            yield from _describe(item, seen)
    elif isinstance(value, dict):
        yield from _describe(list(value.items()), seen)
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(repr, value)))
    elif isinstance(value, np.ndarray | np.generic):
        yield f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, int | float | complex | str | bytes | np.dtype | None):
        yield repr(value)
    elif isinstance(value, ModuleType):
        yield value.__name__
    else:
        named = value if inspect.isclass(value) or inspect.isroutine(value) else type(value)
        yield str(value) if isinstance(value, numba.types.Type) else getattr(value, "__name__", "")
        yield named.__qualname__
        if not _is_library(module := getattr(named, "__module__", None) or "builtins"):
            yield _source(module)


def code_size(kernel: Callable[..., Any]) -> int:
    """The bytes of bytecode in a kernel and all that it calls, which its compile time follows."""
    seen: set[Any] = set()
    list(_describe(kernel, seen))
    return sum(len(function.__code__.co_code) for function in seen)
