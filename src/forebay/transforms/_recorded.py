"""The operations that a `Draw` records. They know no field, and `_roles` makes programs of them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from forebay._system.arrays import Array
from forebay.media.program import Kernel


@dataclass(frozen=True)
class Fill:
    """The colour of what lies outside an image."""

    image: tuple[float, ...] = (0,)
    mask: float = 0

    @classmethod
    def of(cls, fill: Any) -> "Fill":
        """Convert a checked argument. Masks get a single number too, or 0 in place of several."""
        return fill if isinstance(fill, Fill) else cls(fill, fill[0] if len(fill) == 1 else 0)


@dataclass(frozen=True)
class Padding:
    """How the area outside an image is filled."""

    mode: str = "constant"
    fill: Fill = Fill()


@dataclass(frozen=True, eq=False)
class Operation:
    """Work on some samples, given by their indices."""

    samples: Array
    sizes: Array
    """The height and width of each result."""


@dataclass(frozen=True, eq=False)
class Resample(Operation):
    """A merged crop, resize, flip and padding."""

    geometry: Array
    padding: Padding
    mask_filters: Array
    """For each sample and axis, the nearest filter that a mask has in place of the image's."""


@dataclass(frozen=True, eq=False)
class Warp(Operation):
    """An affine or projective warp."""

    matrices: Array
    """Each matrix maps result coordinates to source coordinates."""
    filter: int
    fill: Fill
    padding_mode: str = "constant"
    """Only OpenCV's filters have other modes."""


@dataclass(frozen=True, eq=False)
class Transpose(Warp):
    """The warp that swaps rows and columns."""


@dataclass(frozen=True, eq=False)
class Pixels(Operation):
    """A call of a kernel that changes pixel values."""

    kernel: Kernel
    parameters: Array
    step: object
    takes: Collection[int] | None
    """The numbers of channels that the kernel can work on, if not all."""
    per_channel: int
    """If over 1, the parameters consist of this many equal parts, one for each channel."""
    channels: int | None
    floats: bool
    flow_kernel: Kernel | None
    on_masks: bool
