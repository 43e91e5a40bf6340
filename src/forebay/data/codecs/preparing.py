"""Packing checks that each image decodes. Very large ones wait their turn, to fit the budget."""

import contextlib
import functools
from collections.abc import Iterator

from forebay.media import images
from forebay.media.images import Resize, StoredImage
from forebay.media.tiles.pictures import is_lossless
from forebay.memory.budget import as_budget
from forebay.memory.turns import Turns

_BUDGET_SHARE = 1 / 32


@functools.cache
def _turns() -> Turns:
    return Turns(int(_BUDGET_SHARE * as_budget(None).nbytes))


@contextlib.contextmanager
def turn_to_decode(data: bytes) -> Iterator[None]:
    height, width = images.measure(images.as_array(data))
    _turns().hold(images.scratch_bytes(height, width, len(data), False))
    try:
        yield
    finally:
        _turns().let_go()


def prepare_image(data: bytes, resize: Resize, rotate: bool, tiled: bool = False) -> StoredImage:
    """In a `tiled` field, a lossless image stays so when it is resized, and can become tiles."""
    lossless = tiled and resize is not None and is_lossless(data)
    return images.prepare(data, resize, rotate, turn_to_decode, lossless)
