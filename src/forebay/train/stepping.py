import contextlib
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from forebay.memory.weights.tensor import in_order
from forebay.train.batches import Batch, ModelAdapter, logits_of
from forebay.train.criterion import Criterion
from forebay.train.description import bare
from forebay.train.ema import MovingAverage
from forebay.train.host_copies import Reading
from forebay.train.lr_schedules import LearningRates
from forebay.train.modes import autocast
from forebay.train.ranks import Ranks
from forebay.train.reduction import Agreement, BatchLoss, Reduction
from forebay.train.settings import Settings
from forebay.train.tensors import device_of
from forebay.train.tracing import tensors_in


@dataclass
class StepLoss:
    """The losses of one step's batches on this rank, each with its weight."""

    batches: list[tuple[Reading, float]] = field(default_factory=list)
    step: int = 0
    divisor: float = 0.0
    """What the total of all ranks is divided by."""

    def total(self) -> float:
        return sum((value.result().item() * weight for value, weight in self.batches), 0.0)


class Stepper:
    """Sums the weighted gradients of a step's batches and ranks, and runs the optimizer."""

    def __init__(
        self,
        model: nn.Module,
        criterion: Criterion,
        optimizer: Optimizer,
        schedule: Any,
        settings: Settings,
        ranks: Ranks,
        offload: contextlib.AbstractContextManager[Any] | None,
    ) -> None:
        self.model = bare(model)
        self.device, self.optimizer, self.criterion = device_of(model), optimizer, criterion
        self.rates = LearningRates(optimizer, schedule, settings.warmup_steps)
        self.adapter, self._most_norm = ModelAdapter(self.model), settings.clip_grad_norm
        self._precision, self._ranks = (precision := settings.precision), ranks
        self._offload = offload or contextlib.nullcontext()
        self._scaler = torch.GradScaler(self.device.type) if precision == "float16" else None
        self._parallel = model if isinstance(model, DistributedDataParallel) else None
        if ranks.size > 1 and self._parallel is None:
            self._parallel = DistributedDataParallel(model)
        # Wrapping has given every rank the first one's weights, where the average starts.
        self.average = None if settings.ema is None else MovingAverage(self.model, settings.ema)
        self._unit = 0.0
        self._is_one_batch = settings.accumulate == 1 and ranks.size == 1
        self._reset()

    def _reset(self) -> None:
        self.optimizer.zero_grad()
        self.samples = self.batches = 0
        self.loss, self.weight = StepLoss(), 0.0
        self.agreement = Agreement()
        self.sums = 0
        """How many of the batches' losses are sums, and not means."""

    def backward(self, batch: Batch, *, is_last: bool) -> None:
        """Add a batch's gradient. Ranks exchange theirs with the last batch of a step."""
        parallel = self._parallel
        with parallel.no_sync() if parallel and not is_last else contextlib.nullcontext():
            with self._offload, autocast(self.device, self._precision):
                forward = functools.partial(self.adapter, parallel or self.model, batch)
                if batch.size:
                    is_alone = self._is_one_batch
                    loss = self.criterion.for_step(forward, batch, self.adapter, is_alone=is_alone)
                else:  # A rank with no sample must still take part in the exchange.
                    outputs = tensors_in(logits_of(forward()))
                    nothing = sum(output.sum() for output in outputs) * torch.zeros(())
                    loss = BatchLoss(nothing, Reduction(0))
            value, reduction = loss.value, loss.reduction
            weight = reduction.weight
            self.loss.batches.append((Reading(value), weight))
            self._choose_unit(weight)
            weighted = value if weight == self._unit else value * (weight / (self._unit or 1))
            (self._scaler.scale(weighted) if self._scaler else weighted).backward()
        self.samples, self.batches = self.samples + batch.samples, self.batches + 1
        self.weight, self.sums = self.weight + weight, self.sums + reduction.is_sum
        if weight:
            self.agreement.add(reduction)

    def _choose_unit(self, weight: float) -> None:
        """Gradients are summed in units of one batch, which keeps them in float16's range."""
        if self._ranks.size == 1:
            if not self.weight:  # The usual step then needs no scaling.
                self._unit = weight
        elif not self._unit and (mean := self._ranks.sum(weight)[0] / self._ranks.size):
            # A power of two scales exactly, so a resumed run may choose another.
            self._unit = 2.0 ** math.frexp(mean)[1]

    def step(self, divisor: float, steps: int, share: float, epochs: float) -> None:
        """Apply the gradient of all ranks' summed losses over `divisor`, unless that is 0."""
        if divisor:
            weights = [one for group in self.optimizer.param_groups for one in group["params"]]
            # DistributedDataParallel has divided by the number of ranks.
            if (factor := self._unit * self._ranks.size / divisor) != 1:
                for weight in weights:
                    if weight.grad is not None:
                        weight.grad.mul_(factor)
            if self._most_norm is not None:
                if self._scaler:
                    self._scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(weights, self._most_norm)
            with self.rates.for_step(steps, share, epochs):
                if self._scaler:
                    self._scaler.step(self.optimizer)
                    self._scaler.update()
                else:
                    self.optimizer.step()
            if self.average:
                self.average.update()
        self._reset()

    def share_buffers(self) -> None:
        """Give every rank the first one's batch statistics, which are those that are saved."""
        if self._ranks.size > 1:
            means = self.average.state_dict() if self.average else {}
            for name, buffer in self.model.named_buffers():
                for tensor in (buffer, *([means[name]] if name in means else [])):
                    torch.distributed.broadcast(tensor, 0)

    def is_finite(self) -> bool:
        pieces = (piece for weight in self.model.parameters() for piece in in_order(weight))
        return all(bool(piece.isfinite().all()) for piece in pieces)

    def _parts(self) -> dict[str, Any]:
        parts = {"model": self.model, "optimizer": self.optimizer}
        more = {"scheduler": self.rates.scheduler, "scaler": self._scaler, "average": self.average}
        return {name: part for name, part in (parts | more).items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
