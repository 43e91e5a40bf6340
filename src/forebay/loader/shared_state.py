"""Find out from a callable's code whether its calls share state, and so cannot overlap.

The search follows the callable's attributes, its closure, and the functions and methods that its
bytecode names. It runs none of them. It cannot see into compiled code, so the loader also watches
the global generators while it waits for a batch.
"""

import contextlib
import dis
import enum
import functools
import io
import itertools
import random
import sys
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from forebay.transforms._forms import is_tensor

_MOST_OBJECTS, _MOST_ITEMS = 20_000, 64
_NOT_SEARCHED = {"forebay", "torch", "numpy", "PIL", "scipy", "pandas", *sys.stdlib_module_names}
_CALLED = "__call__", "forward", "__getitem__"
_SEEDING_METHODS = {"seed", "setstate", "set_state", "manual_seed"}
_TORCH_SEEDING = "manual_seed seed set_rng_state random.fork_rng"
_TORCH_DRAWING = (
    "rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial "
    "poisson"
)
_METHODS = types.MethodType, types.BuiltinMethodType
_LOCKS = type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.local
# Each use of one of these moves its position.
_STREAMS = (
    io.BufferedReader,
    io.BufferedRandom,
    types.GeneratorType,
    itertools.count,
    itertools.cycle,
)
_DATA = (str, bytes, int, float, np.ndarray, np.generic, types.ModuleType, types.NoneType)


class Sharing(enum.IntEnum):
    """What the calls of a callable have in common, from the least harmful to the most."""

    NOTHING = 0
    STATE = 1
    """It assigns to its own attributes or to outer variables, or holds a generator or a file."""
    DRAWS = 2
    """It draws from a global generator."""
    SEEDS = 3
    """It seeds a global generator, or sets its state."""


def global_generators() -> dict[str, Any]:
    """The generators behind the functions of `random`, `numpy.random` and torch."""
    found = {"random": vars(random)["_inst"], "numpy.random": vars(np.random.mtrand)["_rand"]}
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        found["torch"] = generator
    return found


def generator_states() -> dict[str, Any]:
    """The state of each global generator, to tell later whether something drew from it."""
    states = {"random": random.getstate(), "numpy.random": np.random.get_state(legacy=False)}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state()
    return states


def generators_used_since(states: dict[str, Any]) -> list[str]:
    now = generator_states()
    return [name for name in states if _comparable(states[name]) != _comparable(now[name])]


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return list(map(_comparable, state.values()))
    return np.asarray(state).tobytes() if hasattr(state, "shape") else state


def restore_generators(states: dict[str, Any]) -> None:
    random.setstate(states["random"])
    np.random.set_state(states["numpy.random"])
    if "torch" in states:
        sys.modules["torch"].set_rng_state(states["torch"])


def is_generator(value: Any) -> bool:
    kinds = random.Random, np.random.Generator, np.random.RandomState
    torch_kind = getattr(sys.modules.get("torch"), "Generator", None)
    return issubclass(type(value), kinds) or type(value) is torch_kind


def sharing_of(function: Any) -> Sharing:
    """The most harmful thing that the calls of a callable, or of a dataset, have in common."""
    search = _Search()
    search.run(function)
    # Code that has a lock was written for threads, and guards its own state.
    return Sharing.NOTHING if search.has_lock and search.found is Sharing.STATE else search.found


