import contextlib
import math
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from forebay.errors import UsageError
from forebay.train.metrics import score


def cosine(group: dict[str, Any], share: float, epochs: float) -> None:
    """Set a parameter group's rate from the `share` of the run, and the epochs, that are done."""
    group["lr"] = group["initial_lr"] * (1 + math.cos(math.pi * share)) / 2


def _is_timms(scheduler: Any) -> bool:
    return hasattr(scheduler, "step_update")


def check_scheduler(scheduler: Any) -> None:
    if not (isinstance(scheduler, LRScheduler) or _is_timms(scheduler)):
        raise UsageError(f"scheduler must be one of torch's or timm's, not {scheduler!r:.60}.")


class LearningRates:
    """Sets the learning rates around each step, from forebay's, torch's or timm's schedule."""

    def __init__(self, optimizer: Optimizer, schedule: Any, warmup_steps: int) -> None:
        self._optimizer, self._schedule, self._warmup_steps = optimizer, schedule, warmup_steps
        is_function = not (isinstance(schedule, LRScheduler) or _is_timms(schedule))
        self.scheduler = None if is_function else schedule
        self._plateau = getattr(schedule, "lr_scheduler", schedule)
        self.follows_metrics = isinstance(self._plateau, ReduceLROnPlateau)
        self.latest: Any = math.nan
        """The first group's rate in the last step."""
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])

    @contextlib.contextmanager
    def for_step(self, steps: int, share: float, epochs: float) -> Iterator[None]:
        """Set a step's rates. Warm-up is undone, since some schedulers read the last rate."""
        groups, schedule = self._optimizer.param_groups, self._schedule
        for group in groups if self.scheduler is None else ():
            schedule(group, share, epochs)
        if _is_timms(schedule):  # timm heeds only one of these calls, and has no counter.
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
            arguments = (int(epochs), value) if _is_timms(self._schedule) else (value,)
            self._schedule.step(*arguments)
