"""What a pack or a folder holds, as plain values."""

from typing import Any

import numpy as np

from forebay.data.fields import Field
from forebay.data.manifest import VERSION
from forebay.data.store import Store


def summarise(store: Store) -> dict[str, Any]:
    counts = np.bincount(store.labels.astype(np.int64) + 1, minlength=len(store.classes) + 1)
    summary: dict[str, Any] = {
        "path": str(store.path),
        "packed": store.manifest is not None,
        "samples": len(store),
        "bytes": store.nbytes,
        "fields": {field.name: _describe(field) for field in store.fields},
        "classes": store.classes,
        "class_counts": counts[1:].tolist(),
        "unlabelled": int(counts[0]),
    }
    if manifest := store.manifest:
        field = store.fields[0]
        summary |= {
            "format_version": VERSION,
            "shards": len(manifest.shard_bytes),
            "source": manifest.source.kind,
            "source_bytes": manifest.source.bytes,
            "skipped": manifest.skipped,
            "block_records": manifest.block_records,
            "run_blocks": manifest.run_blocks,
            "window_blocks": manifest.window_blocks,
        }
        if store.has_images:
            summary["crop_indexed"] = int(
                np.count_nonzero(store.columns[field.column("crop_size")])
            )
        if field.is_video:
            summary |= {"max_error": field.max_error, "total_frames": int(store.first_frames[-1])}
        for part in ("frames", "height", "width"):
            if (values := store.columns.get(field.column(part))) is not None:
                least, median, most = np.percentile(values, [0, 50, 100])
                summary[part] = {"min": int(least), "median": int(median), "max": int(most)}
    return summary


def _describe(field: Field) -> str:
    if field.type == "row":
        return " ".join(filter(None, ["×".join(map(str, field.shape)), field.dtype]))
    return (
        f"frames of {field.shape[0]} {field.dtype} channels"
        if field.type == "frames"
        else field.type
    )