class _Search:
    def __init__(self) -> None:
        self.found, self.has_lock = Sharing.NOTHING, False
        self._generators = set(map(id, global_generators().values()))
        self._torch_functions = _torch_functions() if "torch" in sys.modules else {}
        self._coming: deque[Any] = deque()
        self._names = set(_CALLED)
        """The attributes that the code has named so far. Only these methods are searched."""
        self._other_methods: dict[str, list[Any]] = defaultdict(list)

    def run(self, start: Any) -> None:
        seen: dict[int, Any] = {}
        self._coming.append(start)
        while self._coming and len(seen) < _MOST_OBJECTS:
            value = self._coming.popleft()
            # `isinstance` would wake a lazy proxy.
            if not issubclass(type(value), _DATA) and id(value) not in seen:
                seen[id(value)] = value
                self._note(self._sharing_of(value))
                self._follow(value)

    def _note(self, sharing: Sharing) -> None:
        self.found = max(self.found, sharing)

    def _sharing_of(self, value: Any) -> Sharing:
        if is_generator(value):
            return Sharing.DRAWS if id(value) in self._generators else Sharing.STATE
        if type(value) in _STREAMS:
            return Sharing.STATE
        is_global = type(value) in _METHODS and id(value.__self__) in self._generators
        if value is np.random.seed or (is_global and value.__name__ in _SEEDING_METHODS):
            return Sharing.SEEDS
        return self._torch_functions.get(id(value), Sharing.NOTHING)

    def _follow(self, value: Any) -> None:
        """Queue the objects that a call of `value` may use."""
        kind, coming = type(value), self._coming
        if issubclass(kind, _LOCKS):
            self.has_lock = True
        elif kind in _METHODS:
            coming += (value.__self__, getattr(value, "__func__", None))
        elif kind is types.FunctionType and _is_searched(value):
            self._read_function(value)
        elif kind in (dict, OrderedDict, defaultdict, list, tuple):
            coming += itertools.islice(
                value.values() if hasattr(kind, "values") else value, _MOST_ITEMS
            )
        elif kind is functools.partial:
            coming += (value.func, value.args, value.keywords)
        elif kind in (staticmethod, classmethod, property):
            coming.append(value.fget if kind is property else value.__func__)
        elif issubclass(kind, type):
            for base in filter(_is_searched, value.__mro__):
                for name, member in vars(base).items():
                    (coming if name in self._names else self._other_methods[name]).append(member)
        elif not is_tensor(value) and (callable(value) or _is_searched(kind)):
            coming.append(kind)
            with contextlib.suppress(TypeError):  # It has no attributes of its own.
                coming += list(vars(value).values())

    def _read_function(self, function: types.FunctionType) -> None:
        self._coming += (function.__defaults__, function.__kwdefaults__)
        code, outer = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                outer[name] = cell.cell_contents
        self._read_code(code, function.__globals__, outer)

    def _read_code(
        self, code: types.CodeType, module: dict[str, Any], outer: dict[str, Any]
    ) -> None:
        for name in set(code.co_names) - self._names - {"__init__"}:
            self._names.add(name)
            self._coming += self._other_methods.pop(name, ())
        variables, is_library = dict(outer), _is_installed(code)
        # `torch.rand(..., generator=own)` leaves the global generator alone.
        gives_generator = any(type(c) is tuple and "generator" in c for c in code.co_consts)
        for value in _named_values(code, module, variables):
            is_draw = self._torch_functions.get(id(value)) is Sharing.DRAWS
            # A library names most of its classes and tables of functions, and calls few of them.
            if not (is_draw and gives_generator) and not (
                is_library and issubclass(type(value), type | dict)
            ):
                self._coming.append(value)
        if not is_library and _assigns_outside(code, outer):
            self._note(Sharing.STATE)
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                known = {name: variables[name] for name in inner.co_freevars if name in variables}
                self._read_code(inner, module, known)


def _torch_functions() -> dict[int, Sharing]:
    found = {}
    for names, sharing in ((_TORCH_DRAWING, Sharing.DRAWS), (_TORCH_SEEDING, Sharing.SEEDS)):
        for name in names.split():
            function = functools.reduce(_attribute, name.split("."), sys.modules["torch"])
            found[id(function)] = sharing
    return found


def _is_searched(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] not in _NOT_SEARCHED


def _is_installed(code: types.CodeType) -> bool:
    return "site-packages" in code.co_filename or "dist-packages" in code.co_filename


def _named_values(
    code: types.CodeType, module: dict[str, Any], variables: dict[str, Any]
) -> Iterator[Any]:
    """Resolve dotted names such as `np.random.rand`. Imports in the code join `variables`."""
    value = imported = None
    for operation, name in _instructions(code):
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and issubclass(type(value), types.ModuleType):
            value = _attribute(value, name)
            continue
        if operation in ("STORE_FAST", "STORE_DEREF") and name not in code.co_freevars:
            variables[name] = value
        yield value
        value = None
        if operation == "LOAD_GLOBAL":
            value = module.get(name)
        elif operation.startswith(("LOAD_FAST", "LOAD_DEREF")):
            value = variables.get(name)
        elif operation == "IMPORT_NAME":
            value = imported = sys.modules.get(name)
        elif operation == "IMPORT_FROM":
            value = _attribute(imported, name)


def _assigns_outside(code: types.CodeType, outer: dict[str, Any]) -> bool:
    """Whether it assigns to a global, to a variable of an outer function, or to an attribute."""
    is_method = code.co_varnames[:1] == ("self",)
    return any(
        operation == "STORE_GLOBAL"
        or (operation == "STORE_DEREF" and name in outer)
        or (operation == "STORE_ATTR" and is_method)
        for operation, name in _instructions(code)
    )


@functools.lru_cache(4096)
def _instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    """Each operation with the name that it uses. Python 3.13 has some that take two names."""
    return [
        (each.opname, each.argval[-1] if "FAST_LOAD" in each.opname else each.argval)
        for each in dis.get_instructions(code)
        if each.opname != "EXTENDED_ARG"
    ]


def _attribute(module: Any, name: str) -> Any:
    """`getattr` could import a lazy submodule, or warn of a deprecated name."""
    return getattr(module, "__dict__", {}).get(name)
