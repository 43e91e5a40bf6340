"""Whatever has the image's height and width moves with it, or the transform is refused."""

import io
import itertools

import numpy as np
import pytest
import torch
from making import picture
from PIL import Image, ImageFilter, ImageOps

import forebay as fb
from forebay import transforms as T
from forebay.errors import DataError, UsageError

NOISE = np.random.default_rng(0).integers(0, 256, (40, 52, 3), np.uint8)
MASK = NOISE[..., 0]
MIRROR = T.RandomHorizontalFlip(1)
HALVES = np.zeros((32, 32, 3), np.uint8)
HALVES[:16, :16] = HALVES[16:, 16:] = 255
SPOT = np.zeros((64, 64, 3), np.uint8)
SPOT[9:12, 20:22] = 200
IMAGES = {"noise": NOISE, "halves": HALVES, "spot": SPOT, "photo": picture(96, 128)}


def batch_of(data, transform):
    with fb.Loader(data, 2, transform=transform, workers=0, output="numpy") as loader:
        return next(iter(loader))


@pytest.fixture(params=["packed", "unpacked"])
def stored(request, tmp_path):
    paths = (tmp_path / str(number) for number in itertools.count())
    return lambda data: fb.pack(data, next(paths)) if request.param == "packed" else data


@pytest.mark.parametrize(
    "sample",
    [
        (NOISE, MASK),
        (NOISE, MASK[..., None]),
        (Image.fromarray(NOISE), Image.fromarray(MASK)),
        (torch.tensor(NOISE).permute(2, 0, 1), torch.tensor(MASK).long()[None]),
        (fb.Image(NOISE), np.float32(MASK)),
    ],
)
def test_one_unmarked_plane_moves_as_a_mask(stored, sample):
    steps = [T.RandomCrop(30), lambda x: x, MIRROR, T.Resize(19, "nearest")]
    x, y = batch_of(stored([sample] * 2), steps)
    assert y.dtype == np.asarray(sample[1]).dtype
    assert np.array_equal(x[:, 0], y.reshape(2, 19, 19))


def test_depth_follows_in_every_view_of_a_dict(stored):
    data = stored([{"image": fb.Image(NOISE), "extra": {"depth": MASK / 2}}] * 2)
    views = batch_of(data, T.Views([], [MIRROR], [T.TenCrop(8)]))
    for batch in (batch_of(data, T.RandomCrop(8)), *views):
        assert np.array_equal(batch["image"][..., 0, :, :] / 2, batch["extra"]["depth"])


def test_a_field_that_is_attached_to_a_pack_follows(tmp_path):
    data = fb.pack([{"image": fb.Image(NOISE)}] * 2, tmp_path / "pack")
    batch = batch_of(data.with_field("depth", np.stack([MASK] * 2)), T.RandomCrop(8))
    assert np.array_equal(batch["image"][:, 0], batch["depth"])


@pytest.mark.parametrize(
    ("sample", "remedy"),
    [
        ((NOISE, NOISE), "item 1 .*\n.* both as fb.Image"),
        ((MASK, MASK), "item 1 .*\n.*fb.Mask"),
        ({"image": fb.Image(NOISE), "motion": np.float32(NOISE[..., :2])}, "'motion'.*\n.*fb.Flow"),
        ((fb.Image(NOISE), {"boxes": [[1, 2, 8, 9]]}), "fb.Boxes"),
        ((np.float32(NOISE[..., :2]), 0), "fb.Flow"),
    ],
)
def test_what_could_move_in_several_ways_is_refused_only_if_the_image_moves(stored, sample, remedy):
    data = stored([sample] * 2)
    batch_of(data, T.ToTensor())
    with pytest.raises(UsageError, match=remedy):
        batch_of(data, MIRROR)


@pytest.mark.parametrize(
    "target",
    [[{"bbox": [1, 2, 8, 9]}], {"bbox": np.array([1, 2, 8, 9])}, {"keypoints": [[[3, 4], [5, 6]]]}],
)
def test_unmarked_points_are_found_in_any_nesting(target):
    with pytest.raises(UsageError, match=r"behind.\nGive that field as fb.(Boxes|Keypoints)"):
        batch_of([(NOISE, target)], MIRROR)


