"""Let Accelerate's `skip_first_batches`, and so transformers' own `Trainer`, resume a `Loader`.

That function builds a torch `DataLoader` from a loader's `dataset`, `batch_sampler` and
`collate_fn`, and drops the batch sampler's first steps. `Steps` plays the last two parts. Its steps
have no indices, so torch reads no samples, and `collate` returns the loader's own batch.
"""

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forebay.loader.loops import Loops
    from forebay.loader.setup import LoaderSetup

_of_loaders: weakref.WeakValueDictionary[int, "Steps"] = weakref.WeakValueDictionary()


def skip_to(setup: "LoaderSetup", loops: "Loops", epoch: int, step: int) -> None:
    """Make a loader's next loop start at this step of this epoch."""
    loops.go_to((epoch, setup.steps(epoch).end(step - 1) if step else 0))


class Steps:
    """A batch sampler that starts its loader at the first step that is collated."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._step = loader, 0
        self._batches: Iterator[Any] | None = None

    @property
    def sampler(self) -> Any:
        return self._loader.sampler

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[int]]:
        self._batches = None
        for step in range(len(self)):
            self._step = step
            yield []

    def collate(self, _: list[Any]) -> Any:
        if self._batches is None:
            setup, loops = self._loader._setup, self._loader._loops
            skip_to(setup, loops, loops.upcoming[0], self._step)
            self._batches = iter(self._loader)
        return next(self._batches)


def steps_of(loader: Any) -> Steps:
    """The same object for as long as anyone holds it, without a cycle through the loader."""
    return _of_loaders.setdefault(id(loader), Steps(loader))
