"""Turn a decoded frame into the 8-bit RGB picture that a player shows.

A file may say that its frames are to be turned or mirrored, and that its values are HDR. HDR values
become light as BT.2100 defines it, with diffuse white at 203 nits (BT.2408). The light is converted
to BT.709's primaries, its highlights are compressed, and it is coded for an ordinary display.
"""

import functools
import struct
from typing import Any, NamedTuple

import numpy as np

from forebay._system.arrays import Array, Bytes

PQ, HLG = 16, 18
"""FFmpeg's numbers for the two transfer functions of HDR."""

_WHITE_NITS, _HLG_PEAK_NITS, _PQ_PEAK_NITS = 203, 1000, 10_000
_KNEE = 0.6  # Light up to this fraction of white is not compressed.
_DISPLAY_GAMMA = 2.4
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_BAND_PIXELS = 1 << 14


class Display(NamedTuple):
    """How a video's frames are to be shown."""

    turns: int = 0
    """Anticlockwise quarter turns."""
    mirrored: bool = False
    """Whether left and right are swapped, after the turns."""
    hdr: int = 0
    """`PQ`, `HLG`, or 0 for ordinary video."""

    @classmethod
    def of(cls, frame: Any) -> "Display":
        from av.sidedata.sidedata import SideDataContainer

        hdr = int(frame.color_trc) if frame.color_trc in (PQ, HLG) else 0
        # `frame.side_data` would keep the frame alive in a reference cycle.
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
        if matrix is None:
            return cls(hdr=hdr)
        # The stored point (x, y) is shown at (a·x + c·y, b·x + d·y).
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
        is_sideways = abs(b) > abs(d)
        turns = (1 if b < 0 else 3) if is_sideways else (2 if d < 0 else 0)
        return cls(turns, a * d < b * c, hdr)

    @property
    def is_turned(self) -> bool:
        return bool(self.turns or self.mirrored)

    def applied(self, rotate: bool) -> "Display":
        """Return what is applied when loading: the orientation is left out unless `rotate`."""
        return self if rotate else Display(hdr=self.hdr)

    def upright(self, pixels: Bytes) -> Bytes:
        """Return a view of H×W or H×W×C pixels, turned and mirrored."""
        turned = np.rot90(pixels, self.turns) if self.turns else pixels
        return turned[:, ::-1] if self.mirrored else turned


def tone_mapped(values: Array, hdr: int) -> Bytes:
    """Convert H×W×3 uint16 HDR values to 8 bits, in bands so that little memory is needed."""
    pixels = np.empty(values.shape, np.uint8)
    rows = max(_BAND_PIXELS // values.shape[1], 1)
    for top in range(0, len(values), rows):
        light = _light_table(hdr)[values[top : top + rows]]
        if hdr == HLG:  # HLG codes the scene's light, to which a display applies a gamma of 1.2.
            light *= np.einsum("hwc,c->hw", light, _LUMINANCE)[..., None] ** 0.2
            light *= _HLG_PEAK_NITS / _WHITE_NITS
        light = np.maximum(light @ _TO_BT709.T, 0)
        # All three channels are scaled alike, which keeps the hue.
        red, green, blue = light.transpose(2, 0, 1)
        peak = np.maximum(np.maximum(red, green), np.maximum(blue, _KNEE))
        compressed = 1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)
        light *= (compressed / peak)[..., None]
        pixels[top : top + rows] = np.rint(255 * light ** (1 / _DISPLAY_GAMMA))
    return pixels


@functools.cache
def _light_table(hdr: int) -> Array:
    """The light of each 16-bit value: relative to white for PQ, and from 0 to 1 for HLG."""
    signal = np.linspace(0, 1, 1 << 16)
    if hdr == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright).astype(np.float32)
    root = signal ** (1 / 78.84375)
    light = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    table: Array = (light * _PQ_PEAK_NITS / _WHITE_NITS).astype(np.float32)
    return table
