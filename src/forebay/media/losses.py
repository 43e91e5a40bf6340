"""Warnings about what is lost when a file is decoded, such as bit depth or further pages.

A loss is a text that completes a sentence which starts with the file's name, and ends with a
remedy. It names no file itself, so that many files with one loss make one warning.
"""

from PIL import ImageFile, TiffImagePlugin

DEEP_IMAGE = (
    "has more than 8 bits a value, and its 16-bit numbers are cut to 8 bits.\n"
    "To keep depth, flow or other measurements, save them as .npy or .flo frames, or give them as "
    "arrays. Save photographs with 8 bits."
)
MANY_PAGES = (
    "has several pages or frames, and only the first is used.\n"
    "Save each as a file of its own. A folder of them is one video with frames=True."
)
DEEP_VIDEO = (
    "has more than 8 bits a value (10, 12 or 16), which are cut to 8, with no tone mapping.\n"
    "To keep them, save the frames as .npy files. Otherwise convert the video to 8 bits."
)
PATCHED_VIDEO = (
    "has damaged frames, parts of which FFmpeg filled in from their neighbours.\n"
    "Replace the file if those frames matter."
)
DOUBLE_FLOW = "has flow that is rounded to float32.\nSave it as float32, as .flo files hold it."
MASK_APART = (
    "has an EXIF orientation that is not applied, so a mask that was drawn on the upright view "
    "does not cover it.\nPack with exif_rotate=True, or give fb.Image the result of "
    "PIL.ImageOps.exif_transpose. If the mask was drawn on the pixels as stored, nothing is wrong."
)

_PNG_DEPTH_AT = 24


def of_image(image: ImageFile.ImageFile, start: bytes) -> str:
    """Return the loss, or "". `image` is not loaded yet; `start` is the file's first 32 bytes."""
    if _is_deep(image, start):
        return DEEP_IMAGE
    # The further pictures in a camera's JPEG are previews.
    return MANY_PAGES if image.format != "MPO" and getattr(image, "is_animated", False) else ""


def _is_deep(image: ImageFile.ImageFile, start: bytes) -> bool:
    if image.mode in ("I", "F"):  # 32 bits are refused, and not cut. A 16-bit PGM opens as these.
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


def message(name: str, loss: str) -> str:
    return f"{name} {loss} Others like it are not named."
