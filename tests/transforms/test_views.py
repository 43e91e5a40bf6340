import numpy as np
import pytest
import torch
from making import flow_tree

import forebay as fb
from forebay import transforms as T
from forebay.errors import DataError, UsageError


def first(data, transform, size=6, **options):
    with fb.Loader(
        data, size, transform=transform, epoch_size=size, workers=0, **options
    ) as loader:
        return next(iter(loader))[0]


def test_views_equal_those_of_the_whole_image(packed, folder):
    views = T.Views(*[[T.RandomResizedCrop(24), T.RandomHorizontalFlip()]] * 2, T.RandomCrop(9))
    transform = [T.RandomCrop(80), views, T.ToTensor()]
    found = first(packed, transform)
    assert [tuple(view.shape) for view in found] == [(6, 3, 24, 24)] * 2 + [(6, 3, 9, 9)]
    assert not torch.equal(found[0], found[1])
    for other in (folder, list(packed)):
        assert all(map(torch.equal, found, first(other, transform)))


def test_steps_around_views_draw_the_same_for_all_and_callables_get_their_own_copy(packed):
    for data in (packed, list(packed)):
        one, other = first(data, [T.RandomCrop(20), T.Views(lambda x: x.add_(1), [])])
        assert torch.equal(one, other + 1)


def test_ten_crops_are_torchvisions(packed):
    whole = first(packed, T.Resize((31, 40)))
    corners = (0, 0), (0, 20), (15, 0), (15, 20), (8, 10)
    crops = [
        side[..., y : y + 16, x : x + 20] for side in (whole, whole.flip(3)) for y, x in corners
    ]
    for data in (packed, list(packed)):
        assert torch.equal(
            first(data, [T.Resize((31, 40)), T.TenCrop((16, 20))]), torch.stack(crops, 1)
        )
    with pytest.raises(DataError, match="too small for a TenCrop"):
        first(packed, T.TenCrop(200))


def test_uniform_clips_span_the_video_and_go_with_crops_and_views(tmp_path):
    videos = flow_tree(tmp_path / "flow", {"a/1": 11, "a/2": 6}, 12, 14)
    data = fb.pack(tmp_path / "flow", tmp_path / "pack")
    long, short = (torch.tensor(video).permute(0, 3, 1, 2) for video in videos.values())
    found = first(data, T.UniformClips(3, 3), 2)
    assert torch.equal(found[0], torch.stack([long[start : start + 3] for start in (0, 4, 8)]))
    assert torch.equal(found[1], torch.stack([short[start : start + 3] for start in (0, 1, 3)]))
    crops = first(data, [T.UniformClips(3, 2), T.TenCrop(8), T.StackFrames()], 2)
    assert crops.shape == (2, 20, 6, 8, 8)
    assert torch.equal(crops[0, 15, 0], -long[8, 0].flip(1)[:8, :8])
    slow, fast = first(data, T.Views(T.CenterClip(2, 4), T.CenterClip(1)), 2)
    assert np.array_equal(slow[0], long[[3, 7]])
    assert np.array_equal(fast[0], long[[5]])


def test_views_inside_views_are_refused(packed):
    with pytest.raises(UsageError, match="only one Views"):
        first(packed, T.Views([T.Views([])]))
