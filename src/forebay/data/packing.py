"""`fb.pack`: write the shards that are not yet committed, then the index, and the manifest last."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.atomic import write_bytes
from forebay._system.limits import cpu_share
from forebay._system.options import whole
from forebay._system.sizes import KIB, MIB
from forebay._system.terminal import Progress, count, some, warn
from forebay.data import destination, manifest
from forebay.data.building import build_records
from forebay.data.dataset import Dataset, open
from forebay.data.index import narrow, write_index
from forebay.data.record import Record
from forebay.data.shards import Shard, plan_shards, read_part, write_shard
from forebay.data.skipping import SkipPolicy, reason
from forebay.data.sources.choosing import choose_source
from forebay.data.sources.labels import check_classes
from forebay.data.sources.listing import Source
from forebay.data.sources.options import Options, check_resize
from forebay.errors import DataError, StorageError, UsageError

# A window of blocks must fit a budget that is a small share of the pack.
_BLOCKS = 2048
_SMALLEST_BLOCK, _LARGEST_BLOCK = 128 * KIB, 8 * MIB
_WINDOW_BLOCKS = 16


def pack(
    source: Any,
    dest: str | os.PathLike[str],
    *,
    resize: int | tuple[int, int] | None = None,
    labels: Mapping[Any, int | str] | None = None,
    classes: Sequence[str] | None = None,
    exif_rotate: bool = False,
    on_error: str = "raise",
    max_errors: int | None = None,
    workers: int | None = None,
) -> Dataset:
    """Pack a source into the folder `dest`, and open the pack.

        data = fb.pack("imagenet/train", "train.fb")

    A run that was stopped goes on where it was, and a finished pack of the same source is kept.

    Args:
        source: A folder of images. Or WebDataset tars: a file, a folder, a pattern or a list.
        dest: A new or empty folder.
        resize: Shrink larger images to this short side, or resize all to (height, width), and
            store them as JPEG. Without it, files are stored byte for byte.
        labels: A class name or number for each key, in place of the names of folders.
        classes: The class names, in the order of their numbers. By default they are sorted.
        exif_rotate: Turn images as their EXIF orientation says.
        on_error: "raise" at the first bad file, or "skip" and list it in `skipped.jsonl`.
        max_errors: How many files may be skipped. By default 1% of them, and at least 20.
        workers: Threads. By default, this process's share of the CPUs.
    """
    options = Options(check_resize(resize), bool(exif_rotate), labels, check_classes(classes))
    workers = cpu_share() if workers is None else max(whole("workers", workers, 0, 1024), 1)
    folder = Path(dest).expanduser()
    if isinstance(source, str | os.PathLike) and folder.resolve().is_relative_to(
        Path(source).resolve()
    ):
        raise UsageError(f"{folder} is inside the source {source}. Put the pack beside it.")
    destination.check_destination(folder)
    chosen = choose_source(source, options)
    policy = SkipPolicy(on_error, max_errors, len(chosen.listing.keys))
    shards = plan_shards(chosen, options)
    facts = [chosen.listing.classes, [shard.fingerprint for shard in shards]]
    origin = manifest.Source(
        chosen.kind,
        manifest.digest(json.dumps(facts).encode()),
        int(chosen.listing.sizes.sum()),
        options.resize_sides,
    )
    with destination.claimed(folder) as work:
        if destination.is_finished(folder):
            _check_same(folder, origin, policy)
        else:
            _write_shards(chosen, shards, folder, work, policy, workers)
            _finish(chosen, shards, folder, work, origin)
        destination.remove_work(work)
    return open(folder)


def _check_same(folder: Path, origin: manifest.Source, policy: SkipPolicy) -> None:
    existing = manifest.read_manifest(folder)
    if existing.source != origin:
        raise UsageError(
            f"{folder} is a pack of another source or with other options, or its source has "
            "changed since.\nDelete it to pack anew, or choose another folder."
        )
    if existing.skipped and not policy.skips:
        raise DataError(
            f"{folder} lacks the {count(existing.skipped, 'bad sample')} that its "
            f'{manifest.SKIPPED_NAME} lists.\nPass on_error="skip" to use it as it is.'
        )


def _write_shards(
    source: Source, shards: list[Shard], folder: Path, work: Path, policy: SkipPolicy, workers: int
) -> None:
    pending, skipped, stale = [], 0, 0
    for shard in shards:
        part = read_part(shard, folder, work)
        if part is None or (part.skipped and not policy.skips):
            pending.append(shard)
            stale += part is None and (work / shard.part_name).exists()
        elif part.skipped:
            skipped += len(part.skipped)
            policy.check(skipped, part.skipped[-1][1])
    if stale:
        warn(f"The source or the options have changed, so {count(stale, 'shard')} will be redone.")
    total = len(source.listing.keys)
    done = total - sum(len(shard.samples) for shard in pending)

    def screened(shard: Shard) -> Iterator[Record | tuple[str, str]]:
        nonlocal skipped
        for sample, built in zip(shard.samples, records, strict=False):
            progress.advance()
            if isinstance(built, Record):
                yield built
                continue
            if not policy.skips:
                raise built
            skipped += 1
            policy.check(skipped, reason(built))
            yield source.listing.keys[sample], reason(built)

    with (
        Progress("Packing", total, "samples", done) as progress,
        build_records(source, pending, workers) as records,
    ):
        for shard in pending:
            write_shard(shard, screened(shard), folder, work)


def _finish(
    source: Source, shards: list[Shard], folder: Path, work: Path, origin: manifest.Source
) -> None:
    listing = source.listing
    pieces: dict[str, list[Array]] = {}
    shard_bytes, skipped = [], []
    for shard in shards:
        if (part := read_part(shard, folder, work)) is None:
            raise StorageError(f"Something removed a shard from {folder}. Run the same job again.")
        shard_bytes.append(part.nbytes)
        skipped += part.skipped
        if part.columns:
            samples = shard.samples[part.columns.pop("place")]
            rows = {"sample": samples, "shard": np.full(len(samples), shard.number), **part.columns}
            for name, values in rows.items():
                wide = name in ("offset", "checksum")
                pieces.setdefault(name, []).append(values.copy() if wide else narrow(values))

    samples = np.concatenate(pieces.pop("sample"))
    by_sample = np.argsort(samples)
    kept = np.zeros(len(listing.keys), bool)
    kept[samples] = True
    columns = {name: np.concatenate(pieces.pop(name))[by_sample] for name in list(pieces)}
    columns["stored"] = narrow(np.argsort(by_sample))
    columns[source.fields[1].name] = listing.labels[kept]

    destination.remove_stale(folder, len(shards))
    index = write_index(folder, work, columns, listing.keys.where(kept))
    if skipped:
        lines = (json.dumps({"key": key, "reason": why}) + "\n" for key, why in sorted(skipped))
        write_bytes(folder / manifest.SKIPPED_NAME, "".join(lines).encode(), work)
    block_bytes = min(max(sum(shard_bytes) // _BLOCKS, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    block_records = max(block_bytes * len(samples) // sum(shard_bytes), 1)
    finished = manifest.Manifest(
        len(samples),
        source.fields,
        listing.classes,
        shard_bytes,
        block_records,
        _WINDOW_BLOCKS,
        *index,
        len(skipped),
        origin,
    ).to_bytes()
    if len(finished) > manifest.MOST_BYTES:
        raise DataError("The class names would take the manifest past its limit of 64 MiB.")
    write_bytes(folder / manifest.NAME, finished, work)
    if skipped:
        warn(
            f"Left out {count(len(skipped), 'bad sample')}: {some(sorted(k for k, _ in skipped))}. "
            f"{folder / manifest.SKIPPED_NAME} gives the reasons."
        )
