"""Transforms that make several views of one sample, and the plain lists that they stand for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import whole
from forebay.errors import UsageError
from forebay.transforms._arguments import settle
from forebay.transforms._geometric import CenterCrop, Geometric, RandomHorizontalFlip, SizeArgument
from forebay.transforms._temporal import Clip
from forebay.transforms._view import View

Placed: TypeAlias = list[tuple[int, Any]]
"""Steps, each with the number from which its draws are derived."""

_VIEW_BITS = 32


class Views:
    """Several views of each sample, which is read and decoded once. `x` is a tuple of batches.

        T.Views([T.RandomResizedCrop(224)], [T.RandomResizedCrop(96)])

    Steps before and after it apply to every view, and draw the same for all of them.
    """

    def __init__(self, *views: Any) -> None:
        if not views:
            raise UsageError("Views needs a list of transforms for each view.")
        self._views = views

    def __repr__(self) -> str:
        return f"Views({', '.join(map(repr, self._views))})"


@dataclass(frozen=True)
class TenCrop:
    """The four corners and the middle, then those of the mirrored image: N×10×C×H×W."""

    size: SizeArgument
    vertical_flip: bool = False

    def __post_init__(self) -> None:
        settle(self, size=CenterCrop(self.size).size)
        if self.vertical_flip:
            raise UsageError("TenCrop mirrors only left to right. Leave vertical_flip out.")

    def _lists(self) -> list[list[Any]]:
        size = CenterCrop(self.size)._output_size
        crops = [_Corner(size, place) for place in ((0, 0), (0, 1), (1, 0), (1, 1), None)]
        return [[*flip, crop] for flip in ([], [RandomHorizontalFlip(1)]) for crop in crops]


@dataclass(frozen=True)
class _Corner(Geometric):
    size: tuple[int, int]
    corner: tuple[int, int] | None

    _crops = True

    @property
    def _output_size(self) -> tuple[int, int]:
        return self.size

    def _move(self, view: View, keys: Array) -> None:
        spare = view.sizes - self.size
        for at in np.flatnonzero((spare < 0).any(axis=1)).tolist():
            view.problems[at] = f"is too small for a TenCrop of {self.size}; put a Resize before it"
        middle = np.rint(spare / 2).astype(np.int64)
        view.crop(middle if self.corner is None else spare * self.corner, self.size)


@dataclass(frozen=True)
class UniformClips:
    """`count` clips, spread evenly from a video's first frame to its last: N×count×frames×C×H×W."""

    length: int
    count: int
    stride: int = 1
    pad_if_needed: bool = False

    def __post_init__(self) -> None:
        Clip(self.length, self.stride)
        settle(self, count=whole("UniformClips's count", self.count, 1, 1024))

    def _lists(self) -> list[list[Any]]:
        places = [(at, self.count - 1) for at in range(self.count)] if self.count > 1 else [(1, 2)]
        return [[_NthClip(self.length, self.stride, self.pad_if_needed, *at)] for at in places]


@dataclass(frozen=True)
class _NthClip(Clip):
    number: int = 0
    of: int = 1

    def _starts(self, spare: Array, keys: Array) -> Array:
        return spare * self.number // self.of  # type: ignore[no-any-return]


def split(steps: list[Any], flatten: Any) -> list[Placed] | None:
    """A list for each view of the `Views` among the steps, if there is one."""
    placed = list(enumerate(steps))
    found = [at for at, step in placed if isinstance(step, Views)]
    if not found:
        return None
    lists = []
    for number, view in enumerate(steps[found[0]]._views, start=1):
        own = list(enumerate(flatten(view), start=number << _VIEW_BITS))
        lists.append([*placed[: found[0]], *own, *placed[found[0] + 1 :]])
    if any(isinstance(step, Views) for each in lists for _, step in each):
        raise UsageError("A transform list can hold only one Views.")
    return lists


def stacked(steps: Placed) -> Iterator[Placed]:
    """A list for each place on the views axis: every crop of the first clip, and so on."""
    for at, (place, step) in enumerate(steps):
        if isinstance(step, TenCrop | UniformClips):
            for own in step._lists():
                yield from stacked([*steps[:at], *((place, s) for s in own), *steps[at + 1 :]])
            return
    yield steps
