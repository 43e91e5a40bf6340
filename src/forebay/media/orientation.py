"""Read and apply the EXIF orientation of a Pillow image. 1 is upright, and 2 to 8 are not."""

import numpy as np
from PIL import ExifTags, Image

from forebay._system.arrays import Array

FIRST_SIDEWAYS = 5  # Orientations 5 to 8 swap height and width.

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIGNS_BY_SIGNATURE = {
    b"\xff\xd8": (b"Exif\0", b"tiff:Orientation"),
    b"\x89P": (b"eXIf", b"exif\0", b"XML:com.adobe.xmp"),
}


def may_be_in(file: bytes) -> bool:
    """A quick test that is false for most JPEG and PNG files without an orientation."""
    signs = _SIGNS_BY_SIGNATURE.get(file[:2])
    return signs is None or any(sign in file for sign in signs)


def of_image(image: Image.Image) -> int:
    """The orientation that is yet to be applied."""
    if image.format == "TIFF":  # Pillow turns a TIFF by itself.
        return 1
    if image.format == "PNG":  # Its EXIF data may follow the pixels, whose errors must be raised.
        image.load()
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Viewers show a photo with unreadable EXIF data as it is stored.
        return 1
    return int(value) if value in _TURNS else 1


def turned(image: Image.Image, orientation: int) -> Image.Image:
    """Apply an orientation. Unlike Pillow's `exif_transpose`, this never rewrites EXIF data."""
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def turned_array(values: Array, orientation: int) -> Array:
    """Apply an orientation to an array whose last two axes are height and width."""
    if orientation >= FIRST_SIDEWAYS:
        values = values.swapaxes(-1, -2)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(values[..., ::rows, ::columns])


def as_exif(orientation: int) -> bytes:
    """EXIF data that holds only this orientation, or none for an upright image."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes() if orientation in _TURNS else b""
