"""Find out from a callable's code whether its calls share state, and so cannot overlap.

The search follows the callable's attributes, its closure, and the functions and methods that its
bytecode names. It runs none of them. It cannot see into compiled code, so the loader also watches
the global generators while it waits for a batch.
"""

import contextlib
import enum
import functools
import itertools
import random
import sys
import threading
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
from PIL import ImageFile

from forebay.loader.bytecode import changes_outside, enters_lock, module_attribute, named_values
from forebay.transforms._forms import is_tensor

_MOST_OBJECTS, _MOST_ITEMS = 20_000, 64
_NOT_SEARCHED = {"forebay", "torch", "numpy", "PIL", "scipy", "pandas", *sys.stdlib_module_names}
_CALLED = "__call__", "forward", "__getitem__"
_SEEDING_METHODS = {"seed", "setstate", "set_state", "manual_seed"}
_TORCH_SEEDING = "manual_seed seed set_rng_state random.fork_rng"
_TORCH_DRAWING = (
    "rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial "
    "poisson nn.functional.dropout nn.functional.dropout2d"
)
_DRAWING_METHODS = {
    "uniform_",
    "normal_",
    "bernoulli_",
    "random_",
    "exponential_",
    "rsample",
    "rvs",
}
_METHODS = types.MethodType, types.BuiltinMethodType
_LOCKS = type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.local
_DATA = (str, bytes, int, float, np.ndarray, np.generic, types.ModuleType, types.NoneType)


class Sharing(enum.IntEnum):
    """What the calls of a callable have in common, from the least harmful to the most."""

    NOTHING = 0
    STATE = 1
    """It changes its attributes or outer variables, or holds an object that each use changes."""
    DRAWS = 2
    """It draws from a global generator."""
    SEEDS = 3
    """It seeds a global generator, or sets its state."""


def global_generators() -> dict[str, Any]:
    """The generators behind the functions of `random`, `numpy.random` and torch."""
    generators = {"random": vars(random)["_inst"], "numpy.random": vars(np.random.mtrand)["_rand"]}
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generators["torch"] = generator
    return generators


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
    # Code that takes a lock was written for threads, and guards its own state.
    if search.sharing is Sharing.STATE and search.has_lock and search.enters_lock:
        return Sharing.NOTHING
    return search.sharing


def _changes_with_use(value: Any) -> bool:
    """Whether it is an iterator, an open file, or an image that its first use will decode."""
    if issubclass(type(value), ImageFile.ImageFile):
        return bool(value.tile)
    terminal = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    return hasattr(type(value), "__next__") and not any(value is stream for stream in terminal)


