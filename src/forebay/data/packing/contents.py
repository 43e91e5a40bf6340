"""Finish a pack: join the shards' parts into the index, and write the manifest last."""

import json
from dataclasses import dataclass

import numpy as np

from forebay._credentials import redacted
from forebay._system.arrays import Array
from forebay._system.atomic import write_bytes
from forebay._system.remote import Location
from forebay._system.sizes import KIB, MIB
from forebay._system.terminal import count, some, warn
from forebay.data.files.origin import address
from forebay.data.format import destination, manifest
from forebay.data.format.index import frames_column, narrow, write_index
from forebay.data.packing.shards import Shard, read_part
from forebay.data.sources.listing import Source
from forebay.data.spec import Spec
from forebay.data.strings import Strings
from forebay.errors import DataError, StorageError

# A window of blocks must fit a budget that is a small share of the pack.
_BLOCKS = 2048
_SMALLEST_BLOCK, _LARGEST_BLOCK = 128 * KIB, 8 * MIB
_WINDOW_BLOCKS = 16
# A request to object storage should fetch about this much to be worth its cost.
_RUN_BYTES, _FEWEST_RUNS, _LONGEST_RUN = 8 * MIB, 48, 64
_FEWEST_TINY_RECORDS = 512
# A pack in place keeps its source's order, which may be by class. So its windows have the usual
# size, but draw on this many times as many places.
_FINER_IN_PLACE = 8


@dataclass(frozen=True, eq=False)
class Contents:
    """Everything that the index and the manifest record about the committed shards."""

    samples: int
    shard_bytes: list[int]
    columns: dict[str, Array]
    lists: dict[str, Array]
    keys: Strings | None
    skipped: list[tuple[str, str]]
    shard_rows: int = 0
    table: tuple[str, ...] = ()
    root: str = ""
    """For a pack in place, the address of the folder that holds the source's files."""


def join_parts(source: Source, shards: list[Shard], folder: Location, work: Location) -> Contents:
    pieces: dict[str, list[Array]] = {}
    shard_bytes, skipped, list_names = [], [], set[str]()
    for shard in shards:
        if (part := read_part(shard, folder, work)) is None:
            raise StorageError(
                f"A shard is missing from {folder}. Run the same job again. An executor's workers "
                "must all see that folder."
            )
        shard_bytes.append(part.nbytes)
        skipped += part.skipped
        list_names.update(part.lists)
        if part.columns:
            samples = shard.samples[part.columns.pop("place")]
            rows = {"sample": samples, "shard": np.full(len(samples), shard.number)}
            for name, values in (rows | part.columns | part.lists).items():
                wide = name.endswith(("offset", "checksum"))
                pieces.setdefault(name, []).append(values.copy() if wide else narrow(values))

    samples = np.concatenate(pieces.pop("sample"))
    by_sample = np.argsort(samples)
    kept = np.zeros(len(source.listing.keys), bool)
    kept[samples] = True
    lists = {}
    for name in sorted(list_names):
        owners = np.repeat(samples, np.concatenate(pieces[frames_column(name)]).astype(np.int64))
        lists[name] = np.concatenate(pieces.pop(name))[np.argsort(owners, kind="stable")]
    columns = {name: np.concatenate(pieces.pop(name))[by_sample] for name in list(pieces)}
    columns["stored"] = narrow(np.argsort(by_sample))
    if label := source.spec.label:
        columns[label.name] = source.listing.labels[kept]
    keys, root = source.listing.keys.where(kept), source.listing.root
    return Contents(
        len(samples), shard_bytes, columns, lists, keys, skipped, root=address(root) if root else ""
    )


def _block_sizes(contents: Contents) -> tuple[int, int, int]:
    """The records in a block, the blocks in a window and the blocks in a run."""
    nbytes, finer = sum(contents.shard_bytes), 1
    if contents.root:
        nbytes, finer = int(contents.columns["length"].sum(dtype=np.int64)), _FINER_IN_PLACE
    block_bytes = min(max(nbytes // _BLOCKS, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    # Planning a window takes more memory than tiny records themselves do.
    most_records = max(contents.samples // (2 * _BLOCKS), _FEWEST_TINY_RECORDS)
    usual = max(min(block_bytes * contents.samples // nbytes, most_records), 1)
    block_records = max(usual // finer, 1)
    run_records = min(_RUN_BYTES, nbytes // _FEWEST_RUNS) * contents.samples // nbytes // finer
    run_blocks = min(max(run_records // block_records, 1), _LONGEST_RUN)
    return block_records, _WINDOW_BLOCKS * usual // block_records, run_blocks


def finish(
    contents: Contents,
    spec: Spec,
    classes: list[str],
    origin: manifest.PackOrigin,
    folder: Location,
    work: Location,
) -> None:
    destination.remove_stale(folder, len(contents.shard_bytes))
    index = write_index(folder, work, contents.columns, contents.lists, contents.keys)
    skipped = sorted(contents.skipped)
    if skipped:
        lines = (
            json.dumps({"key": redacted(key), "reason": redacted(why)}) + "\n"
            for key, why in skipped
        )
        write_bytes(folder / manifest.SKIPPED_NAME, "".join(lines).encode(), work)
    finished = manifest.Manifest(
        contents.samples,
        list(map(manifest.FieldEntry.of, spec.fields)),
        classes,
        contents.shard_bytes,
        contents.shard_rows,
        *_block_sizes(contents),
        *index,
        len(skipped),
        origin,
        spec.named,
        list(contents.table),
        root=contents.root,
    ).to_bytes()
    if len(finished) > manifest.MOST_BYTES:
        raise DataError(
            "The names of classes and entries would take the manifest past its limit of 64 MiB."
        )
    write_bytes(folder / manifest.NAME, finished, work)
    if skipped:
        warn(
            f"Left out {count(len(skipped), 'bad sample')}: {some([key for key, _ in skipped])}. "
            f"{folder / manifest.SKIPPED_NAME} gives the reasons."
        )
