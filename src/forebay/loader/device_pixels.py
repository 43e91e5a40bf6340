"""Scale, erase, pad and mix a batch's images with torch, on the device that holds them.

Each change gives what its kernel in `media` gives, and takes the same steps in float32. A change is
built on the host from numpy arrays, which cross with the batch. None reads a value back or has a
shape that depends on one, so the host never waits for the device.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from forebay.media import noise

_WORD = 0xFFFFFFFF


class Change(Protocol):
    def apply(self, images: Tensor) -> Tensor:
        """Change N×frames×C×H×W images. Floats are changed in place."""


@dataclass(frozen=True)
class PendingImages:
    """uint8 images, and the changes that make them what the loader returns."""

    pixels: Any
    count: int
    channels: int
    changes: tuple[Change, ...]

    def finish(self) -> Tensor:
        shape = self.pixels.shape
        images: Tensor = self.pixels.reshape(self.count, -1, self.channels, *shape[-2:])
        for change in self.changes:
            images = change.apply(images)
        return images.reshape(shape)


@dataclass(frozen=True)
class Scale:
    """`colour.normalise`."""

    numbers: Any
    """White, the mean and the deviation, each as frames×C×1×1. Frames and C may be 1."""

    def apply(self, images: Tensor) -> Tensor:
        white, mean, deviation = self.numbers
        by_clip = images.reshape(len(images), -1, len(mean), *images.shape[2:])
        if images.dtype == torch.uint8:
            # CUDA would multiply by the reciprocal of a Python number, which rounds differently.
            by_clip = by_clip / white
        return by_clip.sub_(mean).div_(deviation).reshape(images.shape)


@dataclass(frozen=True)
class Erase:
    """The kernels of `media.erasing` that fill one rectangle, for some images of a batch."""

    table: Any
    """For each rectangle: its image, top, left, height and width, and the two halves of a key."""
    area: int
    """The pixels of all the rectangles."""
    fill: Any
    """Values as frames×C, of which either may be 1, or else "colour" or "noise"."""

    def apply(self, images: Tensor) -> Tensor:
        areas = self.table[:, 3] * self.table[:, 4]
        owners = torch.repeat_interleave(areas, output_size=self.area)
        image, top, left, height, width, low, high = self.table[owners].T
        within = torch.arange(self.area, device=images.device) - (areas.cumsum(0) - areas)[owners]
        if isinstance(self.fill, str):
            counts = torch.arange(images.shape[2], device=images.device)
            if self.fill == "noise":
                counts = counts * (height * width)[:, None] + within[:, None]
            values = _normal(_random_bits(low[:, None], high[:, None], counts))[:, None]
        else:
            values = self.fill.repeat(images.shape[1] // len(self.fill), 1)
        # With deterministic algorithms on, CUDA's indexing in torch 2.7 broadcasts wrongly.
        values = values.expand(self.area, *images.shape[1:3])
        images[image, :, :, top + within // width, left + within % width] = values
        return images


@dataclass(frozen=True)
class ClearPadding:
    """Set what `pad=` added to zero again, which scaling has changed."""

    boxes: Any
    """The top, left, bottom and right of each image within its padding."""

    def apply(self, images: Tensor) -> Tensor:
        return images.masked_fill_(~_inside(self.boxes, images), 0)


@dataclass(frozen=True)
class Widen:
    """Make int64 of a `pixel_mask`, which would otherwise take more bytes than its image."""

    def apply(self, images: Tensor) -> Tensor:
        return images.long()


@dataclass(frozen=True)
class MixImages:
    """What `BatchStep` does to images on the host."""

    partners: Any
    weights: Any
    """2×N: the weights of each image and of its partner, or `None` if none is blended."""
    boxes: Any
    """The box that each image takes from its partner, or `None` if none takes one."""

    def apply(self, images: Tensor) -> Tensor:
        others = images[self.partners]
        if self.boxes is not None:
            torch.where(_inside(self.boxes, images), others, images, out=images)
        if self.weights is not None:
            own, other = self.weights[..., None, None, None, None]
            images.mul_(own).add_(others.mul_(other))
        return images


def _inside(boxes: Tensor, images: Tensor) -> Tensor:
    """An N×1×1×H×W mask of the pixels in each image's box."""
    top, left, bottom, right = boxes.T[..., None, None, None, None]
    rows, columns = (torch.arange(side, device=images.device) for side in images.shape[-2:])
    in_rows = (top <= rows[:, None]) & (rows[:, None] < bottom)
    return torch.logical_and(in_rows, (left <= columns) & (columns < right))


def _times(words: Tensor, factor: int) -> Tensor:
    """The low 32 bits of a product. The factor is taken as signed, so int64 cannot overflow."""
    return words * (factor - (factor >> 31 << 32)) & _WORD


def _random_bits(low: Tensor, high: Tensor, counts: Tensor) -> Tensor:
    """`noise.random_bits` in int64, since torch has little arithmetic for uint32."""
    stride, first, second = noise.FACTORS
    bits = (low + _times(counts, stride)) & _WORD
    bits = _times(bits ^ bits >> 16, first)
    bits = _times(bits ^ bits >> 13 ^ high, second)
    return bits ^ bits >> 16


def _polynomial(coefficients: tuple[Any, ...], at: Tensor) -> Tensor:
    total = at * float(coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total.add_(float(coefficient)).mul_(at)
    return total.add_(float(coefficients[0]))


def _normal(bits: Tensor) -> Tensor:
    """`noise.normal`, with the same series for the logarithm."""
    tail = (((bits >> 1).float() + 0.5) * 2.0**-32).view(torch.int32)
    mantissa = (tail & 0x7FFFFF | 0x3F800000).view(torch.float32)
    ratio = (mantissa - 1) / (mantissa + 1)
    log = ((tail >> 23) - 127).float() * float(noise.LOG_2)
    root = (-2 * (log + ratio * _polynomial(noise.ATANH, ratio * ratio))).sqrt()
    size = root - _polynomial(noise.NUMERATOR, root) / _polynomial(noise.DENOMINATOR, root)
    return torch.where((bits & 1).bool(), -size, size)
