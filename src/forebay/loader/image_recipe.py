"""Images from a pack or a folder: check the record, decode what the plan needs, transform it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.record import IMAGE_COLUMNS
from forebay.data.store import Store, check_record
from forebay.loader.recipe import BadSampleError, Extents, Slot, Worker
from forebay.loader.scratch import Scratch
from forebay.media import images
from forebay.media.jpeg_splice import workspace_bytes
from forebay.transforms._plan import Draw, Plan

_SLICE = 1 << 16


@dataclass(frozen=True, eq=False)
class _Sheet:
    rows: list[list[int]]
    """For each sample: its index, the scratch that it needs, and `IMAGE_COLUMNS`."""
    checksums: list[int]
    keys: Array
    draw: Draw | None
    boxes: list[list[int]]


class ImageRecipe:
    scratch: Scratch
    slot: Slot | None

    def __init__(self, store: Store, plan: Plan) -> None:
        self._store, self._plan = store, plan
        self._field = store.fields[0]
        self._packed = store.manifest is not None
        self.runs_user_code = plan.has_callables
        heights, widths = (store.columns[self._field.column(side)] for side in ("height", "width"))
        alike = self._packed and np.ptp(heights) == 0 and np.ptp(widths) == 0
        size = plan.lead.output_size((int(heights[0]), int(widths[0])) if alike else None)
        dtype = np.float32 if plan.lead.makes_floats else np.uint8
        self.slot = Slot((3, *size), dtype) if size and not plan.rest else None

    def place(self, index: int) -> str:
        return self._store.place(index)

    def most_scratch(self) -> int | None:
        """What the most demanding image needs, if the sizes of the images are known."""
        if not self._packed:
            return None
        parts = (slice(at, at + _SLICE) for at in range(0, len(self._store), _SLICE))
        return max(int(self._needs(self._columns(part)).max()) for part in parts)

    def _columns(self, rows: Array | slice) -> dict[str, Array]:
        return {name: self._store.take(self._field.column(name), rows) for name in IMAGE_COLUMNS}

    def _needs(self, columns: dict[str, Any]) -> Any:
        height, width, size = columns["height"], columns["width"], columns["size"]
        # Each further operation reads one array and writes another, perhaps of floats.
        between = 8 * 3 * height * width if self._plan.lead.keeps_whole_images else 0
        return images.scratch_bytes(height, width, size, columns["crop_size"] > 0) + between

    def extents(self, indices: Array, keys: Array) -> Extents:
        return Extents(*(self._store.take(name, indices) for name in ("shard", "offset", "length")))

    def read(self, index: int, key: Array) -> Bytes:
        try:
            return self._store.read(index)
        except images.BadMediaError as problem:
            raise self.bad(index, problem) from None

    def bad(self, index: int, problem: Exception) -> BadSampleError:
        return BadSampleError(self._store.bad(index, problem))

    def prepare(self, indices: Array, keys: Array) -> _Sheet:
        columns = self._columns(indices)
        rows = np.stack([indices, self._needs(columns), *columns.values()], axis=1).tolist()
        if not self._packed:
            return _Sheet(rows, [], keys, None, [])
        draw = self._plan.lead.draw(np.stack([columns["height"], columns["width"]], axis=1), keys)
        checksums = self._store.columns["checksum"][indices].tolist()
        return _Sheet(rows, checksums, keys, draw, self._plan.lead.regions(draw).tolist())

    def load(
        self, sheet: _Sheet, at: int, record: Bytes | None, out: Array | None, worker: Worker
    ) -> Any:
        assert record is not None
        index, need = sheet.rows[at][:2]
        worker.begin("decode", index)
        try:
            if self._packed:
                check_record(record, sheet.checksums[at])
            else:
                height, width = images.measure(record)
                need = self._needs(
                    {"height": height, "width": width, "size": len(record), "crop_size": 0}
                )
            if need <= self.scratch.kept:
                x = self._decode(sheet, at, record, self.scratch.own(worker), out, worker)
            else:
                with self.scratch.borrow(need) as scratch:
                    x = self._decode(sheet, at, record, scratch, out, worker)
            return self._plan.finish(x, sheet.keys[at : at + 1]) if self._plan.rest else x
        except images.BadMediaError as problem:
            raise self.bad(index, problem) from None

    def _decode(
        self,
        sheet: _Sheet,
        at: int,
        record: Bytes,
        scratch: Bytes,
        out: Array | None,
        worker: Worker,
    ) -> Array:
        index, _, start, size, height, _, crop_start, crop_size = sheet.rows[at]
        data, lead = record[start : start + size], self._plan.lead
        if crop_size:
            crop_index = record[crop_start : crop_start + crop_size]
            workspace = workspace_bytes(size, height)
            image, top, left = images.decode_box(
                data, crop_index, sheet.boxes[at], scratch, workspace
            )
        else:
            image, top, left = images.decode(data, self._field.exif_rotate, scratch), 0, 0
        worker.begin("transform", index)
        if sheet.draw is not None:
            return lead.from_decoded(image, top, left, sheet.draw, at, out)
        draw = lead.draw(np.array([image.shape[:2]]), sheet.keys[at : at + 1])
        return lead.from_decoded(image, top, left, draw, 0, out)

    def complete(self, loaded: Any, indices: Array) -> Any:
        return loaded, self._store.labels[indices].astype(np.int64)
