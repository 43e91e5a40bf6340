"""Pictures with captions, in a grid, as one PNG."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from forebay._system.arrays import Array, Bytes
from forebay.media.flow.wheel import colour_flow
from forebay.media.images import as_png

_GAP, _CAPTION, _TEXT = 6, 20, 13
_NARROWEST = 96


def contact_sheet(pictures: Sequence[Bytes], captions: Sequence[str]) -> bytes:
    """`pictures` are H×W×3, all of one size. Small ones are enlarged, to fit a caption."""
    zoom = math.ceil(_NARROWEST / pictures[0].shape[1])
    height, width = (zoom * side for side in pictures[0].shape[:2])
    columns = min(math.ceil(math.sqrt(1.5 * len(pictures))), len(pictures))
    across, down = width + _GAP, height + _CAPTION + _GAP
    size = (columns * across + _GAP, math.ceil(len(pictures) / columns) * down + _GAP)
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(_TEXT)
    for number, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        left, top = _GAP + number % columns * across, _GAP + number // columns * down
        tile = Image.fromarray(picture).resize((width, height), Image.Resampling.NEAREST)
        sheet.paste(tile, (left, top))
        caption = " ".join(caption.split())[:width]
        while pen.textlength(caption, font) > width:
            caption = caption[:-2] + "…"
        pen.text((left, top + height + 2), caption, "black", font)
    return as_png(np.asarray(sheet))


def as_picture(planes: Array, is_flow: bool) -> Bytes:
    """C×H×W as H×W×3. Numbers that are not colours show as their first channel, in grey."""
    if is_flow:
        return colour_flow(planes)
    if planes.dtype == np.uint8 and len(planes) == 3:
        return planes.transpose(1, 2, 0)
    values = np.nan_to_num(planes[0].astype(float), posinf=0, neginf=0)
    grey = 255 * (values - values.min()) / (np.ptp(values) or 1)
    return np.dstack([grey.astype(np.uint8)] * 3)
