"""Datasets that compute their samples, and sources that change between two packs."""

import collections
import random

import numpy as np
import pytest
from making import write_tar

import forebay as fb
from forebay.errors import UsageError


class Computed:
    """A dataset that calls a function for each sample, and counts the calls."""

    def __init__(self, function, length=100):
        self.function, self.length, self.calls = function, length, collections.Counter()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.calls[index] += 1
        return self.function(index)


def test_samples_are_fetched_once_apart_from_the_check(tmp_path):
    pixels = np.zeros((4, 4, 3), np.uint8)

    def in_one_buffer(index):
        pixels[:] = index
        return fb.Image(pixels), index

    data = fb.pack(source := Computed(in_one_buffer), tmp_path / "pack")
    assert [(data[n][0].max(), data[n][1]) for n in range(100)] == [(n, n) for n in range(100)]
    assert collections.Counter(source.calls.values()) == {1: 84, 2: 16}


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, index: (np.zeros(2), int(rng.integers(4))),
        lambda rng, index: np.zeros(rng.integers(1, 9)),
        lambda rng, index: {"text": str(rng.random())},
        lambda rng, index: rng.random(2) if index > 80 else np.zeros(2),
        lambda rng, index: np.full(2, random.random() < 0.03),
    ],
)
def test_a_random_dataset_is_refused_and_one_draw_can_be_stored(draw, tmp_path):
    random.seed(0)
    rng = np.random.default_rng(0)
    source = Computed(lambda index: draw(rng, index))
    with pytest.raises(UsageError, match="each time that it is read"):
        fb.pack(source, tmp_path / "pack")
    assert len(fb.pack((source[i] for i in range(len(source))), tmp_path / "pack")) == 100


def test_a_dataset_that_seeds_each_sample_is_packed(tmp_path):
    def seeded(index):
        random.seed(index)
        return np.array([random.random(), np.nan])

    data = fb.pack(Computed(seeded, 5), tmp_path / "pack")
    assert np.ravel(data[3])[0] == random.Random(3).random()


@pytest.mark.parametrize("wrap", [iter, collections.deque])
def test_spooled_keypoints_keep_their_pairs(wrap, tmp_path):
    image = fb.Image(np.zeros((4, 4, 3), np.uint8))
    points = fb.Keypoints(np.ones((2, 2), np.float32), flip_pairs=[(0, 1)])
    data = fb.pack(wrap([{"image": image, "points": points}]), tmp_path / "pack")
    assert data._store.spec.fields[1].flip_pairs == (((0, 1),),)


@pytest.mark.parametrize("kind", [str, str.encode])
def test_content_that_moves_to_the_next_field_is_a_change(kind, tmp_path):
    for _ in range(2):
        fb.pack([{"a": kind("one"), "b": kind("two")}], tmp_path / "pack")
    with pytest.raises(UsageError, match="its source has changed"):
        fb.pack([{"a": kind("onet"), "b": kind("wo")}], tmp_path / "pack")


def test_another_order_of_tars_is_a_change(tmp_path):
    tars = [tmp_path / "a.tar", tmp_path / "b.tar"]
    for tar in tars:
        write_tar(tar, {f"{tar.stem}.txt": tar.stem.encode()})
    for _ in range(2):
        assert fb.pack(tars[::-1], tmp_path / "pack", fields={"text": "txt"})[0]["text"] == "b"
    with pytest.raises(UsageError, match="its source has changed"):
        fb.pack(tars, tmp_path / "pack", fields={"text": "txt"})


@pytest.mark.parametrize("wrap", [list, iter, collections.deque])
def test_an_empty_list_after_a_list_of_tags_is_text(wrap, tmp_path):
    data = fb.pack(wrap([{"tags": ["a"]}, {"tags": []}]), tmp_path / "pack")
    assert [data[0]["tags"], data[1]["tags"]] == ['["a"]', "[]"]
