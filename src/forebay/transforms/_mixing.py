"""Transforms that mix the samples of a batch and soften its labels. They come last in a list."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import check_int, real
from forebay.data.inference import label_name
from forebay.data.spec import Path
from forebay.errors import DataError, UsageError
from forebay.media.mixing import blend
from forebay.transforms._forms import as_tensors
from forebay.transforms._sample import leaves, replaced
from forebay.transforms._step import settle, title


class Mix(NamedTuple):
    """How each row of a batch is mixed with a partner row."""

    partners: Array
    shares: Array
    """The weight of the row's own label."""
    boxes: Array
    """The top, left, bottom and right that it takes from its partner. Those with -1 are blended."""

    @property
    def blends(self) -> Array:
        """A mask of the rows that are blended."""
        chosen: Array = (self.boxes[:, 0] < 0) & (self.shares != 1)
        return chosen


class BatchStep:
    """A transform that mixes a whole batch."""

    num_classes: int | None
    labels_getter: Any = "default"

    def _mix(self, count: int, size: Sequence[int], rng: np.random.Generator) -> Mix:
        raise TypeError(f"{type(self).__name__} is not one of forebay's transforms.")

    def _smoothed(self, labels: Array) -> Array:
        return labels

    def _apply(
        self,
        batch: Any,
        classes: int,
        rng: np.random.Generator | None,
        later: Mapping[Path, list[Mix]],
    ) -> Any:
        """Mix the batch's images in place. With no `rng`, only convert its labels to soft ones.

        The images at the paths in `later` stay as they are, and their lists get the `Mix`.
        """
        values = dict(leaves(batch))
        path = self._labels_path(batch, values)
        by_path = {at: value for at, value in values.items() if getattr(value, "ndim", 0) >= 4}
        images = list(by_path.values())
        if not images or any(not isinstance(image, np.ndarray) for image in images):
            raise UsageError(
                f"{self._name} needs images of one size, in a dtype that numpy has.\n"
                "Put a crop or a resize to (height, width) before it, or give the loader buckets=. "
                "It cannot go with pad=."
            )
        if len({image.shape[-2:] for image in images}) > 1:
            raise UsageError(f"{self._name} needs all views and images to be of one size.")
        labels = self._smoothed(self._one_hot(values[path], self.num_classes or classes))
        if rng is None:
            return replaced(batch, {path: labels})
        mix = self._mix(len(labels), images[0].shape[-2:], rng)
        for at, image in by_path.items():
            if at in later:
                later[at].append(mix)
            else:
                self._mix_images(image, mix)
        shares = mix.shares.astype(np.float32)[:, None]
        others = labels[mix.partners]
        others *= 1 - shares  # In place, since the memory plan counts two copies of the labels.
        labels *= shares
        labels += others
        return replaced(batch, {path: labels})

    @property
    def _name(self) -> str:
        return type(self).__name__.lstrip("_")

    def _labels_path(self, batch: Any, values: dict[Any, Any]) -> Any:
        paths = [path for path, value in values.items() if getattr(value, "ndim", 0) in (1, 2)]
        if callable(self.labels_getter):
            tensors = {path: as_tensors(values[path]) for path in paths}
            labels = self.labels_getter(replaced(batch, tensors))
            paths = [path for path in paths if tensors[path] is labels]
        elif isinstance(batch, Mapping) or (1,) not in paths:
            names = {path: str(path[-1]).lower() for path in paths}
            likely = [path for path in paths if "label" in names[path] or names[path] == "y"]
            paths = likely or paths
            chosen = label_name([names[path] for path in paths])
            paths = [path for path in paths if names[path] == chosen] or likely
        else:
            paths = [(1,)]
        if not paths:
            raise UsageError(f"{self._name} finds no labels in the batch. Give it a labels_getter.")
        return paths[0]

    def _one_hot(self, labels: Array, classes: int) -> Array:
        if labels.ndim == 2:
            if self.num_classes not in (None, labels.shape[1]):
                raise UsageError(
                    f"{self._name} has num_classes={classes}, and labels of {labels.shape[1]}."
                )
            return labels.astype(np.float32)
        if not classes:
            raise UsageError(f"{self._name} needs num_classes=, since the data names no classes.")
        if labels.dtype.kind not in "iu" or labels.min() < 0 or int(labels.max()) >= classes:
            raise DataError(
                f"{self._name} needs class numbers from 0 to {classes - 1}, and a batch has labels "
                f"from {labels.min()} to {labels.max()}."
            )
        return (labels[:, None] == np.arange(classes)).astype(np.float32)  # type: ignore[no-any-return]

    def _mix_images(self, images: Array, mix: Mix) -> None:
        blends = mix.blends
        patches = []
        for row in np.flatnonzero(mix.boxes[:, 0] >= 0)[::-1].tolist():
            partner, (top, left, bottom, right) = mix.partners[row], mix.boxes[row].tolist()
            target, patch = (images[at][..., top:bottom, left:right] for at in (row, partner))
            # Patches are pasted from the last row up. Copy one only if its image changes before.
            patches.append((target, patch.copy() if partner > row or blends[partner] else patch))
        if blends.any():
            if images.dtype not in (np.float32, np.float64, np.uint16, np.int16):
                raise UsageError(
                    f"{self._name} blends floats. Put ToTensor or Normalize before it."
                )
            blend(images.reshape(len(images), -1), mix.partners, np.where(blends, mix.shares, 1))
        for target, patch in patches:
            target[...] = patch


@dataclass(frozen=True, kw_only=True)
class _WithPrevious(BatchStep):
    """A transform that mixes each sample with the one before it."""

    alpha: float = 1.0
    num_classes: int | None = None
    labels_getter: Any = "default"

    def __post_init__(self) -> None:
        settle(self, alpha=real(title(self, "alpha"), self.alpha, 1e-6))
        if self.num_classes is not None:
            check_int(title(self, "num_classes"), self.num_classes, 1, 1 << 24)
        if not (self.labels_getter == "default" or callable(self.labels_getter)):
            raise UsageError(f'{title(self, "labels_getter")} must be "default" or a function.')

    @staticmethod
    def _for_all(count: int, share: float, box: Sequence[int]) -> Mix:
        return Mix(np.roll(np.arange(count), 1), np.full(count, share), np.tile(box, (count, 1)))


@dataclass(frozen=True, kw_only=True)
class MixUp(_WithPrevious):
    """Blend each image in a batch with the previous one, by a weight from Beta(alpha, alpha).

    Put it last, after `ToTensor` or `Normalize`. `y` becomes N×classes float32. `num_classes`
    defaults to the dataset's number of classes.
    """

    def _mix(self, count: int, size: Sequence[int], rng: np.random.Generator) -> Mix:
        return self._for_all(count, rng.beta(self.alpha, self.alpha), [-1] * 4)


@dataclass(frozen=True, kw_only=True)
class CutMix(_WithPrevious):
    """Like `MixUp`, but paste in a rectangle from the previous image. uint8 is accepted too."""

    def _mix(self, count: int, size: Sequence[int], rng: np.random.Generator) -> Mix:
        halves = (np.sqrt(1 - rng.beta(self.alpha, self.alpha)) / 2 * np.array(size)).astype(int)
        centre = rng.integers(size)
        start, stop = np.maximum(centre - halves, 0), np.minimum(centre + halves, size)
        return self._for_all(count, 1 - np.prod(stop - start) / np.prod(size), [*start, *stop])
