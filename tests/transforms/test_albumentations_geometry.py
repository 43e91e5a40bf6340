"""Translated geometry is held against albumentations itself, on pixels, masks and points."""

import warnings

import numpy as np
import pytest
from making import picture
from PIL import Image
from scipy.stats import ks_2samp

import forebay as fb
from forebay import transforms as T
from forebay.media.points import Points
from forebay.media.taps import WINDOW_SIZE
from forebay.transforms._plan import Plan

A = pytest.importorskip("albumentations")
cv2 = pytest.importorskip("cv2")

IMAGE = picture(37, 50)
MASK = np.random.default_rng(0).integers(0, 9, (37, 50), np.uint8)
BOXES = np.array([[3, 4, 20, 30], [25.5, 1, 49, 12], [40, 30, 50, 37], [0, 0, 3, 2]], np.float32)
POINTS = np.array([[5, 6], [44, 7.5], [41, 30], [8, 33]], np.float32)
REFLECT = {"border_mode": cv2.BORDER_REFLECT_101}
FILLS = {"fill": (9, 99, 199), "fill_mask": 255}


def with_points(*steps, remove_invisible=True, **box_options):
    boxes = A.BboxParams("pascal_voc", ["labels"], **box_options)
    points = A.KeypointParams("xy", remove_invisible=remove_invisible)
    return A.Compose(list(steps), bbox_params=boxes, keypoint_params=points)


def ours(recipe, count, image=IMAGE):
    """The translation's results. The keys are those that the library takes."""
    plan = Plan.of(recipe, None)
    assert not plan.has_functions
    sample = {"image": fb.Image(image) if image is IMAGE else fb.Raster(image)}
    sample["mask"] = fb.Mask(MASK)
    if recipe.processors:
        sample |= {"bboxes": fb.Boxes(BOXES), "keypoints": fb.Keypoints(POINTS)}
        sample["labels"] = np.arange(len(BOXES))
    results = [plan.apply(sample, np.array([key], np.uint64)) for key in range(count)]
    return [result | {"image": result["image"].transpose(1, 2, 0)} for result in results]


def theirs(recipe, count, image=IMAGE):
    given = {"image": image, "mask": MASK}
    if recipe.processors:
        given |= {"bboxes": BOXES, "keypoints": POINTS, "labels": np.arange(len(BOXES))}
    recipe.set_random_seed(0)
    return [recipe(**given) for _ in range(count)]


def differences(one, other, levels=0, wrong_share=0.0):
    """The names of the values that do not agree."""
    names = []
    for name, value in one.items():
        a, b = np.asarray(value, float), np.asarray(other[name], float)
        if a.shape != b.shape:
            names += [name] if a.size or b.size else []
        elif name == "mask":
            names += [name] if np.mean(a != b) > wrong_share else []
        elif not np.allclose(a, b, 0, levels if name == "image" else 1e-3):
            names.append(name)
    return names


def shift_scale_rotate(**options):
    with warnings.catch_warnings(action="ignore"):  # The library would rather have Affine.
        return A.ShiftScaleRotate(**options, p=1)


def affine(**options):
    shear, scale = {"x": (7, 7), "y": (-3, -3)}, {"x": (0.7, 0.7), "y": (1.2, 1.2)}
    return A.Affine(scale, (0.11, 0.11), rotate=(31, 31), shear=shear, p=1, **options)


FIXED = [
    (A.Resize(16, 21), 1),
    (A.Resize(7, 120), 1),
    (A.Resize(15, 80, cv2.INTER_CUBIC), 1),
    (A.Resize(90, 11, cv2.INTER_NEAREST), 0),
    (A.LongestMaxSize(33), 1),
    (A.SmallestMaxSize(52), 1),
    (A.LongestMaxSize(max_size_hw=(20, None)), 1),
    (A.SmallestMaxSize(max_size_hw=(20, 60)), 1),
    (A.PadIfNeeded(44, 57, **FILLS), 0),
    (A.PadIfNeeded(44, 20, position="bottom_left", fill=114), 0),
    (A.PadIfNeeded(None, None, 16, 16, "top_right", cv2.BORDER_REPLICATE), 0),
    (A.CenterCrop(20, 27), 0),
    (A.CenterCrop(40, 27, pad_if_needed=True, **FILLS), 0),
    (A.HorizontalFlip(1), 0),
    (A.VerticalFlip(1), 0),
    (A.Transpose(1), 0),
    (A.Sequential([A.HorizontalFlip(1), A.Resize(11, 23), A.CenterCrop(8, 8)], p=1), 1),
    (A.Rotate((25, 25), p=1, **FILLS), 1),
    (A.Rotate((-100, -100), p=1, fill=114), 1),
    (affine(), 1),
    (affine(border_mode=cv2.BORDER_REPLICATE), 1),
    (A.Affine(translate_px=(-7, -7), p=1), 0),
    (shift_scale_rotate(shift_limit=(0.1, 0.1), scale_limit=(0, 0), rotate_limit=(9, 9)), 1),
]


