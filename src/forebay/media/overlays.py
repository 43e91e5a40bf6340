"""Masks, boxes and keypoints, drawn over a picture."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from forebay._system.arrays import Array, Bytes
from forebay.media.lettering import wrap

Colour = tuple[int, int, int]

_OPACITY = 0.45
_LINE, _DOT, _TEXT, _TAG = 2, 3, 11, 14
_GOLDEN = (5**0.5 - 1) / 2


def colour_of(number: int) -> Colour:
    """Return a colour bright enough for black text. Successive hues are a golden angle apart."""
    red, green, blue = colorsys.hsv_to_rgb((number * _GOLDEN + 0.14) % 1, 0.6, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


class Canvas:
    """An H×W×3 picture to draw on, enlarged `zoom` times. Coordinates are in original pixels."""

    def __init__(self, picture: Bytes, zoom: int) -> None:
        self._zoom = zoom
        self._image = Image.fromarray(self._enlarged(picture))

    @property
    def pixels(self) -> Bytes:
        return np.asarray(self._image)

    def _enlarged(self, values: Array) -> Array:
        return values.repeat(self._zoom, 0).repeat(self._zoom, 1)

    def regions(self, numbers: Array, colours: Bytes) -> None:
        """Tint and outline each nonzero region of an H×W array with its row of `colours`."""
        numbers, pixels = self._enlarged(numbers), self.pixels
        around = np.pad(numbers, 1, mode="edge")
        sides = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
        is_edge = np.any([side != numbers for side in sides], axis=0)
        opacity = (np.where(is_edge, 1, _OPACITY) * (numbers != 0))[..., None]
        blended = pixels * (1 - opacity) + colours[numbers] * opacity
        self._image = Image.fromarray(np.rint(blended).astype(np.uint8))

    def _visible(self, corners: Array) -> list[int] | None:
        """The first and last pixels of an xyxy box, unless a crop has left nothing of it."""
        if not np.isfinite(corners).all():
            return None
        inside = np.clip(corners * self._zoom, 0, self._image.size * 2)
        if (inside[2:] <= inside[:2]).any():
            return None
        return [*map(int, inside[:2]), *(int(end) - 1 for end in np.ceil(inside[2:]))]

    def box(self, corners: Array, colour: Colour) -> None:
        if box := self._visible(corners):
            ImageDraw.Draw(self._image).rectangle(box, outline=colour, width=_LINE)

    def tag(self, corners: Array, colour: Colour, text: str) -> None:
        """Write a box's label above it, or inside it if there is no room above."""
        if not (box := self._visible(corners)):
            return
        pen = ImageDraw.Draw(self._image)
        for line, font in wrap(text, self._image.width - 2 * _LINE, 1, _TEXT):
            width = int(font.getlength(line)) + 2 * _LINE
            left = max(min(box[0], self._image.width - width), 0)
            top = box[1] - _TAG if box[1] >= _TAG else box[1]
            pen.rectangle((left, top, left + width - 1, top + _TAG - 1), colour)
            pen.text((left + _LINE, top), line, "black", font)

    def points(self, points: Array, colours: Sequence[Colour]) -> None:
        """Draw N×2 points (x, y), except those that are NaN or outside the picture."""
        pen, (width, height) = ImageDraw.Draw(self._image), self._image.size
        for (x, y), colour in zip((points * self._zoom).tolist(), colours, strict=True):
            if 0 <= x <= width and 0 <= y <= height:
                pen.ellipse((x - _DOT, y - _DOT, x + _DOT, y + _DOT), colour, "black")
