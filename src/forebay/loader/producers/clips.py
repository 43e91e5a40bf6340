"""Which frames each view takes of a sample's videos, and which pieces of its record they need."""

from typing import NamedTuple

import numpy as np

from forebay._system.arrays import Array
from forebay.data.codecs.protocol import TimedCodec
from forebay.data.stores.protocol import Store
from forebay.loader.producers.protocol import PIECE_GAP
from forebay.transforms._plan import Plan

# Planning a read stores each piece in about a dozen arrays.
BYTES_A_PIECE = 160


class ChosenFrames(NamedTuple):
    """The frames that each view takes of N samples, and the byte ranges that hold them."""

    frames: list[Array | None]
    """For each view, N×length, unless it takes videos whole."""
    starts: Array
    stops: Array
    """N×K, within each record. The first piece holds any fields that have no time axis."""


class Clips:
    """Chooses clips. All timed fields give the same frames, so a clip lies within the shortest."""

    def __init__(self, store: Store, plan: Plan, videos: list[TimedCodec]) -> None:
        self._store, self._chains, self._videos = store, plan.chains, videos
        self._steps = [chain.clip.step if chain.clip else None for chain in plan.chains]

    def _counts(self, indices: Array) -> Array:
        return np.asarray(np.min([video.frame_counts(indices) for video in self._videos], axis=0))

    def check(self, index: int) -> None:
        frames = self._counts(np.array([index])).item()
        for step in filter(None, self._steps):
            step._check(frames)

    def choose(self, indices: Array, keys: Array) -> ChosenFrames:
        counts = self._counts(indices)
        frames = [chain.frames(counts, keys) for chain in self._chains]
        pieces = [video.extents(indices, clip) for video in self._videos for clip in frames]
        if self._store.has_heads:
            lengths = self._store.head_lengths(indices)[:, None]
            pieces.insert(0, (np.zeros_like(lengths), lengths))
        return ChosenFrames(frames, *(np.hstack(side) for side in zip(*pieces, strict=True)))

    @property
    def planning_bytes(self) -> int:
        """The memory needed to plan the reads of one sample."""
        frames = sum(step._frames if step else 1 for step in self._steps)
        return BYTES_A_PIECE * frames * len(self._videos)

    def longest_read(self) -> int:
        store, total = self._store, 0
        if not all(self._steps):
            return store.longest_record
        if store.has_heads:
            total += int(store.head_lengths(np.arange(len(store))).max()) + PIECE_GAP
        # Views that share a clip share its pieces.
        steps = {id(chain.clip): chain.clip.step for chain in self._chains if chain.clip}
        for video in self._videos:
            frame = video.longest_frame()
            for step in steps.values():
                apart = step._frames * (frame + PIECE_GAP)
                total += min(apart, step._span * frame + PIECE_GAP) if step._span else apart
        return min(total, store.longest_record)
