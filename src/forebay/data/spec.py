"""What a sample is made of: named fields, each with a codec and a role."""

import enum
import functools
import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Path: TypeAlias = tuple[Any, ...]
"""The keys and indices that lead from a sample to one of its fields."""

FlipPairs: TypeAlias = tuple[tuple[int, int], ...]
"""The numbers of the keypoints that swap in a mirror image, such as the left and the right eye."""


class Role(enum.StrEnum):
    """What a field means, and so what transforms do to it."""

    IMAGE = "image"
    MASK = "mask"
    FLOW = "flow"
    RASTER = "raster"
    BOXES = "boxes"
    KEYPOINTS = "keypoints"
    PLAIN = "plain"

    @property
    def has_pixels(self) -> bool:
        return self in (Role.IMAGE, Role.MASK, Role.FLOW, Role.RASTER)

    @property
    def has_points(self) -> bool:
        return self in (Role.BOXES, Role.KEYPOINTS)


@dataclass(frozen=True)
class Field:
    """One value of a sample. `codec` names how it is stored, and is empty if it is not stored."""

    name: str
    codec: str
    role: Role = Role.PLAIN
    timed: bool = False
    """Whether the value has a first axis of frames."""
    dtype: str = "uint8"
    shape: tuple[int, ...] = ()
    """With `dtype`, the layout of a row's value or of one pixel of a frame."""
    max_error: float = 0.0
    exif_rotate: bool = False
    box_format: str = "xyxy"
    instances: bool = False
    """Whether a mask is N×H×W, with one for each object."""
    is_label: bool = False
    """Whether it is the class number that `data.labels` gives."""
    flip_pairs: tuple[FlipPairs, ...] = ()
    """For keypoints. It has one entry for all objects, or else one for each class number in the
    field `labels`. It is empty if the pairs are not known."""
    vocabulary: str = ""
    """For token ids, a digest of what they stand for."""
    pad_id: int = 0
    """With `vocabulary`, the token to pad with."""
    tiled: bool = False
    """Whether its pixels may be stored as tiles."""
    is_raster_as_image: bool = False
    """Whether it is a raster that transforms take as the sample's image, and so has that role."""
    nodata: float | None = None
    """For a raster that is being transformed, its value for "no data" if some pixels have it."""

    @property
    def is_raster(self) -> bool:
        return self.role is Role.RASTER or self.is_raster_as_image

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def column(self, part: str) -> str:
        """The name of one of its columns in a pack's index."""
        return f"{self.name}.{part}"


@dataclass(frozen=True)
class Spec:
    """The fields of a sample, which is a dict if `named`, or else a tuple or its only field."""

    fields: tuple[Field, ...]
    named: bool = False

    @property
    def paths(self) -> list[Path]:
        """Where each field lies in a sample. A dot in a name leads into a dict."""
        if self.named:
            return list(map(tuple, self._keys))
        items = list(dict.fromkeys(first for first, *_ in self._keys))
        if len(items) == 1:
            return [tuple(rest) for _, *rest in self._keys]
        return [(items.index(first), *rest) for first, *rest in self._keys]

    @property
    def has_only_rgb_bytes(self) -> bool:
        """Whether there are images, all of them uint8 RGB, and no flow or raster."""
        if any(field.is_raster for field in self.fields):
            return False
        pictures = [field for field in self.fields if field.role in (Role.IMAGE, Role.FLOW)]
        return bool(pictures) and all(
            field.dtype == "uint8" and field.shape in ((), (3,)) for field in pictures
        )

    @functools.cached_property
    def label(self) -> Field | None:
        return next((field for field in self.fields if field.is_label), None)

    @property
    def has_head(self) -> bool:
        """Whether a record starts with fields that are read whole, before videos or tiles."""
        kinds = {field.timed for field in self.fields if not field.is_label}
        return len(kinds) == 2 or any(field.tiled for field in self.fields)

    @functools.cached_property
    def _keys(self) -> list[list[str]]:
        return [field.name.split(".") for field in self.fields]

    def sample(self, values: list[Any]) -> Any:
        """A sample or a batch, from the value of each field."""
        items: dict[str, Any] = {}
        for keys, value in zip(self._keys, values, strict=True):
            holder = items
            for key in keys[:-1]:
                holder = holder.setdefault(key, {})
            holder[keys[-1]] = value
        if self.named:
            return items
        return tuple(items.values()) if len(items) > 1 else items.popitem()[1]
