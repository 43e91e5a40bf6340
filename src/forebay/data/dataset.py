"""`fb.open` and `Dataset`: samples one at a time."""

import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, SupportsIndex

from forebay._system.arrays import Array
from forebay._system.sizes import format_size
from forebay._system.terminal import count
from forebay.data.opening import open_pack, open_store
from forebay.data.samples import decode_sample
from forebay.data.store import Store
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError


class Dataset:
    """The samples of a pack or a folder, from `fb.open` or `fb.pack`.

        x, y = data[7]    # H×W×3 uint8 pixels or frames×H×W×C, and the class number or -1

    The order and labels of images are those of torchvision's `ImageFolder`. A `Dataset` pickles,
    and can be used from many threads and processes.
    """

    def __init__(self, store: Store) -> None:
        if not isinstance(store, Store):
            raise UsageError("Use fb.open(path) to get a Dataset.")
        self._store = store

    def __len__(self) -> int:
        return len(self._store)

    @property
    def _identity(self) -> str:
        return self._store.identity

    @property
    def classes(self) -> list[str]:
        """The name of each class number."""
        return self._store.classes

    @property
    def labels(self) -> Array:
        """Every sample's class number, as a read-only int64 array."""
        labels = self._store.labels.view()
        labels.flags.writeable = False
        return labels

    @property
    def nbytes(self) -> int:
        """The size on disk."""
        return self._store.nbytes

    def key(self, index: SupportsIndex) -> str:
        """The sample's path in its source."""
        if self._store.index:
            self._store.index.check_keys()
        return self._store.key(self._row(index))

    def __getitem__(self, index: SupportsIndex) -> Any:
        store, row = self._store, self._row(index)
        try:
            return decode_sample(store, row, store.read(row))
        except BadMediaError as problem:
            raise store.bad(row, problem) from None

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def _row(self, index: SupportsIndex) -> int:
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"There is no sample {row} among {len(self):,}.")
        return row % len(self)

    def __repr__(self) -> str:
        return (
            f"<Dataset of {count(len(self), 'sample')} "
            f"in {count(len(self.classes), 'class', 'classes')}, "
            f"{format_size(self.nbytes)}, at {str(self._store.path)!r}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        store = self._store
        return (_reopen, (store.path, store.identity)) if store.manifest else (Dataset, (store,))


def _reopen(path: Path, identity: str) -> Dataset:
    store = open_pack(path)
    if store.identity != identity:
        raise DataError(f"The pack {path} has been replaced since this Dataset was pickled.")
    return Dataset(store)


def open(path: str | os.PathLike[str]) -> Dataset:
    """Open a pack, or a folder of images as it is.

    A folder is listed each time that it is opened, and its images are decoded whole.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"fb.open takes a path, not a {type(path).__name__}.")
    return Dataset(open_store(Path(path).expanduser()))
