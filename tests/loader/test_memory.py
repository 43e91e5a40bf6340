import json
import os
import re
import time

import pytest
from making import ROOT, encoded, picture, python, read_files, write_files
from outside import disk_bytes, drop_cache, resident_bytes

import forebay as fb
from forebay import transforms as T
from forebay._system.sizes import parse_size
from forebay.errors import BudgetError

BUDGET = 16_000_000


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A folder and a pack of ten times the budget. The files are padded, to load quickly."""
    root = tmp_path_factory.mktemp("large")
    image = encoded(picture(96, 96), quality=90).ljust(80_000, b"\0")
    write_files(root / "folder", {f"{n % 4}/{n}.jpg": image for n in range(2000)})
    fb.pack(root / "folder", root / "pack")
    drop_cache(root)
    if resident_bytes(root):
        pytest.skip("this file system keeps its files in memory")
    return root


def load(path, memory=BUDGET, **options):
    options = {"shuffle": True, "transform": T.RandomResizedCrop(64), "workers": 2} | options
    return fb.Loader(path, 32, memory=memory, output="numpy", **options)


MEASURE = """
    import json, sys, forebay as fb
    from outside import *
    from forebay import transforms as T
    (root, name), (options, epochs) = sys.argv[1:3], map(json.loads, sys.argv[3:])
    load = lambda **more: fb.Loader(f"{root}/{name}", 32, transform=T.RandomResizedCrop(64),
                                    memory=16_000_000, output="numpy", **options, **more)
    list(load(epoch_size=1))
    drop_cache(root)
    before, loader, used = private_bytes(), load(), []
    for _ in range(epochs):
        used.append(max(private_bytes() for _ in loader) - before + resident_bytes(root))
    print(used)
"""


@pytest.mark.parametrize(
    ("name", "options", "epochs"),
    [
        ("pack", {"shuffle": True, "workers": 8}, 8),
        ("pack", {"shuffle": False, "workers": 1}, 2),
        ("pack", {"shuffle": "blocks", "workers": 2}, 2),
        ("pack", {"weights": "balanced", "workers": 2}, 2),
        ("folder", {"shuffle": True, "workers": 2}, 2),
    ],
    ids=str,
)
def test_memory_measured_from_outside_keeps_to_the_budget(large, name, options, epochs):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")}
    used = json.loads(python(MEASURE, large, name, json.dumps(options), epochs, env=environment))
    assert 0.4 * BUDGET < max(used) <= 1.1 * BUDGET
    assert used[-1] - used[len(used) // 2] < 0.05 * BUDGET


def test_only_what_cannot_stay_is_read_again_even_by_another_loader(large):
    drop_cache(large)
    size, budget = fb.open(large / "pack").nbytes, 66_000_000
    with load(large / "pack", budget, workers=0) as loader:
        list(loader)
    with load(large / "pack", budget, workers=0, seed=1) as loader:
        before = disk_bytes()
        list(loader)
        assert (disk_bytes() - before) / size == pytest.approx(1 - budget / size, abs=0.05)


def test_an_idle_loader_stops_reading(large):
    drop_cache(large)
    with load(large / "pack") as loader:
        before, batches = disk_bytes(), iter(loader)
        next(batches)
        time.sleep(0.5)
        assert disk_bytes() - before < BUDGET


def test_a_packs_next_epoch_is_begun_before_it_is_asked_for(packed):
    with fb.Loader(packed, 50, transform=T.CenterCrop(8)) as loader:
        list(loader)
        ready, deadline = loader._engine._pipeline._ready, time.monotonic() + 30
        while 3 not in ready and time.monotonic() < deadline:
            time.sleep(0.01)
        assert ready[3].reported.tolist() == list(range(50))


def test_the_hot_set_gives_way_to_another_loader_and_comes_back(large, packed):
    drop_cache(large)
    budget, before = fb.Budget("60MB"), read_files(large / "pack").keys()
    drop_cache(large)
    with load(large / "pack", budget) as loader:
        list(loader)
        alone = resident_bytes(large)
        with fb.Loader(packed, 100, transform=T.RandomResizedCrop(224), memory=budget):
            assert resident_bytes(large) < alone - 30e6
        list(loader), list(loader)
        assert resident_bytes(large) == pytest.approx(alone, rel=0.02)
    assert read_files(large / "pack").keys() == before


@pytest.mark.parametrize("memory", [0, "1MB", "10MB"])
def test_a_budget_that_cannot_work_names_the_least_that_does(memory, tmp_path):
    files = {
        "large.jpg": encoded(picture(64, 64)).ljust(10_000_000, b"\0"),
        "small.png": encoded(picture(9, 9), "PNG"),
    }
    data = fb.pack(write_files(tmp_path / "source", files), tmp_path / "pack")
    with pytest.raises(BudgetError) as caught:
        load(data, memory)
    least = re.search(r"at least ([^:]+):", str(caught.value))[1]
    assert [len(y) for _ in range(2) for _, y in load(data, least)] == [2, 2]
    with pytest.raises(BudgetError):
        load(data, int(0.98 * parse_size("least", least)))


def test_batches_of_a_size_known_only_later_are_held_to_the_budget_too():
    data = [(picture(8, 8), 0)] * 64
    with pytest.raises(BudgetError, match="for batches"):
        list(load(data, "3MB", transform=T.Resize(400)))


def test_a_loader_that_is_dropped_gives_its_share_back(packed):
    budget = fb.Budget("40MB")
    for _ in range(3):
        loader = fb.Loader(packed, 100, transform=T.RandomResizedCrop(224), memory=budget)
        with pytest.raises(BudgetError, match="other users of the budget"):
            fb.Loader(packed, 100, transform=T.RandomResizedCrop(224), memory=budget)
        del loader


def test_one_large_sample_makes_a_pool_give_way_and_is_no_reason_to_refuse():
    import torch

    budget, data = fb.Budget("16MB"), [bytes(1_000_000)] + [b"small"] * 63
    with fb.Pool(budget) as pool, fb.Loader(data, 64, memory=budget, workers=0) as loader:
        handles = [pool.put(torch.zeros(250_000)) for _ in range(20)]
        assert list(loader) == [data]
        assert "disk" in {handle.tier for handle in handles}


def named_budget(job, memory):
    with pytest.raises(BudgetError) as caught:
        job(memory)
    return parse_size("least", re.search(r"at least ([^:]+):", str(caught.value))[1])


def test_the_named_budget_allows_for_what_a_running_loader_takes_of_it(packed):
    def job(memory):
        budget, crop = fb.Budget(memory), T.RandomResizedCrop(224)
        with load(packed, budget, transform=crop) as training:
            next(batches := iter(training))
            with load(packed, budget, transform=crop) as validation:
                return len(next(iter(validation))[1]), len(next(batches)[1])

    assert job(named_budget(job, "20MB")) == (32, 32)


def test_soft_labels_count_in_the_budget(packed):
    def job(memory):
        transform = [T.RandomResizedCrop(8), T.ToTensor(), T.MixUp(num_classes=100_000)]
        with load(packed, memory, transform=transform) as loader:
            return next(iter(loader))[1]

    least = named_budget(job, BUDGET)
    assert 3 * job(least).nbytes < least


def test_the_named_budget_allows_for_random_sizes_that_are_rare(packed):
    def job(memory):
        transform = [T.RandomResize(100, 600), T.ColorJitter(0.4), T.RandomResizedCrop(8)]
        with load(packed, memory, transform=transform, epoch_size=256) as loader:
            return sum(len(labels) for _, labels in loader)

    assert job(named_budget(job, 0)) == 256