@pytest.mark.parametrize(("step", "levels"), FIXED, ids=lambda value: type(value).__name__)
def test_the_same_parameters_give_the_same_sample(step, levels):
    recipe = with_points(step)
    assert differences(*ours(recipe, 1), *theirs(recipe, 1), levels, 0.001) == []


@pytest.mark.parametrize("mode", [cv2.BORDER_REFLECT, cv2.BORDER_REFLECT_101])
def test_reflected_borders_agree(mode):
    far = A.Affine((0.21, 0.21), rotate=(17, 17), keep_ratio=True, border_mode=mode, p=1)
    for step in (A.PadIfNeeded(130, 61, border_mode=mode), affine(border_mode=mode), far):
        recipe = A.Compose([step])
        assert differences(*ours(recipe, 1), *theirs(recipe, 1), 1, 0.001) == []


def test_floats_with_many_bands_agree():
    bands = np.random.default_rng(1).normal(size=(37, 50, 5)).astype(np.float32)
    recipe = A.Compose([A.Resize(20, 60), affine(fill=3), A.Transpose(1)])
    assert differences(*ours(recipe, 1, bands), *theirs(recipe, 1, bands), 1e-3, 0.001) == []


@pytest.mark.parametrize(
    "step",
    [
        A.RandomCrop(36, 48),
        A.RandomCrop(38, 49, pad_if_needed=True, pad_position="random"),
        A.RandomRotate90(),
        A.D4(),
        A.LongestMaxSize([20, 31], interpolation=cv2.INTER_NEAREST),
        A.OneOf([A.VerticalFlip(0.2), A.Compose([A.Transpose(), A.HorizontalFlip(1)], p=0.6)], 0.7),
    ],
    ids=lambda step: type(step).__name__,
)
def test_each_outcome_is_the_librarys_and_as_likely(step):
    count, recipe = 160, with_points(step)
    outcomes = {}
    for side, results in enumerate((theirs(recipe, count), ours(recipe, count))):
        for result in results:
            first, counts = outcomes.setdefault(result["mask"].tobytes(), (result, [0, 0]))
            assert counts[side] or differences(result, first) == []
            counts[side] += 1
    for _, (a, b) in outcomes.values():
        assert min(a, b) > 0
        assert abs(a - b) < 3.5 * (a + b) ** 0.5


@pytest.mark.parametrize(
    "step",
    [
        A.RandomResizedCrop((8, 8), (0.2, 1)),
        A.Rotate((-10, 70), p=0.7),
        A.Affine((0.2, 1.3), translate_px=(-3, 9), shear=(-20, 5), balanced_scale=True, p=1),
        A.Affine((0.5, 2), {"x": (-0.3, 0.1), "y": (0, 0.2)}, keep_ratio=True, p=1),
        shift_scale_rotate(),
        A.Perspective((0.05, 0.2), p=1),
        A.Perspective(keep_size=False, p=1),
    ],
    ids=lambda step: type(step).__name__,
)
def test_draws_have_the_same_distribution(step):
    count, recipe = 200, A.Compose([step], None, A.KeypointParams("xy", remove_invisible=False))
    recipe.set_random_seed(0)
    results = (recipe(image=MASK, keypoints=POINTS) for _ in range(count))
    a = np.array([[*np.ravel(r["keypoints"]), *r["image"].shape] for r in results])
    sizes, keys = np.tile(MASK.shape, (count, 1)), np.arange(count, dtype=np.uint64)
    drawn = (
        Plan.of(recipe, None).chains[0].head.draw(sizes, keys, [Points.of([POINTS] * count, "")])
    )
    b = np.hstack([drawn.points[0].values.reshape(count, -1), drawn.geometry[..., WINDOW_SIZE]])
    assert ks_2samp(a.round(2), b.round(2), method="asymp").pvalue.min() > 0.001


