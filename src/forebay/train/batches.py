"""Turns a loader's batch into a call of the model, and the model's output into scores."""

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from forebay.data.inference import TARGET_NAMES
from forebay.errors import UsageError
from forebay.loader.view import LoaderView
from forebay.train.class_axis import SECOND, axes_that_fit, axis_of_model
from forebay.train.host_copies import note_source, on_host
from forebay.train.modes import evaluating
from forebay.train.packed_rows import Separation
from forebay.train.signatures import Signature
from forebay.train.tensors import IGNORED, device_of
from forebay.train.token_batches import has_tokens, is_packed, predicted_labels, with_one_row

_CONDITIONS = ("class", "category", "cls")
"""In a batch, these fields are as often a model's input as its target."""
_TARGETS = (*(name for name in TARGET_NAMES if name not in _CONDITIONS), "mask")
_SAMPLE_PARAMETERS = ("batch", "sample", "samples")
_FOR_THE_LOSS = ("sample_weight", "sample_weights", "loss_weight", "loss_weights", "loss_mask")
_UNEXPECTED = re.compile(r"unexpected keyword argument '(\w+)'")


class Batch(NamedTuple):
    """A loader's batch, split into the model's input and the target."""

    x: Any
    """A tensor, several views, a dict, or `Keywords`."""
    y: Any
    """`None` if it has no target."""
    size: int
    """Its rows."""
    ids: Any = None
    """Its `input_ids`, if it is packed or comes from a loader with `max_tokens=`."""
    is_packed: bool = False
    """Whether samples share its rows."""
    held: int | None = None
    """How many samples it holds, if the loader has told."""

    @property
    def samples(self) -> int:
        return self.size if self.held is None else self.held


class Keywords(dict[str, Any]):
    """Fields that the model takes by name."""


class EachView(list[Any]):
    """The outputs of a model that takes one view at a time."""


def logits_of(output: Any) -> Any:
    """Return the output's `logits`, as transformers' models have, or else the output itself."""
    if isinstance(output, EachView):
        return EachView(map(logits_of, output))
    if isinstance(output, Mapping) and output.keys() == {"out"}:
        return output["out"]  # torchvision's segmentation models, without an auxiliary head
    logits = field_of(output, "logits")
    return output if logits is None else logits


def field_of(output: Any, name: str) -> Any:
    if isinstance(output, Tensor):
        return None
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def without_indices(batch: Any, view: LoaderView | None) -> Any:
    """Drop what `with_index=True` puts beside a dict with a target, lest it be taken for `y`."""
    is_pair = view and view.arguments["with_index"] and len(batch) == 2
    has_target = is_pair and isinstance(batch[0], Mapping) and batch[0].keys() & set(_TARGETS)
    return batch[0] if has_target else batch


def first_rows(value: Any, count: int) -> Any:
    if isinstance(value, Mapping):
        fields = {name: first_rows(part, count) for name, part in value.items()}
        return Keywords(fields) if isinstance(value, Keywords) else fields
    if isinstance(value, list | tuple) and all(isinstance(part, Tensor) for part in value):
        return [part[:count] for part in value]
    return value if value is None or getattr(value, "ndim", 1) == 0 else value[:count]


