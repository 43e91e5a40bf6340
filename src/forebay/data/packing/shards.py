"""Cut a source into shards, and write each so that it is committed on its own.

A shard is committed when its *part* exists: the shard's rows of the index, in the work folder. A
part carries a fingerprint of all that went into its shard, so a later run keeps exactly the shards
that it would write again unchanged.
"""

import array
import io
import itertools
import json
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.atomic import sync_folder, write_aside, writing
from forebay._system.remote import Location
from forebay._system.sizes import GIB, MIB
from forebay.data.codecs.record import END_OF_SHARD, Record, bare_frame
from forebay.data.codecs.references import KEPT
from forebay.data.codecs.spilled import streamed
from forebay.data.codecs.tokens import is_tokenized
from forebay.data.format.destination import reserve
from forebay.data.format.manifest import VERSION, entries_of, shard_name
from forebay.data.sources.listing import Source
from forebay.data.sources.options import Options
from forebay.data.strings import Strings

_SMALLEST, _LARGEST = 4 * MIB, GIB
_FEWEST, _MOST = 16, 1 << 20
_RECORD_OVERHEAD = 2048
_FIRST_UPRIGHT_VERSION = 3
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Shard:
    """The plan for one shard: its samples in stored order, and a fingerprint of its inputs."""

    number: int
    first_record: int
    samples: Array
    fingerprint: str
    is_bare: bool = False
    """Whether its records have no tar headers, and are wrapped in one member."""
    in_place: bool = False

    @property
    def part_name(self) -> str:
        return shard_name(self.number) + ".part"


@dataclass(frozen=True, eq=False)
class ShardPart:
    """A committed shard's rows of the index."""

    columns: dict[str, Array]
    lists: dict[str, Array]
    """The columns that have a row for each frame."""
    nbytes: int
    skipped: list[tuple[str, str]]
    """The key of each sample that was left out, and why."""


