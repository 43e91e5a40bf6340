"""Images from a pack or a folder: check the record, decode what the plan needs, transform it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.record import IMAGE_COLUMNS
from forebay.data.store import Store
from forebay.loader.recipe import BadSampleError, Extents, Records, Slot, Worker
from forebay.loader.scratch import Scratch
from forebay.media import images
from forebay.media.crops import fill_crops
from forebay.transforms._plan import Draw, Plan

_SLICE = 1 << 16


@dataclass(frozen=True, eq=False)
class _Sheet:
    rows: Array
    """For each sample: its index, the scratch that it needs, and `IMAGE_COLUMNS`."""
    keys: Array
    draw: Draw | None
    records: Array
    """As `fill_crops` takes them."""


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
        indexed = self._packed and store.columns[self._field.column("crop_size")].any()
        self._one_pass = plan.lead.as_one_pass() if indexed else None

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
        rows = np.stack([indices, self._needs(columns), *columns.values()], axis=1)
        start, size, height, width, crop_start, crop_size = columns.values()
        draw = (
            self._plan.lead.draw(np.stack([height, width], axis=1), keys) if self._packed else None
        )
        whole = [self._store.take(name, indices) for name in ("length", "checksum")]
        return _Sheet(
            rows, keys, draw, np.stack([*whole, start, size, crop_start, crop_size], axis=1)
        )

    def load_many(
        self, sheet: _Sheet, part: slice, records: Records, out: Array, worker: Worker
    ) -> Iterable[int]:
        if sheet.draw is None or sheet.draw.problems or self._one_pass is None:
            return range(len(out))
        worker.begin("decode", sheet.rows[part.start, 0])
        padding, scaling = self._one_pass
        failed = fill_crops(
            records.memory,
            records.starts,
            sheet.records[part],
            sheet.draw.rows[0][part],
            padding,
            scaling,
            self.scratch.own(worker),
            out.reshape(len(out), -1).view(np.uint8),
        )
        return failed.tolist()  # type: ignore[no-any-return]

    def load(
        self, sheet: _Sheet, at: int, record: Bytes | None, out: Array | None, worker: Worker
    ) -> Any:
        assert record is not None
        index, need = sheet.rows[at, :2].tolist()
        worker.begin("decode", index)
        try:
            if self._packed:
                self._store.check(index, record)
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
        index, _, start, size, _, _, crop_start, crop_size = sheet.rows[at].tolist()
        data, lead = record[start : start + size], self._plan.lead
        if sheet.draw is not None and crop_size:
            crop_index = record[crop_start : crop_start + crop_size]
            top, left, *_ = box = lead.region(sheet.draw, at)
            image = images.decode_box(data, crop_index, box, scratch)
        else:
            image, top, left = images.decode(data, self._field.exif_rotate, scratch), 0, 0
        worker.begin("transform", index)
        if sheet.draw is not None:
            return lead.from_decoded(image, top, left, sheet.draw, at, out)
        draw = lead.draw(np.array([image.shape[:2]]), sheet.keys[at : at + 1])
        return lead.from_decoded(image, top, left, draw, 0, out)

    def complete(self, loaded: Any, indices: Array) -> Any:
        return loaded, self._store.labels[indices].astype(np.int64)
