"""What a pack or a folder holds, as plain values."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay.data.codecs.array import ArrayCodec
from forebay.data.codecs.catalogue import codec_of
from forebay.data.codecs.image import ImageCodec
from forebay.data.codecs.packets import H264Codec
from forebay.data.codecs.text import BytesCodec, TextCodec
from forebay.data.codecs.tokens import COUNT, is_tokenized
from forebay.data.spec import Field, Role
from forebay.data.stores.in_place import InPlacePack
from forebay.data.stores.protocol import Store
from forebay.data.stores.sharded import Sharded
from forebay.errors import DataError
from forebay.media.images import BadMediaError

_SIDES = ("frames", "height", "width")
_BOX_BYTES = 4 * np.dtype(np.float32).itemsize


def summarise(store: Store) -> dict[str, Any]:
    counts = np.bincount(store.labels.astype(np.int64) + 1, minlength=len(store.classes) + 1)
    # With no class for a sample, the names are those of boxes' labels or of a vector's entries.
    only_names = store.classes and not (store.spec.label or counts[1:].any())
    summary: dict[str, Any] = {
        "path": str(store.path),
        "packed": store.is_packed,
        "samples": len(store),
        "bytes": store.nbytes,
        "fields": {field.name: codec_of(field).describe(field) for field in store.spec.fields},
        "classes": store.classes,
        "class_counts": [] if only_names else counts[1:].tolist(),
        "unlabelled": 0 if only_names else int(counts[0]),
    }
    if isinstance(store, Sharded):
        manifest, columns, field = store.manifest, store.index.columns, store.spec.fields[0]
        summary |= {
            "format_version": manifest.version,
            "shards": sum(map(bool, manifest.shard_bytes)),
            "updates": manifest.generation,
            "source": manifest.source.kind,
            "source_bytes": manifest.source.bytes,
            "skipped": manifest.skipped,
            "block_records": manifest.block_records,
            "run_blocks": manifest.run_blocks,
            "window_blocks": manifest.window_blocks,
        }
        if isinstance(store, InPlacePack):
            # A web server has no folders, and a bucket may allow reading but not listing.
            exists = store.root.is_dir() if isinstance(store.root, Path) else None
            summary |= {"root": str(store.root), "root_exists": exists}
            summary["own_bytes"] = store.own_bytes
        images = [entry for entry in store.spec.fields if codec_of(entry) is ImageCodec]
        if len(images) == 1:
            summary["crop_indexed"] = int(np.count_nonzero(columns[images[0].column("crop_size")]))
        if field.timed:
            summary |= {
                "max_error": field.max_error,
                "total_frames": int(columns[field.column("frames")].sum()),
            }
        if coded := [codec for codec in store.codecs if isinstance(codec, H264Codec)]:
            summary["psnr"] = {
                codec.field.name: dict(zip(("mean", "worst"), codec.psnr(), strict=True))
                for codec in coded
            }
        if is_tokenized(store.spec):
            total = int(columns[COUNT].sum(dtype=np.int64))
            summary |= {"total_tokens": total, "pad_id": field.pad_id}
        sizes = {entry.name: _sizes(entry, columns) for entry in store.spec.fields}
        summary |= {part: sizes[field.name][part] for part in _SIDES if part in sizes[field.name]}
        summary |= {"field_sizes": sizes, "first_arrays": _first_arrays(store)}
    return summary


def _sizes(field: Field, columns: dict[str, Array]) -> dict[str, dict[str, int]]:
    """The minimum, median and maximum of each size that the index records for a field."""
    parts = {
        part: columns[field.column(part)]
        for part in (*_SIDES, "size", "count", "points")
        if field.column(part) in columns
    }
    stored = parts.pop("size", None)
    if field.vocabulary:
        parts = {"tokens": parts["count"]}
    elif stored is not None and field.role is Role.BOXES:
        parts = {"boxes": stored // _BOX_BYTES}
    elif field.role is Role.KEYPOINTS:
        parts = {"keypoints": parts["count"].astype(np.int64) * parts["points"]}
    elif stored is not None and codec_of(field) in (TextCodec, BytesCodec):
        parts = {"bytes": stored}
    spreads = {part: np.percentile(values, [0, 50, 100]) for part, values in parts.items()}
    return {
        part: {"min": int(least), "median": int(median), "max": int(most)}
        for part, (least, median, most) in spreads.items()
    }


def _first_arrays(store: Store) -> dict[str, dict[str, Any]]:
    """Read each array's dtype and shape from the first sample, as the index lacks them."""
    layouts = {}
    if codecs := [codec for codec in store.codecs if isinstance(codec, ArrayCodec)]:
        with contextlib.suppress(BadMediaError, DataError):
            record = store.read(0)
            for codec in codecs:
                value = codec.value(0, record)
                layouts[codec.field.name] = {"dtype": value.dtype.name, "shape": list(value.shape)}
    return layouts
