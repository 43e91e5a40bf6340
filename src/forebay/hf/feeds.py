"""What `Trainer` loops over in place of a `DataLoader`, when it is given a `Loader`.

A `Loader` divides itself among the ranks, so Accelerate never prepares these. Batches may differ
in size, from step to step and from rank to rank.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor

from forebay._system.arrays import Array
from forebay.hf.inputs import InputMaker, stand_in
from forebay.hf.ordering import unpacked
from forebay.hf.weighting import is_weighted, label_count
from forebay.loader.calls import draw_as_dataloader_does
from forebay.loader.loader import Loader
from forebay.loader.view import LoaderView
from forebay.train.modes import generators_kept
from forebay.train.tensors import IGNORED
from forebay.train.token_batches import Place, places_in_last, samples_in_last

_EACH_SAMPLE_ONCE = {
    "shuffle": False,
    "drop_last": False,
    "weights": None,
    "epoch_size": None,
    "uneven": "split",
    "repeats": 1,
    "mix": None,
}


def draw_as_evaluations_do(trainer: Any, steps_per_epoch: int) -> None:
    """Draw the seeds that the stock `Trainer`'s evaluations took after the latest optimizer step.

    Dropout then has the stock masks. The schedule decides, and not the evaluations that did run,
    since a run that is stopped and resumed has other ones.
    """
    args, step = trainer.args, trainer.state.global_step
    if step == 0:
        is_due = args.eval_on_start
    elif args.eval_strategy == "steps":
        is_due = step % trainer.state.eval_steps == 0 and step >= args.eval_delay
    else:
        epochs, rest = divmod(step, steps_per_epoch)
        is_due = args.eval_strategy == "epoch" and rest == 0 and epochs >= args.eval_delay
    if is_due:
        for _ in trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]:
            draw_as_dataloader_does()


class _Step(NamedTuple):
    """One rank's batch."""

    inputs: dict[str, Any]
    indices: list[int]
    """The dataset's index of each sample, or of each piece if samples are split."""
    samples: int
    places: list[Place] | None
    """Where the samples are, if the rows are packed and that was asked for."""


def _steps_of(trainer: Any, loader: Loader, *, finds_places: bool = False) -> Iterator[_Step]:
    """Yield the model's inputs for each step of an epoch."""
    view = LoaderView(loader)
    make = InputMaker(trainer, view)
    for batch in loader:
        if indices := view.last_indices.tolist():
            places = places_in_last(view, batch) if finds_places and view.rule.pack_to else None
            samples = samples_in_last(view)
            ready = [
                _Step(make(batch), indices, len(indices) if samples is None else samples, places)
            ]
        else:
            alone = {"rank": 0, "world_size": 1, "processes": 0, "memory": view.budget}
            with generators_kept(trainer.args.device), view.copy(**alone) as spare:
                ready = [_Step(stand_in(make(next(iter(spare)))), [], 0, None)]
        del batch  # A reference here would keep the loader from reusing the batch's memory.
        yield ready.pop()


class TrainingFeed:
    """The training batches of a `Loader`."""

    def __init__(self, trainer: Any, loader: Loader) -> None:
        self._trainer, self.loader, self.view = trainer, loader, LoaderView(loader)
        self.dataset = loader.dataset

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # With this draw, dropout has the masks that it has under the stock Trainer.
        if not (self.view.position or self.view.draws_at_start):
            draw_as_dataloader_does()
        return (step.inputs for step in _steps_of(self._trainer, self.loader))


