"""Read all of a pack, in the order of its shards, and check every byte."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from forebay._system.arrays import Bytes
from forebay._system.reading import File
from forebay._system.terminal import Progress
from forebay.data import manifest
from forebay.data.record import END_OF_SHARD
from forebay.data.store import Store, check_shard, open_pack, unreadable
from forebay.errors import DataError
from forebay.media.images import BadMediaError


@dataclass(frozen=True)
class Fault:
    file: str | None
    key: str | None
    problem: str


def scan(store: Store) -> Iterator[tuple[int, Bytes | BadMediaError]]:
    """Each sample's index with its checked record, or with what is wrong with it."""
    assert store.index is not None
    store.index.check_keys()
    stored = store.columns["stored"]
    if not (np.bincount(stored.astype(np.int64), minlength=len(store)) == 1).all():
        raise manifest.damaged(store.path / manifest.INDEX_NAME, "it lists a record twice")
    file: File | None = None
    current = -1
    for index in map(int, stored):
        try:
            if (shard := int(store.columns["shard"][index])) != current:
                file, current = store.open_file(shard), shard
            yield index, store.read(index, file)
        except OSError as error:
            yield index, unreadable(error)
        except BadMediaError as problem:
            yield index, problem


def check_files(store: Store) -> Iterator[Fault]:
    """What is wrong with the pack outside its records."""
    assert store.index is not None
    try:
        store.index.check_file()
    except DataError as error:
        yield Fault(manifest.INDEX_NAME, None, str(error).partition("\n")[0])
    for number, nbytes in enumerate(store.file_sizes.tolist()):
        path = store.path / manifest.shard_name(number)
        try:
            check_shard(path, nbytes)
            end = np.ones(len(END_OF_SHARD), np.uint8)
            store.open_file(number).read(max(nbytes - len(end), 0), end.data)
            if end.any():
                raise manifest.damaged(path, "its end is not that of a tar file")
        except (DataError, OSError) as error:
            yield Fault(path.name, None, str(error).partition("\n")[0])


def verify(path: Path) -> tuple[int, list[Fault]]:
    """The number of samples in a pack, and all that is wrong with it."""
    try:
        store = open_pack(path, check_shards=False)
        faults = list(check_files(store))
        with Progress("Verifying", len(store), "samples") as progress:
            for index, record in scan(store):
                if isinstance(record, BadMediaError):
                    shard = manifest.shard_name(int(store.columns["shard"][index]))
                    faults.append(
                        Fault(shard, store.keys[index], f"{store.place(index)} {record}.")
                    )
                progress.advance()
    except DataError as error:
        return 0, [Fault(None, None, str(error))]
    return len(store), faults
