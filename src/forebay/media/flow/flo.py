"""Middlebury's `.flo`: a tag, the width and the height, then u and v interleaved, by rows."""

import struct

import numpy as np

from forebay._system.arrays import Array
from forebay.media.images import MOST_PIXELS, BadMediaError

UNKNOWN_ABOVE = 1e9
"""A value of greater magnitude means that the flow is not known there."""
UNKNOWN = 1e10
"""What Middlebury's tools write where the flow is not known."""

_HEADER = struct.Struct("<4sii")
_TAG = struct.pack("<f", 202021.25)


def read_flo(data: bytes | memoryview) -> Array:
    """H×W×2 float32, as a view of `data`."""
    if len(data) < _HEADER.size:
        raise BadMediaError("is cut short: it has no whole header" if data else "is empty")
    tag, width, height = _HEADER.unpack_from(data)
    if tag != _TAG:
        order = ": its bytes are big-endian" if tag == _TAG[::-1] else ""
        raise BadMediaError(f"is not a .flo file, which starts with {_TAG.decode()}{order}")
    if min(width, height) < 1 or width * height > MOST_PIXELS:
        raise BadMediaError(f"is damaged: its header gives the size {width:,}×{height:,}")
    if len(data) != (expected := _HEADER.size + 8 * width * height):
        problem = "is cut short" if len(data) < expected else "is too long"
        raise BadMediaError(
            f"{problem}: {width}×{height} takes {expected:,} bytes, not {len(data):,}"
        )
    return np.frombuffer(data, "<f4", offset=_HEADER.size).reshape(height, width, 2)


def write_flo(flow: Array) -> bytes:
    return _HEADER.pack(_TAG, flow.shape[1], flow.shape[0]) + flow.astype("<f4").tobytes()
