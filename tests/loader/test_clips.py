import shutil

import numpy as np
import pytest
from making import damage_record, epoch_indices, flow_tree

import forebay as fb
from forebay import transforms as T
from forebay.data.stores.storage import StoreReader
from forebay.errors import DataError, ForebayWarning, UsageError


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("clips")


@pytest.fixture(scope="module")
def videos(root):
    """As the loader gives them: frames×2×40×50."""
    made = flow_tree(root / "source", {"a/ten": 10, "b/eleven": 11, "b/long": 60, "c/nine": 9})
    fb.pack(root / "source", root / "pack")
    return [video.transpose(0, 3, 1, 2) for video in made.values()]


def clips(root, transform, index, count=1):
    weights = np.arange(4) == index
    loader = fb.Loader(
        root / "pack", count, transform=transform, weights=weights, epoch_size=count, output="numpy"
    )
    return next(iter(loader))[0]


@pytest.mark.parametrize(("index", "starts"), [(0, [0]), (1, [0, 1])])
def test_a_clip_is_any_window_of_one_video(root, videos, index, starts):
    found = {clip.tobytes() for clip in clips(root, T.RandomClip(10), index, 40)}
    assert found == {videos[index][start : start + 10].tobytes() for start in starts}


def test_a_short_video_is_named_and_can_be_skipped_or_padded(root, videos):
    with pytest.raises(DataError, match=r"c/nine in .* has 9 frames, and a clip spans 10"):
        epoch_indices(root / "pack", transform=T.RandomClip(10))
    with pytest.warns(ForebayWarning, match="c/nine"):
        assert epoch_indices(root / "pack", transform=T.RandomClip(10), on_error="skip") == [
            [0, 1, 2]
        ]
    (padded,) = clips(root, T.CenterClip(6, 2, pad_if_needed=True), 3)
    assert np.array_equal(padded, videos[3][[0, 2, 4, 6, 8, 8]])


def test_frames_share_one_crop_and_a_flip_negates_u(root, videos):
    transform = [
        T.CenterClip(3, 4),
        T.RandomCrop((39, 49)),
        T.RandomHorizontalFlip(),
        T.StackFrames(),
    ]
    clip, expected = videos[2][25:34:4], set()
    for top, left in np.ndindex(2, 2):
        crop = clip[..., top : top + 39, left : left + 49]
        expected |= {crop.tobytes(), (crop[..., ::-1] * np.float32([[[-1]], [[1]]])).tobytes()}
    found = clips(root, transform, 2, 100)
    assert (found.shape, found.dtype) == ((100, 6, 39, 49), np.float32)
    assert {stack.tobytes() for stack in found} == expected


@pytest.mark.parametrize(
    "between", [[], [lambda x: x], [T.StackFrames()], [T.CenterCrop((40, 50))]]
)
def test_resizing_scales_u_and_v_wherever_it_stands(root, videos, between):
    from PIL import Image

    (found,) = clips(
        root,
        [T.CenterClip(2), *between, T.Resize((20, 10)), T.RandomHorizontalFlip(1)],
        0,
    )
    planes = videos[0][4:6].reshape(4, 40, 50)
    expected = np.stack(
        [Image.fromarray(plane).resize((10, 20), Image.Resampling.BILINEAR) for plane in planes]
    )
    assert np.allclose(
        found.reshape(4, 20, 10),
        expected[..., ::-1] * np.reshape([-0.2, 0.5] * 2, (4, 1, 1)),
        atol=1e-5,
    )


@pytest.mark.parametrize("mean", [[1, 2], [1, 2, 1, 2]])
def test_normalize_takes_a_mean_for_each_channel_of_a_frame_or_of_the_stack(root, videos, mean):
    (found,) = clips(root, [T.CenterClip(2), T.StackFrames(), T.Normalize(mean, 2)], 0)
    assert np.allclose(
        found, (videos[0][4:6].reshape(4, 40, 50) - np.reshape([1, 2, 1, 2], (4, 1, 1))) / 2
    )


def test_without_a_clip_whole_videos_come_as_a_list(root, videos):
    ((x, y),) = fb.Loader(root / "pack", 4, output="numpy")
    assert all(map(np.array_equal, x, videos))
    assert y.tolist() == [0, 1, 1, 2]


def test_a_clip_is_one_read_of_just_its_frames(root, videos, monkeypatch):
    lengths, read = [], StoreReader.read_together
    monkeypatch.setattr(
        StoreReader, "read_together", lambda *a: lengths.extend(a[1][:, 2]) or read(*a)
    )
    epoch_indices(root / "pack", transform=T.RandomClip(3), workers=0)
    assert len(lengths) == 4
    assert max(lengths) < 3.2 * videos[0][0].nbytes


def test_a_damaged_frame_is_noticed(root, videos, tmp_path):
    damage_record(shutil.copytree(root / "pack", tmp_path / "pack"), 0)
    with pytest.raises(DataError, match=r"a/ten in .* checksum"):
        epoch_indices(tmp_path / "pack", transform=T.CenterClip(9))


def test_a_clip_needs_videos_and_comes_before_callables(root, videos, packed):
    with pytest.raises(UsageError, match="needs a pack of videos"):
        fb.Loader(packed, transform=T.RandomClip(2))
    with pytest.raises(UsageError, match="before"):
        fb.Loader(root / "pack", transform=[abs, T.RandomClip(2)])
