"""Prepare the end of a batch's transforms for a GPU: scaling, erasing, MixUp and CutMix.

A plan that `leaves_endings` gives samples whose images are still uint8. What an ending draws
depends only on a sample's key and size, so it is drawn here once the batch is stacked, by the code
that draws it for the CPU. The images in the batch become `PendingImages`, which `Output` finishes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from forebay._system.arrays import Array
from forebay.data.spec import Path, Role
from forebay.loader.containers import each_array
from forebay.loader.device_pixels import (
    Change,
    ClearPadding,
    Erase,
    MixImages,
    PendingImages,
    Scale,
    Widen,
)
from forebay.media import colour, erasing
from forebay.transforms._mixing import Mix
from forebay.transforms._padding import PixelMask, ToPad
from forebay.transforms._plan import Plan
from forebay.transforms._recorded import Pixels
from forebay.transforms._roles import PixelSource, check_pixel_changes
from forebay.transforms._sample import at_path, leaves, replaced
from forebay.transforms._unscaled import UnscaledImage, UnscaledSample

_WHITE = 255
_RANDOM_FILLS = {erasing.with_noise: "noise", erasing.with_colour: "colour"}
_SIDES = 4


class Endings:
    """The endings of one batch. `samples` are ready to be stacked, and `finish` takes the stack."""

    def __init__(self, plan: Plan, samples: list[Any], keys: Array) -> None:
        self._plan, self._keys = plan, keys
        self._images: tuple[UnscaledImage, ...] = ()
        self.mixes: dict[Path, list[Mix]] = {}
        """A list for each unscaled image, which `Plan.mix` fills."""
        if len(set(map(_form, samples))) == 1 and isinstance(samples[0], UnscaledSample):
            self._images, self.samples = samples[0].images, [each.sample for each in samples]
        else:  # Such as a dataset with some images of floats. One array cannot hold both kinds.
            self.samples = list(map(self._ended_on_host, samples, keys[:, None]))
        self.mixes |= {image.path: [] for image in self._images}
        padded = leaves(self.samples[0]) if self._images and plan.padding else ()
        self._masks = [path for path, value in padded if isinstance(value, PixelMask)]
        if self._masks:
            self.samples = list(map(self._with_narrow_masks, self.samples))

    def _with_narrow_masks(self, sample: Any) -> Any:
        masks = {path: at_path(sample, path) for path in self._masks}
        narrow = {p: m.to_pad(np.uint8) for p, m in masks.items() if isinstance(m, PixelMask)}
        return replaced(sample, narrow)

    def finish(self, batch: Any) -> Any:
        """Replace the batch's unscaled images with `PendingImages`."""
        masks = {path: at_path(batch, path) for path in self._masks}
        pending = {path: PendingImages(m, len(m), 1, (Widen(),)) for path, m in masks.items()}
        for image in self._images:
            pixels, sizes = at_path(batch, image.path), None
            if self._plan.padding:
                sizes = np.array([at_path(sample, image.path).size for sample in self.samples])
            pending[image.path] = self._pending(image, pixels, self._keys, sizes)
        return replaced(batch, pending) if pending else batch

    def _pending(self, image: UnscaledImage, pixels: Any, keys: Array, sizes: Array | None) -> Any:
        """`pixels` is an array or a list, with a row for each key. `sizes` exclude padding."""
        is_padded, is_list = sizes is not None, isinstance(pixels, list)
        if sizes is None:
            shapes = [row.shape[-2:] for row in pixels] if is_list else pixels.shape[-2:]
            sizes = np.broadcast_to(shapes, (len(keys), 2))
        drawn = self._plan.chains[image.chain].last.ending.draw(sizes, keys, [])
        operations = [each for each in drawn.operations if isinstance(each, Pixels)]
        for planes in {int(np.prod(row.shape[:-2])) for row in (pixels if is_list else pixels[:1])}:
            frames = planes // image.channels // image.views
            source = PixelSource(Role.IMAGE, image.channels, 1, frames=(frames,))
            check_pixel_changes(operations, source)
        # The rows of a list share these, so that they cross once.
        shared = [_same_for_all(operation, image.channels) for operation in operations]

        def of_rows(array: Array, rows: range) -> PendingImages:
            changes: list[Change] = []
            for operation, numbers in zip(operations, shared, strict=True):
                if operation.kernel is colour.normalise:
                    changes.append(Scale(numbers))
                elif (erase := _erase(operation, numbers, rows)).area:
                    changes.append(erase)
            if is_padded:
                changes.append(ClearPadding(np.pad(sizes[rows], ((0, 0), (2, 0)))))
            changes += filter(None, map(_mix_images, self.mixes.get(image.path, ())))
            return PendingImages(array, len(rows), image.channels, tuple(changes))

        if is_list:
            return [of_rows(array, range(row, row + 1)) for row, array in enumerate(pixels)]
        return of_rows(pixels, range(len(keys)))

    def _ended_on_host(self, sample: Any, key: Array) -> Any:
        if not isinstance(sample, UnscaledSample):
            return sample
        ended = {}
        for image in sample.images:
            value = at_path(sample.sample, image.path)
            pixels = value.array if isinstance(value, ToPad) else value
            (floats,) = finish_on_host(self._pending(image, [pixels], key, None))
            ended[image.path] = replace(value, array=floats) if isinstance(value, ToPad) else floats
        return replaced(sample.sample, ended)


