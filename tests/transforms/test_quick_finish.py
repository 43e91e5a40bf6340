"""`Plan.finish_quickly` is a shortcut, and gives just what `Plan.finish` gives."""

import numpy as np
import pytest
from making import picture

import forebay as fb
from forebay import transforms as T
from forebay.transforms._plan import Plan

BOXES = np.array([[1, 2, 9, 8], [20, 15, 38, 29], [30, 1, 39, 6]], np.float32)


def detection(number):
    return {
        "image": fb.Image(picture(30, 40, number)),
        "boxes": fb.Boxes(BOXES[: number % 4]),
        "labels": np.arange(number % 4),
    }


def pose(number):
    points = fb.Keypoints(BOXES.reshape(3, 2, 2)[: 1 + number % 3], flip_pairs=[(0, 1)])
    return {"image": fb.Image(picture(30, 40, number)), "points": points}


@pytest.mark.parametrize(
    ("make", "last"), [(detection, []), (detection, [T.SanitizeBoundingBoxes()]), (pose, [])]
)
def test_the_shortcut_gives_the_same_batches(make, last, tmp_path, monkeypatch):
    data = fb.pack([make(number) for number in range(12)], tmp_path / "pack")
    transform = [T.RandomCrop(16), T.RandomHorizontalFlip(), *last]
    original, taken = Plan.finish_quickly, []

    def record(*arguments):
        taken.append(original(*arguments))
        return taken[-1]

    def batches(shortcut):
        monkeypatch.setattr(Plan, "finish_quickly", shortcut)
        with fb.Loader(data, 4, transform=transform, seed=1, output="numpy", workers=0) as loader:
            return list(loader)

    np.testing.assert_equal(batches(record), batches(lambda *_: None))
    assert len(taken) == 12
    assert None not in taken
