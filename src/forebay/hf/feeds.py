"""What `Trainer` loops over in place of a `DataLoader`, when it is given a `Loader`.

A `Loader` divides itself among the ranks, so Accelerate never prepares these. Batches may differ
in size, from step to step and from rank to rank.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor

from forebay.hf.inputs import InputMaker, StandIn
from forebay.loader.calls import draw_as_dataloader_does
from forebay.loader.loader import Loader
from forebay.loader.view import LoaderView
from forebay.train.resumable_loader import random_state, set_random_state

_EACH_SAMPLE_ONCE = {
    "shuffle": False,
    "drop_last": False,
    "weights": None,
    "epoch_size": None,
    "uneven": "split",
    "repeats": 1,
    "mix": None,
}


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Undo a block's draws from the global random generators."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)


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


def _inputs_of(trainer: Any, loader: Loader) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield the model's inputs for each step of an epoch, and this rank's number of samples."""
    view = LoaderView(loader)
    make = InputMaker(trainer, view.has_token_windows)
    for batch in loader:
        if samples := len(view.last_indices):
            ready = [(make(batch), samples)]
        else:
            alone = {"rank": 0, "world_size": 1, "processes": 0, "memory": view.budget}
            with generators_kept(trainer.args.device), view.copy(**alone) as spare:
                ready = [(StandIn(make(next(iter(spare)))), 0)]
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
        return (inputs for inputs, _ in _inputs_of(self._trainer, self.loader))


class EvaluationFeed:
    """Each of a `Loader`'s samples once and in order, and the gathering of the ranks' results."""

    remainder = -1
    """This tells Accelerate that the last step has no repeated samples to cut off."""

    def __init__(self, trainer: Any, loader: Loader) -> None:
        self._trainer, self._accelerator, self.loader = trainer, trainer.accelerator, loader
        self.dataset = loader.dataset
        self.end_of_dataloader = False
        self.samples = 0
        """How many samples this rank has been given."""
        self.is_loss_next = False
        """Whether the next value to be gathered is the step's loss."""
        self._in_step = 0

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
        self.samples, state = 0, self._accelerator.gradient_state
        state._add_dataloader(self)  # batch_eval_metrics asks it whether a step is the last.
        try:
            with self._in_order() as loader:
                steps = _inputs_of(self._trainer, loader)
                coming = next(steps, None)
                while coming:
                    (inputs, self._in_step), coming = coming, next(steps, None)
                    self.samples += self._in_step
                    self.end_of_dataloader = coming is None
                    yield inputs
        finally:
            state._remove_dataloader(self)

    def gather(self, value: Any) -> Any:
        """Join the ranks' values for the current step, leaving out those of stand-ins."""
        if self.is_loss_next:  # Trainer has repeated the loss for a batch size of its own.
            self.is_loss_next, value = False, value[:1].repeat(self._in_step)
        if self._accelerator.num_processes == 1:
            return value
        if self._trainer.args.eval_use_gather_object:
            return gather_object(value if self._in_step else [])
        return recursively_apply(self._gather_rows, value)

    def _gather_rows(self, tensor: Tensor) -> Tensor:
        rows = torch.atleast_1d(tensor)[: None if self._in_step else 0]
        counts = self._accelerator.gather(torch.tensor([len(rows)], device=rows.device)).tolist()
        padded = rows.new_zeros((max(*counts, 1), *rows.shape[1:]))
        padded[: len(rows)] = rows
        parts = self._accelerator.gather(padded).split(len(padded))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
