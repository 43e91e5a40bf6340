"""Turn a `Loader`'s batches into the keyword arguments of a transformers model."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.trainer_utils import unwrap_peft_model

from forebay.errors import UsageError
from forebay.loader.containers import each_array
from forebay.loader.view import LoaderView
from forebay.train.batches import logits_of
from forebay.train.packed_rows import Separation
from forebay.train.signatures import Signature
from forebay.train.tensors import IGNORED


class Shifted(dict[str, Any]):
    """Inputs whose labels are one token ahead already. `Trainer` keeps a batch's type."""


class StandIn(dict[str, Any]):
    """Inputs that count for nothing, for a rank that has no sample in a step.

    The rank must still run the model, because the others wait for it there.
    """


class Tokens(dict[str, Any]):
    """Inputs from a loader with `max_tokens=` or `pack_to=`, which count by their labels."""


class _TokensStandIn(Tokens, StandIn):
    pass


def stand_in(inputs: dict[str, Any]) -> StandIn:
    return _TokensStandIn(inputs) if isinstance(inputs, Tokens) else StandIn(inputs)


def is_trls(trainer: Any) -> bool:
    """Whether a trainer derives from one of TRL's."""
    return any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


def as_counted(inputs: Any) -> Any:
    """The inputs from which `Trainer` counts the right number of labels."""
    if isinstance(inputs, StandIn) and isinstance(labels := inputs.get("labels"), Tensor):
        return {"labels": labels, "shift_labels": torch.full((1,), IGNORED, device=labels.device)}
    return inputs | {"shift_labels": inputs["labels"]} if isinstance(inputs, Shifted) else inputs


