"""The translations of albumentations' pixel transforms, beside the library itself."""

import numpy as np
import pytest
from making import picture
from scipy.stats import ks_2samp

import forebay as fb
from forebay._keyed import derive
from forebay.errors import UsageError
from forebay.media.points import Points
from forebay.transforms._draw import Draw, OperationList
from forebay.transforms._pasted.albumentations_pixels import TRANSLATIONS
from forebay.transforms._recorded import Pixels

A = pytest.importorskip("albumentations")

NOISE = np.random.default_rng(0).integers(0, 256, (37, 64, 3), np.uint8)
IMAGES = [NOISE, picture(50, 97), picture(5, 33), picture(2, 3), NOISE[..., :1] // 2 + 9]
FLOATS = NOISE.astype(np.float32) / 255
DRAWS = 600


def drawn(original, shape, count=1, located=()):
    """What the translation asks for, for `count` samples of one size."""
    operations = OperationList(np.tile(shape[:2], (count, 1)), located)
    draw = Draw(operations, np.arange(count), derive(7, np.arange(count)))
    TRANSLATIONS[type(original).__name__](original)._draw(draw)
    operations.finish()
    return operations


def calls(operations, sample=0, on_masks=False):
    for operation in operations.operations:
        if isinstance(operation, Pixels) and operation.on_masks == on_masks:
            for parameters in operation.parameters[operation.samples == sample]:
                yield operation, parameters


def result(operations, image, sample=0, on_masks=False):
    """Run a sample's kernels on H×W×C pixels. They must not write beyond their results."""
    planes = np.ascontiguousarray(image.transpose(2, 0, 1))
    for operation, parameters in calls(operations, sample, on_masks):
        shape = operation.channels or len(planes), *planes.shape[1:]
        memory = np.full(np.prod(shape) + 64, 77, planes.dtype)
        work = [np.full(2**16, 255, np.uint8)] if hasattr(operation.kernel, "work_bytes") else []
        operation.kernel(planes, parameters, out := memory[:-64].reshape(shape), *work)
        assert (memory[-64:] == 77).all()
        planes = out
    return planes.transpose(1, 2, 0)


def levels_apart(ours, theirs):
    assert ours.dtype == theirs.dtype
    apart = np.abs(ours.astype(float) - np.atleast_3d(theirs)).max()
    return apart * (1 if ours.dtype == np.uint8 else 255)


def fixed(*numbers):
    return [(number, number) for number in numbers]


def jitter(at, amount):
    return A.ColorJitter(*fixed(*np.where(np.arange(4) == at, amount, (1, 1, 1, 0))), p=1)


def bright(r):
    flags = r.random(2) < 0.5
    return A.RandomBrightnessContrast(*fixed(*r.uniform(-1, 1, 2)), *map(bool, flags), p=1)


def motion(r):
    size, angle, direction = fixed(odd(r), r.uniform(0, 360), r.uniform(-1, 1))
    return A.MotionBlur(size, False, angle, direction, p=1)


def odd(r):
    return int(r.choice([3, 5, 7, 15]))


# The grey levels that docs/dense.md promises, and a transform with only one possible draw.
CASES = {
    "brightness and contrast": (1, bright),
    "gamma": (0, lambda r: A.RandomGamma(*fixed(r.uniform(30, 300)), p=1)),
    "hsv": (1, lambda r: A.HueSaturationValue(*fixed(*r.uniform(-99, 99, 3)), p=1)),
    "shift": (0, lambda r: A.RGBShift(*fixed(*r.uniform(-99, 99, 3)), p=1)),
    "jitter of brightness": (0, lambda r: jitter(0, r.uniform(0, 2))),
    "jitter of contrast": (0, lambda r: jitter(1, r.uniform(0, 2))),
    "jitter of saturation": (1, lambda r: jitter(2, r.uniform(0, 2))),
    "jitter of hue": (1, lambda r: jitter(3, r.uniform(-0.5, 0.5))),
    "grey": (1, lambda r: A.ToGray(int(r.choice([1, 3])), p=1)),
    "noise": (0, lambda r: A.GaussNoise(*fixed(0, r.uniform(-1, 1)), p=1)),
    "blur": (1, lambda r: A.Blur(*fixed(odd(r)), p=1)),
    "gaussian": (1, lambda r: A.GaussianBlur(*fixed(r.choice([0, 3, 9]), r.uniform(0, 4)), p=1)),
    "motion": (1, motion),
}


@pytest.mark.filterwarnings("ignore:.*(grayscale image|already gray)")
@pytest.mark.parametrize("case", CASES)
def test_the_same_parameters_give_the_same_pixels(case):
    (levels, make), random = CASES[case], np.random.default_rng(1)
    for _ in range(10):
        original = make(random)
        for image in IMAGES:
            ours, theirs = result(drawn(original, image.shape), image), original(image=image)
            assert ours.shape == np.atleast_3d(theirs["image"]).shape
            assert levels_apart(ours, theirs["image"]) <= levels, original
            if ours.size > 1000:
                assert abs(ours.mean() - theirs["image"].mean()) < 0.15, original


@pytest.mark.parametrize("case", CASES)
def test_floats_agree_too(case):
    (_, make), random = CASES[case], np.random.default_rng(2)
    for _ in range(10):
        original = make(random)
        ours, theirs = result(drawn(original, FLOATS.shape), FLOATS), original(image=FLOATS)
        assert levels_apart(ours, theirs["image"]) < (1.01 if case == "hsv" else 0.05), original


@pytest.mark.parametrize("method", ["average", "max", "desaturation"])
def test_the_other_greys_are_exact(method):
    original = A.ToGray(method=method, p=1)
    ours = result(drawn(original, NOISE.shape), NOISE)
    assert np.array_equal(ours, original(image=NOISE)["image"])


def test_a_whole_jitter_agrees_in_the_order_that_was_drawn():
    original, names = A.ColorJitter(p=1), ["brightness", "contrast", "saturation", "turn_hue"]
    operations, orders = drawn(original, NOISE.shape, 200), set()
    for sample in range(200):
        amounts = {call.kernel.__name__: float(p[0]) for call, p in calls(operations, sample)}
        orders.add(order := tuple(map(names.index, amounts)))
        theirs = original.apply(NOISE, *map(amounts.get, names), order)
        assert levels_apart(result(operations, NOISE, sample), theirs) <= 3
    assert len(orders) == 24


def features(images):
    """For each image: channel means, spread, contrast along each axis, and two single values."""
    values, within = np.array(images, np.float32), (1, 2, 3)
    edges = [np.abs(np.diff(values, axis=axis)).mean(axis=within) for axis in within]
    single = values[:, 8, [0, 9], 1]
    return np.column_stack([values.mean(axis=(1, 2)), values.std(axis=within), *edges, single])


@pytest.mark.parametrize(
    "original",
    [
        A.RandomBrightnessContrast((-0.1, 0.3), 0.4, p=1),
        A.RandomGamma((50, 150), p=1),
        A.HueSaturationValue(p=1),
        A.RGBShift((0, 30), 0.2, (-50, 5), p=1),
        A.ColorJitter(0.4, 0.3, 0.5, 0.1, p=1),
        A.GaussNoise(p=1),
        A.GaussNoise((0, 0.02), (-0.1, 0.2), per_channel=False, p=1),
        A.Blur((3, 9), p=1),
        A.GaussianBlur(p=1),
        A.GaussianBlur(7, (1, 3), p=1),
        A.MotionBlur((3, 9), p=1),
        A.MotionBlur(9, False, (10, 60), (0, 1), p=1),
        A.CoarseDropout((1, 4), (0.1, 0.5), fill=(255, 0, 99), p=1),
        A.CoarseDropout((1, 3), (2, 30), (3, 6), fill="random", p=1),
        A.CoarseDropout((2, 2), (0.3, 0.6), (0.3, 0.6), fill="random_uniform", p=1),
    ],
    ids=lambda original: type(original).__name__,
)
def test_results_have_the_same_distribution(original):
    image = picture(16, 20) // 2 + NOISE[:16, :20] // 4
    original.set_random_seed(3)
    operations = drawn(original, image.shape, DRAWS)
    ours = features([result(operations, image, at) for at in range(DRAWS)])
    theirs = features([original(image=image)["image"] for _ in range(DRAWS)])
    # Ties may round either way, which moves the features of a blur with few sizes a little.
    slack = 0.02 * theirs.std(axis=0) + 1e-3
    assert ks_2samp(ours + slack, theirs, "greater", "asymp").pvalue.min() > 1e-4
    assert ks_2samp(ours - slack, theirs, "less", "asymp").pvalue.min() > 1e-4


def test_holes_reach_masks_boxes_and_keypoints():
    original = A.CoarseDropout((1, 9), (0.1, 0.6), (0.1, 0.6), (1, 2, 3), 255, p=1)
    box_params = A.BboxParams("pascal_voc", min_area=20, min_visibility=0.4)
    A.Compose([original], box_params, A.KeypointParams("xy"))
    random, count, (height, width, _) = np.random.default_rng(4), 60, NOISE.shape
    corners = random.uniform(0, 0.5, (count, 8, 2)) * (width, height)
    boxes = np.concatenate([corners, corners + random.uniform(2, 18, corners.shape)], axis=2)
    keypoints = np.floor(4 * corners) / 2
    located = [Points.of(boxes, "xyxy"), Points.of(keypoints, "")]
    operations, mask = drawn(original, NOISE.shape, count, located), NOISE[..., :1] // 64
    scale, dropped = np.array([width, height] * 2), np.zeros(2)
    for at in range(count):
        ((_, parameters),) = calls(operations, at, on_masks=True)
        top, left, tall, wide = parameters[2:].reshape(-1, 4).astype(int).T
        given = {"holes": np.c_[left, top, left + wide, top + tall], "seed": 0}
        assert np.array_equal(result(operations, NOISE, at), original.apply(NOISE, **given))
        ours = result(operations, mask, at, on_masks=True)
        assert np.array_equal(ours, original.apply_to_mask(mask, **given))
        expected = (
            original.apply_to_bboxes(boxes[at] / scale, shape=NOISE.shape, **given) * scale,
            original.apply_to_keypoints(keypoints[at], **given),
        )
        for kind, (field, theirs) in enumerate(zip(operations.points, expected, strict=True)):
            rows = field.part(at, 1).values
            np.testing.assert_allclose(rows[~np.isnan(rows[:, 0])], theirs, atol=1e-4)
            dropped[kind] += len(rows) - len(theirs)
    assert (dropped > 20).all()


def test_holes_leave_masks_and_keypoints_alone_unless_asked():
    original = A.CoarseDropout((1, 1), (9, 9), (9, 9), p=1)
    A.Compose([original], keypoint_params=A.KeypointParams("xy", remove_invisible=False))
    operations = drawn(original, (9, 9), located=[Points.of([np.ones((1, 2))], "")])
    assert not list(calls(operations, on_masks=True))
    assert operations.points[0].values.tolist() == [[1, 1]]
    assert "holes do not fit" in drawn(original, (8, 9)).problems[0]


@pytest.mark.parametrize(
    ("original", "why"),
    [
        (A.GaussNoise(noise_scale_factor=0.5), "noise_scale_factor"),
        (A.ToGray(method="pca"), "pca"),
        (A.ToGray(1, p=0.5), "only some samples"),
        (A.CoarseDropout(fill="inpaint_ns"), "inpaint_ns"),
        (A.CoarseDropout(fill_mask=(1, 2)), "fill_mask"),
    ],
)
def test_other_options_are_not_translated(original, why):
    with pytest.raises(UsageError, match=why):
        drawn(original, NOISE.shape)


def test_noise_is_normal_and_independent_across_blocks_and_channels():
    grey = np.full((70, 90, 3), 128, np.uint8)
    original = A.GaussNoise((0.1, 0.1), p=1)
    original.set_random_seed(0)
    operations = drawn(original, grey.shape, 2)
    ours = np.dstack([result(operations, grey, sample) for sample in range(2)])
    assert ks_2samp(ours.ravel(), original(image=grey)["image"].ravel()).statistic < 0.025
    blocks = ours.reshape(-1, 6).T[:, : 6 * 1024].reshape(36, -1)
    assert np.abs(np.corrcoef(blocks) - np.eye(36)).max() < 0.15


def test_a_pasted_dropout_changes_every_field_alike_with_any_workers():
    rows, columns = np.mgrid[:37:3, :64:3]
    points = np.c_[columns.ravel(), rows.ravel()]
    sample = {
        "image": fb.Image(NOISE | 1),
        "mask": fb.Mask(np.ones((37, 64), np.int64)),
        "boxes": fb.Boxes(np.c_[points, points + 1]),
        "labels": np.arange(len(points)),
        "keypoints": fb.Keypoints(points),
    }
    steps = [A.CoarseDropout((2, 5), (4, 9), (4, 9), fill_mask=-100, p=1)]
    pasted = A.Compose(steps, A.BboxParams("pascal_voc", ["labels"]), A.KeypointParams("xy"))
    batches = []
    for workers in (0, 2):
        with fb.Loader([sample] * 4, 4, transform=pasted, workers=workers, seed=1) as loader:
            batches.append(next(iter(loader)))
    assert (batches[0]["image"] == batches[1]["image"]).all()
    for at in range(4):
        image, mask, boxes, labels, keypoints = (np.asarray(batches[0][k][at]) for k in sample)
        assert np.array_equal(mask, np.where(image[0] == 0, -100, 1))
        visible = np.flatnonzero(image[0, rows, columns])
        assert labels.tolist() == visible.tolist() != sample["labels"].tolist()
        assert boxes[:, :2].tolist() == keypoints.tolist() == points[visible].tolist()
