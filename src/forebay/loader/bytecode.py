"""Read from a function's bytecode which objects it names, and whether it changes any of them."""

import dis
import functools
import itertools
import sys
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

_VARIABLE_LOADS = "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST"
_STORES = "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR"
_ADDING_METHODS = {"add", "append", "appendleft", "extend"}
_CHANGING_METHODS = {
    *("clear", "insert", "pop", "popitem", "popleft", "remove", "reverse", "setdefault"),
    *("fill", "paste", "sort", "update"),
    *("execute", "extractfile", "grab", "read", "readline", "seek"),
}


class _Instruction(NamedTuple):
    operation: str
    argument: Any
    start: tuple[int | None, int | None]
    """The line and column where its expression starts. All of `self.a[i].b` start at `self`."""


def named_values(
    code: types.CodeType, module: dict[str, Any], variables: dict[str, Any]
) -> Iterator[Any]:
    """Resolve dotted names such as `np.random.rand`. Imports in the code join `variables`."""
    value = imported = None
    for operation, name, _ in _instructions(code):
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and issubclass(type(value), types.ModuleType):
            value = module_attribute(value, name)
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
            value = module_attribute(imported, name)


def changes_outside(code: types.CodeType, module: dict[str, Any], shared: set[str]) -> bool:
    """Whether the code changes a global, `self`, or one of the `shared` variables of its closure.

    Adding to a list or a set that the code never reads, such as a log, does not count.
    """
    outside, loads, additions = {"self", *shared}, Counter[str](), Counter[str]()
    roots: dict[Any, str] = {}
    """The outside variable with which each expression starts."""
    for last, (operation, name, start) in itertools.pairwise(_instructions(code)):
        if operation == "STORE_GLOBAL" or (operation == "STORE_DEREF" and name in shared):
            return True
        if operation in _STORES and start in roots:
            return True
        # The result of a call is a new object, and a module's functions are not its methods.
        root = None if last.operation.startswith("CALL") else roots.get(last.start)
        is_on_outside = root is not None and type(module.get(root)) is not types.ModuleType
        if operation == "STORE_FAST":
            is_alias = is_on_outside and last.operation.startswith("LOAD_")
            (outside.add if is_alias else outside.discard)(name)
        elif operation.startswith(_VARIABLE_LOADS):
            loads[name] += 1
            if operation == "LOAD_GLOBAL" or name in outside:
                roots[start] = name
        elif operation == "LOAD_ATTR":
            loads[name] += 1
        elif is_on_outside and operation == "LOAD_METHOD" and last.argument != "self":
            is_in_place = name.endswith("_") and not name.endswith("__")
            if is_in_place or name in _CHANGING_METHODS:
                return True
            if name in _ADDING_METHODS and last.operation.startswith("LOAD_"):
                additions[last.argument] += 1
        elif is_on_outside and type(name) is tuple and name[-1:] == ("out",):  # A call's keywords.
            return True
    return any(loads[name] > times for name, times in additions.items())


def enters_lock(code: types.CodeType) -> bool:
    """Whether the code calls `acquire`, or has a `with` on an object that it did not just make."""
    operations = (op.operation for op in _instructions(code) if op.operation != "COPY")
    return "acquire" in code.co_names or any(
        operation in ("BEFORE_WITH", "LOAD_SPECIAL") and last.startswith("LOAD_")
        for last, operation in itertools.pairwise(operations)
    )


@functools.lru_cache(4096)
def _instructions(code: types.CodeType) -> list[_Instruction]:
    """The instructions, in a form that is the same for all versions of Python."""
    instructions = []
    for raw in dis.get_instructions(code):
        operation, argument, span = raw.opname, raw.argval, raw.positions or dis.Positions()
        if operation == "KW_NAMES":
            argument = code.co_consts[raw.arg or 0]
        elif operation == "LOAD_ATTR" and "NULL|self" in raw.argrepr:
            operation = "LOAD_METHOD"
        elif "FAST" in operation and type(argument) is tuple:  # Python 3.13 joins two in one.
            operation, argument = "LOAD_FAST" if "LOAD" in operation else "STORE_FAST", argument[-1]
        if operation != "EXTENDED_ARG":
            instructions.append(_Instruction(operation, argument, (span.lineno, span.col_offset)))
    return instructions


def module_attribute(module: Any, name: str) -> Any:
    """Look up an attribute without `getattr`, which could import a lazy submodule or warn."""
    return getattr(module, "__dict__", {}).get(name)
