"""The transform lists that the commands use: the usual ones for ImageNet."""

from typing import Any

from forebay.transforms._geometric import (
    CenterCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def training(size: int, *, min_area: float = 0.08, flip: bool = True) -> list[Any]:
    return [RandomResizedCrop(size, scale=(min_area, 1))] + [RandomHorizontalFlip()] * flip


def evaluation(size: int) -> list[Any]:
    """The middle seven eighths, as 224 is of 256."""
    return [Resize(size * 8 // 7), CenterCrop(size)]
