from collections import namedtuple

import numpy as np
import pytest
import torch
from making import picture
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.errors import UsageError


def test_a_batch_is_uint8_images_and_int64_labels(packed):
    x, y, index = next(iter(fb.Loader(packed, 4, transform=T.CenterCrop(50), with_index=True)))
    assert (x.shape, x.dtype, x.is_contiguous()) == ((4, 3, 50, 50), torch.uint8, True)
    assert (y.dtype, index.tolist()) == (torch.int64, [0, 1, 2, 3])


def test_images_of_unequal_size_come_as_a_list(packed):
    x, _ = next(iter(fb.Loader(packed, 3)))
    assert all(np.array_equal(x[n].permute(1, 2, 0), packed[n][0]) for n in range(3))


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1:, 0], lambda x: x.numpy()[::2].T])
@pytest.mark.parametrize("tail", [[], [lambda x: x]])
def test_whatever_the_caller_keeps_of_a_batch_stays_as_it_was(packed, keep, tail):
    kept, copies = [], []
    with fb.Loader(packed, 10, transform=[T.RandomResizedCrop(128), *tail]) as loader:
        for x, _ in loader:
            kept.append(keep(x))
            copies.append(np.array(np.asarray(kept[-1])))
    assert all(map(np.array_equal, kept, copies))


def test_memory_that_the_caller_lets_go_is_reused(packed, monkeypatch):
    from forebay.memory import blocks

    made, map_pages = [], blocks.map_pages
    monkeypatch.setattr(blocks, "map_pages", lambda n: (made.append(n), map_pages(n))[1])
    loader = fb.Loader(packed, 10, transform=T.RandomResizedCrop(128), workers=2)
    assert sum(len(x) for _ in range(5) for x, _ in loader) == 515
    assert len(made) <= 8


Sample = namedtuple("Sample", "features target")


def test_batches_of_any_data_set_have_the_shape_of_its_samples():
    samples = [
        {
            "pair": Sample(torch.full((2,), n, dtype=torch.bfloat16), n / 2),
            "name": f"n{n}",
            "tokens": list(range(n + 1)),
            "picture": Image.fromarray(picture(5, 6)),
            "flag": n == 1,
        }
        for n in range(2)
    ]
    (batch,) = fb.Loader(samples, 2)
    assert batch["pair"].features.tolist() == [[0, 0], [1, 1]]
    assert batch["pair"].target.tolist() == [0, 0.5]
    assert batch["name"] == ["n0", "n1"]
    assert [tokens.tolist() for tokens in batch["tokens"]] == [[0], [0, 1]]
    assert batch["picture"].shape == (2, 3, 5, 6)
    assert batch["flag"].dtype == torch.bool


def test_a_transform_that_works_in_place_leaves_the_data_set_alone():
    x = torch.zeros(4, 3)
    ((batch, _),) = fb.Loader(
        torch.utils.data.TensorDataset(x, x), 4, transform=lambda x: x.add_(1)
    )
    assert (batch.sum(), x.sum()) == (12, 0)


def test_workers_leave_the_callers_torch_threads_alone():
    before = torch.get_num_threads()
    (counts,) = fb.Loader(range(4), 4, transform=lambda _: torch.get_num_threads(), workers=2)
    assert (counts.tolist(), torch.get_num_threads()) == ([1] * 4, before)


def test_batches_go_to_the_device(packed):
    x, y = next(iter(fb.Loader(packed, 2, transform=T.CenterCrop(8), device="meta")))
    assert x.device.type == y.device.type == "meta"


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"shuffle": "yes"},
        {"workers": -1},
        {"seed": 1.5},
        {"output": "jax"},
        {"device": "cuda:99"},
        {"device": "meta", "output": "numpy"},
        {"weights": [1, 2]},
        {"weights": np.zeros(103)},
        {"weights": "balanced", "shuffle": "blocks"},
        {"on_error": "ignore"},
        {"max_errors": 3},
        {"timeout": 5, "workers": 0},
        {"uneven": "drop"},
        {"rank": 0},
        {"rank": 2, "world_size": 2},
        {"memory": "lots"},
    ],
    ids=str,
)
def test_an_option_that_cannot_take_effect_raises_at_once(packed, options):
    with pytest.raises(UsageError):
        fb.Loader(packed, **options)
