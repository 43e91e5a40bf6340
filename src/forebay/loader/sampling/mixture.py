"""The order of a concatenation whose parts take turns, each with a stream of its own.

A part's stream is one pass over its samples after another. Two streams are interleaved by
Bresenham's algorithm, so any stretch of the result has each one's share, to within a sample. More
streams are merged in pairs. This is all arithmetic on counts, so it can start at any position.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from forebay._keyed import derive, permute
from forebay._system.arrays import Array
from forebay._system.terminal import count
from forebay.data.stores.concat import Concat, Part
from forebay.errors import UsageError
from forebay.loader.sampling.blocks import (
    BlockShuffle,
    block_sizes,
    disk_order,
    shuffle_in_windows,
    under_fields,
)

BILLION = 10**9
"""Shares are kept in billionths, so that 7 to 3 and 0.7 to 0.3 are one mix."""

_SHUFFLE, _WINDOW = range(2)


class Piece(NamedTuple):
    """The samples of the loader's data that come from one part."""

    part: Part
    indices: Array | int
    """Their numbers in the data, or the first if they follow each other."""

    def take(self, offsets: Array) -> Array:
        return self.indices + offsets if isinstance(self.indices, int) else self.indices[offsets]


def pieces_of(parent: Piece) -> list[Piece]:
    """Return a piece for each part given to `fb.concat`, or none if the data is no
    concatenation."""
    store, rows = under_fields(parent.part)
    if not isinstance(store, Concat):
        return []
    if rows is None:
        first, starts = parent.indices, store.numbering.starts
        return [
            Piece(part, first + start if isinstance(first, int) else first[start:][: part.size])
            for part, start in zip(store.parts, starts, strict=False)
        ]
    pieces = [Piece(Part(part.store, rows[:0]), 0) for part in store.parts]
    for number, offsets, part_rows in store.numbering.many(rows):
        pieces[number] = Piece(Part(store.parts[number].store, part_rows), parent.take(offsets))
    return pieces


def billionths(mix: Any, pieces: list[Piece]) -> list[int]:
    if not pieces:
        raise UsageError("mix= gives a share to each part of an fb.concat, and this data is none.")
    try:
        values = np.asarray(mix)
    except (TypeError, ValueError):
        values = np.asarray(None)
    if values.dtype.kind not in "iuf" or values.shape != (len(pieces),):
        raise UsageError(
            f"mix must be a list with a number for each of the data's "
            f"{count(len(pieces), 'part')}, not {mix!r:.200}."
        )
    if not (np.isfinite(values).all() and values.min() >= 0 and values.max() > 0):
        raise UsageError(f"mix must be finite, not negative and not all zero: {values.tolist()}.")
    for number, piece in enumerate(pieces):
        if values[number] and not piece.part.size:
            raise UsageError(
                f"mix gives a share to part {number}, of which this subset has no sample.\n"
                "Give it 0."
            )
    scaled = values.astype(np.float64) / values.max()
    shares = (scaled / scaled.sum()).tolist()
    return [max(round(share * BILLION), share > 0) for share in shares]


@dataclass(frozen=True, eq=False)
class _Passes:
    """One part's stream."""

    piece: Piece
    key: Array | None
    """`None` if the part is not shuffled."""
    blocks: BlockShuffle | None
    stored: Any = None

    def indices(self, counts: Array, windows: Array | None) -> Array:
        size = self.piece.part.size
        passes, offsets = np.divmod(counts, size)
        if self.key is None:
            return self.piece.take(offsets)
        keys = derive(self.key, _SHUFFLE, passes)
        if self.blocks is None or windows is None:
            return self.piece.take(permute(keys, offsets, size))
        # Mix what the part gives to each window, but never the end of a pass with the next.
        starts, stops = np.clip(windows - passes * size, 0, size)
        offsets = shuffle_in_windows(
            derive(self.key, _WINDOW, passes, starts), offsets, starts, stops
        )
        return self.piece.take(self.stored(self.blocks.moved(keys, offsets, size)))


