"""One pass over held-out data, in which each sample counts once."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from forebay.errors import DataError, UsageError
from forebay.loader.loader import Loader
from forebay.train.metrics import Tally
from forebay.train.ranks import Ranks
from forebay.train.tensors import Loss, device_of, kind_of, split_batch


def autocast(device: torch.device, precision: str) -> contextlib.AbstractContextManager[Any]:
    if precision == "float32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, getattr(torch, precision))


@contextlib.contextmanager
def evaluating(model: nn.Module, precision: str) -> Iterator[None]:
    """Leaves the modules' modes as they were, and the generator that training draws from."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng([]), autocast(device_of(model), precision):
            yield
    finally:
        for module, training in modes:
            module.training = training


def has_views(loader: Any) -> bool:
    return isinstance(loader, Loader) and isinstance(loader._recipe.plans.groups[0], slice)


def scores_of(model: nn.Module, x: Tensor, views: bool) -> Any:
    """With a views axis, the logarithms of the views' mean probabilities."""
    if not views:
        return model(x)
    each = torch.stack([model(x[:, view]).float() for view in range(x.shape[1])])
    if each.ndim == 2 or each.shape[2] == 1:
        return each.mean(0)
    return each.log_softmax(2).logsumexp(0) - math.log(len(each))


@dataclass(frozen=True, eq=False)
class Evaluation:
    batches: Iterable[Any]
    loss: Loss
    renumber: Tensor | None = None
    precision: str = "float32"

    def __post_init__(self) -> None:
        if isinstance(self.batches, Loader) and self.batches._cut.pad:
            raise UsageError(
                'An evaluation loader must not have uneven="pad", which repeats samples.'
            )

    def run(
        self, model: nn.Module, ranks: Ranks | None = None, stop: Callable[[], bool] = bool
    ) -> dict[str, float]:
        """The metrics, or none if `stop` asked for an end."""
        device, views = device_of(model), has_views(self.batches)
        started, tally, batches = time.perf_counter(), Tally(), 0
        with evaluating(model, self.precision):
            for batch in self.batches:
                if stop():
                    return {}
                x, y = split_batch(batch, device)
                batches += 1
                if not len(y):
                    continue
                if self.renumber is not None:
                    y = self.renumber.to(device)[y].where(y >= 0, y)
                scores = scores_of(model, x, views)
                tally.add(kind_of(self.loss, scores, y), scores, y, self.loss(scores, y).item())
        if ranks and ranks.size > 1:
            tally, *others = ranks.gather(tally)
            for other in others if _is_divided(self.batches) else ():
                tally.join(other)
        if not (samples := int(tally.sums["samples"])):
            raise DataError("The evaluation loader gave no sample. It must start again each time.")
        seconds = time.perf_counter() - started
        counts = {"samples": samples, "batches": batches, "seconds": seconds}
        return {**counts, "samples_per_s": samples / seconds, **tally.metrics()}


def _is_divided(loader: Any) -> bool:
    """Whether each rank gets its own part of the data, and not all of it."""
    if isinstance(loader, Loader):
        return loader._cut.world_size > 1
    sampler = getattr(loader, "sampler", None)
    return not isinstance(
        sampler, torch.utils.data.SequentialSampler | torch.utils.data.RandomSampler
    )
