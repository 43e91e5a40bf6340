"""The one interface through which trainers read what `Loader` does not make public."""

from typing import Any

from forebay._system.arrays import Array
from forebay.loader.loader import Loader
from forebay.loader.sampling.batching import BatchSampler


class LoaderView:
    """A loader's settings as they were when the view was made, and its progress as it is now."""

    def __init__(self, loader: Loader) -> None:
        self._loader, setup = loader, loader._setup
        self.batching = setup.batching  # This comes first, since new ranks change the rest.
        self.arguments, self.budget, self.plan = loader._arguments, setup.budget, setup.plan
        self.shapes, self.sequence = setup.producer.shapes, setup.sequence
        """The shapes of a sample's fields, and all that the order of the samples depends on."""

    @property
    def epoch_size(self) -> int:
        return self._loader._setup.order.size

    @property
    def position(self) -> int:
        """How many of the epoch's samples all ranks have received."""
        return self._loader._loops.received[1]

    @property
    def last_indices(self) -> Array:
        return self._loader._handover.last_indices

    def batches(self, epoch: int = 0, position: int = 0) -> BatchSampler:
        return self._loader._setup.steps(epoch, position)

    def copy(self, **changes: Any) -> Loader:
        return Loader(**self.arguments | changes)


def view_of(loader: Any) -> LoaderView | None:
    """The view of forebay's loader, or `None` for any other."""
    return LoaderView(loader) if isinstance(loader, Loader) else None
