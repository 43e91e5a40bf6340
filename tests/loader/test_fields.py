"""Every marked field follows one geometry, and every image takes the one fast path."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from making import encoded, geometric_steps, picture
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.data.codecs.image import ImageCodec
from forebay.data.codecs.mask import MaskCodec
from forebay.errors import DataError, UsageError
from forebay.loader.producers import decoding

HEIGHT, WIDTH = 48, 60
BOXES = np.float32([[8, 4, 30, 20], [36, 26, 56, 44]])
MOTION = np.float32([3, -2])


def scene():
    """Two objects, each with its box, its instance mask and a keypoint in its middle."""
    instances = np.zeros((2, HEIGHT, WIDTH), np.uint8)
    for mask, (left, top, right, bottom) in zip(instances, BOXES.astype(int), strict=True):
        mask[top:bottom, left:right] = 1
    classes = instances[0] + 2 * instances[1]
    centres = (BOXES[:, :2] + BOXES[:, 2:] - 1) / 2
    return {
        "image": fb.Image(np.dstack([100 * classes] * 3)),
        "mask": fb.Mask(classes),
        "masks": fb.Mask(instances),
        "boxes": fb.Boxes(BOXES),
        "points": fb.Keypoints(np.stack([centres, centres + MOTION], axis=1), flip_pairs=[]),
        "flow": fb.Flow(np.tile(MOTION, (HEIGHT, WIDTH, 1))),
        "labels": np.array([1, 2]),
    }


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return fb.pack([scene()], tmp_path_factory.mktemp("scenes") / "pack")


def batch_of(data, transform, size=3, workers=0, **options):
    with fb.Loader(
        data, size, transform=transform, epoch_size=size, workers=workers, output="numpy", **options
    ) as loader:
        return next(iter(loader))


@settings(max_examples=150)
@given(
    st.lists(geometric_steps | st.just(T.RandomIoUCrop()), min_size=1, max_size=4),
    st.integers(0, 99),
)
def test_all_fields_stay_aligned_under_any_geometric_steps(scenes, transform, seed):
    batch, other = (batch_of(data, transform, 2, seed=seed) for data in (scenes, [scene()]))
    np.testing.assert_equal(batch, other)
    kinds = set(map(type, transform))
    for at in range(2):
        mask, masks, points = batch["mask"][at], batch["masks"][at], batch["points"][at]
        assert np.array_equal(batch["image"][at][0], 100 * mask)
        assert np.array_equal(masks[0] + 2 * masks[1], mask)
        motion = points[0, 1] - points[0, 0]
        # A source pixel may have grown to this many, and each resize may shift by half of one.
        slack = len(transform) * (1 + np.abs(motion).max())
        # Under a perspective, motion differs from place to place.
        error = np.hypot(*motion) if T.RandomPerspective in kinds else 1e-3
        for instance, box, (centre, _) in zip(masks, batch["boxes"][at], points, strict=True):
            if T.RandomIoUCrop in kinds and not (box[2:] > box[:2]).all():
                continue
            rows, columns = instance.nonzero()
            if len(rows):
                extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
                assert (box[:2] <= np.add(extent[:2], slack)).all()
                assert (box[2:] >= np.subtract(extent[2:], slack)).all()
                assert np.abs(batch["flow"][at][:, rows, columns].T - motion).max() < error
            if len(transform) == 1 and (centre >= 0).all() and (centre < mask.shape[::-1]).all():
                assert (box[:2] - slack <= centre).all()
                assert (centre <= box[2:] + slack).all()


@pytest.mark.parametrize(
    ("format", "given", "expected"),
    [
        ("xyxy", [8, 4, 30, 20], [15, 14, 26, 22]),
        ("xywh", [8, 4, 22, 16], [15, 14, 11, 8]),
        ("cxcywh", [19, 12, 22, 16], [20.5, 18, 11, 8]),
    ],
)
def test_boxes_keep_their_format_and_come_as_a_list(format, given, expected):
    data = [scene() | {"boxes": fb.Boxes([given], format), "labels": np.array([5])}]
    batch = batch_of(data, [T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1), T.Resize(24)])
    assert [(boxes.dtype, boxes.tolist()) for boxes in batch["boxes"]] == [("f4", [expected])] * 3
    assert [labels.tolist() for labels in batch["labels"]] == [[5]] * 3
    assert batch["flow"].shape == (3, 2, 24, 30)
    assert batch["flow"][0, :, 5, 5].tolist() == pytest.approx([-1.5, 1])


def test_pixel_steps_leave_flow_and_masks_alone(scenes):
    batch = batch_of(scenes, [T.ColorJitter(0.5), T.Normalize([0.1, 0.2, 0.3], 2)])
    assert batch["image"].dtype == np.float32
    assert (batch["flow"].transpose(0, 2, 3, 1) == MOTION).all()
    assert np.array_equal(batch["mask"][0], scene()["mask"].source)


def test_a_box_that_a_crop_emptied_goes_with_all_that_belongs_to_it(scenes):
    steps = [T.RandomCrop((48, 34)), T.SanitizeBoundingBoxes()]
    for data in (scenes, [scene()]):
        batch = batch_of(data, steps, 40)
        assert {tuple(labels) for labels in batch["labels"]} == {(1,), (1, 2)}
        for at, labels in enumerate(batch["labels"]):
            assert {len(batch[name][at]) for name in ("boxes", "masks", "points")} == {len(labels)}
            assert batch["masks"][at].any(axis=(1, 2)).all()


def test_labels_that_do_not_fit_the_boxes_are_named_unless_a_getter_finds_others():
    data = [scene() | {"labels": np.arange(3), "names": ["a", "b"]}]
    steps = [T.CenterCrop((48, 2)), T.SanitizeBoundingBoxes()]
    with pytest.raises(DataError, match="2 boxes, and 3 entries in 'labels'"):
        batch_of(data, steps)
    steps[1] = T.SanitizeBoundingBoxes(labels_getter=lambda sample: sample["names"])
    assert batch_of(data, steps, 1, collate=list)[0]["names"] == ["a"]


def test_marks_may_be_nested_beside_an_unmarked_image(tmp_path):
    image = Image.fromarray(picture(HEIGHT, WIDTH))
    samples = [(image, {"boxes": fb.Boxes(BOXES[:n]), "labels": np.arange(n)}) for n in range(3)]
    for data in (samples, fb.pack(samples, tmp_path / "pack")):
        x, target = batch_of(data, T.RandomHorizontalFlip(1))
        assert np.array_equal(x[0].transpose(1, 2, 0), np.array(image)[:, ::-1])
        assert [boxes.tolist() for boxes in target["boxes"]][:2] == [[], [[30, 4, 52, 20]]]
        views, targets = batch_of(data, T.Views([], T.Resize(24)))
        assert [view.shape[2] for view in views] == [48, 24]
        assert [each["boxes"][1][0, 0] for each in targets] == [8, 4]


def test_a_function_gets_the_whole_pair_if_it_asks_and_may_not_leave_boxes_behind():
    data = [(fb.Image(picture(HEIGHT, WIDTH)), {"boxes": fb.Boxes(BOXES)})]

    def shift(image, target):
        return image[:, 4:], {"boxes": target["boxes"] - torch.tensor([0, 4, 0, 4])}

    _, target = batch_of(data, [shift, T.RandomVerticalFlip(1)])
    assert target["boxes"][0][0].tolist() == [8, 28, 30, 44]
    with pytest.raises(UsageError, match="behind"):
        batch_of(data, lambda image: image[:, 4:])


JPEG = encoded(picture(120, 150), quality=95)
SAMPLES = {
    "pair": lambda: (fb.Image(JPEG), 1),
    "caption": lambda: {"image": fb.Image(JPEG), "caption": "a cat", "label": 1, "other": 2},
    "two images": lambda: (fb.Image(JPEG), fb.Image(JPEG)),
    "mask": lambda: {"image": fb.Image(JPEG), "mask": fb.Mask(picture(120, 150)[..., 0])},
    "boxes": lambda: (fb.Image(JPEG), {"boxes": fb.Boxes(BOXES)}),
}
CROP = T.RandomResizedCrop(32)
PIPELINES = {
    "floats": [CROP, T.RandomVerticalFlip(), T.ColorJitter(0.4), T.Normalize(0.5, 0.2)],
    "fill": [T.RandomCrop(160, pad_if_needed=True, fill=9)],
    "no fixed size": [T.Resize(40), T.Views([], [CROP])],
    "function": [CROP, lambda x: x],
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_every_image_field_takes_the_fused_kernel(kind, tmp_path, monkeypatch):
    data = fb.pack([SAMPLES[kind]()] * 4, tmp_path / "pack")
    expected = {name: batch_of([SAMPLES[kind]()] * 4, PIPELINES[name], 4) for name in PIPELINES}
    calls, fill = [], decoding.fill_crops
    monkeypatch.setattr(decoding, "fill_crops", lambda *a: calls.append(1) or fill(*a))
    monkeypatch.setattr(ImageCodec, "regions", None)
    monkeypatch.setattr(MaskCodec, "regions", None)
    for name, transform in PIPELINES.items():
        calls.clear()
        np.testing.assert_equal(batch_of(data, transform, 4), expected[name])
        assert calls
        np.testing.assert_equal(batch_of(data, transform, 4, workers=2), expected[name])


def test_a_printed_loader_says_what_is_slow_and_what_to_change(tmp_path, folder):
    def noise(sample):
        return sample

    samples = [{"photo": fb.Image(JPEG), "drawing": fb.Image(picture(120, 150)), "text": "a"}]
    data = fb.pack(samples, tmp_path / "pack")
    lines = repr(fb.Loader(data, transform=[T.ColorJitter(1), CROP, noise])).splitlines()
    said = [line.strip() for line in lines if line.startswith("    ")]
    assert [line.split(",")[0] for line in said] == [
        "photo: slow",
        "drawing: slow",
        "text: fast",
        "ColorJitter: fast",
        "RandomResizedCrop: fast",
        "noise: slow",
    ]
    assert "JPEG" in said[1]
    assert "crop first" in said[-2]
    assert "pack" in repr(fb.Loader(folder)).partition("x: slow")[2]


def test_a_pack_whose_records_are_all_empty_loads(tmp_path):
    data = fb.pack([{"note": b""}] * 3, tmp_path / "pack")
    assert [batch["note"] for batch in fb.Loader(data, 3)] == [[b""] * 3]
