"""torchvision's tensors count as marks."""

import numpy as np
import pytest
import torch
from PIL import Image

import forebay as fb
from forebay.data.mark_values import values_of
from forebay.data.marks import field_of
from forebay.data.spec import Role
from forebay.media.images import BadMediaError

tv = pytest.importorskip("torchvision.tv_tensors")


class Photo(tv.Image):
    pass


def boxes(rows=((1, 2, 3, 4),), box_format="XYWH", canvas_size=(6, 3), **options):
    return tv.BoundingBoxes(rows, format=box_format, canvas_size=canvas_size, **options)


def test_each_kind_has_its_field_and_keeps_its_layout():
    marks = {
        "image": Photo(torch.rand(3, 6, 3)),
        "video": tv.Video(torch.rand(2, 3, 6, 3)),
        "mask": tv.Mask(torch.ones(6, 3, dtype=torch.int64)),
        "masks": tv.Mask(torch.ones(2, 6, 3, dtype=torch.bool)),
        "boxes": boxes([[1.0, 2, 3, 4]]),
        "points": tv.KeyPoints(torch.rand(2, 5, 2), canvas_size=(6, 3)),
    }
    fields = list(map(field_of, marks.values()))
    assert [(field.role, field.timed, field.instances) for field in fields] == [
        (Role.IMAGE, False, False),
        (Role.IMAGE, True, False),
        (Role.MASK, False, False),
        (Role.MASK, False, True),
        (Role.BOXES, False, False),
        (Role.KEYPOINTS, False, False),
    ]
    assert fields[4].box_format == "xywh"
    for name, value in values_of(marks).items():
        np.testing.assert_array_equal(value, marks[name].numpy(), strict=True)
        assert np.shares_memory(value, marks[name].numpy())


def test_boxes_that_cannot_be_moved_are_refused():
    with pytest.raises(fb.errors.UsageError, match="rotated"):
        field_of(boxes([[1.0, 2, 3, 4, 5]], "XYWHR"))
    with pytest.raises(fb.errors.UsageError, match="clamping_mode=None"):
        field_of(boxes(clamping_mode=None))
    with pytest.raises(BadMediaError, match=r"canvas_size=\(3, 6\)"):
        values_of({0: tv.Image(torch.rand(3, 6, 3)), 1: boxes(canvas_size=(3, 6))})


def test_a_detection_sample_is_packed_with_its_roles(tmp_path):
    image, masks = torch.randint(256, (3, 6, 3), dtype=torch.uint8), torch.rand(1, 6, 3) < 0.5
    target = {"boxes": boxes(), "masks": tv.Mask(masks), "labels": torch.tensor([4])}
    target |= {"map": tv.Mask(image[0]), "points": tv.KeyPoints([[1, 2]], canvas_size=(6, 3))}
    data = fb.pack([(tv.Image(image), target)], tmp_path / "pack")
    codecs = [field.codec for field in data._store.spec.fields]
    assert codecs == ["image", "boxes", "instances", "array", "mask", "keypoints"]
    assert np.array_equal(data[0][0], image.permute(1, 2, 0))
    assert all(np.array_equal(data[0][1][name], value) for name, value in target.items())
    with pytest.raises(fb.errors.DataError, match=r"Sample 0 has BoundingBoxes with canvas_size"):
        fb.pack([(Image.new("RGB", (6, 3)), target)], tmp_path / "turned")


def test_a_labelled_image_stays_plain(tmp_path):
    image = tv.Image(torch.rand(3, 6, 3))
    assert np.array_equal(fb.pack([(image, 1)], tmp_path / "labelled")[0][0], image)


PIXELS = torch.arange(54, dtype=torch.uint8).reshape(3, 6, 3)
LAST = PIXELS.permute(1, 2, 0).numpy()


@pytest.mark.parametrize("image", [tv.Image(PIXELS), PIXELS, LAST, Image.fromarray(LAST)])
def test_flat_samples_are_packed_with_their_roles(image, tmp_path):
    named = fb.pack([{"labels": torch.ones(1), "img": image, "boxes": boxes()}], tmp_path / "named")
    pair = fb.pack([(image, tv.Mask(PIXELS[0]))], tmp_path / "pair")
    assert [field.role for field in named._store.spec.fields] == ["plain", "image", "boxes"]
    assert [field.role for field in pair._store.spec.fields] == ["image", "mask"]
    assert np.array_equal(named[0]["img"], LAST)
    assert np.array_equal(pair[0][0], LAST)
    assert np.array_equal(pair[0][1], PIXELS[0])


@pytest.mark.parametrize("image", [PIXELS, PIXELS / 255])
def test_a_pack_that_holds_them_as_plain_arrays_is_refused_and_still_opens(image, tmp_path):
    fb.pack([(image.numpy(), boxes().numpy())], tmp_path / "pack")
    with pytest.raises(fb.errors.UsageError, match=r"fb\.open"):
        fb.pack([(tv.Image(image), boxes())], tmp_path / "pack")
    assert np.array_equal(fb.open(tmp_path / "pack")[0][0], image)


def test_their_image_is_marked_beside_our_mask(tmp_path):
    data = fb.pack([(tv.Image(PIXELS), fb.Mask(LAST[..., 0]))], tmp_path / "pack")
    assert [field.role for field in data._store.spec.fields] == ["image", "mask"]
