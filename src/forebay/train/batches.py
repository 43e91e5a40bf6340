"""From a loader's batch to a call of the model, and from what that returns to scores."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from forebay.errors import UsageError
from forebay.train.tensors import IGNORED, device_of

_TARGETS = ("labels", "label", "y", "target", "targets", "mask")
_WHOLE_SAMPLES = ("batch", "sample", "samples")


class Batch(NamedTuple):
    x: Any
    """A tensor, several views, a dict, or `Keywords`."""
    y: Any
    """`None` if it has no target."""
    size: int


class Keywords(dict[str, Any]):
    """Fields that the model takes by name."""


class EachView(list[Any]):
    """The outputs of a model that takes one view at a time."""


def logits_of(output: Any) -> Any:
    """Of an object that has them, as transformers' models return. Anything else is itself."""
    if isinstance(output, EachView):
        return EachView(map(logits_of, output))
    found = _part(output, "logits")
    return output if found is None else found


def own_loss(output: Any) -> Tensor | None:
    return _part(output, "loss")  # type: ignore[no-any-return]


def _part(output: Any, name: str) -> Any:
    if isinstance(output, Tensor):
        return None
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def first_rows(value: Any, count: int) -> Any:
    if isinstance(value, Mapping):
        fields = {name: first_rows(each, count) for name, each in value.items()}
        return Keywords(fields) if isinstance(value, Keywords) else fields
    if isinstance(value, list | tuple) and all(isinstance(each, Tensor) for each in value):
        return [each[:count] for each in value]
    return value if value is None or getattr(value, "ndim", 1) == 0 else value[:count]


class ModelAdapter:
    """Knows how one model takes its batches."""

    def __init__(self, model: nn.Module) -> None:
        self.device, self._model = device_of(model), getattr(model, "_orig_mod", model)
        self._takes_views: bool | None = None

    @functools.cached_property
    def _parameters(self) -> list[str]:
        try:
            return list(inspect.signature(self._model.forward).parameters)
        except ValueError:  # TorchScript.
            return []

    def split(self, batch: Any, *, labelled: bool = True) -> Batch:
        """On the model's device, with uint8 inputs scaled to 0..1."""
        if isinstance(batch, tuple | list) and len(batch) >= 1 + labelled:
            x, y = batch[0], self._moved(batch[1], scales=False) if labelled else None
        elif isinstance(batch, Mapping):
            name = next((name for name in _TARGETS if name in batch), None)
            x, y = batch, self._moved(batch[name], scales=False) if name else None
            x = {key: value for key, value in x.items() if key != name or key in self._parameters}
            if name in x:
                x[name] = _Moved(y)
        elif labelled:
            raise UsageError(
                f"fit needs batches of (x, y), or dicts, and got a {type(batch).__name__}."
            )
        else:
            x, y = batch, None
        x = self._moved(self._chosen(x) if isinstance(x, Mapping) else x, scales=True)
        return Batch(x, y, len(y) if isinstance(y, Tensor) and y.ndim else _length(x))

    def _chosen(self, fields: Mapping[str, Any]) -> Any:
        """The fields that `forward` names; else the one that has features; else all."""
        named = Keywords({key: value for key, value in fields.items() if key in self._parameters})
        if named.keys() - set(_TARGETS):
            return named
        fields = {name: value for name, value in fields.items() if not isinstance(value, _Moved)}
        if set(self._parameters[:1]) & set(_WHOLE_SAMPLES):
            return fields
        inputs = [value for value in fields.values() if getattr(value, "ndim", 0) > 1]
        return fields.get("x", inputs[0] if len(inputs) == 1 else fields)

    def _moved(self, value: Any, *, scales: bool) -> Any:
        if isinstance(value, np.ndarray):
            value = torch.as_tensor(value)
        if isinstance(value, Tensor):
            value = value.to(self.device, non_blocking=True)
            return value / 255 if scales and value.dtype == torch.uint8 else value
        if isinstance(value, _Moved):
            return value.target
        if isinstance(value, Mapping):
            fields = {name: self._moved(each, scales=scales) for name, each in value.items()}
            return Keywords(fields) if isinstance(value, Keywords) else fields
        if not isinstance(value, list | tuple):
            return value
        if value and isinstance(value[0], int | float):
            return self._moved(torch.as_tensor(value), scales=scales)
        return [self._moved(each, scales=scales) for each in value]

    def __call__(self, module: nn.Module, batch: Batch) -> Any:
        """Views go to the model as a list or, if it cannot take one, in turn."""
        x = batch.x
        if not isinstance(x, list):
            return module(**x) if isinstance(x, Keywords) else module(x)
        if self._takes_views is None:
            try:
                output = module(x)
            except (TypeError, AttributeError):
                are_views = all(len(view) == batch.size for view in x)
                if not are_views or x[0].ndim == 3 == len(x[0]) == len(x):
                    raise UsageError(
                        "The samples differ in size. End the transform with a crop or a resize."
                    ) from None
                self._takes_views = False
            else:
                self._takes_views = True
                return output
        return module(x) if self._takes_views else EachView(map(module, x))

    def counted(self, batch: Batch) -> int:
        """What the model's own loss is a mean over: the tokens that have a label, or samples."""
        y, model = batch.y, self._model
        if not isinstance(y, Tensor) or y.ndim != 2 or y.is_floating_point():
            return batch.size
        is_causal = getattr(model, "generation_config", None) and not getattr(
            getattr(model, "config", None), "is_encoder_decoder", True
        )
        return int((y[:, bool(is_causal) :] != IGNORED).sum())


class _Moved(NamedTuple):
    """A target that the model may take too."""

    target: Any


def _length(x: Any) -> int:
    if isinstance(x, Mapping | list):
        return max(map(_length, x.values() if isinstance(x, Mapping) else x), default=0)
    return len(x) if isinstance(x, Tensor) and x.ndim else 0
