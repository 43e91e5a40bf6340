"""Check a COCO image against its annotated size, and decode its masks with pycocotools."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.terminal import warn
from forebay.data import marks
from forebay.data.sources.fields import InFile
from forebay.data.sources.sample_values import FIRST_SIDEWAYS_ORIENTATION
from forebay.errors import UsageError
from forebay.media import images, instances
from forebay.media.images import BadMediaError

_EXIF_WITHIN = 1 << 16
# pycocotools reads past the end of any other string.
_COMPRESSED = re.compile(r"(?:[P-o]{0,6}[0-O])++")


def require_pycocotools() -> Any:
    try:
        from pycocotools import mask
    except ImportError:
        raise UsageError(
            "COCO's masks need pycocotools. Install it with: pip install pycocotools"
        ) from None
    return mask


def checked_image(size: tuple[int, int] | None, rotate: bool, data: bytes) -> marks.Image:
    _loaded_size(size, rotate, data)
    return marks.Image(data)


def _loaded_size(size: tuple[int, int] | None, rotate: bool, data: bytes) -> tuple[int, int]:
    """`size` is the height and width that the annotations were drawn on, if that is known."""
    stored = images.measure(images.as_array(data))
    is_plain_jpeg = data.startswith(b"\xff\xd8") and data.find(b"Exif\0", 0, _EXIF_WITHIN) < 0
    orientation = 1 if is_plain_jpeg else images.orientation(data)
    upright = stored[::-1] if orientation >= FIRST_SIDEWAYS_ORIENTATION else stored
    loaded = upright if rotate else stored
    if size and size != loaded:
        remedy = "correct them, or use the images that were annotated"
        if size in (upright, stored):
            how = "without exif_rotate" if rotate else "with exif_rotate=True"
            remedy = f"its EXIF orientation turns it, so pack {how}"
        raise BadMediaError(
            f"is {loaded[1]} wide and {loaded[0]} high, but its annotations say {size[1]} and "
            f"{size[0]}; {remedy}"
        )
    if orientation != 1 and not rotate and (upright == stored or not size):
        warn(  # The text names no file, so that Python shows it once.
            "An image has an EXIF orientation that is not applied, and its size does not show "
            "which way up it was annotated.\nIf that was the upright view, pass exif_rotate=True."
        )
    return loaded


@dataclass(frozen=True)
class Masks(InFile):
    """An image's masks, decoded as its record is built: a shard's would not fit in memory.

    `convert` is the titles and segmentations, the image's size if it is known, and exif_rotate.
    """

    def read(self) -> marks.Mask:
        segmentations, size, rotate = self.convert
        height, width = size or _loaded_size(None, rotate, InFile(bytes, self.path).read())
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
    if isinstance(segmentation, list):
        polygons = _polygons(segmentation, max(height, width))
        if not polygons:
            return 0
        return coco.decode(coco.merge(coco.frPyObjects(polygons, height, width)))  # type: ignore[no-any-return]
    counts = segmentation["counts"]
    if segmentation["size"] != [height, width]:
        raise ValueError
    if isinstance(counts, list):
        if min(counts) < 0 or sum(map(int, counts)) != height * width:
            raise ValueError
        return coco.decode(coco.frPyObjects(segmentation, height, width))  # type: ignore[no-any-return]
    if not _COMPRESSED.fullmatch(counts):
        raise ValueError
    mask: Array = coco.decode(segmentation)
    # Runs that stop short leave the rest of the mask as whatever was in memory.
    if coco.encode(mask)["counts"] != counts.encode():
        raise ValueError
    return mask


def _polygons(segmentation: list[Any], side: int) -> list[list[float]]:
    """The polygons of at least three points. pycocotools would read two points as a box."""
    is_nested = segmentation and isinstance(segmentation[0], list)
    polygons = [
        np.array(p, np.float64).ravel() for p in (segmentation if is_nested else [segmentation])
    ]
    reach = np.abs(np.concatenate(polygons)).max()
    if (not 1 < reach <= 4 * side and reach != 0) or any(len(polygon) % 2 for polygon in polygons):
        raise ValueError
    return [polygon.tolist() for polygon in polygons if len(polygon) >= 6]
