"""Steps that choose and arrange the frames of a video."""

from dataclasses import dataclass

import numpy as np

from forebay._keyed import uniform
from forebay._system.arrays import Array
from forebay._system.options import whole
from forebay.transforms._step import settle


@dataclass(frozen=True)
class Clip:
    length: int
    stride: int = 1
    pad_if_needed: bool = False

    def __post_init__(self) -> None:
        for name in ("length", "stride"):
            settle(
                self,
                **{name: whole(f"{type(self).__name__}'s {name}", getattr(self, name), 1, 1 << 20)},
            )

    @property
    def _span(self) -> int:
        """Frames from the first of a clip to its last."""
        return (self.length - 1) * self.stride + 1

    def _starts(self, spare: Array, keys: Array) -> Array:
        raise TypeError(f"{type(self).__name__} is not one of forebay's transforms.")

    def _choose(self, counts: Array, keys: Array) -> Array:
        """N×length: the frames to take from videos with these numbers of frames."""
        starts = self._starts(np.maximum(counts - self._span, 0), keys)
        frames: Array = starts[:, None] + np.arange(self.length) * self.stride
        return np.minimum(frames, counts[:, None] - 1)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class RandomClip(Clip):
    """Take `length` frames, `stride` apart, from anywhere in a video: frames×C×H×W.

    A video that is too short is a bad sample, unless `pad_if_needed` repeats its last frame.
    """

    def _starts(self, spare: Array, keys: Array) -> Array:
        return (uniform(keys, 1)[:, 0] * (spare + 1)).astype(np.int64)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class CenterClip(Clip):
    """As `RandomClip`, from the middle of the video."""

    def _starts(self, spare: Array, keys: Array) -> Array:
        return spare // 2


@dataclass(frozen=True)
class StackFrames:
    """Turn frames×C×H×W into (frames·C)×H×W, the input of a two-dimensional network."""