@dataclass(frozen=True, eq=False)
class _Merged:
    """Two interleaved streams, of which the first supplies `share` of the samples."""

    first: "Stream"
    second: "Stream"
    share: Fraction

    def _of_first(self, counts: Array) -> Array:
        """How many of the first `counts` samples come from the first stream."""
        numerator, period = self.share.as_integer_ratio()
        periods, rest = np.divmod(counts, period)
        exact = rest if period < 2**31 else rest.astype(object)
        rounded: Array = periods * numerator + ((exact * numerator + period // 2) // period).astype(
            np.int64
        )
        return rounded

    def indices(self, counts: Array, windows: Array | None) -> Array:
        """The samples at positions `counts`. `windows` is 2×N: each one's start and stop."""
        before, indices = self._of_first(counts), np.empty(len(counts), np.int64)
        is_first = self._of_first(counts + 1) > before
        edges = None if windows is None else self._of_first(windows)
        second_edges = None if windows is None or edges is None else windows - edges
        for stream, chosen, stream_counts, bounds in (
            (self.first, is_first, before, edges),
            (self.second, ~is_first, counts - before, second_edges),
        ):
            if len(at := np.flatnonzero(chosen)):
                indices[at] = stream.indices(
                    stream_counts[at], None if bounds is None else bounds[:, at]
                )
        return indices


Stream: TypeAlias = _Passes | _Merged


def _merged(streams: Sequence[Stream], weights: Sequence[int]) -> Stream:
    if not (half := len(streams) // 2):
        return streams[0]
    return _Merged(
        _merged(streams[:half], weights[:half]),
        _merged(streams[half:], weights[half:]),
        Fraction(sum(weights[:half]), sum(weights)),
    )


class Mixture:
    """Interleaves the parts. With no `weights`, a part's share is its size."""

    def __init__(
        self, pieces: list[Piece], weights: list[int] | None, key: Array, shuffle: bool | str
    ) -> None:
        self._shuffle, self.nbytes = shuffle, 0
        self.blocks = self._mean_blocks(pieces, weights) if shuffle == "blocks" else None
        """The blocks of all parts together."""
        self.stream = self._streams(pieces, weights, key, Fraction(1))

    def _mean_blocks(self, pieces: list[Piece], weights: list[int] | None) -> BlockShuffle:
        def packs(
            pieces: list[Piece], weights: list[int] | None
        ) -> Iterator[tuple[Fraction, tuple[int, int, int]]]:
            for _, piece, _, share in _present(pieces, weights):
                if inner := pieces_of(piece):
                    yield from ((share * fraction, sizes) for fraction, sizes in packs(inner, None))
                else:
                    yield share, block_sizes(piece.part)

        shares, sizes = zip(*packs(pieces, weights), strict=True)
        records, window_blocks, runs = zip(*sizes, strict=True)
        mean = math.ceil(sum(share * n for share, n in zip(shares, records, strict=True)))
        samples = sum(piece.part.size for piece in pieces)
        return BlockShuffle(mean, min(mean * max(window_blocks), samples), min(runs))

    def _streams(
        self, pieces: list[Piece], weights: list[int] | None, key: Array, share: Fraction
    ) -> Stream:
        present = _present(pieces, weights)
        streams = [
            self._stream_of(piece, derive(key, n), share * part) for n, piece, _, part in present
        ]
        return _merged(streams, [weight for _, _, weight, _ in present])

    def _stream_of(self, piece: Piece, key: Array, share: Fraction) -> Stream:
        """BlockShuffle lie in one pack, so for them a part that has parts is a mixture too."""
        if self.blocks and (inner := pieces_of(piece)):
            return self._streams(inner, None, key, share)
        if not isinstance(piece.indices, int):
            self.nbytes += 2 * piece.indices.nbytes
        if not self.blocks:
            return _Passes(piece, key if self._shuffle else None, None)
        records, _, run = block_sizes(piece.part)
        stored, nbytes = disk_order(piece.part)
        self.nbytes += nbytes
        blocks = BlockShuffle(records, math.ceil(share * self.blocks.window), run)
        return _Passes(piece, key, blocks, stored)


def _present(
    pieces: list[Piece], weights: list[int] | None
) -> list[tuple[int, Piece, int, Fraction]]:
    """Return the number, piece, weight and share of each piece whose weight is not 0."""
    weights = weights or [piece.part.size for piece in pieces]
    total = sum(weights)
    return [
        (number, piece, weight, Fraction(weight, total))
        for number, (piece, weight) in enumerate(zip(pieces, weights, strict=True))
        if weight
    ]
