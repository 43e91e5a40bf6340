from dataclasses import dataclass
from typing import Any

from forebay._system.arrays import Array
from forebay._system.options import check_int
from forebay.errors import UsageError
from forebay.transforms._clips import CenterClip, StridedClip
from forebay.transforms._crops import RandomHorizontalFlip, ToSize, central
from forebay.transforms._draw import Draw
from forebay.transforms._step import SizeArgument, pair, settle


class Views:
    """Make several views of each sample, which is decoded only once. `x` is a tuple of batches.

        T.Views([T.RandomResizedCrop(224)], [T.RandomResizedCrop(96)])

    Transforms before and after `Views` apply to every view, with the same random parameters.
    """

    def __init__(self, *views: Any) -> None:
        if not views:
            raise UsageError("Views needs a list of transforms for each view.")
        self._views = views

    def __repr__(self) -> str:
        return f"Views({', '.join(map(repr, self._views))})"


@dataclass(frozen=True)
class TenCrop:
    """Crop the four corners and the centre of the image and of its mirror image: N×10×C×H×W."""

    size: SizeArgument
    vertical_flip: bool = False

    def __post_init__(self) -> None:
        settle(self, size=pair(self, self.size))
        if self.vertical_flip:
            raise UsageError("TenCrop mirrors only left to right. Leave vertical_flip out.")

    def _lists(self) -> list[list[Any]]:
        crops = [_Corner(self.size, corner) for corner in ((0, 0), (0, 1), (1, 0), (1, 1), None)]
        return [[*flip, crop] for flip in ([], [RandomHorizontalFlip(1)]) for crop in crops]


@dataclass(frozen=True)
class _Corner(ToSize):
    """One crop of `TenCrop`: a corner, or the centre if `corner` is `None`."""

    corner: tuple[int, int] | None

    def _draw(self, draw: Draw) -> None:
        spare = draw.sizes - self.size
        problem = f"is too small for a TenCrop of {self.size}; put a Resize before it"
        draw.refuse((spare < 0).any(axis=1), lambda _: problem)
        draw.crop(central(spare) if self.corner is None else spare * self.corner, self.size)


@dataclass(frozen=True)
class UniformClips:
    """Take `count` clips, spaced evenly from a video's start to its end: N×count×frames×C×H×W."""

    length: int
    count: int
    stride: int = 1
    pad_if_needed: bool = False

    def __post_init__(self) -> None:
        CenterClip(self.length, self.stride)
        settle(self, count=check_int("UniformClips's count", self.count, 1, 1024))

    def _lists(self) -> list[list[Any]]:
        fractions = (
            [(at, self.count - 1) for at in range(self.count)] if self.count > 1 else [(1, 2)]
        )
        return [[_NthClip(self.length, self.stride, self.pad_if_needed, *at)] for at in fractions]


@dataclass(frozen=True)
class _NthClip(StridedClip):
    """One clip of `UniformClips`, which starts after `number / of` of the spare frames."""

    number: int = 0
    of: int = 1

    def _starts(self, spare: Array, keys: Array) -> Array:
        return spare * self.number // self.of  # type: ignore[no-any-return]
