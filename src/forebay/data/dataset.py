"""`fb.open` and `Dataset`: samples one at a time."""

import operator
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex

from forebay._system.arrays import Array
from forebay._system.local_paths import local_path
from forebay._system.remote import Url, locate
from forebay._system.sizes import Size, format_size, parse_size
from forebay._system.terminal import count
from forebay.data import splits, subsets
from forebay.data.codecs.array import ArrayCodec
from forebay.data.codecs.attached import attach
from forebay.data.spec import Role, Spec
from forebay.data.stores.concat import Part, join
from forebay.data.stores.paths import open_store
from forebay.data.stores.protocol import Store
from forebay.data.stores.sizes import sample_sizes
from forebay.errors import UsageError
from forebay.media.images import BadMediaError


class Dataset:
    """A map-style dataset, as returned by `fb.open`, `fb.pack` and `fb.concat`.

        x, y = data[7]    # H×W×3 uint8 pixels or frames×H×W×C, and the class number or -1

    Images have the same order and labels as in torchvision's `ImageFolder`. A `Dataset` can be
    pickled, and used from many threads and processes.
    """

    def __init__(self, store: Store, rows: Array | None = None) -> None:
        if Store not in type(store).__mro__:
            raise UsageError("Use fb.open(path) to get a Dataset.")
        self._store, self._rows = store, rows

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("transform", "target_transform") and type(self) is Dataset:
            raise UsageError("A Dataset has no transform. Give it to fb.Loader as transform=.")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self._store if self._rows is None else self._rows)

    @property
    def _part(self) -> Part:
        return Part(self._store, self._rows)

    @property
    def _identity(self) -> str:
        """A string that is equal for datasets with the same samples in the same order."""
        return self._part.identity

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of their numbers."""
        return self._store.classes

    @property
    def labels(self) -> Array:
        """Every sample's class number, as a read-only int64 array."""
        labels = self._part.labels
        labels.flags.writeable = False
        return labels

    @property
    def sizes(self) -> Array:
        """The size of every sample, read from the index, as int64.

        Images and videos give N×2 heights and widths. Text gives the N lengths of `input_ids`.
        """
        return sample_sizes(self._store, self._rows)

    @property
    def nbytes(self) -> int:
        """The size on disk, in bytes. A subset counts only its own samples."""
        return self._part.nbytes

    def key(self, index: SupportsIndex) -> str:
        """The sample's path in its source."""
        return self._store.key(self._row(index))

    def subset(self, which: Any) -> "Dataset":
        """Select samples in the order given. A subset loads as fast as the full dataset.

            train = data.subset("trainlist01.txt")

        `which` is indices, a boolean mask, keys, or the path of a file with one key per line. Keys
        match with or without their extension. Text after the key on a line is ignored.
        """
        keys = map(self.key, range(len(self)))
        chosen = subsets.choose(
            which, len(self), keys, lambda at: self._store.describe_sample(self._row(at))
        )
        return Dataset(self._store, chosen if self._rows is None else self._rows[chosen])

    def split(self, fraction: float, *, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Hold out a random `fraction` of each class: `train, val = data.split(0.1)`.

        Token datasets hold out long contiguous ranges. A repeated sample is never in both parts.
        """
        is_held_out = splits.held_out(self._part, fraction, seed)
        return self.subset(~is_held_out), self.subset(is_held_out)

    def with_field(self, name: str, array: Any) -> "Dataset":
        """Return the samples as dicts with an extra field. A pair's fields are named x and y.

            taught = data.with_field("logits", np.load("teacher.npy", mmap_mode="r"))

        `array` is a numpy array, a memory map or a tensor, with one row per sample. The array is
        not copied, so do not change it. It counts towards a loader's budget unless it is
        memory-mapped.
        """
        _check_new_field(name, self._store.spec)
        return Dataset(join([self._part], attach(name, array, len(self))))

    def __getitem__(self, index: SupportsIndex) -> Any:
        store, row = self._store, self._row(index)
        try:
            return store.sample(row, store.read(row))
        except BadMediaError as problem:
            raise store.bad(row, problem) from None

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def _row(self, index: SupportsIndex) -> int:
        if isinstance(index, slice | list):
            raise TypeError("A Dataset takes one index. For several, use data.subset(indices).")
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"There is no sample {row} among {len(self):,}.")
        return row % len(self) if self._rows is None else int(self._rows[row])

    def __repr__(self) -> str:
        classes = f" in {count(len(self.classes), 'class', 'classes')}" if self.classes else ""
        return (
            f"<Dataset of {count(len(self), 'sample')}{classes}, "
            f"{format_size(self.nbytes)}, {self._store.origin}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._store, self._rows)


def _check_new_field(name: str, spec: Spec) -> None:
    if not (isinstance(name, str) and all(name.split("."))):
        raise UsageError(
            f"with_field takes a name and then an array, and the name is {name!r:.80}."
        )
    for field in spec.fields:
        if f"{name}.".startswith(f"{field.name}.") or field.name.startswith(f"{name}."):
            raise UsageError(f"The samples already have a field {field.name}. Choose another name.")
    roles = {field.role for field in spec.fields} - {Role.PLAIN}
    if not spec.named and spec.fields[0].codec == ArrayCodec.name and roles - {Role.IMAGE}:
        raise UsageError(
            "The first item of these samples is a plain array, which in a dict would no longer "
            "move with their masks or boxes. Pack it as an fb.Image."
        )


def as_dataset(data: Any) -> Dataset | None:
    """`data` as a plain `Dataset`, if it is one or torch's `Subset` of one.

    A subclass of either may override `__getitem__`, so it is treated like any other dataset.
    """
    if type(data) is getattr(sys.modules.get("torch.utils.data"), "Subset", None):
        parent = as_dataset(data.dataset)
        return parent and parent.subset(data.indices)
    return data if type(data) is Dataset else None


def open(
    path: str | os.PathLike[str] | Url,
    *,
    root: str | os.PathLike[str] | Url | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    disk: Size | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open a pack, or an unpacked folder of images, as a `Dataset`.

    A folder is listed each time it is opened, and its images are decoded in full, even for a crop.

    Args:
        path: A path, or a URL that fsspec supports, such as "s3://bucket/train.fb".
        root: For a pack made with `copy=False`, the folder that its source has moved to.
        cache_dir: For a URL, a local folder that caches as much of the pack as `disk` allows.
        disk: The size limit for all packs in `cache_dir` together.
        storage_options: Options for fsspec, such as `{"endpoint_url": ...}`.
    """
    if not isinstance(path, str | os.PathLike | Url):
        raise UsageError(f"fb.open takes a path, not a {type(path).__name__}.")
    source = locate(path, storage_options)
    if not isinstance(root, str | os.PathLike | Url | None):
        raise UsageError(f"root must be a path or a URL, not a {type(root).__name__}.")
    if cache_dir is None and disk is None:
        return Dataset(open_store(source, None, root, storage_options))
    if cache_dir is None or disk is None:
        raise UsageError("Give cache_dir and disk together: a folder, and the most to put there.")
    cache = local_path(cache_dir, "cache_dir=").absolute(), parse_size("disk", disk)
    return Dataset(open_store(source, cache, root, storage_options))