class _Search:
    """A breadth-first search of the objects that a callable can reach."""

    def __init__(self) -> None:
        self.sharing, self.has_lock, self.enters_lock = Sharing.NOTHING, False, False
        self._generators = set(map(id, global_generators().values()))
        self._torch_functions = _torch_functions() if "torch" in sys.modules else {}
        self._pending: deque[Any] = deque()
        self._names = set(_CALLED)
        """The attributes that the code has named so far. Only these methods are searched."""
        self._other_methods: dict[str, list[Any]] = defaultdict(list)

    def run(self, start: Any) -> None:
        seen: dict[int, Any] = {}
        self._pending.append(start)
        while self._pending and len(seen) < _MOST_OBJECTS:
            value = self._pending.popleft()
            # `isinstance` would make a lazy proxy load its target.
            if not issubclass(type(value), _DATA) and id(value) not in seen:
                seen[id(value)] = value
                self._note(self._sharing_of(value))
                self._follow(value)

    def _note(self, sharing: Sharing) -> None:
        self.sharing = max(self.sharing, sharing)

    def _sharing_of(self, value: Any) -> Sharing:
        if is_generator(value):
            return Sharing.DRAWS if id(value) in self._generators else Sharing.STATE
        if _changes_with_use(value):
            return Sharing.STATE
        is_global = type(value) in _METHODS and id(value.__self__) in self._generators
        if value is np.random.seed or (is_global and value.__name__ in _SEEDING_METHODS):
            return Sharing.SEEDS
        return self._torch_functions.get(id(value), Sharing.NOTHING)

    def _follow(self, value: Any) -> None:
        """Queue the objects that a call of `value` may use."""
        kind, pending = type(value), self._pending
        if issubclass(kind, _LOCKS):
            self.has_lock = True
        elif kind in _METHODS:
            pending += (value.__self__, getattr(value, "__func__", None))
        elif kind is types.FunctionType and _is_searched(value):
            self._read_function(value)
        elif kind in (dict, OrderedDict, defaultdict, list, tuple):
            items = value.values() if hasattr(kind, "values") else value
            pending += itertools.islice(items, _MOST_ITEMS)
        elif kind is functools.partial:
            pending += (value.func, value.args, value.keywords)
        elif kind in (staticmethod, classmethod, property):
            pending.append(value.fget if kind is property else value.__func__)
        elif issubclass(kind, type):
            for base in filter(_is_searched, value.__mro__):
                for name, member in vars(base).items():
                    (pending if name in self._names else self._other_methods[name]).append(member)
        elif not is_tensor(value) and (callable(value) or _is_searched(kind)):
            pending.append(kind)
            attributes = {}
            with contextlib.suppress(TypeError):  # It has no attributes of its own.
                attributes = dict(vars(value))
            if kind.__module__ == "transformers.data.data_collator":
                attributes.pop("tokenizer", None)  # These collators only pad with it.
            elif type(attributes.get("_tokenizer")).__module__ == "tokenizers":
                # A fast tokenizer stores each call's truncation and padding before it encodes.
                self._note(Sharing.STATE)
            pending += attributes.values()

    def _read_function(self, function: types.FunctionType) -> None:
        self._pending += (function.__defaults__, function.__kwdefaults__)
        code, outer = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                outer[name] = cell.cell_contents
        self._read_code(code, function.__globals__, outer, set(outer))

    def _read_code(
        self, code: types.CodeType, module: dict[str, Any], outer: dict[str, Any], shared: set[str]
    ) -> None:
        """`outer` has the variables of the closure. The `shared` ones outlive a call."""
        for name in set(code.co_names) - self._names - {"__init__"}:
            self._names.add(name)
            self._pending += self._other_methods.pop(name, ())
        variables = dict(outer)
        is_library = "site-packages" in code.co_filename or "dist-packages" in code.co_filename
        # `torch.rand(..., generator=rng)` leaves the global generator alone.
        gives_generator = any(type(c) is tuple and "generator" in c for c in code.co_consts)
        for value in named_values(code, module, variables):
            is_draw = self._torch_functions.get(id(value)) is Sharing.DRAWS
            # A library names most of its classes and tables of functions, and calls few of them.
            is_likely_unused = is_library and issubclass(type(value), type | dict)
            if not ((is_draw and gives_generator) or is_likely_unused):
                self._pending.append(value)
        if not is_library:
            self.enters_lock |= enters_lock(code)
            if changes_outside(code, module, shared):
                self._note(Sharing.STATE)
            if not (gives_generator or _DRAWING_METHODS.isdisjoint(code.co_names)):
                self._note(Sharing.DRAWS)
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                known = {name: variables[name] for name in inner.co_freevars if name in variables}
                self._read_code(inner, module, known, shared & set(inner.co_freevars))


def _torch_functions() -> dict[int, Sharing]:
    sharing_by_id = {}
    for names, sharing in ((_TORCH_DRAWING, Sharing.DRAWS), (_TORCH_SEEDING, Sharing.SEEDS)):
        for name in names.split():
            function = functools.reduce(module_attribute, name.split("."), sys.modules["torch"])
            sharing_by_id[id(function)] = sharing
    return sharing_by_id


def _is_searched(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] not in _NOT_SEARCHED
