"""Check that a paired mask holds class numbers, and that it covers its image."""

import contextlib
import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay.data import marks
from forebay.data.codecs.preparing import turn_to_decode
from forebay.data.sources import raster_values
from forebay.data.sources.listing import read_source
from forebay.media import images, orientation
from forebay.media.images import BadMediaError

_ONE_NUMBER = "save it as a grey PNG with one class number for each pixel"


@dataclass(frozen=True)
class MaskCheck:
    """Takes an image and a mask as they were read, and returns them with a mask of one channel."""

    numbers: dict[bytes, set[int]]
    """For each colour in the palettes of some of the masks, the numbers that it had there."""

    @classmethod
    def of(cls, masks: Iterable[Location]) -> Self:
        numbers: dict[bytes, set[int]] = {}
        for path in masks:
            with contextlib.suppress(BadMediaError):  # It is reported when its sample is built.
                for colour, own in _numbers_by_colour(bytes(read_source(path))).items():
                    numbers.setdefault(colour, own)
        return cls(numbers)

    def __call__(self, values: list[Any]) -> list[Any]:
        photo, mask = values
        if isinstance(photo, marks.Raster):
            size, turn = raster_values.size_of(photo), 1
        else:
            size = images.measure(images.as_array(photo.source))
            turn = images.orientation(photo.source)
        try:
            file = _with_one_channel(mask.source)
            self._check_palette(file)
            mask_size = images.measure(images.as_array(file))
        except BadMediaError as problem:
            raise BadMediaError(f"has a mask that {problem}") from None
        # The builder decides how to turn a mask whose sides are swapped by an orientation.
        may_swap = max(turn, images.orientation(file)) >= orientation.FIRST_SIDEWAYS
        if mask_size != size and not (may_swap and mask_size == size[::-1]):
            raise BadMediaError(
                f"is {size[1]} wide and {size[0]} high, but its mask is {mask_size[1]} wide and "
                f"{mask_size[0]} high; check that they belong together, and give them one size"
            )
        return [photo, marks.Mask(file)]

    def _check_palette(self, file: bytes) -> None:
        """Tools that shrink files renumber each palette, and with it the classes."""
        for colour, own in _numbers_by_colour(file).items():
            if own.isdisjoint(others := self.numbers.get(colour, own)):
                raise BadMediaError(
                    f"gives the colour #{colour.hex()} the number {min(own)} in its palette, where "
                    f"another mask gives it {min(others)}; {_ONE_NUMBER}"
                )


def _numbers_by_colour(file: bytes) -> dict[bytes, set[int]]:
    """The places of each colour in a file's palette. Empty if the palette is not the classes."""
    numbers: dict[bytes, set[int]] = {}
    if not _is_grey_gif(header := images.header_of(file)):
        for number, colour in enumerate(_palette(header)):
            numbers.setdefault(colour.tobytes(), set()).add(number)
    return numbers


def _palette(header: Image.Image) -> Array:
    """N×3, and empty for a file that has no palette. The pixels are not decoded for it."""
    if header.mode != "P" or not header.palette:
        return np.empty((0, 3), np.uint8)
    colours = Image.new("P", (1, 1))
    colours.putpalette(header.palette.palette, header.palette.rawmode or "RGB")
    return np.array(colours.getpalette(), np.uint8).reshape(-1, 3)


def _is_grey_gif(header: Image.Image) -> bool:
    """GIF has no grey mode, so a grey mask gets a palette of the levels that it happens to use."""
    return header.format == "GIF" and header.mode == "P" and _is_grey(_palette(header))


def _is_grey(colours: Array) -> bool:
    return bool((colours == colours[..., :1]).all())


def _with_one_channel(file: bytes) -> bytes:
    """The mask as a file of class numbers. Editors often save grey masks as RGB or RGBA."""
    header = images.header_of(file)
    if header.format in ("JPEG", "MPO"):
        raise BadMediaError(f"is a JPEG, which blurs class numbers; {_ONE_NUMBER}")
    if len(bands := header.getbands()) == 1 and not _is_grey_gif(header):
        return file
    with turn_to_decode(file):
        images.check_mask(images.as_array(file))
        pixels = images.decode_mask(images.as_array(file))
        if len(bands) == 1:
            pixels = _palette(header).take(pixels, axis=0, mode="clip")
        if bands[-1] == "A" and (pixels[..., -1] != 255).any():
            raise BadMediaError(f"has transparent pixels, whose class is unknown; {_ONE_NUMBER}")
        if not _is_grey(pixels[..., :-1] if bands[-1] == "A" else pixels):
            raise BadMediaError(
                f"has colours, and nothing says which class each stands for; {_ONE_NUMBER}"
            )
        exif = orientation.as_exif(images.orientation(file))
        Image.fromarray(pixels[..., 0]).save(buffer := io.BytesIO(), "PNG", exif=exif)
    return buffer.getvalue()
