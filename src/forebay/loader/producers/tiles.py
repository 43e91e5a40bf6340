"""Which tiles of a sample are read ahead.

Crops are drawn before anything is read, so a sample needs only its head and a piece of each row of
tiles that its crop touches. The ring has room for the largest crop of the trial draws. A larger
one is not read ahead, and its worker reads the tiles a group at a time. That is also how a crop
that depends on the sample's boxes is read, unless the whole record is small.
"""

import numpy as np

from forebay._system.arrays import Array
from forebay._system.sizes import MIB
from forebay.data.stores.protocol import Store
from forebay.loader.producers.clips import BYTES_A_PIECE, ChosenFrames, Clips
from forebay.loader.producers.layout import BatchLayout
from forebay.loader.producers.protocol import PIECE_GAP
from forebay.transforms._draws import DrawnViews

_MOST_PIECES = 64
_MOST_READ_AHEAD = 16 * MIB
_DRAWN_TOGETHER = 128
_EVERYTHING = 0, 0, 1 << 40, 1 << 40


def outer_boxes(boxes: Array) -> Array:
    """The N×4 boxes that hold all views, from a program's N×views×4."""
    return np.hstack([boxes[..., :2].min(axis=1), boxes[..., 2:].max(axis=1)]).astype(np.int64)


def sides_of(boxes: Array) -> Array:
    """The N×2 heights and widths of `outer_boxes`."""
    outer = outer_boxes(boxes)
    sides: Array = np.maximum(outer[:, 2:] - outer[:, :2], 1)
    return sides


class TileReads:
    """Chooses the pieces of records with tiles. `sides` has each picture's largest trial crop."""

    def __init__(
        self, store: Store, layout: BatchLayout, clips: Clips | None, sides: list[Array]
    ) -> None:
        self._store, self._layout, self._clips = store, layout, clips
        self._knows_crops = layout.knows_sizes and not any(h.reads_boxes for h in layout.heads)
        self._pictures, tiles = [], 0
        for picture, crop in zip(layout.pictures, sides, strict=True):
            if picture.codec.has_tiles:
                rows, row_bytes = picture.codec.longest_tile_rows(*crop.tolist())
                self._pictures.append(
                    (picture, min(rows, _MOST_PIECES) if self._knows_crops else 1)
                )
                tiles += rows * (row_bytes + PIECE_GAP)
        tiles = min(tiles, _MOST_READ_AHEAD) if self._knows_crops else _MOST_READ_AHEAD
        heads = int(store.head_lengths(np.arange(len(store))).max()) + PIECE_GAP
        rest = clips.longest_read() if clips else heads
        self.longest_read = min(rest + tiles, store.longest_record)
        self.planning_bytes = BYTES_A_PIECE * sum(count for _, count in self._pictures)

    def choose(self, indices: Array, keys: Array, draws: DrawnViews | None = None) -> ChosenFrames:
        """The pieces of each record: its head, those of any clips, and then the rows of tiles."""
        if self._clips:
            chosen = self._clips.choose(indices, keys)
        else:
            heads = self._store.head_lengths(indices)[:, None]
            chosen = ChosenFrames([], np.zeros_like(heads), heads)
        step = len(indices) if draws else _DRAWN_TOGETHER
        parts = (slice(at, at + step) for at in range(0, len(indices), step))
        tiles = np.concatenate([self._extents(indices[part], keys[part], draws) for part in parts])
        lengths = np.hstack([chosen.stops - chosen.starts, tiles[:, 1] - tiles[:, 0]])
        nbytes = lengths.sum(axis=1) + PIECE_GAP * np.count_nonzero(lengths, axis=1)
        tiles[np.minimum(nbytes, self._store.extents(indices).lengths) > self.longest_read] = 0
        starts = np.hstack([chosen.starts, tiles[:, 0]])
        stops = np.hstack([chosen.stops, tiles[:, 1]])
        return ChosenFrames(chosen.frames, starts, stops)

    def _extents(self, indices: Array, keys: Array, draws: DrawnViews | None) -> Array:
        layout, extents = self._layout, []
        if self._knows_crops:
            draws = draws or layout.draw(keys, layout.sizes(indices))
        for picture, count in self._pictures:
            if draws and self._knows_crops:
                boxes = outer_boxes(picture.program(draws).boxes)
            else:
                boxes = np.tile(_EVERYTHING, (len(indices), 1))
            extents.append(picture.codec.tile_extents(indices, boxes, count))
        return np.concatenate(extents, axis=2)
