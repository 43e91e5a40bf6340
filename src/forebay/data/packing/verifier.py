"""Read all of a pack, in the order of its shards, and check every byte."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from forebay._system.remote import Location
from forebay._system.terminal import Progress
from forebay.data.codecs.record import END_OF_SHARD, bare_frame
from forebay.data.codecs.tokens import is_tokenized
from forebay.data.format import manifest
from forebay.data.stores.pack import Pack
from forebay.data.stores.paths import check_shard, open_pack
from forebay.data.stores.protocol import mismatch
from forebay.data.stores.rows import RowPack
from forebay.errors import DataError
from forebay.media.images import BadMediaError


@dataclass(frozen=True)
class Fault:
    """A problem in a pack, with its file and its sample's key if they are known."""

    file: str | None
    key: str | None
    problem: str


def _frames(store: Pack | RowPack) -> list[tuple[bytes, bytes]]:
    """What each shard has before and after its records."""
    numbers = range(len(store.file_sizes))
    if isinstance(store, RowPack):
        return list(map(store.layout.frame, numbers))
    if not is_tokenized(store.spec):
        return [(b"", END_OF_SHARD)] * len(numbers)
    sizes = np.bincount(store.take("shard", slice(None)), store.columns["length"], len(numbers))
    return [bare_frame(number, int(sizes[number])) for number in numbers]


def _check_files(store: Pack | RowPack) -> Iterator[Fault]:
    """What is wrong with the pack outside its records."""
    try:
        store.index.check_file()
    except DataError as error:
        yield Fault(manifest.INDEX_NAME, None, str(error).partition("\n")[0])
    frames = _frames(store)
    for number, nbytes in enumerate(store.file_sizes.tolist()):
        path = store.path / manifest.shard_name(number)
        before, after = frames[number]
        try:
            check_shard(path, nbytes)
            for offset, expected in ((0, before), (max(nbytes - len(after), 0), after)):
                if store.fetch(number, offset, len(expected)).tobytes() != expected:
                    raise BadMediaError
        except DataError as error:
            yield Fault(path.name, None, str(error).partition("\n")[0])
        except BadMediaError:
            yield Fault(path.name, None, f"{path} is damaged outside its records.")


def _problems(store: Pack | RowPack, progress: Progress) -> Iterator[tuple[int, BadMediaError]]:
    if isinstance(store, RowPack):
        for indices, _, intact in store.scan_rows():
            yield from ((index, mismatch()) for index in indices[~intact].tolist())
            progress.advance(len(indices))
        return
    for index, record in store.scan_records():
        if isinstance(record, BadMediaError):
            yield index, record
        progress.advance()


def verify(path: Location) -> tuple[int, list[Fault]]:
    """The number of samples in a pack, and all that is wrong with it."""
    try:
        store = open_pack(path, check_shards=False)
        faults = list(_check_files(store))
        if isinstance(store, RowPack) and any(
            fault.file != manifest.INDEX_NAME and "its records" not in fault.problem
            for fault in faults
        ):
            return len(store), faults  # The count of rows is not to be trusted.
        with Progress("Verifying", len(store), "samples") as progress:
            for index, problem in _problems(store, progress):
                text = f"{store.describe_sample(index)} {problem}."
                faults.append(Fault(store.file_name(index), store.key(index), text))
    except DataError as error:
        return 0, [Fault(None, None, str(error))]
    return len(store), faults