def test_the_input_alone_may_be_shrunk_by_a_function_of_input_and_target():
    pair = (torch.from_numpy(NOISE).permute(2, 0, 1),) * 2
    with pytest.raises(UsageError, match="may resize the image alone"):
        batch_of([pair], lambda x: x[:, ::2, ::2])
    x, y = batch_of([pair], lambda x, y: (x[:, ::2, ::2], y))
    assert np.array_equal(x[0, 0], MASK[::2, ::2])
    assert np.array_equal(y[0, 0], MASK)


def test_an_unmarked_mask_is_not_left_out_of_a_mix():
    with pytest.raises(UsageError, match="cannot mix masks"):
        batch_of([(NOISE, 1, MASK)] * 2, T.CutMix(num_classes=2))


def as_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=20)
    return Image.open(file)


def erase(x):
    x[:, 5:25, 5:21] = 0
    return x


MOVES = {
    "flip": lambda x: x.flip(-1),
    "flip and scale": lambda x: x.flip(-2) / 255,
    "crop": lambda x: x[..., 8:],
    "roll": lambda x: x.roll(7, -1),
    "one pixel": lambda x: x.roll(1, -2),
    "rotate": T.OnPIL(lambda image: image.rotate(10, Image.Resampling.BILINEAR)),
    "zoom": T.OnPIL(lambda image: image.resize(image.size, box=(4, 4, 30, 30))),
}
COLOURS = {
    "invert": lambda x: 255 - x,
    "gamma": lambda x: (x / 255) ** 3,
    "channels": lambda x: x.flip(0),
    "one channel": lambda x: x[1:2],
    "threshold": lambda x: (x > 128).float(),
    "noise": lambda x, rng: x + torch.from_numpy(rng.normal(0, 200, x.shape)),
    "erase": erase,
    "black": lambda x: x * 0,
    "solarize": T.OnPIL(ImageOps.solarize),
    "blur": T.OnPIL(lambda image: image.filter(ImageFilter.GaussianBlur(3))),
    "edges": T.OnPIL(lambda image: image.filter(ImageFilter.FIND_EDGES)),
    "jpeg": T.OnPIL(as_jpeg),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("name", IMAGES)
def test_a_function_that_moves_only_the_image_is_refused(name, move):
    image = IMAGES[name]
    others = fb.Mask(image[..., 0]), image[..., 0], {"boxes": fb.Boxes([[1, 2, 8, 9]])}
    for other in (*others, fb.Image(image), fb.Keypoints([[3, 4]])):
        with pytest.raises(UsageError, match="behind"):
            batch_of([(fb.Image(image), other)], MOVES[move])


@pytest.mark.parametrize("change", COLOURS)
@pytest.mark.parametrize("name", IMAGES)
def test_a_function_that_changes_only_colours_runs_as_it_does_without_a_mask(name, change):
    image = IMAGES[name]
    x, y = batch_of([(fb.Image(image), fb.Mask(image[..., 0]))], COLOURS[change])
    assert np.array_equal(x, batch_of([(fb.Image(image), 0)], COLOURS[change])[0])
    assert np.array_equal(y[0], image[..., 0])


@pytest.mark.parametrize("move", ["flip", "crop", "roll"])
def test_a_function_of_the_whole_sample_must_move_every_field(stored, move):
    def only_image(sample):
        return sample | {"image": MOVES[move](sample["image"])}

    for other in (fb.Mask(MASK), MASK, fb.Boxes([[1, 2, 8, 9]])):
        with pytest.raises(UsageError, match=r"left .*'other'.* behind"):
            batch_of(stored([{"image": fb.Image(NOISE), "other": other}]), only_image)
    with pytest.raises(UsageError, match="left 'depth' behind"):
        batch_of([{"image": torch.tensor(NOISE).permute(2, 0, 1), "depth": MASK}], only_image)
    for mask in (MASK, np.zeros_like(MASK)):
        x, y = batch_of(stored([(NOISE, mask)]), lambda x, y: (MOVES[move](x), MOVES[move](y)))
        assert np.array_equal(y, x[:, 0] * mask.any())


def test_a_function_of_the_whole_sample_may_resize_or_pad_what_stays_aligned():
    image = IMAGES["photo"]
    halved, _ = batch_of([(image, fb.Mask(image[..., 0]))], [MIRROR, lambda x, y: (x[:, ::2], y)])
    data = [(image, fb.Boxes([[1, 2, 8, 9]]))]
    padded, _ = batch_of(data, lambda x, boxes: (torch.nn.functional.pad(x, (0, 9, 0, 4)), boxes))
    assert (halved.shape[2:], padded.shape[2:]) == ((48, 128), (100, 137))


def test_a_function_may_reshape_a_series_beside_its_target():
    series = np.float32(MASK)
    x, y = batch_of([(series, series)], lambda x: x.T[:3])
    assert np.array_equal(x[0], series.T[:3])
    assert np.array_equal(y[0], series)


def test_a_volume_keeps_its_axes(stored):
    volume = np.random.default_rng(0).random((12, 10, 8), np.float32)
    labels = np.uint8(volume > 0.5)
    for target in (labels, 1):
        for transform in (lambda x: x, lambda x: x.numpy()):
            assert np.array_equal(batch_of(stored([(volume, target)]), transform)[0][0], volume)
    for data in (stored([(volume, fb.Mask(labels))]), [(fb.Image(volume), fb.Mask(labels))]):
        x, y = batch_of(data, MIRROR)
        assert np.array_equal(x[0], volume[..., ::-1])
        assert np.array_equal(y[0], labels[..., ::-1])
    bands, _ = batch_of(stored([(volume, labels[..., 0])]), lambda x: x)
    assert bands.shape == (1, 8, 12, 10)


def test_boxes_in_fractions_are_refused(tmp_path, monkeypatch):
    data = [(fb.Image(NOISE), fb.Boxes([[0.5, 0.5, 0.4, 1]], "cxcywh"))]
    with pytest.raises(DataError, match="fractions of the image"):
        fb.pack(data, tmp_path / "pack")
    with monkeypatch.context() as patch:  # Earlier releases packed them.
        patch.setattr("forebay.media.annotations.check_pixels", lambda boxes: None)
        older = fb.pack(data, tmp_path / "older")
    for source in (data, older):
        with pytest.raises(DataError, match="fractions of the image"):
            batch_of(source, T.SanitizeBoundingBoxes())
    assert batch_of([(NOISE, fb.Boxes([[0, 0, 1, 1]]))], MIRROR)[1][0].tolist() == [[51, 0, 52, 1]]


@pytest.mark.parametrize("before", [[], [T.ToTensor()], [T.ToTensor(), MIRROR], [lambda x: x]])
@pytest.mark.parametrize("normalize", [T.Normalize(120, 60), T.Normalize(0, 255)])
def test_a_mean_or_std_for_pixels_up_to_255_is_refused(stored, before, normalize):
    with pytest.raises(UsageError, match="Divide its mean and std by 255"):
        batch_of(stored([(fb.Image(NOISE), 0)]), [*before, normalize])


def test_such_a_mean_is_refused_for_levels_that_the_user_has_scaled():
    normalize, scaled = T.Normalize(120, 60), np.float32(NOISE / 255)
    for image, before in ((scaled, []), (NOISE, [T.ToTensor(), lambda x: x.flip(0)])):
        with pytest.raises(UsageError, match="Divide its mean and std by 255"):
            batch_of([(image, 0)], [*before, normalize])
    for dark in (np.float32(NOISE > 128), np.float32(NOISE / 256)):
        x, _ = batch_of([(dark, 0)], normalize)
        np.testing.assert_allclose(x[0, 0], dark[..., 0] / 60 - 2, atol=1e-6)


def test_floats_up_to_255_take_such_a_mean(stored):
    x, _ = batch_of(stored([(fb.Image(NOISE), 0)]), [lambda x: x.float(), T.Normalize(120, 60)])
    np.testing.assert_allclose(x[0, 0], MASK / 60 - 2, atol=1e-6)
