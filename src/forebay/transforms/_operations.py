"""The operations among which the automatic augmentations choose.

Each takes one amount for each sample, in the units of the Pillow call that it stands for. How a
magnitude becomes an amount differs between the libraries, and is left to their transforms.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from forebay._system.arrays import Array
from forebay.media import colour, filters, tones
from forebay.media.program import Kernel
from forebay.transforms._colours import GREY_OR_RGB
from forebay.transforms._draw import Draw
from forebay.transforms._recorded import Fill, Padding

MOVES = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
FACTORS = ("Brightness", "Color", "Contrast", "Sharpness")

_WHITE = 255
_SOLARIZE_ADD_BELOW = 128


class _Change(NamedTuple):
    """A change of pixels by some amount."""

    kernel: Kernel
    neutral: float = np.nan
    """The amount that changes nothing."""
    takes: tuple[int, ...] | None = None


_CHANGES = {
    # A factor:
    "Brightness": _Change(colour.brightness, 1),
    "Color": _Change(colour.saturation, 1, GREY_OR_RGB),
    "Contrast": _Change(colour.contrast, 1, GREY_OR_RGB),
    "Sharpness": _Change(filters.sharpness, 1),
    # A radius, the bits to keep, a threshold from 0 to 256, and the grey levels to add:
    "GaussianBlur": _Change(filters.pillow_blur, 0),
    "Posterize": _Change(tones.posterize, 8),
    "Solarize": _Change(tones.solarize, _WHITE + 1),
    "SolarizeAdd": _Change(tones.solarize_add, 0),
    # No amount:
    "AutoContrast": _Change(tones.autocontrast),
    "Equalize": _Change(tones.equalize),
    "Invert": _Change(tones.invert),
}


def groups(kinds: Array, chosen: Array | bool = True) -> Iterator[tuple[int, Array]]:
    """Yield each kind among the chosen samples, with the mask of its samples."""
    for kind in np.flatnonzero(np.bincount(kinds[np.broadcast_to(chosen, kinds.shape)])).tolist():
        yield kind, (kinds == kind) & chosen


def signs(draws: Array) -> Array:
    return np.where(draws < 0.5, -1, 1)


def operate(
    draw: Draw, step: object, name: str, amounts: Array, interpolations: Array, fill: Fill
) -> None:
    """Do one operation to every sample. `interpolations` are indices into `taps.FILTERS`."""
    if name in MOVES:
        _move(draw, name, amounts, interpolations, fill)
    elif name != "Identity":
        kernel, neutral, takes = _CHANGES[name]
        chosen = amounts != neutral
        values = amounts[chosen] / _WHITE if name.startswith("Solarize") else amounts[chosen]
        limit = [_SOLARIZE_ADD_BELOW / _WHITE] if name == "SolarizeAdd" else []
        draw.where(chosen).pixels(step, kernel, values, *limit, takes=takes)


def _move(draw: Draw, name: str, amounts: Array, interpolations: Array, fill: Fill) -> None:
    warped = amounts != 0
    if name.startswith("Translate"):
        # No filter changes a shift by whole pixels, and a crop often joins the resize before it.
        if (shifted := warped & (amounts == np.rint(amounts))).any():
            subset = draw.where(shifted)
            starts = np.outer(amounts[shifted], (0, 1) if name == "TranslateX" else (1, 0))
            subset.crop(starts.astype(np.int64), subset.sizes, Padding(fill=fill))
        warped &= ~shifted
    if warped.any():
        subset = draw.where(warped)
        subset.warp(_matrices(name, amounts[warped], subset.sizes), interpolations[warped], fill)


def _matrices(name: str, amounts: Array, sizes: Array) -> Array:
    """Return matrices from result to source. Shears fix the top left, and rotations the centre."""
    matrices = np.tile(np.eye(3), (len(amounts), 1, 1))
    if name == "Rotate":
        cosines, sines = np.cos(angles := np.radians(amounts)), np.sin(angles)
        y, x = sizes.T / 2
        matrices[:, 0] = np.transpose([cosines, -sines, x - cosines * x + sines * y])
        matrices[:, 1] = np.transpose([sines, cosines, y - sines * x - cosines * y])
    else:
        row = int(name.endswith("Y"))
        matrices[:, row, 1 - row if name.startswith("Shear") else 2] = amounts
    return matrices
