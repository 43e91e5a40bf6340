"""A stage: a run of geometric steps that one pass of the resampling kernel carries out."""

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array, Bytes
from forebay.errors import UsageError
from forebay.media import resample, taps
from forebay.media.flow.geometry import resample_flow
from forebay.media.images import BadMediaError
from forebay.transforms._geometric import Geometric
from forebay.transforms._view import View


class Stage:
    """Crops and flips around at most one resize.

    Which steps share a stage depends on the list of steps alone, never on an image, so a sample's
    bytes do not depend on the samples that it was planned with.
    """

    def __init__(self) -> None:
        self.steps: list[tuple[int, Geometric]] = []
        self.padding = taps.CONSTANT
        self._fill: tuple[float, ...] = (0,)
        self._resized = self._cropped_since = self._padded = False

    def add(self, step: Geometric, place: int) -> bool:
        """Take the step at `place` in the list, unless that would change the result."""
        if (self._padded and (step._crops or step._resizes)) or (self._resized and step._resizes):
            return False
        if step._padding:
            if self._cropped_since:  # The window would show cropped pixels in place of padding.
                return False
            mode, self._fill = step._padding
            self.padding, self._padded = taps.PADDING_MODES.index(mode), True
        self._cropped_since |= self._resized and step._crops
        self._resized |= step._resizes
        self.steps.append((place, step))
        return True

    def __str__(self) -> str:
        return (
            " + ".join(type(step).__name__.lstrip("_") for _, step in self.steps) or "whole image"
        )

    def draw(self, sizes: Array, keys: Array) -> View:
        view = View(sizes)
        for place, step in self.steps:
            step._move(view, derive(keys, place))
        return view

    def from_decoded(self, image: Bytes, top: int, left: int, geometry: Array, out: Bytes) -> None:
        """Fill `out` from H×W×3 pixels, which are the source from (`top`, `left`) on."""
        if not resample.resample_rgb(image, top, left, geometry, self.padding, out):
            raise BadMediaError("is damaged: it does not have the size that the index gives")
        self._paint_padding(geometry, out)

    def from_planes(self, planes: Array, geometry: Array, out: Array, is_flow: bool) -> None:
        if planes.dtype == np.uint8 and len(planes) == 3:
            self.from_decoded(resample.interleave(planes), 0, 0, geometry, out)
            return
        resampler = resample_flow if is_flow else resample.resample_planes
        values = resampler(np.asarray(planes, np.float32), geometry, self.padding)
        out[...] = (values + 0.5).clip(0, 255) if out.dtype == np.uint8 else values
        self._paint_padding(geometry, out)

    def from_mask(self, mask: Array, geometry: Array) -> Array:
        """The nearest values along the last two axes. Padding is one `fill`, or else 0."""
        geometry = geometry.copy()
        geometry[:, taps.FILTER] = taps.NEAREST
        (rows, has_row, _), (columns, has_column, _) = (
            taps.taps(a, self.padding) for a in geometry
        )
        moved: Array = mask.take(rows, axis=-2).take(columns, axis=-1)
        fill = self._fill[0] if len(self._fill) == 1 else 0
        moved[..., has_row == 0, :] = moved[..., has_column == 0] = np.array(fill).astype(
            mask.dtype
        )
        return moved

    @property
    def paints(self) -> bool:
        """Whether padding needs a colour that the kernel does not give it."""
        return self.padding == taps.CONSTANT and any(self._fill)

    def _paint_padding(self, geometry: Array, out: Array) -> None:
        if not self.paints:
            return
        if len(self._fill) not in (1, len(out)):
            raise UsageError(f"The fill {self._fill} does not fit {len(out)} channels.")
        colour = np.array(self._fill)[:, None, None]
        if out.dtype == np.uint8:
            colour = colour.clip(0, 255)
        for axis, planes in zip(geometry, (out, out.swapaxes(1, 2)), strict=True):
            places = axis[taps.WINDOW_START] + np.arange(axis[taps.WINDOW_SIZE])
            outside = (places < 0) | (places >= axis[taps.RESIZED])
            planes[:, outside[::-1] if axis[taps.FLIP] else outside] = colour