class InputMaker:
    """Names the fields of batches for the model of a `Trainer`."""

    def __init__(self, trainer: Any, view: LoaderView) -> None:
        model = unwrap_peft_model(trainer.model)
        parameters = inspect.signature(model.forward).parameters
        self._main = getattr(model, "main_input_name", None) or next(iter(parameters))
        self._label = trainer.label_names[0] if len(trainer.label_names) == 1 else "labels"
        self._is_transformers = isinstance(model, PreTrainedModel)
        self._may_shift = self._label == "labels" and not (
            self._is_transformers and model.config.is_encoder_decoder
        )
        self._takes_shift_labels = trainer.model_accepts_loss_kwargs or "shift_labels" in parameters
        self._has_token_windows, self._rule = view.has_token_windows, view.rule
        self._model, self._rows = trainer.model, view.batching.batch_size
        self._separation = Separation(trainer.model)
        self._is_double = any(each.dtype == torch.float64 for each in model.parameters())
        self._needs_mask = is_trls(trainer)  # TRL counts the tokens that it has seen by the mask.
        self._kept = None
        if trainer.args.remove_unused_columns:
            self._kept = {*parameters, *trainer.label_names, "labels", "shift_labels"}

    def __call__(self, batch: Any) -> dict[str, Any]:
        batch = each_array(batch, torch.as_tensor)
        if isinstance(batch, Mapping):
            inputs = self._named(batch)
        elif isinstance(batch, Tensor):
            inputs = {self._main: batch}
        elif isinstance(batch, tuple | list) and len(batch) == 2:
            inputs = self._paired(*batch)
        else:
            raise UsageError(
                "hf.Trainer takes batches that are a dict, a pair (x, y) or one tensor, and this "
                f"loader's is {batch!r:.80}.\nGive the loader a collate= that returns a dict of "
                "the model's arguments."
            )
        has_mask = "attention_mask" in inputs or "position_ids" in inputs
        if self._needs_mask and "input_ids" in inputs and not has_mask:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        pixels = inputs.get("pixel_values")
        if self._is_transformers and isinstance(pixels, Tensor) and pixels.dtype == torch.uint8:
            raise UsageError(
                "The loader's images are uint8, and the model takes normalized floats.\nGive the "
                "loader the model's image processor as its transform, or end the transform with "
                "T.ToTensor() and T.Normalize(...)."
            )
        if self._rule.pack_to:
            inputs.pop("attention_mask", None)  # With one, transformers ignores the boundaries.
            inputs |= self._separation.keywords
        return Tokens(inputs) if self._rule.token_limit else inputs

    def check_packing(self) -> None:
        """Raise if the loader packs samples into rows, and the model does not keep them apart."""

        def scores(fields: dict[str, Any]) -> Any:
            inputs = self(fields)
            if "labels" not in Signature.of(self._model).names:  # They are for a separate loss.
                inputs.pop("labels", None)
            return logits_of(self._model(**inputs))

        if self._rule.pack_to:
            self._separation.check(scores, self._rows, self._rule.pack_to)

    def _named(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        inputs = dict(batch)
        for name in ("label", "label_ids"):  # transformers' default collator renames these.
            if name in inputs and "labels" not in inputs and name != self._label:
                inputs["labels"] = inputs.pop(name)
        if self._kept is not None:
            inputs = {name: value for name, value in inputs.items() if name in self._kept}
        if not inputs.keys() - {self._label}:
            raise UsageError(
                f"The loader's batches have the fields {list(batch)}, and none is an input of the "
                f"model.\nName its input {self._main!r}, in a transform or in collate=."
            )
        # numpy makes float64 of Python's floats, where transformers' default collator has float32.
        labels = inputs.get("labels")
        if isinstance(labels, Tensor) and labels.dtype == torch.float64 and not self._is_double:
            inputs["labels"] = labels.float()
        return inputs

    def _paired(self, x: Any, y: Any) -> dict[str, Any]:
        if isinstance(x, Mapping):
            inputs = self._named({**x, self._label: y})
        else:
            inputs = self._named({self._main: x, self._label: y})
        if not (self._may_shift and self._is_shifted(inputs.get(self._main), y)):
            return inputs
        y = y.contiguous()
        return Shifted(
            inputs, labels=y, **({"shift_labels": y} if self._takes_shift_labels else {})
        )

    def _is_shifted(self, x: Any, y: Any) -> bool:
        """The tokens decide, since any dataset may shift and a transform may undo it."""
        if not all(isinstance(each, Tensor) and each.ndim == 2 for each in (x, y)):
            return False
        if x.shape != y.shape or x.is_floating_point() or y.is_floating_point():
            return False
        is_ignored = y == IGNORED
        ahead = ((y[:, :-1] == x[:, 1:]) | is_ignored[:, :-1]).all()
        level = ((y == x) | is_ignored).all()
        is_ahead, is_level = map(bool, torch.stack([ahead, level]).tolist())  # One wait for a GPU.
        return self._has_token_windows if is_ahead == is_level else is_ahead


@contextlib.contextmanager
def loss_without_shift(
    trainer: Any, model: nn.Module, labels: Tensor, label_count: Any
) -> Iterator[None]:
    """Keep the model and the label smoother from shifting labels that are shifted already.

    Not every causal model passes `shift_labels` on to its loss function, and some compute their
    loss without one. For those, the loss is computed again from the logits.
    """
    inner, smoother, was_called = unwrap_peft_model(trainer.model), trainer.label_smoother, False

    def smooth(outputs: Any, labels: Tensor, shift_labels: bool = False, **options: Any) -> Any:
        return smoother(outputs, labels, **options)

    def loss_function(*arguments: Any, **options: Any) -> Any:
        nonlocal was_called
        was_called = True
        given = options["labels"] if "labels" in options else arguments[1]
        return original(*arguments, **options | {"shift_labels": given})

    def recompute(_model: nn.Module, _inputs: Any, output: Any) -> None:
        if was_called or not (isinstance(output, dict) and {"loss", "logits"} <= output.keys()):
            return
        logits, count = output["logits"], label_count if trainer.model_accepts_loss_kwargs else None
        output["loss"] = ForCausalLMLoss(
            logits.contiguous(), labels, logits.shape[-1], count, shift_labels=labels
        )

    with contextlib.ExitStack() as stack:
        if smoother is not None:
            stack.enter_context(replaced(trainer, "label_smoother", smooth))
        if isinstance(inner, PreTrainedModel):
            original = inner.loss_function
            stack.enter_context(replaced(inner, "_loss_function", loss_function))
            stack.enter_context(model.register_forward_hook(recompute))
        yield


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object another value of an attribute, for the length of a block."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
