"""The base class of forebay's transforms, and their shared argument checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import check_int, choice, real
from forebay.errors import UsageError
from forebay.media.taps import PILLOW_FILTERS
from forebay.transforms._draw import Draw
from forebay.transforms._recorded import Fill

SizeArgument: TypeAlias = int | Sequence[int]

LONGEST_SIDE = 1 << 16

_FILTER_NAMES = {0: "nearest", 2: "bilinear", 3: "bicubic", "nearest-exact": "nearest"}


class Shape(NamedTuple):
    """What is known of pixels before any sample is read."""

    channels: int
    size: tuple[int, int] | None
    floats: bool


class Step:
    """A transform: a frozen dataclass of arguments, which draws for many samples at once."""

    _evens_sizes = False
    """Whether it starts by giving all pictures of a sample one size."""
    _changes_rasters = False
    """Whether its pixel kernels apply to a raster that is the sample's image."""
    _leaves_pixels = False
    """Whether it changes only boxes, keypoints and their labels."""

    def _draw(self, draw: Draw) -> None:
        """Draw each sample's parameters, and ask `draw` for crops, warps or pixel kernels."""
        raise TypeError(f"{type(self).__name__} is not one of forebay's transforms.")

    def _result(self, shape: Shape) -> Shape:
        """Return the shape of every sample after the transform, given the shape before it."""
        return shape

    def _for_device(self) -> "tuple[Step | None, Step | None]":
        """Split the transform into what the host must run, and what a GPU can run after that."""
        return self, None

    @property
    def _needs_rgb_bytes(self) -> bool:
        """Whether it is a translation that matches its original only on uint8 RGB."""
        return False

    @property
    def _moves(self) -> bool:
        """Whether the transform may move pixels."""
        return False

    @property
    def _counts_pixels(self) -> bool:
        """Whether it would move two sizes of one image differently, as any crop does."""
        return False

    @property
    def _summary(self) -> str:
        """What a translation does, if its original's name does not say so."""
        return ""

    @property
    def _reads_boxes(self) -> bool:
        """Whether it cannot draw before a sample's boxes have been read."""
        return False


@dataclass(frozen=True)
class Sometimes(Step):
    """A transform that applies with probability `p`."""

    p: float = 0.5

    def __post_init__(self) -> None:
        settle(self, p=probability(self))


def settle(step: object, **values: Any) -> None:
    """Replace fields of a frozen transform with their checked, canonical forms."""
    for name, value in values.items():
        object.__setattr__(step, name, value)


def name_of(step: object) -> str:
    """A transform's name in messages. It is empty for a step that the user never wrote."""
    return str(getattr(step, "_shown_as", type(step).__name__.lstrip("_")))


def title(step: object, argument: str) -> str:
    return f"{name_of(step)}'s {argument}"


def lerp(limits: Any, draws: Array) -> Array:
    """Map numbers from 0 to 1 onto the range between two limits."""
    spread: Array = limits[0] + draws * (limits[1] - limits[0])
    return spread


def bounds(name: str, pair: Any, least: float, most: float) -> tuple[float, float]:
    """Check that a (low, high) pair is in order and within limits."""
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise UsageError(f"{name} must be a pair (low, high), not {pair!r}.")
    low = real(name, pair[0], least, most)
    return low, real(f"The upper end of {name}", pair[1], low, most)


def probability(step: Any) -> float:
    return real(title(step, "p"), step.p, 0, 1)


def sides(step: object, size: SizeArgument) -> tuple[int, ...]:
    given = list(size) if isinstance(size, Sequence) and not isinstance(size, str) else [size]
    if len(given) not in (1, 2):
        raise UsageError(
            f"{title(step, 'size')} must be a number or (height, width), not {size!r}."
        )
    return tuple(check_int(title(step, "size"), side, 1, LONGEST_SIDE) for side in given)


def pair(step: object, size: SizeArgument) -> tuple[int, int]:
    given = sides(step, size)
    return given[0], given[-1]


def filter_name(step: object, interpolation: Any, antialias: bool | None = True) -> str:
    """Return the filter's name, given a name or a constant of Pillow or another library."""
    if antialias is not None and not antialias:
        raise UsageError(
            f"{type(step).__name__} always antialiases, as Pillow does. Leave antialias out."
        )
    value = getattr(interpolation, "value", interpolation)
    value = _FILTER_NAMES.get(value, value) if isinstance(value, int | str) else value
    return str(choice(title(step, "interpolation"), value, PILLOW_FILTERS))


def checked_fill(step: object, fill: Any) -> tuple[float, ...] | Fill:
    """Check a fill: a number, one per channel, or a dict of those by `Image`, `Mask`, "others"."""
    if isinstance(fill, Fill):
        return fill
    if not isinstance(fill, Mapping):
        colour = np.ravel(np.asarray(0 if fill is None else fill, object)).tolist()
        return tuple(real(title(step, "fill"), value) for value in colour or [None])
    given = {getattr(kind, "__name__", kind): value for kind, value in fill.items()}
    if any(repr(given[getattr(kind, "__name__", kind)]) != repr(fill[kind]) for kind in fill):
        raise UsageError(f"{title(step, 'fill')} differs for two kinds of image.")
    for kind in given:
        choice(f"A key of {title(step, 'fill')}", kind, ["Image", "Video", "Mask", "others"])
    others = given.get("others", 0)
    image, mask = (
        Fill.of(checked_fill(step, value))
        for value in (given.get("Image", given.get("Video", others)), given.get("Mask", others))
    )
    return Fill(image.image, mask.mask)
