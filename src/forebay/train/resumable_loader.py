import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch

from forebay.diagnosis.watching import watch
from forebay.errors import UsageError
from forebay.loader.loader import Loader
from forebay.loader.view import LoaderView, view_of
from forebay.train.batches import without_indices
from forebay.train.modes import random_state, set_random_state
from forebay.train.token_batches import samples_in_last


def epochs_done(view: LoaderView | None, batches: int, epoch: int, position: int) -> float:
    """forebay's loader counts positions in samples, and any other in batches."""
    return epoch + position / (view.epoch_size if view else batches)


class ResumableLoader:
    """Tracks a run's position in its training loader, and returns to it on resuming.

    forebay's loader seeks there. Any other replays the epoch from its saved random state.
    """

    def __init__(self, loader: Iterable[Any], device: torch.device) -> None:
        if not isinstance(loader, Sized) or not len(loader):
            raise UsageError("The training loader must have a length, and at least one batch.")
        self._loader, self._device = loader, device
        self._view = view_of(loader)
        self.watched = watch(loader)
        self.length = len(loader)
        self.epoch = self.used = 0
        self.left = self.length
        """The batches that the epoch still has."""
        self._position = 0
        self._at_start: dict[str, Any] | None = None

    @property
    def epochs(self) -> float:
        """How many epochs the steps so far have taken."""
        return epochs_done(self._view, self.length, self.epoch, self._position)

    def batches(self) -> Iterator[Any]:
        """Iterate over the rest of this epoch."""
        sampler = getattr(self._loader, "sampler", None)
        if sampler is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(self.epoch)
        batches = iter(self.watched)
        if self._view:
            self.left = len(self._view.batches(self.epoch, self._position))
            return batches
        now = random_state(self._device)
        if self._position and self._at_start:
            set_random_state(self._at_start, self._device)
            for _ in itertools.islice(batches, self._position):
                pass
            set_random_state(now, self._device)
        else:
            self._at_start = now
        self.used, self.left = self._position, self.length - self._position
        return batches

    def relative_size(self, loader: Any) -> float:
        """How many times as many samples `loader` has as this one, or 1 if that is not known."""
        try:
            theirs, ours = (len(getattr(one, "dataset", one)) for one in (loader, self._loader))
        except TypeError:
            return 1.0
        return theirs / (self._view.epoch_size if self._view else ours)

    def took_batch(self) -> int | None:
        """Note a batch. Return its number of samples, if that may not be its number of rows."""
        self.used, self.left = self.used + 1, self.left - 1
        return samples_in_last(self._view)

    def for_model(self, batch: Any) -> Any:
        return without_indices(batch, self._view)

    def took_step(self) -> None:
        self._position = self._view.position if self._view else self.used

    def end_epoch(self) -> None:
        self.epoch, self.used, self._position = self.epoch + 1, 0, 0

    def rank_state(self) -> dict[str, Any]:
        return {"now": random_state(self._device), "epoch_start": self._at_start}

    def state_dict(self) -> dict[str, Any]:
        cursor = {"epoch": self.epoch, "position": self._position}
        return self._loader.state_dict() | cursor if isinstance(self._loader, Loader) else cursor

    def load_state_dict(self, state: dict[str, Any], rank_state: dict[str, Any] | None) -> None:
        self.epoch, self._position = state["epoch"], state["position"]
        if isinstance(self._loader, Loader):
            self._loader.load_state_dict(state)
        if rank_state:
            self._at_start = rank_state["epoch_start"]
            set_random_state(rank_state["now"], self._device)
