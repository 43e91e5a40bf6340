"""What a pack would take, from a sample of its source."""

import dataclasses
import time
from dataclasses import dataclass

import numpy as np

from forebay.data.codecs.table import codec_of, has_rows
from forebay.data.format.record import Record
from forebay.data.format.rows import row_bytes
from forebay.data.sources.listing import RowSource, Source
from forebay.data.sources.video_folder import VideoFolder
from forebay.data.spec import Field
from forebay.errors import DataError
from forebay.media.images import BadMediaError

_BOUNDS = (0.0, 1 / 256, 1 / 64, 1 / 16, 1 / 4)
_SAMPLES, _FRAMES, _SECONDS = 48, 6, 2.0


@dataclass(frozen=True)
class Estimate:
    max_error: float
    nbytes: int
    seconds: float | None
    """Of one thread's work, if that was measured."""


def estimate(source: Source | RowSource) -> tuple[int, int, list[Estimate]]:
    """The source's samples and bytes, and an estimate for each bound that it could be given."""
    field = source.spec.fields[0]
    if has_rows(source.spec):
        assert isinstance(source, RowSource)
        nbytes = source.samples * sum(field.nbytes for field in source.spec.fields)
        packed = source.samples * row_bytes(source.spec.fields)
        return source.samples, nbytes, [Estimate(0, packed, None)]
    assert isinstance(source, Source)
    bounds = sorted({*_BOUNDS, field.max_error}) if field.dtype == "float32" else [0.0]
    estimates = [_sampled(source, dataclasses.replace(field, max_error=bound)) for bound in bounds]
    return len(source.listing.keys), int(source.listing.sizes.sum()), estimates


def _sampled(source: Source, field: Field) -> Estimate:
    sizes = source.listing.sizes
    # A source that is read in order has kept only its first samples.
    at_hand = getattr(source, "at_hand", None) or len(sizes)
    chosen = np.random.default_rng(0).choice(at_hand, min(at_hand, _SAMPLES), False).tolist()
    read = packed = seconds = 0.0
    problem = ""
    # The first sample is built twice, as the first time also loads the kernels.
    for turn, index in enumerate([chosen[0], *chosen]):
        record, share, started = Record(0), 1.0, time.perf_counter()
        try:
            if isinstance(source, VideoFolder):
                share = source.build_start(index, record, field, _FRAMES)
            else:
                source.build(index, record)
        except BadMediaError as error:
            problem = f"{error.place(source.place(index))} {error}"
            continue
        if turn:
            frames = codec_of(field).growing_bytes(field, record)
            packed += record.length + frames * (1 / share - 1)
            read, seconds = read + sizes[index], seconds + (time.perf_counter() - started) / share
            if seconds * share > _SECONDS:
                break
    if not read:
        raise DataError(f"None of the samples that were tried can be packed. {problem}.")
    scale = sizes.sum() / read
    return Estimate(field.max_error, int(packed * scale), seconds * scale)