def test_a_perspective_moves_everything_by_the_librarys_matrix():
    step = A.Perspective(p=1, **FILLS)
    recipe = with_points(step, remove_invisible=False)
    for result in ours(recipe, 3):
        matrix = cv2.getPerspectiveTransform(POINTS, np.asarray(result["keypoints"]))
        drawn = {"matrix": matrix, "matrix_bbox": matrix, "max_height": 37, "max_width": 50}
        same = with_points(A.Perspective(p=1, **FILLS), remove_invisible=False)
        same[0].get_params_dependent_on_data = lambda params, data, drawn=drawn: drawn
        assert differences(result, *theirs(same, 1), 1, 0.001) == []


@pytest.mark.parametrize(
    "options",
    [
        {"min_area": 100},
        {"min_visibility": 0.5},
        {"min_visibility": 1.0},
        {"min_visibility": 0.3, "check_each_transform": False},
        {"min_width": 8, "min_height": 6},
        {"max_accept_ratio": 1.7},
    ],
    ids=str,
)
def test_boxes_are_filtered_by_the_librarys_rules(options):
    recipe = with_points(A.CenterCrop(31, 42), A.Rotate((10, 10), p=1), A.Resize(40, 40), **options)
    (result,) = ours(recipe, 1)
    assert differences(result, *theirs(recipe, 1), 2, 0.005) == []
    assert len(result["bboxes"]) < len(BOXES)


@pytest.mark.parametrize(
    ("step", "why"),
    [
        (A.Resize(8, 8, cv2.INTER_AREA), "INTER_LINEAR"),
        (A.Resize(8, 8, area_for_downscale="image"), "INTER_LINEAR"),
        (A.Resize(8, 8, mask_interpolation=cv2.INTER_LINEAR), "blends masks"),
        (A.Rotate(border_mode=cv2.BORDER_WRAP), "border_mode"),
        (A.Rotate(crop_border=True), "crop_border"),
        (A.Rotate(rotate_method="ellipse"), "ellipses"),
        (A.Rotate(**REFLECT), "repeats boxes"),
        (A.Affine(fit_output=True), "fit_output"),
        (A.PadIfNeeded(fill=0.5), "whole numbers"),
        (A.Normalize(normalization="image"), "standard"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_options_run_as_they_are(step, why):
    with_points(A.NoOp(), step)
    (entry,) = Plan.of(step, None).entries
    assert why in entry.step.why_untranslated


def test_random_rotate_90_gives_each_turn_exactly():
    plan, flow = Plan.of(T.RandomRotate90(), None), np.full((37, 50, 2), (1, 0), np.float32)
    sample = {"x": fb.Image(IMAGE), "flow": fb.Flow(flow)}
    sample["point"] = fb.Keypoints(POINTS[:1])
    seen = set()
    for key in range(16):
        result = plan.apply(sample, np.array([key], np.uint64))
        image, (x, y) = result["x"].transpose(1, 2, 0), result["point"][0].astype(int)
        (turns,) = (k for k in range(4) if np.array_equal(image, np.rot90(IMAGE, k)))
        assert np.array_equal(image[y, x], IMAGE[6, 5])
        assert result["flow"][:, 3, 3].tolist() == [[1, 0], [0, -1], [-1, 0], [0, 1]][turns]
        seen.add(turns)
    assert len(seen) == 4


def test_letterbox_fits_and_centres():
    step = T.Letterbox((41, 25), {fb.Image: 114, fb.Mask: 255})
    sample = {"image": fb.Image(IMAGE[:36]), "mask": fb.Mask(MASK[:36]), "b": fb.Boxes(BOXES[:2])}
    result = Plan.of(step, None).apply(sample, np.zeros(1, np.uint64))
    small = np.array(Image.fromarray(IMAGE[:36]).resize((25, 18), Image.Resampling.BILINEAR))
    wanted = np.pad(small, ((11, 12), (0, 0), (0, 0)), constant_values=114)
    assert np.abs(result["image"].transpose(1, 2, 0) - wanted.astype(int)).max() <= 1
    assert np.array_equal(np.flatnonzero(result["mask"][:, 0] != 255), range(11, 29))
    assert np.allclose(result["b"], BOXES[:2] / 2 + (0, 11, 0, 11))


def test_a_grey_letterbox_adds_no_class_to_a_mask():
    sample = {"image": fb.Image(IMAGE), "mask": fb.Mask(MASK)}
    result = Plan.of(T.Letterbox(50, 114), None).apply(sample, np.zeros(1, np.uint64))
    assert (result["image"][:, :6] == 114).all()
    assert np.array_equal(result["mask"], np.pad(MASK, ((6, 7), (0, 0))))
