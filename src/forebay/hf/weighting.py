"""Weights the losses of a token loader's batches by their labels.

`Trainer` does so only for a model that divides by `num_items_in_batch`, and it counts each row's
first label for causal models that it does not recognise, such as GPT-2. Here every model gives the
mean over its batch, which is then weighted by the batch's share of the step's labels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from forebay.hf.inputs import StandIn, Tokens, is_trls
from forebay.train.tensors import IGNORED
from forebay.train.token_batches import predicted_labels


def is_weighted(inputs: Any) -> bool:
    return isinstance(inputs, Tokens) and isinstance(inputs.get("labels"), Tensor)


def label_count(trainer: Any, inputs: dict[str, Any]) -> Tensor:
    """Count the labels that a batch's loss is a mean over."""
    labels = predicted_labels(trainer.model, inputs.get("input_ids"), inputs["labels"])
    return (labels != IGNORED).sum() * (not isinstance(inputs, StandIn))


def step_count(trainer: Any, batches: list[Any], device: torch.device) -> Tensor:
    count = torch.stack([label_count(trainer, inputs) for inputs in batches]).sum().to(device)
    if trainer.args.average_tokens_across_devices and trainer.args.world_size > 1:
        count = trainer.accelerator.gather(count).sum()
    return count


def weighted_loss(
    trainer: Any, compute: Callable[..., Any], inputs: dict[str, Any], total: Any, *, is_step: bool
) -> tuple[Tensor, Any]:
    """Return a batch's part of the mean over `total` labels, and the outputs if there are any.

    `compute` is the next `compute_loss`, and takes the inputs and `num_items_in_batch`.
    """
    count = label_count(trainer, inputs)
    total = (count if total is None else torch.as_tensor(total)).clamp(min=1)
    if is_trls(trainer) or trainer.compute_loss_func is not None:  # These divide by the total.
        loss, outputs = compute(inputs, total)
        loss = loss * (not isinstance(inputs, StandIn))
    else:
        # A mean over no label is NaN, whatever its weight. An `if` would wait for a GPU.
        labels = inputs["labels"]
        inputs = type(inputs)(inputs, labels=labels.where(count > 0, labels.clamp(min=0)))
        loss, outputs = compute(inputs, None)
        ranks = trainer.args.world_size if trainer.args.average_tokens_across_devices else 1
        loss = loss * (count * ranks / total).to(loss.device)
    is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
    if is_scaled is None:
        is_scaled = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
    if is_step and not is_scaled:  # `Trainer` will divide by the number of batches.
        loss = loss * trainer.current_gradient_accumulation_steps
    return loss, outputs