class EvaluationMetrics(dict[str, Any]):
    """An evaluation's metrics, whose steps per second count the batches that the loader gave.

    `Trainer` adds the speeds with `update` and logs them at once, with no hook in between. It
    derives the steps from `per_device_eval_batch_size`, which a `Loader` does not use.
    """

    def __init__(self, metrics: dict[str, Any], prefix: str, steps: int) -> None:
        super().__init__(metrics)
        self._prefix, self._steps = prefix, steps

    def update(self, *arguments: Any, **options: Any) -> None:
        added = dict(*arguments, **options)
        speed = f"{self._prefix}_steps_per_second"
        if speed in added and (seconds := added.get(f"{self._prefix}_runtime")):
            added[speed] = round(self._steps / seconds, 3)
        super().update(added)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class EvaluationFeed:
    """Each of a `Loader`'s samples once and in order, and the gathering of the ranks' results."""

    remainder = -1
    """This tells Accelerate that the last step has no repeated samples to cut off."""

    def __init__(self, trainer: Any, loader: Loader) -> None:
        self._trainer, self._accelerator, self.loader = trainer, trainer.accelerator, loader
        self.dataset, self.view = loader.dataset, LoaderView(loader)
        self.end_of_dataloader = False
        self.keeps_predictions = True
        """Whether more than the loss is wanted."""
        self.samples = self.steps = 0
        """How many samples and batches this rank has been given."""
        self._is_loss_next = False
        self._step = _Step({}, [], 0, None)
        self._indices: list[int] = []
        """The indices of all ranks' samples, in the order in which results are gathered."""
        self._losses: list[tuple[Tensor, Tensor]] = []
        """Each batch's loss and number of labels, which stay on their device until the end."""

    def __len__(self) -> int:
        return len(self.loader)

    @contextlib.contextmanager
    def _in_order(self) -> Iterator[Loader]:
        view = LoaderView(self.loader)
        is_in_order = all(
            type(view.arguments[name]) is type(value) and view.arguments[name] == value
            for name, value in _EACH_SAMPLE_ONCE.items()
        )
        if is_in_order and self.loader is not self._trainer.train_dataset:
            self.loader.set_epoch(0)  # Random transforms draw the same in every evaluation.
            yield self.loader
        else:
            with view.copy(**_EACH_SAMPLE_ONCE, memory=view.budget) as copy:
                yield copy

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.samples, self.steps, state = 0, 0, self._accelerator.gradient_state
        state._add_dataloader(self)  # batch_eval_metrics asks it whether a step is the last.
        try:
            with self._in_order() as loader:
                steps = _steps_of(self._trainer, loader, finds_places=self.keeps_predictions)
                coming = next(steps, None)
                while coming:
                    self._step, coming = coming, next(steps, None)
                    self.samples += self._step.samples
                    self.steps += 1
                    if self.keeps_predictions and self.view.rule.grouped_by:
                        self._indices += gather_object(self._step.indices)
                    self.end_of_dataloader = coming is None
                    yield self._step.inputs
        finally:
            state._remove_dataloader(self)

    def predict(self, predict: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call `Trainer`'s `prediction_step`, and note the loss."""
        inputs = self._step.inputs
        labels = label_count(self._trainer, inputs) if is_weighted(inputs) else None
        result = predict(*arguments, **options)
        self._is_loss_next = result[0] is not None
        if labels is not None and self._is_loss_next:
            self._losses.append((result[0].detach().reshape(()), labels))
        return result

    def loss_by_labels(self) -> float | None:
        """The mean loss over all ranks' labels, if the batches are of tokens."""
        columns = (torch.stack(column).tolist() for column in zip(*self._losses, strict=True))
        pairs = [(loss * count, count) for loss, count in zip(*columns, strict=True) if count]
        summed, labels = np.sum(gather_object([np.sum([(0.0, 0.0), *pairs], axis=0)]), axis=0)
        return float(summed / labels) if labels else None

    def order(self) -> Array | None:
        """The permutation that sorts the gathered rows, if they are not in the dataset's order."""
        return np.argsort(self._indices, kind="stable") if self._indices else None

    def gather(self, value: Any) -> Any:
        """Join the ranks' values for the current step, leaving out those of stand-ins."""
        count = len(self._step.indices)
        if self._is_loss_next:  # Trainer has repeated the loss for a batch size of its own.
            self._is_loss_next, value = False, value[:1].repeat(count)
        elif self.view.rule.pack_to:
            value = recursively_apply(self._unpacked, value)
        if self._accelerator.num_processes == 1:
            return value
        if self._trainer.args.eval_use_gather_object:
            return gather_object(value if count else [])
        return recursively_apply(self._gather_rows, value)

    def _unpacked(self, values: Tensor) -> Tensor:
        step = self._step
        if step.places:
            values = unpacked(values, step.places, tuple(step.inputs["input_ids"].shape))
        else:
            values = values[:, :1]
        return self._accelerator.pad_across_processes(values, dim=1, pad_index=IGNORED)  # type: ignore[no-any-return]

    def _gather_rows(self, tensor: Tensor) -> Tensor:
        rows = torch.atleast_1d(tensor)[: None if self._step.indices else 0]
        counts = self._accelerator.gather(torch.tensor([len(rows)], device=rows.device)).tolist()
        padded = rows.new_zeros((max(*counts, 1), *rows.shape[1:]))
        padded[: len(rows)] = rows
        parts = self._accelerator.gather(padded).split(len(padded))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
