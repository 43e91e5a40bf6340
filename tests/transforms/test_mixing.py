import numpy as np
import pytest

import forebay as fb
from forebay import transforms as T
from forebay.errors import DataError, UsageError

# Each image is filled with its class, so a mixed image's mean follows from its soft label.
FLAT = [(np.full((12, 16, 3), 40 * (n % 5), np.uint8), n % 5) for n in range(40)]
BOTH = T.RandomChoice([T.MixUp(num_classes=5), T.CutMix(num_classes=5)])


def epoch(data, transform, size=8, **options):
    with fb.Loader(data, size, transform=transform, output="numpy", **options) as loader:
        return list(loader)


def test_soft_labels_say_how_much_of_each_image_is_there():
    kinds = set()
    for x, y in epoch(FLAT, [T.ToTensor(), BOTH], epoch_size=400):
        assert (y.shape, y.dtype) == ((8, 5), np.float32)
        assert y.sum(1) == pytest.approx(1)
        assert x.mean((1, 2, 3)) * 255 == pytest.approx(y @ (40 * np.arange(5)), abs=1e-2)
        kinds.add(len(np.unique(x[1])))
    assert kinds == {1, 2}


def test_shares_follow_the_beta_distribution():
    batches = epoch(FLAT, [T.ToTensor(), T.MixUp(alpha=0.2, num_classes=5)], 5, epoch_size=3000)
    shares = np.array([y[1, 1] for _, y in batches])
    assert (shares.mean(), shares.var()) == pytest.approx((0.5, 1 / (4 * 1.4)), abs=0.04)


def test_a_pack_knows_its_classes_and_mixes_alike_with_any_workers_and_after_a_resume(packed):
    steps = [T.RandomCrop(16), T.ToTensor(), T.RandomChoice([T.MixUp(), T.CutMix()])]
    expected = epoch(packed, steps, shuffle=True, workers=0)
    assert expected[0][1].shape == (8, 5)
    with fb.Loader(packed, 8, transform=steps, shuffle=True, output="numpy", workers=2) as loader:
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        np.testing.assert_equal(list(loader), expected[1:])


def test_dicts_and_bytes_can_be_cut():
    data = [{"image": fb.Image(x), "label": y, "id": 7} for x, y in FLAT]
    batch = epoch(data, T.CutMix(num_classes=5))[0]
    assert (batch["image"].dtype, batch["id"].tolist()) == (np.uint8, [7] * 8)
    assert batch["image"].mean((1, 2, 3)) == pytest.approx(batch["label"] @ (40 * np.arange(5)))


@pytest.mark.parametrize(
    ("data", "steps", "error", "words"),
    [
        (FLAT, [T.MixUp(num_classes=5)], UsageError, "ToTensor"),
        (FLAT, [T.CutMix()], UsageError, "num_classes"),
        (FLAT, [T.CutMix(num_classes=3)], DataError, "from 0 to 2"),
        ([(fb.Image(x), fb.Mask(x[..., 0])) for x, _ in FLAT], [T.CutMix()], UsageError, "masks"),
        ([(x[y:], y) for x, y in FLAT], [T.CutMix(num_classes=5)], UsageError, "one size"),
    ],
)
def test_what_cannot_be_mixed_is_named(data, steps, error, words):
    with pytest.raises(error, match=words):
        epoch(data, steps)
