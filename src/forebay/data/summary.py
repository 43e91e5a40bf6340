"""What a pack or a folder holds, as plain values."""

from typing import Any

import numpy as np

from forebay.data.codecs.table import codec_of
from forebay.data.format.manifest import version_of
from forebay.data.stores.protocol import Store
from forebay.data.stores.sharded import Sharded


def summarise(store: Store) -> dict[str, Any]:
    counts = np.bincount(store.labels.astype(np.int64) + 1, minlength=len(store.classes) + 1)
    summary: dict[str, Any] = {
        "path": str(store.path),
        "packed": store.is_packed,
        "samples": len(store),
        "bytes": store.nbytes,
        "fields": {field.name: codec_of(field).describe(field) for field in store.spec.fields},
        "classes": store.classes,
        "class_counts": counts[1:].tolist(),
        "unlabelled": int(counts[0]),
    }
    if isinstance(store, Sharded):
        manifest, columns, field = store.manifest, store.index.columns, store.spec.fields[0]
        summary |= {
            "format_version": version_of(store.spec),
            "shards": len(manifest.shard_bytes),
            "source": manifest.source.kind,
            "source_bytes": manifest.source.bytes,
            "skipped": manifest.skipped,
            "block_records": manifest.block_records,
            "run_blocks": manifest.run_blocks,
            "window_blocks": manifest.window_blocks,
        }
        if store.spec.is_labelled_image:
            summary["crop_indexed"] = int(np.count_nonzero(columns[field.column("crop_size")]))
        if field.timed:
            summary |= {
                "max_error": field.max_error,
                "total_frames": int(columns[field.column("frames")].sum()),
            }
        for part in ("frames", "height", "width"):
            if (values := columns.get(field.column(part))) is not None:
                least, median, most = np.percentile(values, [0, 50, 100])
                summary[part] = {"min": int(least), "median": int(median), "max": int(most)}
    return summary
