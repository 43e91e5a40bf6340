"""Marks outside a pack."""

import numpy as np
import pytest
import torch
from making import encoded, flo, flow_field, npy, picture
from PIL import Image

from forebay.data.mark_values import values_of
from forebay.data.marks import Boxes, Keypoints, Mask, field_of
from forebay.data.marks import Image as Picture
from forebay.data.spec import Role
from forebay.data.timed_marks import Flow
from forebay.errors import UsageError
from forebay.media.images import BadMediaError


def value(mark):
    return values_of({"field": mark})["field"]


@pytest.mark.parametrize("plain", [1, "a", None, [1], np.zeros((2, 4)), torch.zeros(2, 4)])
def test_plain_values_have_no_field(plain):
    assert field_of(plain) is None


def test_pictures_come_channels_first():
    pixels = picture(6, 9, 0)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    for source in (pixels, Image.fromarray(pixels), tensor, encoded(pixels, "PNG")):
        assert np.array_equal(value(Picture(source)), tensor)
    assert np.shares_memory(value(Picture(pixels)), pixels)
    assert value(Picture(pixels[..., 0])).shape == (1, 6, 9)
    assert value(Mask(pixels)).shape == value(Mask(Image.fromarray(pixels))).shape == (3, 6, 9)
    assert value(Mask([[1, 2]])).tolist() == [[1, 2]]


@pytest.mark.parametrize("count", [0, 1, 3, 7])
def test_a_stack_of_masks_is_of_instances(count):
    mark = Mask(torch.ones(count, 3, 5, dtype=torch.bool))
    assert field_of(mark).instances
    np.testing.assert_array_equal(value(mark), np.ones((count, 3, 5), bool), strict=True)


@pytest.mark.parametrize("given", [list, np.array, torch.tensor])
def test_points_become_float32(given):
    mark = Boxes(given([[5, 6, 1, 2]]), format="xywh")
    assert (field_of(mark).role, field_of(mark).box_format) == (Role.BOXES, "xywh")
    np.testing.assert_array_equal(value(mark), np.float32([[5, 6, 1, 2]]), strict=True)
    points = [[[1, 2], [np.nan, np.nan]]]
    np.testing.assert_array_equal(value(Keypoints(given(points))), np.float32(points), strict=True)
    assert (value(Boxes(given([]))).shape, value(Keypoints(given([]))).shape) == ((0, 4), (0, 2))


def test_flow_comes_from_arrays_and_files(tmp_path):
    flow = flow_field(5, 7)
    (path := tmp_path / "a.flo").write_bytes(flo(flow))
    for source in (flow, flow.tolist(), torch.tensor(flow), flo(flow), npy(flow), path, str(path)):
        np.testing.assert_array_equal(value(Flow(source)), flow.transpose(2, 0, 1), strict=True)
    with pytest.warns(match="rounded to float32"):
        value(Flow(np.full((2, 2, 2), 0.1)))


@pytest.mark.parametrize(
    ("mark", "words"),
    [
        (Boxes([1, 2, 3, 4]), r"shape \(4,\); give N×4"),
        (Boxes([[1, 2, 3, 4], [1]]), "not an array of numbers"),
        (Boxes([[0, 0, 1, 1], [0, 0, np.nan, 1]]), "in row 1, which is not finite"),
        (Boxes([[0, 0, 1e300, 1]]), "not finite"),
        (Boxes([[5, 5, 2, 9]]), r"\[5, 5, 2, 9\] in row 0, which has a negative size as xyxy"),
        (Boxes([[5, 5, 2, -1]], "cxcywh"), "negative size"),
        (Keypoints(np.zeros((2, 17, 3))), "visibility"),
        (Keypoints([[np.inf, 0]]), "infinite"),
        (Flow(np.zeros((2, 5, 5))), "give H×W×2"),
        (Flow("missing.flo"), "missing.flo, which cannot be read"),
        (Flow(b"not a flow file"), "not a .flo file"),
        (Mask([]), r"shape \(0,\)"),
    ],
)
def test_bad_content_raises_when_it_is_read(mark, words):
    with pytest.raises(BadMediaError, match=words):
        value(mark)


def test_a_wrong_call_raises_at_once():
    with pytest.raises(UsageError, match="not 'yxyx'"):
        Boxes([], format="yxyx")
    with pytest.raises(UsageError, match="a list of frames or an array, not a dict"):
        Flow({"u": "a.flo"})
