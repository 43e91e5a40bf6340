"""The one interface through which trainers read what `Loader` does not make public."""

from typing import Any

from forebay._system.arrays import Array
from forebay.data.stores.concat import Concat
from forebay.data.stores.protocol import Store
from forebay.data.stores.tokens import Tokens
from forebay.loader.loader import Loader
from forebay.loader.sampling.batch_rule import BatchLayout
from forebay.loader.sampling.batching import BatchSampler
from forebay.loader.skipping import skip_to


class LoaderView:
    """A loader's settings as they were when the view was made, and its progress as it is now."""

    def __init__(self, loader: Loader) -> None:
        self._loader, setup = loader, loader._setup
        self.batching = setup.batching  # This comes first, since new ranks change the rest.
        self.arguments, self.budget, self.plan = loader._arguments, setup.budget, setup.plan
        self.rule = setup.rule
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
        """The dataset's index of each sample in the last batch, row by row, or -1 for a repeat."""
        return self._loader._handover.last_indices

    @property
    def last_layout(self) -> BatchLayout | None:
        """Where those samples lie in the batch, if they are grouped by size.

        It also has entries for the samples that `on_error="skip"` has left out.
        """
        last = self._loader._last_step
        return last[0].layout(last[1]) if last else None

    @property
    def has_token_windows(self) -> bool:
        """Whether the samples come from `fb.tokens`, whose y is one token ahead of its x."""
        native = self._loader._setup.native
        return native is not None and _is_tokens(native._store)

    @property
    def draws_at_start(self) -> bool:
        """Whether an epoch begins with a draw from torch's generator, as a `DataLoader`'s does."""
        return self._loader._setup.native is None and self._loader._setup.calls.samples_in_turn

    def skip_to(self, epoch: int, step: int) -> None:
        skip_to(self._loader._setup, self._loader._loops, epoch, step)

    def batches(self, epoch: int = 0, position: int = 0) -> BatchSampler:
        return self._loader._setup.steps(epoch, position)

    def copy(self, **changes: Any) -> Loader:
        return Loader(**self.arguments | changes)


def _is_tokens(store: Store) -> bool:
    if isinstance(store, Concat):
        return all(_is_tokens(part.store) for part in store.parts)
    return isinstance(store, Tokens)


def view_of(loader: Any) -> LoaderView | None:
    """The view of forebay's loader, or `None` for any other."""
    return LoaderView(loader) if isinstance(loader, Loader) else None
