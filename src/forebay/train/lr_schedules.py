"""The learning rate: from one of forebay's schedules, or from torch's or timm's schedulers."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from forebay.errors import UsageError
from forebay.train.metrics import score

ReadPlanner: TypeAlias = Callable[[dict[str, Any], float, float], None]
"""Sets a group of parameters' rates from the share of the run that is done, and the epochs."""


def cosine(group: dict[str, Any], share: float, epochs: float) -> None:
    group["lr"] = group["initial_lr"] * (1 + math.cos(math.pi * share)) / 2


def _is_timms(scheduler: Any) -> bool:
    return hasattr(scheduler, "step_update")


def check_scheduler(scheduler: Any) -> None:
    if not (isinstance(scheduler, LRScheduler) or _is_timms(scheduler)):
        raise UsageError(f"scheduler must be one of torch's or timm's, not {scheduler!r:.60}.")


class LearningRates:
    """Sets the optimizer's learning rates around each step, with any warm-up."""

    def __init__(self, optimizer: Optimizer, schedule: Any, warmup_steps: int) -> None:
        self._optimizer, self._schedule, self._warmup_steps = optimizer, schedule, warmup_steps
        is_own = not (isinstance(schedule, LRScheduler) or _is_timms(schedule))
        self.scheduler = None if is_own else schedule
        self._plateau = getattr(schedule, "lr_scheduler", schedule)
        self.follows_metrics = isinstance(self._plateau, ReduceLROnPlateau)
        self.latest: Any = math.nan
        """The first group's rate in the last step."""
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])

    @contextlib.contextmanager
    def for_step(self, steps: int, share: float, epochs: float) -> Iterator[None]:
        """After so many steps. Some schedulers work from the last rate, so warm-up is undone."""
        groups, schedule = self._optimizer.param_groups, self._schedule
        for group in groups if self.scheduler is None else ():
            schedule(group, share, epochs)
        if _is_timms(schedule):  # It heeds just one of these, and has no count of its own.
            if not self.follows_metrics:
                schedule.step(int(epochs))
            elif epochs < schedule.warmup_t + 1:
                schedule.step(int(epochs), None)
            schedule.step_update(steps)
        rates = [group["lr"] for group in groups]
        for group in groups if steps < self._warmup_steps else ():
            group["lr"] = group["lr"] * ((steps + 1) / self._warmup_steps)
        self.latest = groups[0]["lr"]
        yield
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        if isinstance(schedule, LRScheduler) and not self.follows_metrics:
            schedule.step()

    def evaluated(self, metrics: dict[str, float], epochs: float) -> None:
        if self.follows_metrics:
            value = score(metrics) if self._plateau.mode == "max" else metrics["loss"]
            self._schedule.step(*[int(epochs)] * _is_timms(self._schedule), value)
