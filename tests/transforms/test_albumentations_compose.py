"""A pasted albumentations `Compose` in a loader: its targets, its formats and its seeds."""

import numpy as np
import pytest
from making import picture

import forebay as fb
from forebay import transforms as T
from forebay.errors import UsageError

A = pytest.importorskip("albumentations")
cv2 = pytest.importorskip("cv2")

IMAGE = picture(24, 32)
MASK = IMAGE[..., 0] // 64
BOXES = np.array([[8, 6, 20, 18], [0, 0, 3, 2], [16, 2, 32, 12]], np.float32)
LABELS = np.array([7, 8, 9])
POSES = np.array([[[9, 7], [19, 8]], [[1, 1], [2, 1]], [[17, 5], [31, 6]]], np.float32)
IN_FORMAT = {
    "pascal_voc": BOXES,
    "coco": np.hstack([BOXES[:, :2], BOXES[:, 2:] - BOXES[:, :2]]),
    "albumentations": BOXES / (32, 24, 32, 24),
    "yolo": np.hstack([BOXES[:, :2] + BOXES[:, 2:], 2 * (BOXES[:, 2:] - BOXES[:, :2])])
    / (64, 48, 64, 48),
}


def marked():
    sample = {"image": fb.Image(IMAGE), "mask": fb.Mask(MASK), "labels": LABELS}
    instances = fb.Mask(np.stack([number == MASK for number in range(3)]))
    poses = fb.Keypoints(POSES, flip_pairs=[(0, 1)])
    return sample | {"boxes": fb.Boxes(BOXES), "masks": instances, "poses": poses}


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return fb.pack([marked()] * 6, tmp_path_factory.mktemp("packs") / "boxes.fb")


def load(data, transform, size=1, **options):
    options = {"workers": 0, "seed": 0} | options
    with fb.Loader(data, size, transform=transform, output="numpy", **options) as loader:
        return next(iter(loader))


def as_is(step):
    """The same transform, in a subclass, which is never translated."""
    step.__class__ = type("Mine", (type(step),), {"__module__": __name__})
    step._set_keys()
    return step


@pytest.mark.parametrize("box_format", IN_FORMAT)
@pytest.mark.parametrize("wrap", [lambda step: step, as_is], ids=["translated", "as it is"])
def test_boxes_come_back_in_the_format_of_the_compose(pack, box_format, wrap):
    steps = [wrap(A.CenterCrop(16, 20)), A.HorizontalFlip(1), A.Normalize(), A.ToTensorV2()]
    recipe = A.Compose(steps, A.BboxParams(box_format, ["labels"], min_visibility=0.3))
    plain = {"image": IMAGE, "mask": MASK, "bboxes": IN_FORMAT[box_format].tolist()}
    wanted = recipe(**plain, labels=LABELS)
    unmarked = load([plain | {"labels": LABELS.tolist()}], recipe)
    unmarked["boxes"] = unmarked["bboxes"]
    for batch in (load(pack, recipe), load([marked()], recipe), unmarked):
        assert np.allclose(batch["boxes"][0], wanted["bboxes"], atol=1e-4)
        assert batch["labels"][0].tolist() == [7, 9]
        assert batch["labels"][0].dtype == np.int64
        assert np.allclose(batch["image"][0], wanted["image"], atol=1e-5)
        assert np.array_equal(batch["mask"][0], wanted["mask"])
        if "masks" in batch:
            assert np.array_equal(batch["masks"][0], [batch["mask"][0] == n for n in (0, 2)])


@pytest.mark.parametrize("wrap", [lambda step: step, as_is], ids=["translated", "as it is"])
def test_poses_keep_their_places_and_swap_their_sides(pack, wrap):
    steps = [A.CenterCrop(16, 20), wrap(A.HorizontalFlip(1))]
    recipe = A.Compose(steps, A.BboxParams("coco"), A.KeypointParams("xy"))
    for data in (pack, [marked()]):
        wanted = [[[6, 4], [16, 3]], [[np.nan, np.nan], [8, 1]]]
        assert np.allclose(load(data, recipe)["poses"][0], wanted, equal_nan=True)


