import functools
import math
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from forebay.errors import DataError, UsageError
from forebay.loader.view import view_of
from forebay.train.batches import (
    Batch,
    EachView,
    ModelAdapter,
    first_rows,
    logits_of,
    without_indices,
)
from forebay.train.criterion import Criterion
from forebay.train.metrics import MetricSums
from forebay.train.modes import evaluating
from forebay.train.ranks import Ranks
from forebay.train.tensors import kind_of
from forebay.train.token_batches import samples_in_last


def has_views(loader: Any) -> bool:
    return (view := view_of(loader)) is not None and isinstance(view.plan.outputs[0], slice)


def output_of(
    model: nn.Module, adapter: ModelAdapter, batch: Batch, views: bool, outputs: str
) -> Any:
    """Run the model, averaging over views if it takes one at a time.

    Class scores are averaged as probabilities. `views` says that `x` has an axis of views.
    """
    output = EachView(map(model, batch.x.unbind(1))) if views else adapter(model, batch)
    if not isinstance(output, EachView):
        return output
    scores = torch.stack(logits_of(output)).float()
    if outputs or scores.ndim == 2 or scores.shape[2] == 1:
        return scores.mean(0)
    axis = adapter.class_axis(batch._replace(x=batch.x[:, 0]) if views else batch, scores[0])
    return scores.log_softmax(axis % scores[0].ndim + 1).logsumexp(0) - math.log(len(scores))


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One pass over held-out batches, in which each sample counts once."""

    batches: Iterable[Any]
    criterion: Criterion
    renumber: Tensor | None = None
    precision: str = "float32"

    def __post_init__(self) -> None:
        if (view := view_of(self.batches)) and view.batching.pad:
            raise UsageError(
                'An evaluation loader must not have uneven="pad", which repeats samples.'
            )

    def run(
        self, model: nn.Module, ranks: Ranks | None = None, stop: Callable[[], bool] = bool
    ) -> dict[str, float]:
        """Return the metrics, or an empty dict if `stop` interrupts the pass."""
        adapter, views = ModelAdapter(model), has_views(self.batches)
        columns = self.criterion.has_columns
        started, sums, batches = time.perf_counter(), MetricSums(columns), 0
        left, view = _unpadded_samples(self.batches), view_of(self.batches)
        with evaluating(model, self.precision):
            for batch in self.batches:
                if stop():
                    return {}
                inputs = adapter.split(without_indices(batch, view), samples=samples_in_last(view))
                if inputs.size > left:
                    x, y, ids = (first_rows(part, left) for part in (*inputs[:2], inputs.ids))
                    inputs = inputs._replace(x=x, y=y, size=left, ids=ids)
                batches, left = batches + 1, left - inputs.size
                if not inputs.size:
                    continue
                inputs = inputs._replace(y=(y := self._renumbered(inputs.y)))
                outputs = self.criterion.outputs
                forward = functools.partial(output_of, model, adapter, inputs, views, outputs)
                output, loss = self.criterion.for_evaluation(forward, inputs, adapter)
                scores = logits_of(output)
                sums.add(kind_of(self.criterion.outputs, scores, y, columns), scores, inputs, loss)
        if ranks and ranks.size > 1:
            formula = sums.loss.formula
            sums, *others = ranks.gather(sums)
            sums.loss.formula = formula
            # A loader that divides nothing may still have been given other data on each rank.
            divided = is_divided(self.batches) or not all(map(sums.agrees_with, others))
            for rank_sums in others if divided else ():
                sums.join(rank_sums)
        if not (samples := int(sums.sums["samples"])):
            raise DataError("The evaluation loader gave no sample. It must start again each time.")
        if not sums.loss.weight:
            raise DataError(
                "The loss ignores every target of the evaluation data, or gives it no weight.\n"
                "Check the loss's ignore_index and weight, or evaluate on other data."
            )
        metrics = sums.metrics()
        if ranks and ranks.size > 1:  # Only a rank that had a batch knows the loss's formula.
            metrics["loss"] = ranks.gather(metrics["loss"])[0]
        seconds = time.perf_counter() - started
        counts = {"samples": samples, "batches": batches, "seconds": seconds}
        return {**counts, "samples_per_s": samples / seconds, **metrics}

    def _renumbered(self, y: Any) -> Any:
        """Reorder class numbers, or columns of targets, to match those of the training data."""
        if self.renumber is None:
            return y
        numbers = self.renumber.to(y.device)
        has_columns = self.criterion.outputs or y.is_floating_point()
        if has_columns and y.shape[1:] == numbers.shape != (1,):
            return y[:, numbers.argsort()]
        is_class = (y >= 0) & (y < len(numbers))
        return numbers[(y * is_class).long()].where(is_class, y)


def _sampler(loader: Any) -> Any:
    """Return the sampler in use. A `DataLoader` with a `batch_sampler` ignores its `sampler`."""
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader if batches is None else batches, "sampler", None)


def is_divided(loader: Any) -> bool | None:
    """Whether each rank gets a different part of the data, or `None` if that is unknown."""
    if view := view_of(loader):
        return view.batching.world_size > 1
    if isinstance(sampler := _sampler(loader), DistributedSampler):
        return True
    return False if isinstance(sampler, SequentialSampler | RandomSampler) else None


def _unpadded_samples(loader: Any) -> int:
    """How many of a rank's samples count. `DistributedSampler` pads with repeats at the end."""
    if isinstance(sampler := _sampler(loader), DistributedSampler):
        return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    return sys.maxsize
