from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import real
from forebay.errors import UsageError
from forebay.media import colour
from forebay.transforms._draw import Draw
from forebay.transforms._step import Shape, Step, settle

# Pixels from 0 to 1 deviate by at most 0.5. A somewhat larger divisor may be meant to shrink them.
_LARGEST_UNIT_STD = 16
# A nearly black image from 0 to 255 may hold a few multiples of 1/255, such as 1/3, by chance.
_FEWEST_LEVELS = 16


class Scaling(Step):
    """A transform that converts pixels to float32 and normalizes them."""

    _changes_rasters = True
    _scales_16_bits = False
    """Whether it first divides a 16-bit raster by its dtype's largest value, as `ToDtype` does."""

    @property
    def _pairs(self) -> Array:
        """A mean and a deviation for all channels, or for each."""
        return np.array([[0.0, 1.0]])

    def _result(self, shape: Shape) -> Shape:
        return shape._replace(floats=True)

    def _for_device(self) -> tuple[None, Step]:
        return None, self

    def _draw(self, draw: Draw) -> None:
        draw.pixels(
            self,
            colour.normalise,
            self._pairs.reshape(1, -1),
            per_channel=len(self._pairs),
            floats=True,
            flow_kernel=colour.normalise_flow,
        )


@dataclass(frozen=True)
class ToTensor(Scaling):
    """Convert uint8 pixels to float32 from 0 to 1. Other dtypes become float32 unscaled."""


@dataclass(frozen=True)
class Normalize(Scaling):
    """Compute `(x - mean) / std` per channel, in float32. uint8 is first scaled to 0..1.

    `inplace` has no effect, because the result is always written directly into the batch.
    """

    mean: float | Sequence[float]
    std: float | Sequence[float]
    inplace: bool = False

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            given = np.ravel(np.asarray(getattr(self, name), object)).tolist()
            values = tuple(real(f"Normalize's {name}", value) for value in given)
            if not values or (name == "std" and 0 in values):
                raise UsageError(f"Normalize's {name} cannot be {getattr(self, name)!r}.")
            settle(self, **{name: values})
        if len({np.size(self.mean), np.size(self.std)} - {1}) > 1:
            raise UsageError(f"{self} has means and deviations for different numbers of channels.")

    @property
    def _pairs(self) -> Array:
        return np.stack(np.broadcast_arrays(self.mean, self.std), axis=1)

    @property
    def _is_for_levels(self) -> bool:
        """Whether the mean or the std is meant for pixels from 0 to 255."""
        return bool(np.max(self.mean) > 1 or np.max(self.std) > _LARGEST_UNIT_STD)

    def _check_floats(self, pixels: Array) -> None:
        """Raise if the mean or std is for 0 to 255, and the floats are 8-bit levels over 255."""
        if self._is_for_levels and pixels.dtype.kind == "f" and pixels.max() <= 1:
            levels = np.unique(pixels) * 255
            if len(levels) >= _FEWEST_LEVELS and np.allclose(levels, levels.round(), 0, 1e-3):
                self._check_unit_range()

    def _check_unit_range(self) -> None:
        """Raise if the mean or std is for 0 to 255. The pixels must be known to be 0 to 1."""
        if self._is_for_levels:
            raise UsageError(
                f"Normalize gets pixels from 0 to 1, and its mean {self.mean} and std {self.std} "
                "are for pixels from 0 to 255.\nDivide its mean and std by 255."
            )


@dataclass(frozen=True)
class Unchanged(Step):
    """The translation of a transform that only changes the container, such as `PILToTensor`."""

    def _draw(self, draw: Draw) -> None:
        pass


@dataclass(frozen=True)
class ToDtype(ToTensor):
    """The translation of a transform that makes float32 of images, and `mask` of masks."""

    mask: str | None = None
