"""Pasted steps for batches have their originals' distributions."""

import operator

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp

import forebay as fb
from forebay import transforms as T

v2 = pytest.importorskip("torchvision.transforms.v2")
timm = pytest.importorskip("timm.data")

X, Y = torch.arange(6.0)[:, None, None, None].expand(6, 3, 15, 20), torch.arange(6)
STEPS = {
    "MixUp": v2.MixUp(alpha=0.4, num_classes=6),
    "CutMix": v2.CutMix(num_classes=6),
    "either": v2.RandomChoice([v2.CutMix(num_classes=6), v2.MixUp(num_classes=6)], [1, 3]),
    "timm": timm.Mixup(0.8, 1.0, num_classes=6),
    "timm, by pairs": timm.Mixup(0.8, 1.0, prob=0.7, mode="pair", num_classes=6),
    "timm, each": timm.Mixup(0, 0, (0.2, 0.8), mode="elem", label_smoothing=0, num_classes=6),
    "timm, uncorrected": timm.Mixup(0, 1.0, correct_lam=False, num_classes=6),
}


def facts(x, y):
    return [
        y[1, 1],
        y[1, 4],
        y[1, 0],
        y[1, 1] - y[2, 2],
        y[1, 1] - y[4, 4],
        x[1].mean(),
        x[1].std(),
        x[1, 0, 0, 0],
    ]


@pytest.mark.parametrize("name", STEPS)
def test_shares_partners_and_patches_are_distributed_as_the_originals(name):
    torch.manual_seed(0)
    np.random.seed(0)
    step, data = STEPS[name], list(zip(X, Y.tolist(), strict=True))
    with fb.Loader(data, 6, transform=step, epoch_size=6 * 500, workers=0) as loader:
        assert "slow, is not" not in repr(loader)
        ours = np.round([facts(*batch) for batch in loader], 4)
    theirs = np.round([facts(*step(X.clone(), Y)) for _ in range(500)], 4)
    assert ks_2samp(ours, theirs).pvalue.min() > 1e-3


def test_timms_mixup_can_be_turned_off_and_follows_a_pasted_pipeline(packed):
    mixup = timm.Mixup(0.8, 1.0, num_classes=5, label_smoothing=0)
    mixup.mixup_enabled = False
    steps = [v2.Compose([v2.RandomCrop(8), v2.ToImage()]), T.ToTensor(), mixup]
    _, y = next(iter(fb.Loader(packed, 4, transform=steps)))
    assert y.tolist() == [[1, 0, 0, 0, 0]] * 4


def test_timms_mixup_stops_with_the_next_loop_whatever_was_made_ahead():
    mixup, data = timm.Mixup(8, 0, num_classes=6, label_smoothing=0), list(zip(X, Y, strict=True))
    with fb.Loader(data, 2, transform=mixup, workers=2) as loader:
        assert all(y.max() < 1 for _, y in loader)
        mixup.mixup_enabled = False
        assert torch.cat([y for _, y in loader]).tolist() == torch.eye(6).tolist()


def test_a_batch_that_a_choice_leaves_unmixed_has_soft_labels_too():
    step = v2.RandomChoice([v2.MixUp(num_classes=6), v2.Identity()])
    with fb.Loader(list(zip(X, Y, strict=True)), 6, transform=step, epoch_size=6 * 20) as loader:
        labels = torch.stack([y for _, y in loader])
    assert (labels.shape, labels.dtype) == ((20, 6, 6), torch.float32)
    assert 0 < sum(torch.equal(y, torch.eye(6)) for y in labels) < 20


@pytest.mark.parametrize(
    "step",
    [timm.FastCollateMixup(), timm.Mixup(0, 0), v2.RandomOrder([v2.MixUp(), v2.CutMix()])],
)
def test_an_untranslated_step_for_batches_is_refused_at_once(step):
    with pytest.raises(fb.errors.UsageError, match="mixes whole batches"):
        fb.Loader(list(zip(X, Y, strict=True)), 6, transform=step)


def default_target(batch):
    return batch["target"]


@pytest.mark.parametrize("getter", [default_target, operator.itemgetter("target")])
def test_a_pasted_labels_getter_is_used_whatever_its_name(getter):
    data = [{"image": fb.Image(x), "label": 0, "target": y} for x, y in zip(X, Y, strict=True)]
    step = v2.MixUp(num_classes=6, labels_getter=getter)
    batch = next(iter(fb.Loader(data, 6, transform=step)))
    assert (batch["target"].shape, batch["label"].shape) == ((6, 6), (6,))
