from dataclasses import dataclass

import numpy as np

from forebay._keyed import uniform
from forebay._system.arrays import Array
from forebay._system.options import check_int
from forebay._system.terminal import count
from forebay.errors import UsageError
from forebay.media.images import BadMediaError
from forebay.transforms._step import settle, title

_MOST_FRAMES = 1 << 20


class Clip:
    """A transform that chooses frames."""

    @property
    def _frames(self) -> int:
        """The number of frames in the clip."""
        raise NotImplementedError

    @property
    def _span(self) -> int | None:
        """The number of frames that the clip spans, if that is the same for all videos."""
        return None

    def _check(self, frames: int) -> None:
        """Raise if a video with this many frames is too short."""

    def _choose(self, counts: Array, keys: Array) -> Array:
        """Return the N×frames indices to take from videos with `counts` frames."""
        raise NotImplementedError

    def _settle_counts(self, *names: str) -> None:
        for name in names:
            value = check_int(title(self, name), getattr(self, name), 1, _MOST_FRAMES)
            settle(self, **{name: value})


@dataclass(frozen=True)
class StridedClip(Clip):
    """A clip of `length` frames, `stride` apart. Subclasses choose the first frame."""

    length: int
    stride: int = 1
    pad_if_needed: bool = False

    def __post_init__(self) -> None:
        self._settle_counts("length", "stride")

    @property
    def _frames(self) -> int:
        return self.length

    @property
    def _span(self) -> int:
        return (self.length - 1) * self.stride + 1

    def _check(self, frames: int) -> None:
        if frames < self._span and not self.pad_if_needed:
            raise BadMediaError(
                f"has {count(frames, 'frame')}, and a clip spans {self._span}; to repeat its last "
                "frame, give the clip pad_if_needed=True",
                of_transform=True,
            )

    def _starts(self, spare: Array, keys: Array) -> Array:
        raise TypeError(f"{type(self).__name__} is not one of forebay's transforms.")

    def _choose(self, counts: Array, keys: Array) -> Array:
        starts = self._starts(np.maximum(counts - self._span, 0), keys)
        frames: Array = starts[:, None] + np.arange(self.length) * self.stride
        return np.minimum(frames, counts[:, None] - 1)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class RandomClip(StridedClip):
    """Take `length` frames, `stride` apart, from a random place in a video: frames×C×H×W.

    A video that is too short raises an error, unless `pad_if_needed` repeats its last frame.
    """

    def _starts(self, spare: Array, keys: Array) -> Array:
        return (uniform(keys, 1)[:, 0] * (spare + 1)).astype(np.int64)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class CenterClip(StridedClip):
    """Take a clip from the middle of the video. The arguments are as in `RandomClip`."""

    def _starts(self, spare: Array, keys: Array) -> Array:
        return spare // 2


@dataclass(frozen=True)
class SegmentFrames(Clip):
    """Take `length` consecutive frames from each of `count` equal segments: (count·length)×C×H×W.

    This is how temporal segment networks sample. The frames start at a random place in each
    segment, or in its middle with `random=False`. If the video is too short, frames repeat.
    """

    count: int
    length: int = 1
    random: bool = True

    def __post_init__(self) -> None:
        self._settle_counts("count", "length")
        check_int("SegmentFrames's count times its length", self._frames, 1, _MOST_FRAMES)
        if not isinstance(self.random, bool | np.bool_):
            raise UsageError(f"SegmentFrames's random must be True or False, not {self.random!r}.")
        settle(self, random=bool(self.random))

    @property
    def _frames(self) -> int:
        return self.count * self.length

    def _choose(self, counts: Array, keys: Array) -> Array:
        edges = counts[:, None] * np.arange(self.count + 1) // self.count
        start_counts = np.maximum(np.diff(edges) - self.length, 0) + 1
        shares = uniform(keys, self.count) if self.random else 0.5
        starts = edges[:, :-1] + (shares * start_counts).astype(np.int64)
        starts = np.minimum(starts, np.maximum(counts - self.length, 0)[:, None])
        frames = (starts[..., None] + np.arange(self.length)).reshape(len(counts), -1)
        return np.minimum(frames, counts[:, None] - 1)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class StackFrames:
    """Turn frames×C×H×W into (frames·C)×H×W, the input of a two-dimensional network."""
