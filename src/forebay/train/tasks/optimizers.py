from typing import Any

import torch
from torch import nn

from forebay.train.lr_schedules import cosine

RATES = {"adamw": 1e-3, "sgd": 1e-2}
WEIGHT_DECAYS = {"adamw": 1e-2, "sgd": 5e-4}

_MOMENTUM = 0.9
# The epoch from which each share of the first rate holds, counted from 0.
_ALEXNET_RATES = {0: 1, 18: 0.5, 29: 0.1, 43: 0.05, 52: 0.01}
_ALEXNET_DECAY_EPOCHS = 29


def _in_thirds(group: dict[str, Any], share: float, epochs: float) -> None:
    group["lr"] = group["initial_lr"] * 0.1 ** int(3 * share)


def _alexnet(group: dict[str, Any], share: float, epochs: float) -> None:
    start = max(epoch for epoch in _ALEXNET_RATES if epoch <= epochs)
    group["lr"] = group["initial_lr"] * _ALEXNET_RATES[start]
    if epochs >= _ALEXNET_DECAY_EPOCHS:
        group["weight_decay"] = 0.0


def _constant(group: dict[str, Any], share: float, epochs: float) -> None:
    group["lr"] = group["initial_lr"]


SCHEDULES = {"cosine": cosine, "step": _in_thirds, "alexnet": _alexnet, "constant": _constant}


def build_optimizer(
    name: str, model: nn.Module, rate: float, weight_decay: float
) -> torch.optim.Optimizer:
    if name == "sgd":
        return torch.optim.SGD(model.parameters(), rate, _MOMENTUM, weight_decay=weight_decay)
    return torch.optim.AdamW(model.parameters(), rate, weight_decay=weight_decay, fused=True)
