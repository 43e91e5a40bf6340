"""Load a checkpoint of `Trainer` without having its weights or optimizer state whole in RAM.

Each function returns whether it did the loading. If not, the stock `Trainer` does it.
"""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from forebay.memory.weights import checkpoints
from forebay.memory.weights.loading import load_pickled
from forebay.memory.weights.offloading import fill, weights_of


def restore_weights(trainer: Any, folder: str) -> bool:
    """Load the weights in place. An adapter's checkpoint is small, and is left to PEFT."""
    files = (Path(folder, name) for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME))
    model, path = trainer.model, next((file for file in files if file.is_file()), None)
    if path is None:
        return False
    if weights := weights_of(model):
        fill(model, weights, checkpoints.match(model, path))
        return True
    is_special = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    is_special |= hasattr(model, "hf_quantizer") or trainer.is_distributed_loading_by_transformers
    if is_special or not isinstance(model, PreTrainedModel):
        return False
    # Some models are saved under other names than their own, which the stock Trainer passes over.
    for tensor, source in checkpoints.match(model, path).items():
        tensor.detach().copy_(source.load())
    return True


def restore_optimizer(trainer: Any, folder: str) -> bool:
    """Load the optimizer and the scheduler of a pooled model."""
    optimizer, scheduler = Path(folder, OPTIMIZER_NAME), Path(folder, SCHEDULER_NAME)
    weights = weights_of(trainer.model)
    if not (weights and optimizer.is_file() and scheduler.is_file()):
        return False
    trainer.optimizer.load_state_dict(load_pickled(optimizer, weights))
    trainer.lr_scheduler.load_state_dict(torch.load(scheduler, weights_only=True))
    return True
