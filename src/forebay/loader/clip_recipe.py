"""Clips of videos: one read of just the clip's frames, each decoded into its crop in the batch."""
# mypy: ignore-errors

from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array, Bytes
from forebay._system.terminal import count
from forebay.data.format.record import checksum
from forebay.data.spec import Role
from forebay.data.stores.protocol import Extents, mismatch
from forebay.loader.recipe import Slot, Worker
from forebay.loader.store_recipe import StoreRecipe
from forebay.media import images, taps
from forebay.media.flow import codec
from forebay.media.flow.geometry import negate_u
from forebay.media.images import BadMediaError
from forebay.transforms._plan import Plan, Plans
from forebay.transforms._segment import Draw

# The decompressed frame, its planes, and what resizing them takes.
_BYTES_A_VALUE = 20


@dataclass(frozen=True, eq=False)
class _Sheet:
    indices: Array
    keys: Array
    draw: Draw
    sizes: Array
    frames: Array | None
    """N×length: the frames of each clip, unless videos are taken whole."""


class ClipRecipe(StoreRecipe):
    chunk_samples = 4

    def __init__(self, store: Any, plans: Plans, plan: Plan | None = None) -> None:
        super().__init__(store, plans)
        self.plan = plan = plan or plans.each[0]
        self._field = field = store.spec.fields[0]
        self._counts, self._heights, self._widths = (
            store.columns[name] for name in store.codecs[0].columns(field)
        )
        self._frame_columns = [
            store.columns[field.column(name)] for name in store.codecs[0].frame_parts
        ]
        self._dtype = np.uint8 if field.dtype == "uint8" else np.float32
        alike = np.ptp(self._heights) == 0 and np.ptp(self._widths) == 0
        size = plan.lead.output_size(
            (int(self._heights[0]), int(self._widths[0])) if alike else None
        )
        whole = None if np.ptp(self._counts) else int(self._counts[0])
        length = plan.clip.length if plan.clip else whole
        if size and length and not plan.rest:
            dtype = np.float32 if plan.lead.makes_floats else self._dtype
            self.slots = (Slot(plan.lead.video_shape(length, field.shape[0], size), dtype),)
        starts, stops = (column.astype(np.int64) for column in self._frame_columns[:2])
        longest_frame = int(max((stops - starts).max(), np.diff(starts).max(initial=0)))
        span = plan.clip._span if plan.clip else len(starts)
        self._longest = min(span * longest_frame, store.longest_record)

    def longest_read(self) -> int:
        return self._longest

    def most_scratch(self) -> int:
        if not self.store.codecs[0].interleaved:
            return 0
        sizes = self._heights.astype(np.int64), self._widths.astype(np.int64)
        return int(np.max(images.scratch_bytes(*sizes, 0, True)))  # type: ignore[arg-type]

    def thread_bytes(self) -> int:
        pixels = int((self._heights.astype(np.int64) * self._widths).max())
        between = self.slots[0].nbytes if self.slots and len(self.plan.lead.operations) > 1 else 0
        return (
            _BYTES_A_VALUE * pixels * max(self._field.nbytes // 4, self._field.shape[0])
            + 2 * between
        )

    def _choose(self, indices: Array, keys: Array) -> Array | None:
        if self.plan.clip is None:
            return None
        return self.plan.clip._choose(
            self._counts[indices].astype(np.int64), derive(keys, self.plan.clip_place)
        )

    def extents(self, indices: Array, keys: Array) -> Extents:
        files, offsets, _ = self.store.extents(indices)
        first, last = (
            self.store.codecs[0]._firsts[indices],
            self.store.codecs[0]._firsts[indices + 1] - 1,
        )
        if (frames := self._choose(indices, keys)) is not None:
            first, last = first + frames[:, 0], first + frames[:, -1]
        starts, stops = (
            self._frame_columns[0][first].astype(np.int64),
            self._frame_columns[1][last].astype(np.int64),
        )
        return Extents(files, offsets + starts, np.clip(stops - starts, 0, self._longest))

    def prepare(self, indices: Array, keys: Array) -> _Sheet:
        sizes = np.stack([self._heights[indices], self._widths[indices]], axis=1).astype(np.int64)
        return _Sheet(
            indices, keys, self.plan.lead.draw(sizes, keys), sizes, self._choose(indices, keys)
        )

    def load(
        self, sheet: _Sheet, at: int, record: Bytes | None, out: list[Array] | None, worker: Worker
    ) -> Any:
        assert record is not None
        index, lead, channels = int(sheet.indices[at]), self.plan.lead, self._field.shape[0]
        worker.begin("decode", index)
        try:
            frames = self._frames(sheet, at, record)
            sheet.draw.check(at)
            geometry = sheet.draw.rows[0][at]
            shape = len(frames), channels, *geometry[:, taps.WINDOW_SIZE].tolist()
            target = out[0].reshape(-1, *out[0].shape[-2:]) if out else None
            direct = target is not None and len(lead.operations) == 1
            video = (
                target.reshape(shape)
                if direct and target is not None
                else np.empty(shape, self._dtype)
            )
            if self.store.codecs[0].interleaved:
                self._from_pictures(frames, geometry, video, worker)
            else:
                self._from_numbers(frames, tuple(sheet.sizes[at].tolist()), geometry, video)
            if direct:
                return None
            worker.begin("transform", index)
            planes = lead.from_planes(
                video.reshape(-1, *shape[2:]), sheet.draw, at, target, first=1
            )
            clip = planes.reshape(lead.video_shape(len(frames), channels, planes.shape[1:]))
            return self.plan.finish(clip, sheet.keys[at : at + 1])
        except BadMediaError as problem:
            raise self.bad(index, problem) from None

    def _frames(self, sheet: _Sheet, at: int, record: Bytes) -> list[tuple[Bytes, Bytes]]:
        """Each frame's checked bytes, and its crop index."""
        index, clip = sheet.indices[at], self.plan.clip
        have = int(self._counts[index])
        if clip and have < clip._span and not clip.pad_if_needed:
            raise BadMediaError(
                f"has {count(have, 'frame')}, and a clip spans {clip._span}; to repeat its last "
                "frame, give the clip pad_if_needed=True",
                of_transform=True,
            )
        rows = self.store.codecs[0]._firsts[index] + (
            np.arange(have) if sheet.frames is None else sheet.frames[at]
        )
        table = [column[rows].tolist() for column in self._frame_columns]
        frames = []
        for start, stop, size, crop, expected in zip(*table, strict=True):
            data = record[start - table[0][0] : stop - table[0][0]]
            if checksum(data.data) != expected:
                self.store.codecs[0]._refetch(index, start, data)
                if checksum(data.data) != expected:
                    raise mismatch()
            frames.append((data[:size], data[len(data) - crop :]))
        return frames

    def _from_pictures(
        self, frames: list[tuple[Bytes, Bytes]], geometry: Array, video: Array, worker: Worker
    ) -> None:
        stage = self.plan.lead.first
        box = list(taps.region(geometry, stage.padding))
        with self.scratch.lend(
            worker, images.scratch_bytes(box[2] - box[0] + 16, box[3] - box[1] + 16, 0, True)
        ) as scratch:
            for (data, crop_index), out in zip(frames, video, strict=True):
                if len(crop_index):
                    stage.from_decoded(
                        images.decode_box(data, crop_index, box, scratch),
                        box[0],
                        box[1],
                        geometry,
                        out,
                    )
                else:
                    stage.from_decoded(
                        images.decode(data, self._field.exif_rotate), 0, 0, geometry, out
                    )

    def _from_numbers(
        self, frames: list[tuple[Bytes, Bytes]], size: Any, geometry: Array, video: Array
    ) -> None:
        field, stage = self._field, self.plan.lead.first
        top, left, bottom, right = box = list(taps.region(geometry, stage.padding))
        exact = (geometry[:, taps.BOX_SIZE] == geometry[:, taps.RESIZED]).all()
        only_crops = exact and taps.is_inside(geometry)
        mirror, is_flow = bool(geometry[1, taps.FLIP]), field.role is Role.FLOW
        within_box = geometry.copy()
        within_box[:, taps.BOX_START] -= (top, left)
        for (data, _), out in zip(frames, video, strict=True):
            if field.dtype != "float32":
                frame = codec.decode(data, size, box, field.shape[0], np.dtype(field.dtype))
                planes = np.array(frame.real.transpose(2, 0, 1), self._dtype, order="C")
            elif only_crops:
                codec.decode_box(data, size, top, left, mirror, out)
                if mirror and is_flow:
                    negate_u(out)
                continue
            else:
                planes = np.empty((len(out), bottom - top, right - left), np.float32)
                codec.decode_box(data, size, top, left, False, planes)
            stage.from_planes(planes, within_box, out, is_flow)

    def complete(self, loaded: Any, indices: Array) -> Any:
        return loaded[0] if self.slots else loaded, self.store.labels[indices].astype(np.int64)
