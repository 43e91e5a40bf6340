import json
import shutil

import numpy as np
import pytest
from making import ROOT, damage_record, image_folder

import forebay as fb
from forebay import transforms as T
from forebay.errors import DataError


def make(data, batch_size=10, **options):
    options = {"shuffle": True, "transform": T.RandomResizedCrop(8)} | options
    return fb.Loader(data, batch_size, with_index=True, output="numpy", **options)


def samples(batches):
    return [
        (int(i), image.tobytes())
        for x, _, index in batches
        for image, i in zip(x, index, strict=True)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": False},
        {"shuffle": "blocks"},
        {"weights": "balanced"},
        {"epoch_size": 45},
        {"drop_last": True},
    ],
    ids=str,
)
def test_a_resume_from_any_batch_gives_the_rest_and_three_more_epochs(packed, options):
    loader = make(packed, **options)
    list(loader)
    states, batches = [loader.state_dict()], []
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
    states.append(loader.state_dict())
    later = [samples(loader) for _ in range(3)]
    for taken, state in enumerate(states):
        resumed = make(packed, workers=taken % 4, memory=f"{8 + taken}MB", **options)
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert resumed.state_dict() == state
        if taken <= len(batches):  # The last state is from after the loop had ended.
            assert samples(resumed) == samples(batches[taken:])
        assert [samples(resumed) for _ in range(3)] == later


def test_a_run_goes_on_with_other_ranks_and_another_batch_size(packed):
    expected = samples(make(packed))
    first = make(packed, 6, rank=1, world_size=2)
    for step, _ in enumerate(first):
        if step == 2:
            break
    ranks = [make(packed, 4, rank=rank, world_size=3) for rank in range(3)]
    for loader in ranks:
        loader.load_state_dict(first.state_dict())
    assert samples(batch for step in zip(*ranks, strict=True) for batch in step) == expected[36:]


def test_set_epoch_keeps_a_position_that_was_loaded_for_that_epoch(packed):
    loader = make(packed)
    next(iter(loader))
    for epoch, left in ((0, 93), (1, 103)):
        resumed = make(packed)
        resumed.load_state_dict(loader.state_dict())
        resumed.set_epoch(epoch)
        assert len(samples(resumed)) == left


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_skipped_samples_are_not_read(packed, folder, shuffle, tmp_path, monkeypatch):
    from forebay.data.stores.storage import StoreReader

    pack = shutil.copytree(folder.parent / "images.fb", tmp_path / "pack")
    loader = make(pack, 90, shuffle=shuffle)
    for index in next(iter(loader))[2]:
        damage_record(pack, index)
    lengths, read = [], StoreReader.read
    monkeypatch.setattr(StoreReader, "read", lambda *a: (lengths.append(a[3]), read(*a))[1])
    resumed = make(pack, shuffle=shuffle, workers=0)
    resumed.load_state_dict(loader.state_dict())
    assert len(samples(resumed)) == 13
    assert sum(lengths) < 0.2 * packed.nbytes


def test_a_state_from_other_data_or_another_order_is_refused(packed, tmp_path):
    state = make(packed).state_dict()
    other = fb.pack(image_folder(tmp_path / "source", 103, classes=5, side=8), tmp_path / "pack")
    with pytest.raises(DataError, match="other data"):
        make(other).load_state_dict(state)
    with pytest.raises(DataError, match="seed was 0 and is 1"):
        make(packed, seed=1).load_state_dict(state)
    with pytest.raises(DataError, match="weights was None"):
        make(packed, weights=np.ones(103)).load_state_dict(state)
    for change in ({"position": 104}, {"epoch": "1"}, {"version": 5}, {"format": None}):
        with pytest.raises(DataError):
            make(packed).load_state_dict(state | change)


def test_the_stored_state_of_version_1_goes_on_as_it_did():
    stored = json.loads((ROOT / "tests/fixtures/loader-state-v1.json").read_text())
    loader = make(ROOT / "tests/fixtures/images-v1.fb", 2, epoch_size=12, seed=5)
    loader.load_state_dict(stored["state"])
    assert [[index, sum(pixels)] for index, pixels in samples(loader)] == [
        [index, pytest.approx(total, abs=20)] for index, total in stored["rest"]
    ]