def shard_size(total: int) -> int:
    """Choose a power of two, so that a small change to a source moves no shard boundary."""
    wanted = max(min(max(total // _FEWEST, _SMALLEST), _LARGEST), total // _MOST)
    return 1 << (wanted.bit_length() - 1)


def key_hashes(keys: Strings) -> Array:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(keys.raw, range(len(keys)))), np.uint64)


def plan_shards(
    source: Source,
    options: Options,
    version: int,
    order: Array | None = None,
    first_shard: int = 0,
    first_record: int = 0,
) -> list[Shard]:
    """Mix the samples and cut them into shards. An update gives the `order` of those it writes.

    Sorting by a hash of the key mixes as a shuffle would. Unlike a shuffle, it leaves the earlier
    shards as they were when the file that stopped a run is then replaced or deleted.
    The fingerprints include `version`, which is the format version of the pack.

    Samples that stay in shared files keep their order there, so that reads of neighbours join.
    """
    listing = source.listing
    hashes, sizes = key_hashes(listing.keys), listing.sizes * listing.growth + _RECORD_OVERHEAD
    if order is None:
        order = np.argsort(hashes if listing.places is None else listing.places, kind="stable")
    numbers = (np.cumsum(sizes[order]) - 1) // shard_size(int(sizes.sum()))
    edges = [*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(order)]

    recipe, in_place = _recipe(source, options, version), listing.root is not None
    shards, is_bare = [], in_place or is_tokenized(source.spec)
    for number, (start, stop) in enumerate(itertools.pairwise(edges), first_shard):
        samples, first = order[start:stop], first_record + start
        state = xxhash.xxh3_128(f"{recipe} {first}".encode())
        for facts in (hashes, listing.sizes, listing.stamps, listing.labels):
            state.update(facts[samples].tobytes())
        shards.append(Shard(number, first, samples, state.hexdigest(), is_bare, in_place))
    return shards


def sample_stamps(source: Source, options: Options) -> Array:
    """For each sample, a hash of all that decides its record, other than its key."""
    listing, recipe = source.listing, _recipe(source, options, VERSION)
    stamps = np.full(len(listing.keys), xxhash.xxh3_64_intdigest(recipe.encode()), np.uint64)
    for facts in (listing.sizes, listing.stamps, listing.labels):
        stamps ^= facts.astype(np.uint64)
        for _ in range(2):  # Each round is a bijection, so a change of one fact always shows.
            stamps *= _ODD_MULTIPLIER
            stamps ^= stamps >> np.uint64(32)
    return stamps


def _recipe(source: Source, options: Options, version: int) -> str:
    """The settings that decide how samples are stored."""
    fields = entries_of(source.spec)
    if version < _FIRST_UPRIGHT_VERSION and options.finished_fields:
        _keep_orientation(fields, options)
    settings: list[Any] = [version, source.kind, fields, options.resize, options.allow_gaps]
    if options.fps or options.quality:
        settings += options.fps, options.quality
    if source.listing.root is not None:
        settings.append("in place")
    return json.dumps(settings)


def _keep_orientation(entries: list[dict[str, Any]], options: Options) -> None:
    """Recognise a finished pack of an older format, in which turning photos was not the default."""
    turned = {field.name: field.exif_rotate for field in options.finished_fields}
    if options.exif_rotate in (None, any(turned.values())):
        for entry in entries:
            entry["exif_rotate"] = turned.get(entry["name"], False)


def write_shard(
    shard: Shard, records: Iterable[Record | tuple[str, str]], folder: Location, work: Location
) -> None:
    """Write and commit a shard, from a record or a (key, reason) for each of its samples."""
    columns: dict[str, array.array[int]] = defaultdict(lambda: array.array("Q"))
    lists: dict[str, array.array[int]] = defaultdict(lambda: array.array("Q"))
    skipped, start = [], tarfile.BLOCKSIZE if shard.is_bare else 0
    with write_aside(begin(shard, folder, work), work) as file:
        offset = file.seek(start)
        for position, record in enumerate(records):
            if not isinstance(record, Record):
                skipped.append(record)
                continue
            row = {"place": position, "offset": offset, "length": record.length, **record.columns}
            nbytes = sum(map(len, kept := record.kept()))
            if shard.in_place:
                row[KEPT] = nbytes
            for name, value in (*row.items(), ("checksum", record.checksum_of(*record.pieces))):
                columns[name].append(value)
            for name, values in record.lists.items():
                lists[name].extend(values)
            file.writelines(streamed(kept))
            offset += nbytes
        before, after = b"", END_OF_SHARD
        if shard.is_bare:
            before, after = bare_frame(shard.number, offset - start, in_place=shard.in_place)
        file.write(after)
        file.seek(0)
        file.write(before)
    tables = [
        {name: np.frombuffer(v, np.uint64) for name, v in t.items()} for t in (columns, lists)
    ]
    commit_part(shard, ShardPart(tables[0], tables[1], offset + len(after), skipped), work)


def begin(shard: Shard, folder: Location, work: Location) -> Location:
    """Reserve the path at which to write a shard, and delete its part, which would be stale."""
    path = reserve(folder, shard_name(shard.number), work)
    with writing(work):
        (work / shard.part_name).unlink(missing_ok=True)
        sync_folder(work)
    return path


def commit_part(shard: Shard, part: ShardPart, work: Location) -> None:
    facts = json.dumps([shard.fingerprint, part.nbytes, part.skipped, list(part.lists)])
    arrays: dict[str, Any] = {"facts": np.frombuffer(facts.encode(), np.uint8)}
    arrays |= part.columns | part.lists
    with write_aside(work / shard.part_name) as file:
        np.savez(file, **arrays)


def read_part(shard: Shard, folder: Location, work: Location) -> ShardPart | None:
    """The shard's part, if the shard is committed and is still what the source would give."""
    try:
        with np.load(io.BytesIO((work / shard.part_name).read_bytes())) as stored:
            columns = dict(stored)
        fingerprint, nbytes, skipped, list_names = json.loads(columns.pop("facts").tobytes())
        on_disk = (folder / shard_name(shard.number)).stat().st_size
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        return None
    if (fingerprint, nbytes) != (shard.fingerprint, on_disk):
        return None
    lists = {name: columns.pop(name) for name in list_names}
    return ShardPart(columns, lists, nbytes, [(key, reason) for key, reason in skipped])
