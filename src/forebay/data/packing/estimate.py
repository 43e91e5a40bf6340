"""Estimate a pack's size and packing time from a few samples of its source."""

import contextlib
import dataclasses
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from forebay._system.remote import Location
from forebay.data.codecs.catalogue import codec_of, has_rows
from forebay.data.codecs.packets import H264Codec, PacketsCodec
from forebay.data.codecs.record import Record
from forebay.data.files.room import check_room, free_bytes
from forebay.data.format.manifest import shard_name
from forebay.data.format.rows import row_bytes
from forebay.data.packing.shards import Shard
from forebay.data.sources.fields import FieldSource
from forebay.data.sources.folders.images import FolderSource
from forebay.data.sources.folders.videos import VideoFolder
from forebay.data.sources.listing import RowSource, Source
from forebay.data.sources.webdataset.pairs import WebDataset
from forebay.data.spec import Field
from forebay.errors import DataError
from forebay.media.images import BadMediaError

_BOUNDS = (0.0, 1 / 256, 1 / 64, 1 / 16, 1 / 4)
_SAMPLES, _SECONDS = 48, 2.0
# Decoded frames are alike in size. Compressed ones must be averaged over several keyframes.
_FRAMES, _CODED_FRAMES = 6, {H264Codec.name: 96, PacketsCodec.name: 600}
# An estimate from a few samples must be this many times the free room for a run to be refused.
_MARGIN = 2


@dataclass(frozen=True)
class Estimate:
    """The predicted size and packing time for one error bound or way of storing video."""

    max_error: float
    nbytes: int
    seconds: float | None
    """The time on one thread, if it was measured."""
    video: str = ""
    """The value of `video=`, for RGB video."""
    obstacle: str = ""
    """Why that `video=` cannot be used, if it cannot."""


def estimate(source: Source | RowSource) -> tuple[int, int, list[Estimate]]:
    """The source's samples and bytes, and an estimate for each bound or storage it can take."""
    field = source.spec.fields[0]
    if has_rows(source.spec):
        assert isinstance(source, RowSource)
        nbytes = source.samples * sum(field.nbytes for field in source.spec.fields)
        packed = source.samples * row_bytes(source.spec.fields)
        return source.samples, nbytes, [Estimate(0, packed, None)]
    assert isinstance(source, Source)
    if source.listing.in_place:
        estimates = [_sampled(source, field)]
    elif isinstance(source, VideoFolder) and source.kind == "video":
        estimates = [_stored_as(source, video) for video in ("frames", "copy", "h264")]
    elif isinstance(source, VideoFolder) and field.codec == H264Codec.name:
        estimates = [_stored_as(source, video) for video in ("frames", "h264")]
    elif field.codec in _CODED_FRAMES:
        video = "h264" if field.codec == H264Codec.name else "copy"
        estimates = [dataclasses.replace(_sampled(source, field), video=video)]
    else:
        bounds = sorted({*_BOUNDS, field.max_error}) if field.dtype == "float32" else [0.0]
        estimates = [_sampled(source, dataclasses.replace(field, max_error=b)) for b in bounds]
    return len(source.listing.keys), int(source.listing.sizes.sum()), estimates


def check_room_for(source: Source, pending: list[Shard], folder: Location) -> None:
    """Raise if the shards that are still to be written cannot fit on the disk of `folder`."""
    listing, free = source.listing, free_bytes(folder)
    if free is None or listing.in_place:
        return
    nbytes = sum(int(listing.sizes[shard.samples].sum()) for shard in pending)
    if listing.could_stay_in_place:
        needed = nbytes + tarfile.BLOCKSIZE * sum(len(shard.samples) for shard in pending)
    elif _reads_files(source) and nbytes * listing.growth > free:
        needed = 0
        with contextlib.suppress(DataError):  # Packing reports the bad samples.
            whole = _sampled(source, source.spec.fields[0]).nbytes
            needed = whole * nbytes // int(listing.sizes.sum()) // _MARGIN
    else:
        return
    needed -= replaced_bytes(pending, folder)
    check_room(folder, needed, could_stay_in_place=listing.could_stay_in_place)


def replaced_bytes(pending: list[Shard], folder: Location) -> int:
    """The size of the stale shards that these will replace, whose room comes back."""
    paths = (folder / shard_name(shard.number) for shard in pending)
    return sum(path.stat().st_size for path in paths if isinstance(path, Path) and path.exists())


def _reads_files(source: Source) -> bool:
    """Whether samples can be built twice. Those in a spool cannot, and already have their room."""
    is_spooled = hasattr(source, "at_hand")
    return isinstance(source, FolderSource | WebDataset | FieldSource) and not is_spooled


def _stored_as(source: VideoFolder, video: str) -> Estimate:
    if video == "copy" and source.resizes:
        return Estimate(0, 0, None, video, "cannot resize")
    variant = source.with_options(video=video)
    try:
        return dataclasses.replace(_sampled(variant, variant.spec.fields[0]), video=video)
    except DataError:
        if video != "copy":
            raise
        return Estimate(0, 0, None, video, "cannot take these files")


def _sampled(source: Source, field: Field) -> Estimate:
    sizes = source.listing.sizes
    # A source that is read in order has kept only its first samples.
    at_hand = getattr(source, "at_hand", None) or len(sizes)
    chosen = np.random.default_rng(0).choice(at_hand, min(at_hand, _SAMPLES), False).tolist()
    read = packed = seconds = 0.0
    problem = ""
    # The first sample is built twice, as the first time also loads the kernels.
    for turn, index in enumerate([chosen[0], *chosen]):
        record, share, started = Record(0, source.listing.root), 1.0, time.perf_counter()
        try:
            if isinstance(source, VideoFolder):
                most = _CODED_FRAMES.get(field.codec, _FRAMES)
                share = source.build_start(index, record, field, most)
            else:
                source.build(index, record)
                record.finish(source.spec.has_head)
        except BadMediaError as error:
            problem = f"{error.describe_sample(source.describe_sample(index))} {error}"
            continue
        if turn:
            frames, kept = (
                codec_of(field).growing_bytes(field, record),
                sum(map(len, record.kept())),
            )
            packed += kept / share if source.listing.in_place else kept + frames * (1 / share - 1)
            read, seconds = read + sizes[index], seconds + (time.perf_counter() - started) / share
            if seconds * share > _SECONDS:
                break
    if not read:
        raise DataError(f"None of the samples that were tried can be packed. {problem}.")
    scale = sizes.sum() / read
    return Estimate(field.max_error, int(packed * scale), seconds * scale)
