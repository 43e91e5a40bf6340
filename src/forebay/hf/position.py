"""Save a `Loader`'s position in a checkpoint of `Trainer`, and return to it."""

import json
import math
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from forebay._system.atomic import write_bytes
from forebay.errors import DataError, UsageError
from forebay.hf.feeds import TrainingFeed

_STATE_NAME = "loader_state.json"


def last_whole_checkpoint(folder: str) -> str | None:
    """`Trainer` writes its state last, so a checkpoint that was cut short has none."""
    states = Path(folder).glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}")
    steps = {path.parent.name.removeprefix(f"{PREFIX_CHECKPOINT_DIR}-"): path for path in states}
    for step in sorted(filter(str.isdecimal, steps), key=int, reverse=True):
        try:
            json.loads(steps[step].read_bytes())
        except ValueError:
            continue
        return str(steps[step].parent)
    return None


class Position:
    """The position of the training loader after the latest optimizer step.

    `Trainer` fetches all of a step's batches before it runs any, and may stop between two of
    them. The loader is then ahead of the weights.
    """

    def __init__(self, feed: TrainingFeed, accumulation: int) -> None:
        self._loader, self._view, self._accumulation = feed.loader, feed.view, accumulation
        self.steps_per_epoch = math.ceil(len(feed) / accumulation)
        self._before_fetch: tuple[int, dict[str, Any]] | None = None

    def note_fetch(self, step: int) -> None:
        """Call this before the batches that follow optimizer step `step` are fetched."""
        self._before_fetch = step, self._loader.state_dict()

    def save(self, folder: str, step: int) -> None:
        before = self._before_fetch
        state = before[1] if before and before[0] == step else self._loader.state_dict()
        content = state | {"steps_per_epoch": self.steps_per_epoch}
        write_bytes(Path(folder, _STATE_NAME), json.dumps(content).encode())

    def restore(self, folder: str, epoch: int, batches: int) -> tuple[int, int]:
        """Move the loader, and return the epoch and how many of its batches are done.

        `epoch` and `batches` are what `Trainer` has worked out from the number of steps. They
        stand for a checkpoint that has no loader's state, such as one of the stock `Trainer`.
        """
        if not (path := Path(folder, _STATE_NAME)).exists():
            self._view.skip_to(epoch, batches)
            return epoch, batches
        try:
            state = json.loads(path.read_bytes())
            steps_per_epoch = state["steps_per_epoch"]
        except (ValueError, LookupError, TypeError) as error:
            raise DataError(
                f"{path} is damaged: {error!r}.\nResume from an earlier checkpoint."
            ) from None
        self._loader.load_state_dict(state)
        if steps_per_epoch != self.steps_per_epoch:
            raise UsageError(
                f"An epoch had {steps_per_epoch} optimizer steps when {folder} was saved, and has "
                f"{self.steps_per_epoch} now, so the schedule would not match the data.\nKeep the "
                "product of the batch size, the ranks and gradient_accumulation_steps, or pass "
                "ignore_data_skip=True to start an epoch afresh."
            )
        epoch = state["epoch"]
        if not (left := len(self._view.batches(epoch, state["position"]))):
            return epoch + 1, 0
        return epoch, (len(self._loader) - left) // self._accumulation * self._accumulation