def test_unmarked_values_are_the_librarys():
    points = A.KeypointParams("xya", ["sides"])
    extra = {"right": "image", "depth": "mask"}
    recipe = A.Compose([A.CenterCrop(16, 20), A.Transpose(1)], A.BboxParams("coco"), points, extra)
    sample = {
        "image": IMAGE,
        "right": 255 - IMAGE,
        "mask": np.dstack([MASK, MASK + 1]).astype(np.int64),
        "depth": MASK / np.float32(3),
        "masks": [MASK, 1 - MASK],
        "bboxes": np.column_stack([IN_FORMAT["coco"], LABELS]),
        "keypoints": [(1, 1, 30), (12, 9, 45)],
        "sides": ["left", "right"],
        "name": "a",
    }
    batch, wanted = load([sample], recipe), recipe(**sample)
    for name in ("image", "right"):
        assert np.array_equal(batch[name][0].transpose(1, 2, 0), wanted[name])
    for name in ("mask", "depth", "masks", "bboxes", "keypoints"):
        assert np.allclose(batch[name][0], wanted[name], atol=1e-4)
    assert (list(batch["sides"][0]), batch["name"][0]) == (["right"], "a")
    assert batch["mask"].dtype == np.int64


def test_a_sample_without_boxes_has_empty_arrays():
    recipe = A.Compose([A.Rotate(p=1)], A.BboxParams("yolo", ["labels"]))
    batch = load([{"image": IMAGE, "bboxes": [], "labels": []}] * 2, recipe, 2)
    assert [boxes.shape for boxes in batch["bboxes"]] == [(0, 4)] * 2
    assert [labels.shape for labels in batch["labels"]] == [(0,)] * 2


def test_a_reflected_border_repeats_labels_with_their_boxes(pack):
    step = A.PadIfNeeded(24, 64, border_mode=cv2.BORDER_REFLECT)
    recipe = A.Compose([step], A.BboxParams("pascal_voc", ["labels"]))
    sample = {"image": fb.Image(IMAGE), "boxes": fb.Boxes(BOXES), "labels": LABELS}
    batch, wanted = load([sample], recipe), recipe(image=IMAGE, bboxes=BOXES, labels=LABELS)
    assert np.allclose(batch["boxes"][0], wanted["bboxes"], atol=1e-4)
    assert batch["labels"][0].tolist() == list(wanted["labels"])
    assert len(wanted["labels"]) > len(LABELS)


@pytest.mark.parametrize("wrap", [lambda step: step, as_is], ids=["translated", "as it is"])
def test_tuples_and_grey_images_work(wrap):
    recipe = A.Compose([wrap(A.VerticalFlip(1)), A.Normalize(0.5, 0.25)])
    x, y, label = load([(IMAGE[..., 1], MASK.astype(np.int64), 4)], recipe)
    assert np.allclose(x[0, 0], (IMAGE[::-1, :, 1] / 255 - 0.5) / 0.25, atol=1e-5)
    assert np.array_equal(y[0], MASK[::-1])
    assert label.tolist() == [4]


@pytest.mark.parametrize("wrap", [lambda step: step, as_is], ids=["translated", "as it is"])
@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("form", ["tuple", "packed tuple", "packed dict"])
def test_a_mask_with_a_last_axis_is_transposed_if_asked(wrap, transpose, form, tmp_path):
    recipe = A.Compose([wrap(A.VerticalFlip(1)), A.ToTensorV2(transpose_mask=transpose)])
    mask, key = MASK[..., None], "mask" if "dict" in form else 1
    data = [(IMAGE, mask)]
    if "packed" in form:
        sample = {"image": fb.Image(IMAGE), "mask": mask}
        data = fb.pack([sample if "dict" in form else tuple(sample.values())], tmp_path / "p")
    assert np.array_equal(load(data, recipe)[key][0], recipe(image=IMAGE, mask=mask)["mask"])


def test_rasters_are_moved_and_normalized_but_keep_their_colours():
    bands = np.dstack([IMAGE, IMAGE]).astype(np.uint16) * 40
    steps = [as_is(A.HorizontalFlip(1)), A.InvertImg(p=1), A.RandomGamma(p=1), A.Transpose(1)]
    recipe = A.Compose([*steps, A.Normalize(0.5, 0.25, 10_000)])
    moved = bands[:, ::-1].transpose(2, 1, 0)
    alone = load([{"scene": fb.Raster(bands)}], recipe)["scene"][0]
    assert np.allclose(alone, (moved / 10_000 - 0.5) / 0.25, atol=1e-5)
    beside = load([{"image": fb.Image(IMAGE), "scene": fb.Raster(bands)}], recipe)["scene"][0]
    assert np.array_equal(beside, moved)


