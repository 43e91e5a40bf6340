import platform

import numpy as np
import pytest

from forebay.media.video import colours
from forebay.media.video.display import Display

av = pytest.importorskip("av")


def noise(random, height, width, name, colorspace, color_range):
    frame = av.VideoFrame(width, height, name)
    for plane in frame.planes:
        plane.update(random.bytes(plane.buffer_size))
    frame.colorspace, frame.color_range = colorspace, color_range
    return frame


@pytest.mark.parametrize("name", ["yuv420p", "yuvj420p", "yuv422p"])
@pytest.mark.parametrize("tags", [(2, 0), (1, 1), (1, 2), (5, 2), (6, 1), (7, 1), (9, 1)])
def test_a_crop_has_the_pixels_of_the_whole_frames_conversion(name, tags):
    random, cropper = np.random.default_rng(tags), colours.Cropper()
    for turn in range(24):
        size = random.integers(1, 70, 2) * (2 if turn % 6 else 1)
        frame = noise(random, *size.tolist(), name, *tags)
        display = Display(turns=int(turn % 8 == 7))
        whole = np.rot90(frame.to_ndarray(format="rgb24"), display.turns)
        (top, bottom), (left, right) = (
            sorted(random.choice(side + 1, 2, replace=False).tolist()) for side in whole.shape[:2]
        )
        expected, mirror = whole[top:bottom, left:right], bool(random.integers(2))
        cropper.to_pixels(frame, display, top, left, pixels := np.zeros(expected.shape, np.uint8))
        assert np.array_equal(pixels, expected)
        planes = np.zeros((3, *expected.shape[:2]), np.uint8)
        cropper.to_planes(frame, display, top, left, mirror, planes)
        assert np.array_equal(planes.transpose(1, 2, 0), expected[:, :: -1 if mirror else 1])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="swscale has other arithmetic")
@pytest.mark.parametrize("tags", [(2, 0), (1, 1), (1, 2), (5, 2), (6, 1), (9, 1)])
def test_usual_frames_are_not_converted_whole(monkeypatch, tags):
    frame, cropper = noise(np.random.default_rng(0), 48, 86, "yuv420p", *tags), colours.Cropper()
    monkeypatch.setattr(cropper, "_converter", None)
    cropper.to_pixels(frame, Display(), 3, 5, pixels := np.zeros((45, 81, 3), np.uint8))
    assert np.array_equal(pixels, frame.to_ndarray(format="rgb24")[3:, 5:])
