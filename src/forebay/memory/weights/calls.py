"""One call of an operator, and the tensors among its arguments."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from forebay.memory.schemas import Schema
from forebay.memory.weights.views import StorageView


class Call:
    """An operator with its arguments, among which `pooled` and `ordinary` are the tensors."""

    def __init__(self, func: Any, schema: Schema, args: Any, kwargs: dict[str, Any]) -> None:
        self.func, self.schema, self.args, self.kwargs = func, schema, args, kwargs
        self.pooled: list[StorageView] = []
        self.ordinary: list[Tensor] = []
        self._sort(args)
        if kwargs:
            self._sort(kwargs.values())

    def _sort(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, StorageView):
                self.pooled.append(value)
            elif isinstance(value, Tensor):
                self.ordinary.append(value)
            elif type(value) is list:
                self._sort(value)

    def written(self) -> list[Tensor]:
        """Return the tensors that the operator is known to write to."""
        found: list[Any] = []
        for position, name in self.schema.written:
            value = self.args[position] if position < len(self.args) else self.kwargs.get(name)
            if value is not None:
                found += value if type(value) is list else [value]
        return found

    def run(self, replacements: Mapping[int, Any]) -> Any:
        """Call it with other arguments for those whose `id` is in `replacements`."""
        args, kwargs = replace_arguments(self.args, self.kwargs, replacements)
        return self.func(*args, **kwargs)

    def shaped_result(self, tensor: Tensor) -> Any:
        """Return the result of an element-wise operator in the form that its schema has."""
        if self.schema.returns_nothing:
            return None
        return [tensor] if self.schema.takes_lists else tensor

    def at(self, position: int) -> "Call":
        """Return the call of an operator that takes lists, for one position in them."""

        def one(name: str, value: Any) -> Any:
            is_list = type(value) is list or name == "scalars"
            return value[position : position + 1] if is_list else value

        args = list(map(one, self.schema.arguments, self.args))
        kwargs = {name: one(name, value) for name, value in self.kwargs.items()}
        return Call(self.func, self.schema, args, kwargs)


def replace_arguments(
    args: Iterable[Any], kwargs: dict[str, Any], replacements: Mapping[int, Any]
) -> tuple[list[Any], dict[str, Any]]:
    find = replacements.get
    if kwargs:
        values = replace_arguments(kwargs.values(), {}, replacements)[0]
        kwargs = dict(zip(kwargs, values, strict=True))
    replaced = []
    for value in args:
        if type(value) is list:
            replaced.append([find(id(item), item) for item in value])
        else:
            replaced.append(find(id(value), value))
    return replaced, kwargs


def map_results(result: Any, change: Any) -> Any:
    """Apply `change` to all that an operator returned.

    torch's `tree_map` leaves a cycle, which would hold every tensor until Python collects it.
    """
    if type(result) in (list, tuple):
        return type(result)(map_results(each, change) for each in result)
    return change(result)
