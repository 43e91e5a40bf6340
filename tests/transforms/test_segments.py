import numpy as np
import pytest
from making import npy, write_files

import forebay as fb
from forebay import transforms as T
from forebay.data.stores.storage import StoreReader
from forebay.errors import UsageError

LENGTHS = (1, 2, 10, 12, 60)
SIDE = 100


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Frames of noise, each with its number in its first pixel."""
    root, rng, files = tmp_path_factory.mktemp("segments"), np.random.default_rng(0), {}
    for length in LENGTHS:
        for number, frame in enumerate(rng.integers(256, size=(length, SIDE, SIDE, 3), dtype="u1")):
            frame[0, 0] = number
            files[f"{length:02}/{number}.npy"] = npy(frame)
    return fb.pack(write_files(root / "source", files), root / "pack")


def taken(data, step, length, times=1):
    """The numbers of the frames, times × frames."""
    weights = np.equal(LENGTHS, length)
    options = {"weights": weights, "epoch_size": times, "output": "numpy", "workers": 0}
    with fb.Loader(data, times, transform=step, **options) as loader:
        return next(iter(loader))[0][:, :, 0, 0, 0].astype(int)


@pytest.mark.parametrize(
    ("count", "length", "frames", "expected"),
    [
        (3, 1, 12, [2, 6, 10]),
        (3, 2, 12, [1, 2, 5, 6, 9, 10]),
        (3, 1, 10, [1, 4, 8]),
        (12, 1, 12, list(range(12))),
        (4, 1, 2, [0, 0, 1, 1]),
        (2, 6, 10, [0, 1, 2, 3, 4, 5, 4, 5, 6, 7, 8, 9]),
        (2, 3, 2, [0, 1, 1, 0, 1, 1]),
        (2, 2, 1, [0, 0, 0, 0]),
    ],
)
def test_without_chance_frames_come_from_each_segments_middle(
    data, count, length, frames, expected
):
    step = T.SegmentFrames(count, length, random=False)
    assert taken(data, step, frames, 2).tolist() == [expected] * 2


def test_each_segment_draws_by_itself_from_all_starts_that_stay_within_it(data):
    frames = taken(data, T.SegmentFrames(3, 2), 10, 150)
    assert np.array_equal(frames[:, 1::2], frames[:, ::2] + 1)
    expected = {(a, b, c) for a in (0, 1) for b in (3, 4) for c in (6, 7, 8)}
    assert set(map(tuple, frames[:, ::2].tolist())) == expected


@pytest.mark.parametrize("step", [T.SegmentFrames(3), T.RandomClip(3, 20)], ids=repr)
def test_frames_between_those_taken_are_not_read(data, monkeypatch, step):
    lengths, read = [], StoreReader.read_together
    monkeypatch.setattr(
        StoreReader, "read_together", lambda *a: lengths.extend(a[1][:, 2]) or read(*a)
    )
    taken(data, step, 60)
    assert 3 <= sum(lengths) / (SIDE * SIDE * 3) < 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0,), "count"),
        ((2, 1.5), "length"),
        ((2, 1, "no"), "True or False"),
        ((1 << 20, 2), "count times its length"),
    ],
)
def test_impossible_arguments_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        T.SegmentFrames(*arguments)
