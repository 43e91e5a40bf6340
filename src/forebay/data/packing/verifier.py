"""Read all of a pack, in the order of its shards, and check every byte."""

import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from forebay._system.remote import Location
from forebay._system.terminal import Progress
from forebay.data.codecs.record import END_OF_SHARD, bare_frame
from forebay.data.codecs.tokens import is_tokenized
from forebay.data.format import manifest
from forebay.data.stores.pack import Pack
from forebay.data.stores.paths import check_shard, open_pack
from forebay.data.stores.protocol import Readable, mismatch
from forebay.data.stores.rows import RowPack
from forebay.data.stores.spliced import SourceFileError
from forebay.errors import DataError
from forebay.media.images import BadMediaError


@dataclass(frozen=True)
class Fault:
    """A problem in a pack, with its file and its sample's key if they are known."""

    file: str | None
    key: str | None
    problem: str


def _frame(store: Pack | RowPack, number: int, file: Readable) -> tuple[bytes, bytes]:
    """What a shard has before and after its records."""
    if isinstance(store, RowPack):
        return store.layout.frame(number)
    in_place = bool(store.manifest.root)
    if not (in_place or is_tokenized(store.spec)):
        return b"", END_OF_SHARD
    # The index does not count the records that an update left behind. The header has a checksum.
    header = store.fetch(number, 0, tarfile.BLOCKSIZE, file).tobytes()
    size = tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape").size
    return bare_frame(number, size, in_place=in_place)


def _check_files(store: Pack | RowPack) -> Iterator[Fault]:
    """What is wrong with the pack outside its records."""
    try:
        store.index.check_file()
    except DataError as error:
        yield Fault(store.manifest.index_name, None, str(error).partition("\n")[0])
    for number, nbytes in enumerate(store.manifest.shard_bytes):
        path = store.path / manifest.shard_name(number)
        if not nbytes and store.manifest.generation:
            continue
        try:
            check_shard(path, nbytes)
            before, after = _frame(store, number, file := store.files.open(number))
            for offset, expected in ((0, before), (max(nbytes - len(after), 0), after)):
                if store.fetch(number, offset, len(expected), file).tobytes() != expected:
                    raise BadMediaError
        except DataError as error:
            yield Fault(path.name, None, str(error).partition("\n")[0])
        except (BadMediaError, tarfile.TarError):
            yield Fault(path.name, None, f"{path} is damaged outside its records.")


def _problems(store: Pack | RowPack, progress: Progress) -> Iterator[tuple[int, BadMediaError]]:
    if isinstance(store, RowPack):
        for indices, _, intact in store.scan_rows():
            yield from ((index, mismatch()) for index in indices[~intact].tolist())
            progress.advance(len(indices))
        return
    for index, record in store.scan_records(keeps=False):
        if isinstance(record, BadMediaError):
            yield index, record
        progress.advance()


def verify(
    path: Location, root: Any = None, storage_options: Mapping[str, Any] | None = None
) -> tuple[int, list[Fault]]:
    """The number of samples in a pack, and all that is wrong with it."""
    try:
        store = open_pack(path, check_shards=False, root=root, storage_options=storage_options)
        faults = list(_check_files(store))
        if isinstance(store, RowPack) and any(
            fault.file != manifest.INDEX_NAME and "its records" not in fault.problem
            for fault in faults
        ):
            return len(store), faults  # The count of rows is not to be trusted.
        with Progress("Verifying", len(store), "samples") as progress:
            for index, problem in _problems(store, progress):
                text = f"{store.describe_sample(index)} {problem}."
                file = problem.file if isinstance(problem, SourceFileError) else None
                faults.append(Fault(file or store.file_name(index), store.key(index), text))
    except DataError as error:
        return 0, [Fault(None, None, str(error))]
    return len(store), faults
