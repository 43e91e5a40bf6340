"""The training batches: where a run stands in them, and how it gets back there."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch

from forebay.diagnosis.watching import watch
from forebay.errors import UsageError
from forebay.loader.loader import Loader
from forebay.loader.view import LoaderView, view_of


def random_state(device: torch.device) -> dict[str, Any]:
    numpy_state: Any = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
        "torch": torch.get_rng_state(),
    }
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def epochs_done(view: LoaderView | None, batches: int, epoch: int, position: int) -> float:
    """forebay's loader counts positions in samples, and any other in batches."""
    return epoch + position / (view.epoch_size if view else batches)


class ResumableLoader:
    """forebay's loader is put where it was. Any other is run again from the start of the epoch,
    with the generators as they were then, and the batches already used are passed over."""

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
        """The rest of this epoch."""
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

    def relative_size(self, other: Any) -> float:
        """How many times as many samples another loader has, or 1 if that is not known."""
        try:
            theirs, ours = (len(getattr(one, "dataset", one)) for one in (other, self._loader))
        except TypeError:
            return 1.0
        return theirs / (self._view.epoch_size if self._view else ours)

    def took_batch(self) -> None:
        self.used, self.left = self.used + 1, self.left - 1

    def took_step(self) -> None:
        self._position = self._view.position if self._view else self.used

    def end_epoch(self) -> None:
        self.epoch, self.used, self._position = self.epoch + 1, 0, 0

    def own_state(self) -> dict[str, Any]:
        """What differs from rank to rank."""
        return {"now": random_state(self._device), "epoch_start": self._at_start}

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self.epoch, "position": self._position}
        return self._loader.state_dict() | place if isinstance(self._loader, Loader) else place

    def load_state_dict(self, state: dict[str, Any], own: dict[str, Any] | None) -> None:
        self.epoch, self._position = state["epoch"], state["position"]
        if isinstance(self._loader, Loader):
            self._loader.load_state_dict(state)
        if own:
            self._at_start = own["epoch_start"]
            set_random_state(own["now"], self._device)
