"""Refuse the devices on which a `Trainer` cannot run a pooled model or a token loader."""

from typing import Any

import torch
from torch import nn

from forebay.errors import UsageError
from forebay.memory.weights.offloading import weights_of


def check_pool_device(model: nn.Module, device: torch.device) -> None:
    """Raise before `Trainer` moves a model, which would copy its weights out of the pool."""
    if not (weights := weights_of(model)):
        return
    if weights.device != torch.empty(0, device=device).device:  # "cuda" names the current GPU.
        on_cpu = ", or TrainingArguments(use_cpu=True)" if weights.device.type == "cpu" else ""
        raise UsageError(
            f"The model's pool is for {weights.device}, and the Trainer runs on {device}.\n"
            f'Give the model fb.Pool(size, device="{device}"){on_cpu}.'
        )


def refuse_data_parallel(args: Any, what: str) -> None:
    """`Trainer` takes `DataParallel` by itself, if one process sees several GPUs."""
    if args.n_gpu > 1:
        raise UsageError(
            f"The Trainer sees {args.n_gpu} GPUs and would use DataParallel, which cannot {what}.\n"
            f"Start the program with torchrun --nproc-per-node {args.n_gpu}, or set "
            "CUDA_VISIBLE_DEVICES=0 for one GPU."
        )
