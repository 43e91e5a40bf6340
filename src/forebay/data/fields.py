"""The parts of a sample, and the columns of the index that each kind needs."""

import dataclasses
import math
import re
from dataclasses import dataclass

import numpy as np

from forebay.media.npy import NUMERIC

MOST_CHANNELS = 1 << 16
LABEL_NAMES = ("y", "label")

IMAGE_COLUMNS = ("start", "size", "height", "width", "crop_start", "crop_size")
VIDEO_COLUMNS = ("frames", "height", "width")
FRAME_COLUMNS = ("frame_start", "frame_stop", "frame_size", "frame_crop", "frame_checksum")
"""These have a row for each frame: the frames of sample 0, then those of sample 1, and so on."""

VIDEO_TYPES = ("flow", "frames", "pictures")
"""Videos of u and v, of other numbers, and of image files."""
PICTURE_TYPES = ("image", "mask")
FIELD_NAME = re.compile(r"[\w-]{1,64}")
VALUE_TYPES = ("array", "bytes", "text")

_DTYPES = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}


@dataclass(frozen=True)
class Field:
    """`dtype` and `shape` are those of a row's value or, for a video, of one pixel."""

    name: str
    type: str
    dtype: str = "uint8"
    shape: list[int] = dataclasses.field(default_factory=list)
    max_error: float = 0.0
    exif_rotate: bool = False

    def column(self, part: str) -> str:
        return f"{self.name}.{part}"

    @property
    def columns(self) -> list[str]:
        """Those with a row for each sample."""
        if self.type == "label":
            return [self.name]
        parts = (
            dict.fromkeys(PICTURE_TYPES, IMAGE_COLUMNS)
            | dict.fromkeys(VIDEO_TYPES, VIDEO_COLUMNS)
            | {"row": ()}
        )
        return [self.column(part) for part in parts.get(self.type, ("start", "size"))]

    @property
    def is_video(self) -> bool:
        return self.type in VIDEO_TYPES

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def storable(dtype: np.dtype) -> bool:
    return dtype.kind in NUMERIC and dtype.name in _DTYPES


def label_field(fields: list[Field]) -> Field | None:
    return next((field for field in fields if field.type == "label"), None)


def has_rows(fields: list[Field]) -> bool:
    return any(field.type == "row" for field in fields)


def check_fields(fields: list[Field]) -> bool:
    """Whether a manifest's fields are a combination that forebay writes."""
    types = [field.type for field in fields]
    if not fields or len({field.name for field in fields}) < len(fields):
        return False
    if any(
        field.dtype not in _DTYPES or len(field.shape) > 32 or not FIELD_NAME.fullmatch(field.name)
        for field in fields
    ):
        return False
    first = fields[0]
    if first.is_video:
        pixel = {"flow": ("float32", [2]), "pictures": ("uint8", [3])}.get(first.type)
        fits = len(first.shape) == 1 and 1 <= first.shape[0] <= MOST_CHANNELS
        return types[1:] == ["label"] and fits and pixel in (None, (first.dtype, first.shape))
    labels = [field.name for field in fields if field.type == "label"]
    plain = set(types) - {"label"}
    fits = plain == {"row"} or plain <= {*VALUE_TYPES, *PICTURE_TYPES}
    return bool(plain) and fits and labels in ([], *([name] for name in LABEL_NAMES))
