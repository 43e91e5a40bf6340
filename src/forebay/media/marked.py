"""`fb.Image` and `fb.Mask`: the fields of a sample that are pictures, and so move together."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import PIL.Image
import PIL.ImageOps

from forebay._system.arrays import Array
from forebay._system.terminal import warn
from forebay.errors import UsageError
from forebay.media import images, losses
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

    def _file(self, rotate: bool = False) -> bytes:
        """The bytes of an image file. Pixels become a PNG, which has no orientation to apply later,
        so `rotate` applies it now."""
        if isinstance(source := self.source, bytes):
            return source
        try:
            if self._path:
                return self._path.read_bytes()
            if isinstance(source, PIL.Image.Image):
                source = PIL.ImageOps.exif_transpose(source) if rotate else source
                source = np.asarray(source) if source.mode in ("I", "F") else source
            if isinstance(source, np.ndarray):
                values = source[..., 0] if source.shape[2:] == (1,) else source
                source = PIL.Image.fromarray(self._narrowed(values))
            source.save(buffer := io.BytesIO(), "PNG")
        except (OSError, TypeError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            what = f"the picture {self._path}, which" if self._path else f"an {self._name} that"
            raise BadMediaError(f"has {what} cannot be read: {reason}") from None
        return buffer.getvalue()

    @property
    def _name(self) -> str:
        return f"fb.{self._kind.title()}"

    def _narrowed(self, values: Array) -> Array:
        is_grey = values.ndim == 2 and values.dtype.name in ("bool", "uint8", "uint16")
        if is_grey or (values.ndim == 3 and values.dtype == np.uint8 and values.shape[2] <= 4):
            return values
        raise ValueError(
            f"it is {values.dtype} of shape {values.shape}, and an image file holds H×W×3 uint8; "
            "convert it, or give the array without fb.Image to keep its values"
        )

    def _orientation(self, file: bytes) -> int:
        """`file` is the result of `_file`."""
        return images.orientation(self.source if isinstance(self.source, PIL.Image.Image) else file)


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
            raise ValueError(
                f"it is {values.dtype}, and a mask holds whole numbers from 0 to 65,535"
            )
        return values.astype(np.uint8 if values.max() < 256 else np.uint16)


def decode(kind: str, data: Array, rotate: bool = False) -> Array:
    return images.decode(data, rotate) if kind == "image" else images.decode_mask(data, rotate)


def turned_apart(orientations: list[tuple[str, int]]) -> bool:
    """Whether a viewer shows an image and a mask turned differently. Each comes with its kind."""
    of_images, of_masks = ({n for k, n in orientations if k == kind} for kind in ("image", "mask"))
    return any(one != other for one in of_images for other in of_masks)


def pixels_of(pictures: dict[Any, Marked]) -> dict[Any, Array]:
    """Decode the pictures of a sample that is not packed.

    Warnings name folders, so that Python shows each once, and not once for every file.
    """
    has_mask = any(picture._kind == "mask" for picture in pictures.values())
    pixels, orientations, turned = {}, [], ""
    for name, picture in pictures.items():
        if isinstance(picture.source, np.ndarray):
            pixels[name] = picture.source
            orientations.append((picture._kind, 1))
            continue
        data = images.as_array(file := picture._file())
        place = f"A file in {picture._path.parent}" if picture._path else f"The field {name!r}"
        if picture._kind == "mask":
            images.check_mask(data)
        elif lost := images.loss(data):
            warn(losses.message(place, lost))
        pixels[name] = decode(picture._kind, data)
        if has_mask:
            orientations.append((picture._kind, found := picture._orientation(file)))
            turned = place if found != 1 else turned
    if turned_apart(orientations):
        warn(losses.message(turned, losses.MASK_APART))
    return pixels
