"""Warps, random scales and SSD's crop beside torchvision's: pixels, draws and translation."""

import numpy as np
import pytest
import torch
from PIL import Image
from reference import SIZE, check_step, torchvision_sample

import forebay as fb
from forebay import transforms as T
from forebay._keyed import derive
from forebay.errors import UsageError
from forebay.media.points import Points
from forebay.transforms._draw import Draw, OperationList
from forebay.transforms._pasted.catalogue import translate

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")
Mode = v2.InterpolationMode


FILL = {tv_tensors.Image: (1, 2, 3), tv_tensors.Mask: 255, "others": 0}


@pytest.mark.parametrize(
    ("step", "levels"),
    [
        (T.RandomAffine(30, (0.2, 0.1), (0.7, 1.3), (-9, 9, -5, 5), fill=FILL), 0),
        (T.RandomAffine(0, shear=20, interpolation="bicubic", center=(0, 0)), 1),
        (T.RandomRotation(180, "bilinear", expand=True, fill=FILL), 1),
        (T.RandomPerspective(0.6, 0.8), 1),
        (T.Pad((1, 2, 3, 4), FILL), 0),
        *((T.Pad((7, 2), padding_mode=mode), 0) for mode in ("edge", "reflect", "symmetric")),
        (T.RandomZoomOut(FILL), 0),
        (T.ScaleJitter((70, 50), (0.4, 2)), 1),
        (T.RandomShortestSize((30, 70), 80), 1),
        (T.RandomResize(30, 70), 1),
    ],
    ids=str,
)
def test_a_step_is_torchvisions(step, levels):
    check_step([step], levels, count=4)


def loaded(sample, steps):
    with fb.Loader([sample], transform=steps, workers=0) as loader:
        assert " slow" not in repr(loader).split("transforms:\n")[1]
        return {name: value[0] for name, value in next(iter(loader)).items()}


def fixed_steps(library):
    return [
        library.RandomAffine((25, 25), None, (0.8, 0.8), (9, 9, -7, -7), Mode.BILINEAR, 9, (20, 9)),
        library.RandomAffine((-70, -70), shear=(12, 12), fill=None),
        library.RandomRotation((33, 33), Mode.BILINEAR, fill=200),
        library.RandomRotation((33, 33), expand=True),
        library.RandomPerspective(0, 1),
        library.Pad([3, 5], 7),
    ]


@pytest.mark.parametrize("step", fixed_steps(v1), ids=str)
def test_a_pasted_step_of_v1_gives_its_own_pixels(step):
    image = torchvision_sample()["image"]
    found = loaded({"image": fb.Image(np.array(image))}, [step])["image"]
    assert (found.int() - v2.functional.pil_to_tensor(step(image))).abs().max() <= 1


@pytest.mark.parametrize("step", fixed_steps(v2), ids=str)
def test_a_pasted_step_gives_its_own_pixels_on_tensors(step):
    steps = v2.Compose([v2.ToImage(), step])
    found, expected = loaded(torchvision_sample(), steps), steps(torchvision_sample())
    off = (found["image"].int() - expected["image"]).abs().amax(0)
    if getattr(step, "interpolation", None) == Mode.BILINEAR:
        assert off.max() <= 1
    else:
        assert (off > 0).float().mean() < 0.005
    assert (found["mask"] != expected["mask"]).float().mean() < 0.005
    for name in ("boxes", "points"):
        slack = 1 if getattr(step, "expand", False) else 1e-3
        assert (found[name] - expected[name]).abs().max() < slack


def test_a_videos_frames_share_one_draw():
    frame = v2.functional.pil_to_tensor(torchvision_sample()["image"])
    sample = {"clip": tv_tensors.Video(torch.stack([frame] * 3))}
    found = loaded(sample, [v2.RandomRotation((10, 80), Mode.BILINEAR)])["clip"]
    assert found.shape == (3, *frame.shape)
    assert (found == found[0]).all()
    assert (found[0] != frame).any()


