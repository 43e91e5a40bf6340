"""Finish a pack: join the shards' parts into the index, and write the manifest last."""

import dataclasses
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
from forebay.data.format import destination, generations, manifest
from forebay.data.format.index import STAMP, frames_column, narrow, write_index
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
    included: Array | slice = dataclasses.field(default_factory=lambda: slice(None))
    """Selects the samples of the source that were not skipped."""
    live_bytes: int = 0
    """After an update, the size that the shards of a fresh pack would have."""


def join_parts(
    source: Source,
    shards: list[Shard],
    folder: Location,
    work: Location,
    order: Array,
    stamps: Array,
    older: tuple[dict[str, Array], ...] = ({}, {}),
) -> Contents:
    """`order` has all samples as they are stored. `older` has the columns and the lists of those
    that an update keeps, with their numbers in the source as the column `sample`."""
    pieces = {name: [values] for table in older for name, values in table.items()}
    shard_bytes, skipped, list_names = [], [], set(older[1])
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
                if name in pieces or not older[0]:  # An older pack may lack an optional column.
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
    columns["stored"] = narrow((np.cumsum(kept) - 1)[order[kept[order]]])
    columns[STAMP] = stamps[kept]
    if label := source.spec.label:
        columns[label.name] = source.listing.labels[kept]
    keys, root = source.listing.keys.where(kept), source.listing.root
    facts = len(samples), shard_bytes, columns, lists, keys, skipped
    return Contents(*facts, root=address(root) if root else "", included=kept)


def _block_sizes(contents: Contents) -> tuple[int, int, int]:
    """The records in a block, the blocks in a window and the blocks in a run."""
    nbytes, finer = contents.live_bytes or sum(contents.shard_bytes), 1
    if contents.root:
        nbytes, finer = int(contents.columns["length"].sum(dtype=np.int64)), _FINER_IN_PLACE
    block_bytes = min(max(nbytes // _BLOCKS, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    # Planning a window takes more memory than tiny records themselves do.
    most_records = max(contents.samples // (2 * _BLOCKS), _FEWEST_TINY_RECORDS)
    usual = max(min(block_bytes * contents.samples // nbytes, most_records), 1)
    block_records = max(usual // finer, 1)
    run_records = min(_RUN_BYTES // finer, nbytes // _FEWEST_RUNS) * contents.samples // nbytes
    run_blocks = min(max(run_records // block_records, 1), _LONGEST_RUN)
    return block_records, _WINDOW_BLOCKS * usual // block_records, run_blocks


def finish(
    contents: Contents,
    spec: Spec,
    classes: list[str],
    origin: manifest.PackOrigin,
    folder: Location,
    work: Location,
    previous: manifest.Manifest | None = None,
    next_record: int = 0,
) -> None:
    """Write the index, and commit the pack or the generation after `previous`."""
    generation = previous.generation + 1 if previous else 0
    path = destination.reserve(folder, manifest.index_name(generation), work)
    index = write_index(path, work, contents.columns, contents.lists, contents.keys)
    skipped = sorted(contents.skipped)
    had_skipped = bool(previous and previous.skipped)
    if skipped or had_skipped:
        destination.reserve(folder, manifest.SKIPPED_NAME, work, is_listed=had_skipped)
    if skipped:
        lines = (
            json.dumps({"key": redacted(key), "reason": redacted(why)}) + "\n"
            for key, why in skipped
        )
        path = destination.reserve(folder, generations.skipped_name(generation), work)
        write_bytes(path, "".join(lines).encode(), work)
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
        generation=generation,
        next_record=next_record,
    ).to_bytes()
    if len(finished) > manifest.MOST_BYTES:
        raise DataError(
            "The names of classes and entries would take the manifest past its limit of 64 MiB."
        )
    if previous:
        if manifest.read_manifest(folder) != previous:  # Object storage has no locks.
            raise StorageError(
                f"Another process updated {folder} at the same time.\n"
                "Check the pack with forebay verify, and run one update at a time."
            )
        generations.retire(folder, previous, work)
    write_bytes(folder / manifest.NAME, finished, work)
    if skipped:
        warn(
            f"Left out {count(len(skipped), 'bad sample')}: {some([key for key, _ in skipped])}. "
            f"{folder / manifest.SKIPPED_NAME} gives the reasons."
        )
