"""The transform lists that the commands use: the usual ones for ImageNet and for flow."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay import transforms as T
from forebay._system.arrays import Array
from forebay.data.dataset import Dataset
from forebay.media.flow.flo import UNKNOWN_ABOVE
from forebay.transforms._values import Valued

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class ZeroUnknown(Valued):
    """Unknown flow is marked by huge values, which a network must not see."""

    def _apply(self, planes: Array, drawn: Array, out: Array) -> None:
        out[...] = np.where(np.abs(planes) <= UNKNOWN_ABOVE, planes, 0)


def _is_rgb(data: Dataset) -> bool:
    field = data._store.fields[0]
    return field.type == "image" or (
        field.is_video and (field.dtype, field.shape) == ("uint8", [3])
    )


def transform_for(
    data: Dataset,
    size: int,
    *,
    clip_length: int,
    train: bool = True,
    min_area: float = 0.08,
    flip: bool | None = None,
) -> list[Any]:
    """Pictures are resized. Flow is only cropped, and by default not mirrored, because the scale
    and the direction of motion are often what tells classes apart."""
    field = data._store.fields[0]
    steps: list[Any]
    if _is_rgb(data):
        # For evaluation, the middle seven eighths, as 224 is of 256.
        steps = (
            [T.RandomResizedCrop(size, (min_area, 1))]
            if train
            else [T.Resize(size * 8 // 7), T.CenterCrop(size)]
        )
    elif field.is_video:
        size = min(size, *(int(data._store.columns[name].min()) for name in field.columns[1:]))
        steps = [T.RandomCrop(size) if train else T.CenterCrop(size)]
    else:
        return []
    if train and (_is_rgb(data) if flip is None else flip):
        steps.append(T.RandomHorizontalFlip())
    if not field.is_video:
        return steps
    clip = (T.RandomClip if train else T.CenterClip)(clip_length, pad_if_needed=True)
    return [clip, *steps, T.StackFrames()]


def scaling_for(data: Dataset) -> Any:
    """What makes the values fit for a network."""
    if _is_rgb(data):
        return T.Normalize(_IMAGENET_MEAN, _IMAGENET_STD)
    return T.ToTensor() if data._store.fields[0].dtype == "uint8" else ZeroUnknown()