def outcomes(step, boxes, count):
    """Our height, width and moved boxes for many samples."""
    drawn = OperationList(np.tile(SIZE, (count, 1)), [Points.of([boxes.numpy()] * count, "xyxy")])
    draw = Draw(drawn, np.arange(count), derive(1, np.arange(count)))
    step._draw(draw)
    drawn.flush()
    return np.hstack([draw.sizes, drawn.points[0].values.reshape(count, -1)])


@pytest.mark.parametrize(
    "step",
    [
        v2.RandomAffine((-10, 40), (0.3, 0.1), (0.6, 1.2), (-5, 25, -20, 0)),
        v2.RandomAffine(0, (0.04, 0.1)),
        v2.RandomRotation((-20, 60), center=(10, 30)),
        v2.RandomPerspective(0.6, 0.7),
        v2.RandomZoomOut(FILL, (1.2, 3), 0.7),
        v2.ScaleJitter((90, 40)),
        v2.RandomShortestSize([20, 33, 70], 80),
        v2.RandomResize(20, 25),
        v2.RandomIoUCrop(),
        v2.RandomIoUCrop(0.2, 0.8, 0.8, 1.5, [0.1, 0.6], 3),
    ],
    ids=lambda step: type(step).__name__,
)
def test_draws_have_torchvisions_distribution(step):
    torch.manual_seed(0)
    boxes, image, count = torchvision_sample()["boxes"], Image.new("L", SIZE[::-1]), 600
    moved = (step(image, boxes)[1] for _ in range(count))
    theirs = np.array([[*each.canvas_size, *each.flatten().tolist()] for each in moved])
    ours = outcomes(translate(step), boxes, 20_000)
    for own, other in zip(np.sort(ours.T), np.sort(theirs.T), strict=True):
        # Kolmogorov and Smirnov's distance, at a level of one in ten thousand.
        shares = [np.searchsorted(each, other + 1e-3) / len(each) for each in (own, other)]
        assert np.abs(shares[0] - shares[1]).max() < 2.25 / count**0.5


def test_a_pasted_detection_recipe_is_translated_whole():
    sample = torchvision_sample() | {"labels": torch.arange(3)}
    del sample["points"]
    steps = [v2.ToImage(), v2.RandomZoomOut(FILL), v2.RandomIoUCrop(), v2.ScaleJitter((64, 64))]
    found = loaded(sample, [*steps, v2.RandomCrop(64, 0, True), v2.SanitizeBoundingBoxes()])
    assert found["image"].shape == (3, 64, 64)
    assert len(found["boxes"]) == len(found["labels"]) == len(found["masks"])


def test_arguments_survive_translation():
    assert translate(v2.Pad([1, 2, 3, 4], FILL)) == T.Pad((1, 2, 3, 4), FILL)
    assert translate(v1.RandomPerspective(0.3, 0.2, 3, (1, 2, 3))) == T.RandomPerspective(
        0.3, 0.2, "bicubic", (1, 2, 3)
    )
    assert translate(v1.RandomAffine(5, shear=3)) == T.RandomAffine((-5, 5), shear=(-3, 3))
    assert translate(v2.RandomRotation(5, fill=FILL)) == T.RandomRotation(5, fill=FILL)


@pytest.mark.parametrize(
    "step",
    [
        v1.Pad(-2),
        v2.Pad([1, -2]),
        v2.RandomResize(20, 30, Mode.LANCZOS),
        v2.ScaleJitter((9, 9), antialias=False),
        v2.RandomShortestSize(20, interpolation=Mode.BOX),
        v2.RandomIoUCrop(max_scale=1.5),
        v2.RandomRotation(5, fill={torch.Tensor: 1}),
    ],
    ids=lambda step: type(step).__name__,
)
def test_an_argument_that_we_cannot_honour_is_not_translated(step):
    with pytest.raises(UsageError):
        translate(step)