def test_an_unmarked_image_of_16_bits_gets_the_librarys_colours():
    image, recipe = IMAGE.astype(np.uint16), A.Compose([A.VerticalFlip(1), A.InvertImg(p=1)])
    batch = load([{"image": image, "mask": MASK}], recipe)
    assert np.array_equal(batch["image"][0].transpose(1, 2, 0), recipe(image=image)["image"])


def planar(array, **_):
    return array.transpose(2, 0, 1).astype(np.float32)


def with_last_axis(mask, **_):
    return mask[..., None]


def thirds(mask, **_):
    return mask / np.float32(3)


def test_a_lambda_chooses_the_layout_of_an_image_and_the_dtype_of_a_mask(pack):
    recipe = A.Compose([A.CenterCrop(16, 20), A.Lambda(image=planar, mask=thirds)])
    wanted = recipe(image=IMAGE, mask=MASK)
    for data in (pack, [{"image": IMAGE, "mask": MASK}], [(IMAGE, MASK)]):
        batch = load(data, recipe)
        image, mask = (batch["image"], batch["mask"]) if isinstance(batch, dict) else batch
        assert np.array_equal(image[0], wanted["image"])
        assert np.array_equal(mask[0], wanted["mask"])


@pytest.mark.parametrize(
    "step",
    [
        A.CoarseDropout((1, 1), (24, 24), (32, 32), fill_mask=9, p=1),
        as_is(A.CoarseDropout((1, 1), (24, 24), (32, 32), fill_mask=9, p=1)),
        A.PixelDropout(1, mask_drop_value=9, p=1),
    ],
    ids=["translated", "as it is", "pixels"],
)
def test_a_dropout_fills_an_unmarked_mask(step):
    _, mask = load([(IMAGE, MASK)], A.Compose([step]))
    assert (mask == 9).all()
    assert (load([{"image": IMAGE, "mask": MASK}], A.Compose([step]))["mask"] == 9).all()


def random_recipe(**options):
    slow = A.OneOf([A.GridDistortion(), A.CLAHE(), A.RandomRotate90()], p=0.9)
    steps = [A.RandomResizedCrop((16, 16)), slow, A.SomeOf([A.ChannelShuffle(), A.Sharpen()])]
    return A.Compose(steps, A.BboxParams("coco", ["labels"]), **options)


def test_batches_repeat_with_any_number_of_workers(pack):
    def pixels(recipe, **options):
        batch = load(pack, recipe, 6, **options)
        return [
            x.tobytes() + b.tobytes() for x, b in zip(batch["image"], batch["boxes"], strict=True)
        ]

    first = pixels(recipe := random_recipe())
    assert len(set(first)) == 6
    assert pixels(recipe, workers=3) == pixels(random_recipe(), workers=None) == first
    assert pixels(recipe, seed=1) != first
    assert pixels(random_recipe(seed=1)) == pixels(random_recipe(seed=1)) != first
    assert pixels(random_recipe(p=0))[0].startswith(IMAGE.transpose(2, 0, 1).tobytes())


def test_only_a_users_own_state_keeps_calls_off_threads(pack):
    class Noisy(A.ImageOnlyTransform):
        def apply(self, img, **params):
            return img + np.random.randint(2, dtype=np.uint8)

    with fb.Loader(pack, transform=random_recipe()) as loader:
        assert "at a time" not in str(loader)
    with fb.Loader(pack, transform=A.Compose([Noisy(p=1)])) as loader:
        assert "Noisy draws from a global" in str(loader)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (A.Compose([A.D4()], A.BboxParams("coco", ["kinds"])), "label_fields has 'kinds'"),
        (A.Compose([A.D4()], keypoint_params=A.KeypointParams("xys")), "only x and y"),
        (A.Lambda(mask=with_last_axis), "changes the axes of the mask"),
        (A.ReplayCompose([A.D4()]), "ReplayCompose"),
        ([A.Compose([A.D4()], A.BboxParams("yolo")), T.Resize(8)], "another format"),
    ],
)
def test_what_cannot_be_done_is_refused(pack, transform, message):
    with pytest.raises(UsageError, match=message):
        load(pack, transform)


def test_unmarked_boxes_need_a_format():
    with pytest.raises(UsageError, match="no Compose says their format"):
        load([{"image": IMAGE, "bboxes": [[0.1, 0.1, 0.5, 0.5]]}], A.Compose([A.D4()]))
