"""Pictures with captions, in a grid, as one PNG."""

import io
import math
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from forebay._system.arrays import Bytes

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
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG")
    return buffer.getvalue()
