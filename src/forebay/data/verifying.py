"""Read all of a pack, in the order of its shards, and check every byte."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Bytes
from forebay._system.remote import Location
from forebay._system.terminal import Progress
from forebay.data import manifest
from forebay.data.opening import check_shard, open_pack
from forebay.data.record import END_OF_SHARD
from forebay.data.store import Readable, Store, mismatch, unreadable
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
    stored = store.take("stored", slice(None))
    if not (np.bincount(stored, minlength=len(store)) == 1).all():
        raise manifest.damaged(store.path / manifest.INDEX_NAME, "it lists a record twice")
    shards, offsets, lengths = (store.columns[name] for name in ("shard", "offset", "length"))
    file: Readable | None = None
    current = -1
    for index in map(int, stored):
        try:
            if (shard := shards.item(index)) != current:
                file, current = store.open_file(shard), shard
            store.check(
                index, data := store.fetch(shard, offsets.item(index), lengths.item(index), file)
            )
            yield index, data
        except OSError as error:
            yield index, unreadable(error)
        except BadMediaError as problem:
            yield index, problem


def _check_files(store: Store) -> Iterator[Fault]:
    """What is wrong with the pack outside its records."""
    assert store.index is not None
    try:
        store.index.check_file()
    except DataError as error:
        yield Fault(manifest.INDEX_NAME, None, str(error).partition("\n")[0])
    for number, nbytes in enumerate(store.file_sizes.tolist()):
        path = store.path / manifest.shard_name(number)
        before, after = store.rows.frame(number) if store.rows else (b"", END_OF_SHARD)
        try:
            check_shard(path, nbytes)
            for offset, expected in ((0, before), (max(nbytes - len(after), 0), after)):
                if store.fetch(number, offset, len(expected)).tobytes() != expected:
                    raise BadMediaError
        except DataError as error:
            yield Fault(path.name, None, str(error).partition("\n")[0])
        except BadMediaError:
            yield Fault(path.name, None, f"{path} is damaged outside its records.")


def _problems(store: Store, progress: Progress) -> Iterator[tuple[int, BadMediaError]]:
    if store.rows:
        for indices, _, whole in store.scan_rows():
            yield from ((index, mismatch()) for index in indices[~whole].tolist())
            progress.advance(len(indices))
        return
    for index, record in scan(store):
        if isinstance(record, BadMediaError):
            yield index, record
        progress.advance()


def verify(path: Location) -> tuple[int, list[Fault]]:
    """The number of samples in a pack, and all that is wrong with it."""
    try:
        store = open_pack(path, check_shards=False)
        faults = list(_check_files(store))
        if store.rows and any(
            fault.file != manifest.INDEX_NAME and "its records" not in fault.problem
            for fault in faults
        ):
            return len(store), faults  # The count of rows is not to be trusted.
        with Progress("Verifying", len(store), "samples") as progress:
            for index, problem in _problems(store, progress):
                faults.append(
                    Fault(
                        store.file_name(index), store.key(index), f"{store.place(index)} {problem}."
                    )
                )
    except DataError as error:
        return 0, [Fault(None, None, str(error))]
    return len(store), faults
