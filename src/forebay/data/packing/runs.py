"""One run of `fb.pack` on its folder: write a new pack, or recognise or update a finished one."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from forebay._system.remote import Location
from forebay._system.terminal import count, tell
from forebay.data.codecs.catalogue import has_rows
from forebay.data.codecs.packets import H264Codec
from forebay.data.dataset import open
from forebay.data.files.origin import address
from forebay.data.format import destination, generations, manifest
from forebay.data.packing.class_numbers import keep_class_numbers
from forebay.data.packing.contents import Contents, finish, join_parts
from forebay.data.packing.row_shards import plan_rows, write_rows
from forebay.data.packing.shard_writer import write_shards
from forebay.data.packing.shards import Shard, plan_shards, sample_stamps
from forebay.data.packing.updater import check_alike, write_update
from forebay.data.skip_policy import SkipPolicy
from forebay.data.sources.listing import RowSource, Source
from forebay.data.sources.options import Options
from forebay.data.split_names import usual_spelling
from forebay.data.stores.paths import lost_shards
from forebay.errors import DataError, UsageError


def _origin(
    kind: str,
    classes: list[str],
    shards: list[Shard],
    nbytes: int,
    resize: list[int],
    split: str | None,
) -> manifest.PackOrigin:
    chosen = [] if split is None else [usual_spelling(split)]
    facts = json.dumps([classes, [shard.fingerprint for shard in shards], *chosen])
    return manifest.PackOrigin(kind, manifest.digest(facts.encode()), nbytes, resize)


def _origin_of(source: Source, options: Options, shards: list[Shard]) -> manifest.PackOrigin:
    classes, nbytes = source.listing.classes, int(source.listing.sizes.sum())
    origin = _origin(source.kind, classes, shards, nbytes, options.resize_sides, options.split)
    return replace(origin, fps=float(options.fps or 0), quality=float(options.quality or 0))


def _is_current(source: Source, options: Options, existing: manifest.Manifest) -> bool:
    """Whether a finished pack holds what packing this source would give."""
    origin = _origin_of(source, options, plan_shards(source, options, existing.version))
    # The origin has the numbering of a fresh pack, which an updated one need not have.
    given = options.classes or []
    is_numbered_so = not existing.generation or existing.classes[: len(given)] == given
    return existing.source == origin and is_numbered_so


def pack_records(
    source: Source,
    folder: Location,
    options: Options,
    policy: SkipPolicy,
    executor: Executor | None,
) -> None:
    with destination.claimed(folder) as work:
        if destination.is_finished(folder):
            existing = manifest.read_manifest(folder)
            if not _is_current(source, options, existing):
                raise _differs(folder, of_rows=has_rows(existing.spec))
            _check_complete(folder, existing, policy)
        else:
            shards = plan_shards(source, options, manifest.VERSION)
            write_shards(source, shards, folder, work, policy, options.workers, executor)
            order = np.concatenate([shard.samples for shard in shards])
            stamps, origin = sample_stamps(source, options), _origin_of(source, options, shards)
            contents = join_parts(source, shards, folder, work, order, stamps)
            finish(contents, source.spec, source.listing.classes, origin, folder, work)
            has_videos = any(field.timed for field in source.spec.fields)
            for codec in open(folder)._store.codecs if has_videos and not options.in_place else ():
                if isinstance(codec, H264Codec):
                    mean, worst = codec.psnr()
                    tell(f"The PSNR of RGB is {mean:.1f} dB, and {worst:.1f} for the worst video.")
        generations.clear_up(folder, work)


def update_records(
    source: Source,
    folder: Location,
    options: Options,
    policy: SkipPolicy,
    executor: Executor | None,
    with_classes: Callable[[list[str]], Source],
) -> None:
    """Update a finished pack. `with_classes` lists the source again, with these classes."""
    with destination.claimed(folder, updates=True) as work:
        old, root = manifest.read_manifest(folder), source.listing.root
        has_moved = old.root != (address(root) if root else "")
        # A file that could not be read may have become readable with the same size and time.
        retries = old.skipped and not policy.skips
        try:
            if has_rows(old.spec):
                raise _differs(folder, of_rows=True)
            lost = lost_shards(folder, old.shard_bytes)
            if has_moved or retries or lost or not _is_current(source, options, old):
                check_alike(source, options, old, folder)
                origin = _origin_of(source, options, plan_shards(source, options, manifest.VERSION))
                given = options.classes
                source = keep_class_numbers(source, old.classes, given, with_classes, folder)
                write_update(source, options, old, origin, folder, work, policy, executor)
        except UsageError:
            generations.clear_up(folder, work)
            raise
        generations.reclaim(folder, manifest.read_manifest(folder), work)
        destination.remove_work(work)


def pack_rows(
    source: RowSource,
    folder: Location,
    policy: SkipPolicy,
    executor: Executor | None,
    split: str | None,
    table: tuple[str, ...] = (),
    skipped: Sequence[tuple[str, str]] = (),
) -> None:
    layout, shards = plan_rows(source)
    nbytes = layout.samples * layout.starts[-1]
    origin = _origin(source.kind, source.classes, shards, nbytes, [], split)
    with destination.claimed(folder) as work:
        if destination.is_finished(folder):
            if (existing := manifest.read_manifest(folder)).source != origin:
                raise _differs(folder, of_rows=True)
            _check_complete(folder, existing, policy)
        else:
            write_rows(source, layout, shards, folder, work, executor)
            sizes = [layout.shard_bytes(shard.number) for shard in shards]
            label = source.spec.label
            columns = {label.name: source.labels} if label and source.labels is not None else {}
            contents = Contents(
                layout.samples, sizes, columns, {}, None, list(skipped), layout.shard_rows, table
            )
            finish(contents, source.spec, source.classes, origin, folder, work)
        generations.clear_up(folder, work)


def _differs(folder: Location, *, of_rows: bool) -> UsageError:
    remedy = "Pass update=True to take in the changes. Or use"
    if of_rows:
        remedy = (
            "update=True cannot change a pack of a table or of arrays of one size, where every "
            "row's place depends on the number of rows. Use"
        )
    return UsageError(
        f"{folder} is a pack of another source or with other options, or its source has "
        "changed since, or this version of forebay would store the source differently.\n"
        f"{remedy} the pack as it is with fb.open, delete it to pack anew, or choose another "
        "folder."
    )


def _check_complete(folder: Location, existing: manifest.Manifest, policy: SkipPolicy) -> None:
    if existing.skipped and not policy.skips:
        raise DataError(
            f"{folder} lacks the {count(existing.skipped, 'bad sample')} that its "
            f'{manifest.SKIPPED_NAME} lists.\nPass on_error="skip" to use it as it is.'
        )
