"""Decide whether 8-bit RGB can show all that an image file holds.

A problem is a text that completes a sentence which starts with the file's name.
"""

import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin

TIFF_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
AS_RASTER = "give it as fb.Raster(...), in samples such as (fb.Raster(path), label)"
DEEP = (
    "has more than 8 bits a value, and an image is loaded with 8. Scale it to 8 bits with the "
    f"range that suits your data or, to keep its values, {AS_RASTER}"
)
MANY_PAGES = (
    "has several pages or frames, and an image is one picture. Save each as a file of its own; "
    "a folder of them is one video with frames=True. If the pages are bands, use fb.Raster(path)"
)
EXTRA_BAND = (
    "has a band that is neither colour nor plainly transparency, and an image is loaded as RGB. "
    f"Save it as RGB or, to keep every band, {AS_RASTER}"
)

_PNG_DEPTH_AT = 24
_NEW_SUBFILE_TYPE, _REDUCED_OR_MASK = 254, 0b101
# The further pictures in these formats are previews, or layers of the first picture.
_ONE_PICTURE = ("MPO", "PSD")
_NEARLY_WHITE = 224
_FEW_LEVELS = 16


def has_pages(image: ImageFile.ImageFile) -> bool:
    """Whether the file holds further pictures that are not smaller copies of the first."""
    if image.format in _ONE_PICTURE or not getattr(image, "is_animated", False):
        return False
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return True
    try:
        for page in range(1, image.n_frames):
            image.seek(page)
            if not image.tag_v2.get(_NEW_SUBFILE_TYPE, 0) & _REDUCED_OR_MASK:
                return True
        return False
    finally:
        image.seek(0)


def is_deep(image: ImageFile.ImageFile, start: bytes) -> bool:
    """Whether values have 9 to 16 bits. `image` is not loaded; `start` is its first 32 bytes."""
    if image.mode in ("I", "F"):  # These have 32 bits, except for a 16-bit PGM.
        return image.format == "PPM" and image.mode == "I"
    # Pillow gives deep colour the mode of 8-bit colour, so only the header tells them apart.
    if image.format == "PNG":
        return start[_PNG_DEPTH_AT] > 8
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return bool(max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) > 8)
    if image.format == "PPM" and image.mode == "RGB":
        arguments = image.tile[0][3]
        return isinstance(arguments, tuple) and bool(arguments[-1] > 255)
    return image.mode.startswith("I")


def problem_of(image: ImageFile.ImageFile, start: bytes) -> str:
    """Return what RGB would drop from the file, or "". The arguments are as for `is_deep`."""
    if has_pages(image):
        return MANY_PAGES
    if is_deep(image, start) and not _is_widened(image):
        return DEEP
    return EXTRA_BAND if _has_extra_band(image) else ""


def _is_widened(image: Image.Image) -> bool:
    """Whether this is 8-bit grey that was scaled to 16 bits, so that the top byte is exact."""
    if not image.mode.startswith("I"):
        return False
    values = np.asarray(image)
    high, low = values >> 8, values & 255
    return bool((low == high).all() or (not low.any() and high.max() >= _FEW_LEVELS))


def _has_extra_band(image: Image.Image) -> bool:
    bands = image.getbands()
    is_tiff = isinstance(image, TiffImagePlugin.TiffImageFile)
    tags = getattr(image, "tag_v2", {})
    if is_tiff and tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) > len(bands):
        return True
    if image.mode not in ("RGBA", "LA"):
        return False
    counts = np.array(image.getchannel("A").histogram())
    if is_tiff and TiffImagePlugin.EXTRASAMPLES not in tags:
        return bool(counts[:255].any())
    # Transparency is mostly clear or opaque, or has a few levels. A measurement has many.
    between = counts[_FEW_LEVELS:-_FEW_LEVELS]
    return bool(2 * between.sum() > counts.sum() and np.count_nonzero(between) > _FEW_LEVELS)


def flattened(image: Image.Image) -> Image.Image | None:
    """Draw a transparent image on white, or on black if it is white itself. `None` if opaque."""
    if not image.has_transparency_data or image.mode.startswith("I"):
        return None
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    alpha = layer.getchannel("A")
    counts = alpha.histogram()
    # Some programs write an unused fourth byte as zero, which would hide the whole picture.
    if sum(counts) in (counts[0], counts[255]):
        return None
    on_white = _drawn_on("white", layer, alpha)
    is_blank = np.min(on_white.getextrema()) >= _NEARLY_WHITE
    return _drawn_on("black", layer, alpha) if is_blank and counts[0] else on_white


def _drawn_on(colour: str, layer: Image.Image, alpha: Image.Image) -> Image.Image:
    ground = Image.new("RGB", layer.size, colour)
    ground.paste(layer, mask=alpha)
    return ground
