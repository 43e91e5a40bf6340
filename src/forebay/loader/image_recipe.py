"""Images from a pack or a folder: check the record, decode what the plan needs, transform it."""
# mypy: ignore-errors

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.image import ImageCodec
from forebay.loader.recipe import Records, Slot, Worker
from forebay.loader.store_recipe import StoreRecipe
from forebay.media import images
from forebay.media.crops import fill_crops
from forebay.transforms._plan import Plan, Plans
from forebay.transforms._segment import Draw

_SLICE = 1 << 16


@dataclass(frozen=True, eq=False)
class _Sheet:
    rows: Array
    """For each sample: its index, the scratch that it needs, and `IMAGE_COLUMNS`."""
    keys: Array
    draw: Draw | None
    records: Array
    """As `fill_crops` takes them."""


class ImageRecipe(StoreRecipe):
    def __init__(self, store: Any, plans: Plans, plan: Plan | None = None) -> None:
        super().__init__(store, plans)
        self.plan = plan = plan or plans.each[0]
        self._field = store.spec.fields[0]
        self._packed = store.is_packed
        self._index = (
            store.columns
            if self._packed
            else defaultdict(lambda: np.zeros(len(store), np.int64), {"x.size": store.file_sizes})
        )
        heights, widths = (self._index[self._field.column(side)] for side in ("height", "width"))
        alike = self._packed and np.ptp(heights) == 0 and np.ptp(widths) == 0
        size = plan.lead.output_size((int(heights[0]), int(widths[0])) if alike else None)
        dtype = np.float32 if plan.lead.makes_floats else np.uint8
        self.slots = (Slot((3, *size), dtype),) if size and not plan.rest else ()
        indexed = self._packed and store.columns[self._field.column("crop_size")].any()
        self._one_pass = plan.lead.as_one_pass() if indexed else None

    def most_scratch(self) -> int | None:
        """What the most demanding image needs, if the sizes of the images are known."""
        if not self._packed:
            return None
        parts = (slice(at, at + _SLICE) for at in range(0, len(self.store), _SLICE))
        return max(int(self._needs(self._columns(part)).max()) for part in parts)

    def thread_bytes(self) -> int:
        return 0

    def _columns(self, rows: Array | slice) -> dict[str, Array]:
        return {
            name: self._index[self._field.column(name)][rows].astype(np.int64)
            for name in ImageCodec.parts
        }

    def _needs(self, columns: dict[str, Any]) -> Any:
        height, width, size = columns["height"], columns["width"], columns["size"]
        # Each further operation reads one array and writes another, perhaps of floats.
        between = 8 * 3 * height * width if self.plan.lead.keeps_whole_images else 0
        return images.scratch_bytes(height, width, size, columns["crop_size"] > 0) + between

    def prepare(self, indices: Array, keys: Array) -> _Sheet:
        columns = self._columns(indices)
        rows = np.stack([indices, self._needs(columns), *columns.values()], axis=1)
        start, size, height, width, crop_start, crop_size = columns.values()
        draw = (
            self.plan.lead.draw(np.stack([height, width], axis=1), keys) if self._packed else None
        )
        whole = [self._index[name][indices].astype(np.int64) for name in ("length", "checksum")]
        return _Sheet(
            rows, keys, draw, np.stack([*whole, start, size, crop_start, crop_size], axis=1)
        )

    def load_many(
        self, sheet: _Sheet, part: slice, records: Records | None, out: list[Array], worker: Worker
    ) -> Iterable[int]:
        if records is None or sheet.draw is None or sheet.draw.problems or self._one_pass is None:
            return range(len(out[0]))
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
            out[0].reshape(len(out[0]), -1).view(np.uint8),
        )
        return failed.tolist()  # type: ignore[no-any-return]

    def load(
        self, sheet: _Sheet, at: int, record: Bytes | None, out: list[Array] | None, worker: Worker
    ) -> Any:
        assert record is not None
        try:
            with self.scratch.lend(worker, self.need(sheet, at, record, worker)) as scratch:
                decoded = self.decode(sheet, at, record, self.region(sheet, at), scratch, worker)
                return self.transform(sheet, at, *decoded, out[0] if out else None)
        except images.BadMediaError as problem:
            raise self.bad(int(sheet.rows[at, 0]), problem) from None

    def need(self, sheet: _Sheet, at: int, record: Bytes, worker: Worker) -> int:
        """Check the record, and return the scratch that it takes."""
        index, need = sheet.rows[at, :2].tolist()
        worker.begin("decode", index)
        if self._packed:
            self.store.check(index, record)
            return int(need)
        height, width = images.measure(record)
        return int(
            self._needs({"height": height, "width": width, "size": len(record), "crop_size": 0})
        )

    def region(self, sheet: _Sheet, at: int) -> list[int]:
        """The box to decode, if the image has a crop index."""
        if sheet.draw is None or not sheet.rows[at, -1]:
            return []
        sheet.draw.check(at)
        return self.plan.lead.region(sheet.draw, at)

    def decode(
        self, sheet: _Sheet, at: int, record: Bytes, box: list[int], scratch: Bytes, worker: Worker
    ) -> tuple[Bytes, int, int]:
        """Pixels, and the row and column at which they start."""
        index, _, start, size, _, _, crop_start, crop_size = sheet.rows[at].tolist()
        data, crop_index = record[start : start + size], record[crop_start : crop_start + crop_size]
        if box:
            decoded = images.decode_box(data, crop_index, box, scratch), box[0], box[1]
        elif not self._packed:
            decoded = self.store.codecs[0].value(index, data, scratch), 0, 0
        else:
            decoded = images.decode(data, self._field.exif_rotate, scratch), 0, 0
        worker.begin("transform", index)
        return decoded

    def transform(
        self, sheet: _Sheet, at: int, image: Bytes, top: int, left: int, out: Array | None
    ) -> Any:
        lead, key = self.plan.lead, sheet.keys[at : at + 1]
        if sheet.draw is not None:
            x = lead.from_decoded(image, top, left, sheet.draw, at, out)
        else:
            x = lead.from_decoded(
                image, top, left, lead.draw(np.array([image.shape[:2]]), key), 0, out
            )
        return self.plan.finish(x, key) if self.plan.rest else x

    def complete(self, loaded: Any, indices: Array) -> Any:
        return loaded[0] if self.slots else loaded, self.store.labels[indices].astype(np.int64)