class ModelAdapter:
    """Splits batches, and passes them to one model in the form that its `forward` takes."""

    def __init__(self, model: nn.Module) -> None:
        self.device, self._model = device_of(model), model
        self._signature = Signature.of(model)
        self.is_compiled = any(
            "_orig_mod" in module._modules
            or module._compiled_call_impl is not None
            or hasattr(getattr(module, "forward", None), "_torchdynamo_orig_callable")
            for module in model.modules()
        )
        self._takes_views: bool | None = None
        self._class_axis: int | None = None
        self._refused: set[str] = set()
        """Fields that a wrapper with `**kwargs` handed to a model that does not take them."""
        self._harmless: set[str] = set()
        """Fields that were found to be of no use to the model or the loss."""

    @functools.cached_property
    def _separation(self) -> Separation:
        return Separation(self._model)

    def check_packing(self, rows: int, width: int) -> None:
        """Raise unless the model keeps apart the samples of packed batches of this shape."""

        def scores(fields: dict[str, Any]) -> Any:
            batch = self._split(fields, labelled=True)._replace(is_packed=True)
            return logits_of(self(self._model, batch))

        with self.uncompiled():
            self._separation.check(scores, rows, width)

    def split(self, batch: Any, *, labelled: bool = True, samples: int | None = None) -> Batch:
        """Split a batch and move it to the model's device, scaling uint8 inputs to 0..1.

        `samples` is given for a batch of a loader with `max_tokens=` or `pack_to=`, and no other.
        """
        if has_tokens(batch) and not len(batch["input_ids"]):
            return self._split(with_one_row(batch), labelled=labelled)._replace(size=0)
        if packed := is_packed(batch, is_ours=samples is not None):
            self.check_packing(*batch["input_ids"].shape)
        split = self._split(batch, labelled=labelled)
        if packed or (samples is not None and has_tokens(batch)):
            ids = self._moved(batch["input_ids"], scales=False)
            return split._replace(ids=ids, is_packed=packed, held=samples)
        return split

    def _split(self, batch: Any, *, labelled: bool) -> Batch:
        target = None
        if isinstance(batch, tuple | list) and len(batch) >= 1 + labelled:
            if labelled and len(batch) > 2:
                self._check_further_parts(batch)
            x, y = batch[0], self._moved(batch[1], scales=False) if labelled else None
        elif isinstance(batch, Mapping):
            x, y = dict(batch), None
            if target := next((name for name in _TARGETS if name in batch), None):
                y = self._moved(batch[target], scales=False)
                x[target] = _Moved(y)
        elif labelled:
            raise UsageError(
                f"fit needs batches of (x, y), or dicts, and got a {type(batch).__name__}."
            )
        else:
            x, y = batch, None
        if isinstance(x, Mapping):
            x = self._chosen(x, target, labelled=labelled)
        x = self._moved(x, scales=True)
        return Batch(x, y, len(y) if isinstance(y, Tensor) and y.ndim else _length(x))

    def _check_further_parts(self, batch: Any) -> None:
        """Refuse parts after `x` and `y` that may be inputs or targets. Sample ids are allowed."""
        may_be_input = self._takes_second_input() or (
            getattr(batch[1], "ndim", 0) > 1 and len(self._signature.names) > 1
        )
        for part in batch[2:]:
            if isinstance(part, Tensor) and (
                may_be_input or part.ndim > 1 or part.is_floating_point()
            ):
                raise UsageError(
                    f"The batch has {len(batch)} parts, and only the first would reach the model "
                    "and the second the loss.\nGive batches of (x, y), or dicts with the names of "
                    'the arguments of forward and the target as "labels".'
                )

    def _takes_second_input(self) -> bool:
        signature = self._signature
        inputs = {*signature.required, *signature.optional} - {"labels", "targets"}
        return bool(inputs.intersection(signature.names[1:2]))

    def _chosen(self, fields: Mapping[str, Any], target: str | None, *, labelled: bool) -> Any:
        """Select the fields that `forward` names, or else the one with features, or else all."""
        signature = self._signature
        inputs = {name: value for name, value in fields.items() if name != target}
        names = {*signature.names, *(() if signature.required else signature.inner_names)}
        chosen: Any
        if (names & inputs.keys()) - set(_TARGETS) or not signature.takes_position:
            chosen = Keywords(
                (name, value)
                for name, value in fields.items()
                if name in signature.names
                or (signature.takes_any_name and name not in self._refused)
            )
        elif set(signature.names[:1]) & set(_SAMPLE_PARAMETERS):
            return dict(fields)
        else:
            features = [name for name, value in inputs.items() if getattr(value, "ndim", 0) > 1]
            features = [name for name in features if name != "pixel_mask"]  # pad= adds it.
            if "x" not in inputs and len(features) != 1:
                return inputs
            first = "x" if "x" in inputs else features[0]
            others = {
                name: value
                for name, value in fields.items()
                if name != first
                and (name in signature.names[1:] or (signature.takes_any_name and signature.names))
                and name not in self._refused
            }
            if not others:
                self._check_left_out(inputs, {first, *signature.names[:1]}, labelled=labelled)
                return inputs[first]
            chosen = Keywords({signature.names[0]: inputs.pop(first), **others})
        self._check_left_out(inputs, chosen, labelled=labelled)
        return chosen

    def _check_left_out(self, fields: Mapping[str, Any], given: Any, *, labelled: bool) -> None:
        for name, value in fields.items():
            if name in given or name in self._harmless or not hasattr(value, "ndim"):
                continue
            if labelled and name in _FOR_THE_LOSS:
                raise UsageError(
                    f"The batch has the field {name!r}, which neither the model's forward nor the "
                    f"loss would get.\nLet forward take {name}= and return the `loss`, or leave "
                    "the field out of the batch."
                )
            if value.ndim > 1 and (
                meant := self._signature.meant_by(name, {*given, *_TARGETS[:-1]})
            ):
                raise UsageError(
                    f"The batch has the field {name!r}, which the model's forward does not take, "
                    f"and nothing for its argument {meant!r}.\nRename the field to {meant!r}, or "
                    "leave it out of the batch."
                )
            self._harmless.add(name)

    def _moved(self, value: Any, *, scales: bool) -> Any:
        if isinstance(value, np.ndarray):
            value = torch.as_tensor(value)
        if isinstance(value, Tensor):
            source, value = value, value.to(self.device, non_blocking=True)
            if not value.is_floating_point():
                note_source(value, source)
            return value / 255 if scales and value.dtype == torch.uint8 else value
        if isinstance(value, _Moved):
            return value.target
        if isinstance(value, Mapping):
            fields = {
                name: self._moved(part, scales=scales and not str(name).endswith(("mask", "_ids")))
                for name, part in value.items()
            }
            return Keywords(fields) if isinstance(value, Keywords) else fields
        if not isinstance(value, list | tuple):
            return value
        if value and isinstance(value[0], int | float):
            return self._moved(torch.as_tensor(value), scales=scales)
        return [self._moved(part, scales=scales) for part in value]

    def __call__(self, module: nn.Module, batch: Batch) -> Any:
        """Call the model. Views are passed as a list or, if it rejects a list, one at a time."""
        x = batch.x
        if batch.is_packed:
            if isinstance(x, Keywords):
                x = Keywords(x | self._separation.keywords)
            with self._separation.uncached():
                return self(module, batch._replace(x=x, is_packed=False))
        if not isinstance(x, list):
            return self._call_by_name(module, x) if isinstance(x, Keywords) else module(x)
        if len(x) == len(self._signature.required) > 1:
            return module(*x)
        if self._takes_views is None:
            try:
                output = module(x)
            except (TypeError, AttributeError):
                are_views = all(len(view) == batch.size for view in x)
                if not are_views or x[0].ndim == 3 == len(x[0]) == len(x):
                    raise UsageError(
                        "The samples differ in size. End the transform with a crop or a resize, "
                        "or give the loader pad= or buckets=."
                    ) from None
                if self._takes_second_input() and any(view.ndim < 4 for view in x):
                    raise UsageError(
                        f"The batch's input is a list of {len(x)} tensors, which may be views of "
                        "each sample or further arguments of forward.\nGive dicts with the names "
                        "of the arguments or, for views, let forward take the list."
                    ) from None
                self._takes_views = False
            else:
                self._takes_views = True
                return output
        return module(x) if self._takes_views else EachView(map(module, x))

    def _call_by_name(self, module: nn.Module, fields: Keywords) -> Any:
        """Call with keywords, dropping any that the model inside a `**kwargs` wrapper rejects."""
        try:
            return module(**fields)
        except TypeError as error:
            match = _UNEXPECTED.search(str(error))
            if not match or match[1] not in fields or match[1] in self._signature.inner_names:
                raise
        name = match[1]
        self._check_left_out({name: fields.pop(name)}, fields, labelled=True)
        self._refused.add(name)
        return self._call_by_name(module, fields)

    def class_axis(self, batch: Batch, scores: Tensor) -> int:
        """Return the axis of `scores` that holds the classes, 1 or -1. The answer is cached."""
        if scores.ndim <= 2:
            return SECOND
        if self._class_axis is None:
            axes = axes_that_fit(scores, batch.y)
            self._class_axis = axes[0] if len(axes) == 1 else self._axis_of_model(batch, scores)
        return self._class_axis

    def _axis_of_model(self, batch: Batch, scores: Tensor) -> int:
        def call(x: Any) -> Any:
            logits = logits_of(self(self._model, batch._replace(x=x)))
            return logits[0] if isinstance(logits, EachView) else logits

        with evaluating(self._model, "float32"), self.uncompiled():
            return axis_of_model(self._model, call, batch.x, scores)

    def uncompiled(self) -> contextlib.AbstractContextManager[Any]:
        if not self.is_compiled:
            return contextlib.nullcontext()
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]

    def counted(self, batch: Batch) -> int:
        """Count the labelled tokens that the model predicts, or else the samples."""
        y = batch.y
        if not isinstance(y, Tensor) or y.ndim != 2 or y.is_floating_point():
            return batch.size
        return int((predicted_labels(self._model, batch.ids, on_host(y)) != IGNORED).sum())


class _Moved(NamedTuple):
    """Marks a target that is already on the device, and that the model may take as input too."""

    target: Any


def _length(x: Any) -> int:
    if isinstance(x, Mapping) and "input_ids" in x:  # There may be more images than samples.
        return _length(x["input_ids"])
    if isinstance(x, Mapping | list):
        return max(map(_length, x.values() if isinstance(x, Mapping) else x), default=0)
    return len(x) if isinstance(x, Tensor) and x.ndim else 0
