"""A program's `work_bytes` covers every buffer that grows with the area of the image."""

import tracemalloc

import numpy as np
import pytest

from forebay import transforms as T
from forebay.data.spec import Role
from forebay.media import filters, taps
from forebay.media.program import DTYPES
from forebay.transforms._draw import Draw, OperationList
from forebay.transforms._roles import PixelSource, assemble

HEIGHT, WIDTH = 1500, 1400
GUARD = 4096
DECODED, RGB = PixelSource(Role.IMAGE, 3, 1, interleaved=True), PixelSource(Role.IMAGE, 3, 1)
GREY, FLOATS = PixelSource(Role.IMAGE, 1, 1), PixelSource(Role.IMAGE, 1, 4)
FLOW, MASK = PixelSource(Role.FLOW, 2, 4), PixelSource(Role.MASK, 1, 1, is_main=False)
ACROSS_FIRST, DOWN_FIRST = T.Resize((1400, 1200), "bicubic"), T.Resize((1100, 1300), "bicubic")
BILINEAR, TURN = T.Resize((1300, 1200)), T.RandomRotation((20, 30), "bilinear", expand=True)


class PillowBlur:
    """The blur of timm's RandAugment."""

    def _draw(self, draw):
        draw.pixels(self, filters.pillow_blur, 1.9)


def peak_bytes(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_tracemalloc_sees_what_a_kernel_allocates():
    axis = np.array([0, 10**5, 10**5, 0, 10**5, 0, 0])
    tables = taps.taps(axis, taps.CONSTANT)
    assert peak_bytes(taps.taps, axis, taps.CONSTANT) >= sum(table.nbytes for table in tables)


@pytest.mark.parametrize(
    ("source", "steps"),
    [
        *((source, [ACROSS_FIRST]) for source in (DECODED, RGB, GREY)),
        *((source, [DOWN_FIRST]) for source in (DECODED, RGB, GREY)),
        *((source, [BILINEAR]) for source in (RGB, GREY, FLOATS, FLOW, MASK)),
        *((source, [BILINEAR, TURN]) for source in (DECODED, GREY, FLOW, MASK)),
        *((source, [PillowBlur()]) for source in (GREY, FLOATS)),
        (DECODED, [T.GaussianBlur(5), TURN, PillowBlur(), ACROSS_FIRST, T.ToTensor()]),
    ],
)
def test_kernels_keep_to_the_work_area(source, steps):
    drawn = OperationList(np.array([[HEIGHT, WIDTH]]), None)
    for step in steps:
        step._draw(Draw(drawn, np.arange(1), np.zeros(1, np.uint64)))
    drawn.finish()
    program = assemble([drawn], source)
    shape = (HEIGHT, WIDTH, 3) if source.interleaved else (source.channels, HEIGHT, WIDTH)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    pixels = pixels.astype(DTYPES[source.value_bytes])
    if source is FLOW:
        pixels[:, 700, 700] = np.nan
    value_bytes, *result = program.results[0, 0]

    outs = []
    for leftover in (0, 255):
        memory = np.full(program.work_bytes[0] + 2 * GUARD, leftover, np.uint8)
        outs.append(np.zeros(result, DTYPES[value_bytes]))
        targets = np.array([outs[-1].ctypes.data])
        arguments = 0, slice(None), [(pixels, 0, 0)], targets, memory[GUARD:-GUARD]
        program.run(*arguments)
        assert (memory[:GUARD] == leftover).all()
        assert (memory[-GUARD:] == leftover).all()
    assert np.array_equal(*outs)
    # Rows and tables may be allocated. Any plane that is passed between two passes is larger.
    assert peak_bytes(program.run, *arguments) < HEIGHT * WIDTH // 2
