"""The transform lists that the commands use: the usual ones for ImageNet and for flow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from forebay import transforms as T
from forebay._system.addresses import flat
from forebay._system.arrays import Array
from forebay._system.jit import leaf
from forebay.data.codecs.protocol import PixelCodec
from forebay.data.dataset import Dataset
from forebay.data.spec import Role
from forebay.media.flow.flo import UNKNOWN_ABOVE
from forebay.transforms._draw import Draw
from forebay.transforms._step import Step

AUGMENTS = {"randaugment": T.RandAugment, "trivial": T.TrivialAugmentWide}


@dataclass(frozen=True)
class ZeroUnknown(Step):
    """Replaces the huge values that mark unknown optical flow with zero."""

    def _draw(self, draw: Draw) -> None:
        draw.pixels(self, _zero_unknown)


@leaf
def _zero_unknown(planes: Array, parameters: Array, out: Array) -> None:
    source, target = flat(planes), flat(out)
    for at in range(len(source)):
        target[at] = source[at] if abs(source[at]) <= np.float32(UNKNOWN_ABOVE) else np.float32(0)


def is_rgb(data: Dataset) -> bool:
    return any(
        (field.dtype, field.shape) == ("uint8", (3,)) if field.timed else field.role is Role.IMAGE
        for field in data._store.spec.fields
    )


def _sizes(data: Dataset) -> list[Array]:
    """For each field with pixels, every sample's height and width, if the index has them."""
    codecs = (codec for codec in data._store.codecs if isinstance(codec, PixelCodec))
    return [sizes for codec in codecs if (sizes := codec.sizes(slice(None))) is not None]


@dataclass(frozen=True)
class Preset:
    """The preprocessing options that a run stores with its model.

    Images are resized. Flow is only cropped, and by default not mirrored, because the scale and
    direction of motion often tell classes apart.
    """

    image_size: int = 224
    clip_length: int = 10
    crop: str = "resized"
    min_area: float = 0.08
    flip: bool | None = None
    ten_crop: bool = False
    mean: Sequence[float] = (0,)
    std: Sequence[float] = (1,)
    crop_share: float = 7 / 8
    """The fraction of the short side that evaluation crops: 224 of 256 by default."""
    interpolation: str = "bilinear"
    augment: str | None = None
    mixup: float | None = None
    cutmix: float | None = None

    def fitted_to(self, data: Dataset) -> "Preset":
        """Return a copy whose crop fits this dataset, so that other data is cropped alike."""
        sides = [] if is_rgb(data) else [int(sizes.min()) for sizes in _sizes(data)]
        return replace(self, image_size=min([self.image_size, *sides]))

    def steps(self, data: Dataset, *, train: bool = True) -> list[Any]:
        fields, size = data._store.spec.fields, self.image_size
        steps: list[Any] = []
        if is_rgb(data):
            steps = [T.Resize(int(size / self.crop_share + 1e-6), self.interpolation)]
        elif _sizes(data):
            size = self.fitted_to(data).image_size
        else:
            return []
        if not train:
            steps.append(T.TenCrop(size) if self.ten_crop else T.CenterCrop(size))
        elif steps and self.crop == "resized":
            steps = [
                T.RandomResizedCrop(size, (self.min_area, 1), interpolation=self.interpolation)
            ]
        else:
            steps.append(T.RandomCrop(size))
        if train and (is_rgb(data) if self.flip is None else self.flip):
            steps.append(T.RandomHorizontalFlip())
        if train and self.augment:
            steps.append(AUGMENTS[self.augment](interpolation="bilinear"))
        if sum(field.role.has_pixels for field in fields) > 1:
            first, *others = _sizes(data)
            if not all(np.array_equal(first, other) for other in others):
                steps.insert(0, T.Resize((size * 8 // 7,) * 2))  # A crop needs them at one size.
        if not any(field.timed for field in fields):
            return steps
        clip = (T.RandomClip if train else T.CenterClip)(self.clip_length, pad_if_needed=True)
        return [clip, *steps, T.StackFrames()]

    def for_network(self, data: Dataset, *, train: bool) -> list[Any]:
        """Return the transforms of `steps`, followed by normalisation and any mixing."""
        is_bytes = data._store.spec.fields[0].dtype == "uint8"
        last = T.Normalize(self.mean, self.std) if is_bytes else ZeroUnknown()
        kinds = (T.MixUp, self.mixup), (T.CutMix, self.cutmix)
        mixes: list[Any] = [kind(alpha=alpha) for kind, alpha in kinds if alpha and train]
        mixes = [T.RandomChoice(mixes)] if len(mixes) > 1 else mixes
        return [*self.steps(data, train=train), last, *mixes]
