"""The optimiser's side of a run: gradients weighted by real counts, over batches and ranks."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from forebay.memory.weights.tensor import in_order
from forebay.train.criterion import BatchLoss, Criterion
from forebay.train.evaluation import autocast
from forebay.train.ranks import Ranks
from forebay.train.tensors import device_of

Schedule: TypeAlias = Callable[[dict[str, Any], float, float], None]
"""Sets a group of parameters' rates from the share of the run that is done, and the epochs."""


def cosine(group: dict[str, Any], share: float, epochs: float) -> None:
    group["lr"] = group["initial_lr"] * (1 + math.cos(math.pi * share)) / 2


class Stepper:
    def __init__(
        self,
        model: nn.Module,
        criterion: Criterion,
        optimizer: Optimizer,
        schedule: Schedule | LRScheduler,
        precision: str,
        ranks: Ranks,
        offload: contextlib.AbstractContextManager[Any] | None = None,
    ) -> None:
        self.model = model.module if isinstance(model, DistributedDataParallel) else model
        self.device, self.optimizer, self.criterion = device_of(model), optimizer, criterion
        self._scheduler = schedule if isinstance(schedule, LRScheduler) else None
        self._schedule = None if isinstance(schedule, LRScheduler) else schedule
        self._precision, self._ranks = precision, ranks
        self._offload = offload or contextlib.nullcontext()
        self._scaler = torch.GradScaler(self.device.type) if precision == "float16" else None
        self._parallel = model if isinstance(model, DistributedDataParallel) else None
        if ranks.size > 1 and self._parallel is None:
            self._parallel = DistributedDataParallel(model)
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self._unit = 0.0
        self.discard()

    def discard(self) -> None:
        """Forget the batches since the last step."""
        self.optimizer.zero_grad()
        self.samples = self.batches = 0
        self.summed_loss = self.weight = 0.0
        self.sums = 0
        """How many of the batches' losses are sums, and not means."""

    def backward(self, x: Tensor, y: Tensor, *, is_last: bool) -> None:
        """Add a batch's gradient. Ranks exchange theirs with the last batch of a step."""
        parallel = self._parallel
        with parallel.no_sync() if parallel and not is_last else contextlib.nullcontext():
            with self._offload, autocast(self.device, self._precision):
                scores = (parallel or self.model)(x)
                # A rank with no sample must still take part in the exchange.
                loss = self.criterion(scores, y) if len(y) else BatchLoss(scores.sum() * 0, 0)
            value, weight = loss.value, loss.weight
            # Reading it here, beside the weight, leaves a GPU's backward pass free to run ahead.
            self.summed_loss += value.item() * weight
            self._choose_unit(weight)
            weighted = value if weight == self._unit else value * (weight / (self._unit or 1))
            (self._scaler.scale(weighted) if self._scaler else weighted).backward()
        self.samples, self.batches = self.samples + len(y), self.batches + 1
        self.weight, self.sums = self.weight + weight, self.sums + loss.is_sum

    def _choose_unit(self, weight: float) -> None:
        """Gradients are summed in units of one batch, which keeps them in float16's range."""
        if self._ranks.size == 1:
            if not self.weight:  # The usual step then needs no scaling.
                self._unit = weight
        elif not self._unit and (mean := self._ranks.sum(weight)[0] / self._ranks.size):
            # A power of two scales exactly, so a resumed run may choose another.
            self._unit = 2.0 ** math.frexp(mean)[1]

    def step(self, divisor: float, share: float, epochs: float) -> None:
        """Apply the gradient of all ranks' summed losses over `divisor`, unless that is 0."""
        if divisor:
            # DistributedDataParallel has divided by the number of ranks.
            if (factor := self._unit * self._ranks.size / divisor) != 1:
                for group in self.optimizer.param_groups:
                    for weight in group["params"]:
                        if weight.grad is not None:
                            weight.grad.mul_(factor)
            for group in self.optimizer.param_groups if self._schedule else ():
                self._schedule(group, share, epochs)  # type: ignore[misc]
            if self._scaler:
                self._scaler.step(self.optimizer)
                self._scaler.update()
            else:
                self.optimizer.step()
            if self._scheduler and not isinstance(self._scheduler, ReduceLROnPlateau):
                self._scheduler.step()
        self.discard()

    def evaluated(self, metrics: dict[str, float]) -> None:
        if isinstance(plateau := self._scheduler, ReduceLROnPlateau):
            rising = plateau.mode == "max"
            plateau.step(metrics.get("accuracy", -metrics["loss"]) if rising else metrics["loss"])

    def share_buffers(self) -> None:
        """Give every rank the first one's batch statistics, which are those that are saved."""
        for buffer in self.model.buffers() if self._ranks.size > 1 else ():
            torch.distributed.broadcast(buffer, 0)

    def is_finite(self) -> bool:
        pieces = (piece for weight in self.model.parameters() for piece in in_order(weight))
        return all(bool(piece.isfinite().all()) for piece in pieces)

    def _parts(self) -> dict[str, Any]:
        parts = {"model": self.model, "optimizer": self.optimizer}
        return parts | {"scheduler": self._scheduler, "scaler": self._scaler}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items() if part is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            if part is not None:
                part.load_state_dict(state[name])