def _form(sample: Any) -> Any:
    """What samples must share, for their unscaled images to have the same paths in their batch."""
    if not isinstance(sample, UnscaledSample):
        return None
    parents = (image.path[:end] for image in sample.images for end in range(len(image.path)))
    return sample.images, tuple(len(at_path(sample.sample, path)) for path in parents)


def _same_for_all(operation: Pixels, channels: int) -> Any:
    """The `numbers` of a `Scale`, or the `fill` of an `Erase`."""
    if operation.kernel in _RANDOM_FILLS:
        return _RANDOM_FILLS[operation.kernel]
    parts = operation.parameters[0].astype(np.float32).reshape(operation.per_channel, -1)
    parts = parts.T.reshape(parts.shape[1], -1, min(operation.per_channel, channels))
    if operation.kernel is erasing.with_values:
        return parts[_SIDES].copy()
    return np.stack([np.full_like(parts[0], _WHITE), *parts])[..., None, None]


def _erase(operation: Pixels, fill: Any, rows: range) -> Erase:
    chosen = (operation.samples >= rows.start) & (operation.samples < rows.stop)
    given = operation.parameters[chosen, : _SIDES + 2 * isinstance(fill, str)]
    table = np.zeros((len(given), 1 + _SIDES + 2), np.int64)
    table[:, 0], table[:, 1 : 1 + given.shape[1]] = operation.samples[chosen] - rows.start, given
    return Erase(table, int(given[:, 2:_SIDES].prod(axis=1).sum()), fill)


def _mix_images(mix: Mix) -> MixImages | None:
    blends, cuts = mix.blends, mix.boxes[:, 0] >= 0
    if not (blends.any() or cuts.any()):
        return None
    shares = np.where(blends, mix.shares, 1)
    weights = np.array([shares, 1 - shares], np.float32) if blends.any() else None
    return MixImages(mix.partners, weights, mix.boxes if cuts.any() else None)


def _each_pending(batch: Any, change: Callable[[PendingImages], Any]) -> Any:
    found = leaves(batch)
    changed = {path: change(value) for path, value in found if isinstance(value, PendingImages)}
    return replaced(batch, changed) if changed else batch


def finish_on_device(batch: Any) -> Any:
    """Finish the `PendingImages` of a batch of tensors, on the current stream."""
    return _each_pending(batch, PendingImages.finish)


def finish_on_host(batch: Any) -> Any:
    """Finish the `PendingImages` of a batch of arrays."""
    return _each_pending(batch, lambda images: each_array(images, torch.as_tensor).finish().numpy())
