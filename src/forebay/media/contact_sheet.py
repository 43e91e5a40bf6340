"""Pictures with captions, in a grid, as one PNG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from forebay._system.arrays import Array, Bytes
from forebay.media.flow.wheel import colour_flow
from forebay.media.images import as_png
from forebay.media.lettering import wrap

_GAP, _PANEL_GAP, _CAPTION, _LINE, _TEXT = 6, 2, 20, 16, 13
_NARROWEST = 96


class Tile(NamedTuple):
    """One cell of a contact sheet."""

    pictures: Sequence[Bytes]
    """H×W×3, to stand side by side."""
    captions: Sequence[tuple[str, int]]
    """Texts, each with the most lines that it may take."""


def zoom_for(width: int) -> int:
    """Return the zoom that makes a picture wide enough for a caption."""
    return math.ceil(_NARROWEST / width)


def contact_sheet(tiles: Sequence[Tile]) -> bytes:
    """Draw the tiles, whose pictures must all have the same size."""
    height, side = tiles[0].pictures[0].shape[:2]
    panels = max(len(tile.pictures) for tile in tiles)
    width = panels * (side + _PANEL_GAP) - _PANEL_GAP
    captions = [
        [line for text, most in tile.captions for line in wrap(text, width, most, _TEXT)]
        for tile in tiles
    ]
    columns = min(math.ceil(math.sqrt(1.5 * len(tiles) / panels)), len(tiles))
    across = width + _GAP
    down = height + _CAPTION + _LINE * (max(1, *map(len, captions)) - 1) + _GAP
    size = (columns * across + _GAP, math.ceil(len(tiles) / columns) * down + _GAP)
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    for number, (tile, lines) in enumerate(zip(tiles, captions, strict=True)):
        left, top = _GAP + number % columns * across, _GAP + number // columns * down
        for at, picture in enumerate(tile.pictures):
            sheet.paste(Image.fromarray(picture), (left + at * (side + _PANEL_GAP), top))
        for at, (line, font) in enumerate(lines):
            pen.text((left, top + height + 2 + at * _LINE), line, "black", font)
    return as_png(np.asarray(sheet))


def stretched(planes: Array) -> Bytes:
    """Show a raster's first three bands as colours, or else its first in grey.

    Each band is stretched between two percentiles, since a few extreme values would leave the rest
    one shade. Values that are not finite are black.
    """
    if planes.dtype == np.uint8 and len(planes) == 3:
        return planes.transpose(1, 2, 0)
    bands = []
    for band in planes[[0, 1, 2] if len(planes) >= 3 else [0, 0, 0]].astype(float):
        known = np.isfinite(band)
        limits = np.percentile(band[known], (2, 98, 0, 100)) if known.any() else np.zeros(4)
        low, high = limits[:2] if limits[0] < limits[1] else limits[2:]
        bands.append(np.clip((np.where(known, band, low) - low) / (high - low or 1), 0, 1))
    return np.rint(255 * np.dstack(bands)).astype(np.uint8)  # type: ignore[no-any-return]


def as_picture(planes: Array, is_flow: bool) -> Bytes:
    """Convert C×H×W to H×W×3. Data that is not RGB is shown as its first channel, in grey."""
    if is_flow:
        return colour_flow(planes)
    if planes.dtype == np.uint8 and len(planes) == 3:
        return planes.transpose(1, 2, 0)
    values = np.nan_to_num(planes[0].astype(float), posinf=0, neginf=0)
    grey = 255 * (values - values.min()) / (np.ptp(values) or 1)
    return np.dstack([grey.astype(np.uint8)] * 3)
