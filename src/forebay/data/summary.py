"""What a pack or a folder holds, as plain values."""

from typing import Any

import numpy as np

from forebay.data.manifest import VERSION
from forebay.data.store import Store


def summarise(store: Store) -> dict[str, Any]:
    counts = np.bincount(store.labels.astype(np.int64) + 1, minlength=len(store.classes) + 1)
    summary: dict[str, Any] = {
        "path": str(store.path),
        "packed": store.manifest is not None,
        "samples": len(store),
        "bytes": store.nbytes,
        "fields": {field.name: field.type for field in store.fields},
        "classes": store.classes,
        "class_counts": counts[1:].tolist(),
        "unlabelled": int(counts[0]),
    }
    if manifest := store.manifest:
        image = store.fields[0]
        summary |= {
            "format_version": VERSION,
            "shards": len(manifest.shard_bytes),
            "source": manifest.source.kind,
            "source_bytes": manifest.source.bytes,
            "skipped": manifest.skipped,
            "block_records": manifest.block_records,
            "window_blocks": manifest.window_blocks,
            "crop_indexed": int(np.count_nonzero(store.columns[image.column("crop_size")])),
        }
        for side in ("height", "width"):
            least, median, most = np.percentile(store.columns[image.column(side)], [0, 50, 100])
            summary[side] = {"min": int(least), "median": int(median), "max": int(most)}
    return summary
