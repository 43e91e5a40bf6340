import difflib
import inspect
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import nn

_Parameter = inspect.Parameter
_LEAST_LIKENESS = 0.8


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of `torch.compile`, data parallelism and PEFT."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    if "_orig_mod" in model._modules:
        return unwrapped(model.get_submodule("_orig_mod"))
    if hasattr(type(model), "get_base_model"):
        return unwrapped(model.get_base_model())  # type: ignore[operator]
    return model


def _parameters(module: nn.Module) -> list[_Parameter]:
    if (schema := getattr(getattr(module, "forward", None), "schema", None)) is not None:
        return [  # TorchScript.
            _Parameter(
                arg.name,
                _Parameter.POSITIONAL_OR_KEYWORD,
                default=arg.default_value if arg.has_default_value() else _Parameter.empty,
            )
            for arg in schema.arguments[1:]
        ]
    try:
        return list(inspect.signature(module.forward).parameters.values())
    except (AttributeError, ValueError):
        return []


def _is_named(parameter: _Parameter) -> bool:
    return parameter.kind not in (_Parameter.VAR_KEYWORD, _Parameter.VAR_POSITIONAL)


def _names_inside(module: nn.Module) -> Iterator[str]:
    """The names taken by the modules that a wrapper with `**kwargs` may hand its arguments to."""
    for child in map(unwrapped, module.children()):
        parameters = _parameters(child)
        yield from (arg.name for arg in parameters if _is_named(arg))
        if not any(map(_is_named, parameters)):
            yield from _names_inside(child)


@dataclass(frozen=True)
class Signature:
    """The arguments of a model's `forward`, seen through any wrappers around the model."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    optional: tuple[str, ...]
    """The arguments that default to `None`, as inputs that may be absent do."""
    takes_any_name: bool
    takes_position: bool
    inner_names: frozenset[str]
    """The names that the modules inside take, if `forward` has `**kwargs`."""

    @classmethod
    def of(cls, model: nn.Module) -> "Signature":
        parameters = _parameters(model := unwrapped(model))
        named, kinds = list(filter(_is_named, parameters)), {arg.kind for arg in parameters}
        takes_any_name = _Parameter.VAR_KEYWORD in kinds
        return cls(
            tuple(arg.name for arg in named),
            tuple(arg.name for arg in named if arg.default is _Parameter.empty),
            tuple(arg.name for arg in named if arg.default is None),
            takes_any_name,
            kinds != {_Parameter.VAR_KEYWORD},
            frozenset(_names_inside(model) if takes_any_name else ()),
        )

    def meant_by(self, field: str, given: Collection[str]) -> str | None:
        """An optional argument that is not `given`, and whose name is nearly that of `field`."""
        unfilled = [name for name in self.optional if name not in given]
        for name in unfilled:
            shorter, longer = sorted((set(name.split("_")), set(field.split("_"))), key=len)
            if shorter <= longer:
                return name
        return next(iter(difflib.get_close_matches(field, unfilled, 1, _LEAST_LIKENESS)), None)
