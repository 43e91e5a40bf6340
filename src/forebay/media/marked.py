"""`fb.Image` and `fb.Mask`: the fields of a sample that are pictures, and so move together."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import PIL.Image

from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.media import images
from forebay.media.images import BadMediaError


@dataclass(frozen=True, eq=False)
class Marked:
    source: Any
    _kind: ClassVar[str]

    def __post_init__(self) -> None:
        if not isinstance(self.source, str | os.PathLike | bytes | np.ndarray | PIL.Image.Image):
            raise UsageError(
                f"fb.{type(self).__name__} takes a path, a file's bytes, a Pillow image or an "
                f"array, not a {type(self.source).__name__}."
            )

    @property
    def _path(self) -> Path | None:
        return (
            Path(self.source).expanduser() if isinstance(self.source, str | os.PathLike) else None
        )

    def _file(self) -> bytes:
        """The bytes of an image file. Pixels become a PNG."""
        if isinstance(source := self.source, bytes):
            return source
        try:
            if self._path:
                return self._path.read_bytes()
            if isinstance(source, np.ndarray):
                source = PIL.Image.fromarray(self._narrowed(source))
            source.save(buffer := io.BytesIO(), "PNG")
        except (OSError, TypeError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise BadMediaError(
                f"has the picture {self._path or ''}, which cannot be read: {reason}"
            ) from None
        return buffer.getvalue()

    def _narrowed(self, values: Array) -> Array:
        return values

    def _pixels(self) -> Array:
        if isinstance(self.source, np.ndarray):
            return self.source
        return decode(self._kind, images.as_array(self._file()))


class Image(Marked):
    """An RGB picture in a sample: a path, a file's bytes, a Pillow image or H×W×3 uint8.

        fb.pack([{"image": fb.Image(a), "mask": fb.Mask(b)} for a, b in pairs], "train.fb")

    Geometric steps move all pictures of a sample together.
    """

    _kind = "image"


class Mask(Marked):
    """A class number for each pixel, as H×W. It is never blended, and a palette is not applied."""

    _kind = "mask"

    def _narrowed(self, values: Array) -> Array:
        if values.dtype.kind not in "biu" or values.min() < 0 or values.max() >= 1 << 16:
            raise ValueError("a mask holds whole numbers from 0 to 65,535")
        return values.astype(np.uint8 if values.max() < 256 else np.uint16)


def decode(kind: str, data: Array, rotate: bool = False) -> Array:
    return images.decode(data, rotate) if kind == "image" else images.decode_mask(data)
