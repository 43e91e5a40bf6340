"""Check a COCO image against its annotated size, and decode its masks with pycocotools."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay.data import marks
from forebay.data.sources.fields import InFile
from forebay.data.sources.sample_values import AnnotatedImage
from forebay.errors import UsageError
from forebay.media import images, instances
from forebay.media.images import BadMediaError
from forebay.media.orientation import FIRST_SIDEWAYS

_NUMBER = "[P-o]{0,6}[0-O]"
# pycocotools reads past the end of any other string.
_COMPRESSED = re.compile(f"(?:{_NUMBER})++")


def require_pycocotools() -> Any:
    try:
        from pycocotools import mask
    except ImportError:
        raise UsageError(
            "COCO's masks need pycocotools. Install it with: pip install pycocotools"
        ) from None
    return mask


@dataclass(frozen=True)
class Canvas:
    """What a COCO file says of the view that an image was annotated in."""

    size: tuple[int, int] | None
    """Height and width, if the file gives them."""
    exif_rotate: bool | None
    has_objects: bool

    def image(self, data: bytes) -> marks.Image:
        self.loaded_size(data)
        return AnnotatedImage(data)

    def loaded_size(self, data: bytes) -> tuple[int, int]:
        """The image's height and width as it loads. Raises if the annotations may not fit that."""
        stored, orientation = images.measure(images.as_array(data)), images.orientation(data)
        upright = stored[::-1] if orientation >= FIRST_SIDEWAYS else stored
        size, loaded = self.size, stored if self.exif_rotate is False else upright
        fits_either = size in (upright, stored)
        if size and size != loaded and (self.has_objects or not fits_either):
            remedy = "correct them, or use the images that were annotated"
            if fits_either:
                remedy = (
                    "its EXIF orientation turns it, so pack with "
                    f"exif_rotate={self.exif_rotate is False}"
                )
            raise BadMediaError(
                f"is {loaded[1]} wide and {loaded[0]} high, but its annotations say {size[1]} and "
                f"{size[0]}; {remedy}"
            )
        is_unclear = orientation != 1 and (upright == stored or not size)
        if is_unclear and self.has_objects and self.exif_rotate is None:
            raise BadMediaError(
                "has an EXIF orientation, and its annotations do not show which way up it was "
                "annotated; pass exif_rotate=True if that was the upright view, or "
                "exif_rotate=False if it was the stored pixels"
            )
        return loaded


@dataclass(frozen=True)
class Masks(InFile):
    """An image's masks, decoded as its record is built: a shard's would not fit in memory.

    `convert` is the titles and segmentations, and the image's `Canvas`.
    """

    def value_from(self, data: bytes) -> marks.Mask:
        segmentations, canvas = self.convert
        # The annotated size may be false, so it is checked before any memory is taken.
        height, width = canvas.loaded_size(data)
        if max(len(segmentations), 1) * height * width > instances.MOST_BYTES:
            raise BadMediaError("has masks that would take more than the limit of 8 GiB")
        masks = np.empty((len(segmentations), height, width), np.uint8)
        for mask, (title, segmentation) in zip(masks, segmentations, strict=True):
            try:
                mask[:] = _decode(segmentation, height, width)
            except (TypeError, ValueError, KeyError, OverflowError):
                raise BadMediaError(
                    f"has {title}, whose segmentation is {segmentation!r:.60}, and not polygons "
                    f"in pixels or RLE for a width of {width} and a height of {height}"
                ) from None
        return marks.Mask(masks)


def _decode(segmentation: Any, height: int, width: int) -> Array | int:
    """Decode one segmentation, after validating it because pycocotools does not."""
    coco = require_pycocotools()
    if segmentation is None or segmentation in ({}, ""):
        return 0
    if isinstance(segmentation, list):
        polygons = _polygons(segmentation, max(height, width))
        if not polygons:
            return 0
        return coco.decode(coco.merge(coco.frPyObjects(polygons, height, width)))  # type: ignore[no-any-return]
    counts = segmentation["counts"]
    if segmentation["size"] != [height, width]:
        raise ValueError
    if isinstance(counts, list):
        return _from_runs(list(map(int, counts)), height, width)
    if not _COMPRESSED.fullmatch(counts):
        raise ValueError
    mask: Array = coco.decode(segmentation)
    if coco.encode(mask)["counts"] == counts.encode():
        return mask
    # Either some runs have no length, or they stop short and the rest of the mask is undefined.
    return _from_runs(_runs_in(counts), height, width)


def _from_runs(runs: list[int], height: int, width: int) -> Array:
    """Runs alternate between 0 and 1, and go down each column in turn."""
    if min(runs) < 0 or sum(runs) != height * width:
        raise ValueError
    values = (np.arange(len(runs)) % 2).astype(np.uint8)
    return np.repeat(values, runs).reshape(width, height).T


def _runs_in(counts: str) -> list[int]:
    """Decompress RLE. Each character has five bits of a signed number, lowest first.

    From the fourth run on, the number is the difference from the run two places before.
    """
    runs: list[int] = []
    for digits in re.findall(_NUMBER, counts):
        number = sum((ord(digit) - 48 & 31) << 5 * at for at, digit in enumerate(digits))
        if ord(digits[-1]) - 48 & 16:
            number -= 1 << 5 * len(digits)
        runs.append(number + (runs[-2] if len(runs) > 2 else 0))
    return runs


def _polygons(segmentation: list[Any], side: int) -> list[list[float]]:
    """The polygons of at least three points. pycocotools would read two points as a box."""
    is_nested = segmentation and isinstance(segmentation[0], list)
    polygons = [
        np.array(p, np.float64).ravel() for p in (segmentation if is_nested else [segmentation])
    ]
    reach = np.abs(np.concatenate(polygons)).max(initial=0)
    if (not 1 < reach <= 4 * side and reach != 0) or any(len(polygon) % 2 for polygon in polygons):
        raise ValueError
    return [polygon.tolist() for polygon in polygons if len(polygon) >= 6]
