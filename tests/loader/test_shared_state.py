"""Which callables are found to share state between their calls."""

import collections
import io
import sys
import threading
import types

import numpy as np
import pytest
import torch
from PIL import Image

import forebay as fb
from forebay.loader.shared_state import Sharing, sharing_of

COUNTS, SETTINGS, SEEN, BUFFER = {"n": 0}, types.SimpleNamespace(n=0), [], np.zeros(3)
NUMBERS, STREAM, LOCK = iter([1, 2]), io.BytesIO(), threading.Lock()


def counts_in_a_dict(x):
    COUNTS["n"] += 1


def counts_in_an_object(x):
    SETTINGS.n += 1


def reads_what_it_appended(x):
    SEEN.append(x)
    return SEEN[0]


def fills_a_buffer(x):
    buffer = BUFFER
    buffer[:] = x


def has_a_lock_that_it_never_takes(x):
    COUNTS["n"] = LOCK.locked()


class MixesWithEarlier:
    def __init__(self):
        self.earlier = collections.deque(maxlen=2)

    def __call__(self, x):
        self.earlier.append(x)
        return x + self.earlier[0]


class ReusesATensor:
    def __call__(self, x):
        return self.tensor.copy_(x) * 2


@pytest.mark.parametrize(
    "function",
    [
        counts_in_a_dict,
        counts_in_an_object,
        reads_what_it_appended,
        fills_a_buffer,
        has_a_lock_that_it_never_takes,
        MixesWithEarlier(),
        ReusesATensor(),
        lambda x: np.multiply(x, 2, out=BUFFER).copy(),
        lambda x: next(NUMBERS),
        lambda x: Image.open(STREAM),
        lambda x: SEEN.pop(),
    ],
)
def test_a_change_to_an_object_that_outlives_the_call_is_state(function):
    assert sharing_of(function) is Sharing.STATE


def changes_only_its_own(sample):
    found, size = [], BUFFER.copy()
    size[0] = SETTINGS.n
    found.append(np.append(size, 1))
    sample["found"] = [found.pop() for _ in range(1)]
    sample.update(size=np.clip(size, 0, 1, out=size))
    return sample


def counts_under_a_lock(x):
    with LOCK:
        COUNTS["n"] += 1


@pytest.mark.parametrize(
    "function",
    [
        changes_only_its_own,
        counts_under_a_lock,
        lambda x: SEEN.append(x),
        lambda x: BUFFER.copy().sort(),
        lambda x: x.sub_(SETTINGS.mean_) + SETTINGS.fill,
        lambda x: print(x, file=sys.stderr),
    ],
)
def test_local_changes_logs_and_locked_state_are_safe_on_threads(function):
    assert sharing_of(function) is Sharing.NOTHING


def test_a_draw_is_found_before_it_first_happens():
    assert sharing_of(lambda x: x.normal_() if x.sum() > 9 else x) is Sharing.DRAWS
    assert sharing_of(lambda x: torch.nn.functional.dropout(x)) is Sharing.DRAWS


def test_an_image_is_state_until_it_has_been_decoded(tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "mark.png")
    with Image.open(tmp_path / "mark.png") as mark:
        assert sharing_of(lambda x: x.paste(mark)) is Sharing.STATE
        mark.load()
        assert sharing_of(lambda x: x.paste(mark)) is Sharing.NOTHING


def test_a_fast_tokenizer_truncates_each_call_as_it_was_asked_to():
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "a": 1}, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")

    def collate(texts):
        return [len(tokenizer(texts, truncation=True, max_length=n).input_ids[0]) for n in (8, 20)]

    loader = fb.Loader(["a " * 50] * 40, 2, collate=collate)
    assert "one batch at a time, because collate keeps state" in str(loader)
    assert list(loader) == [[8, 20]] * 20
    assert sharing_of(transformers.DataCollatorWithPadding(tokenizer)) is Sharing.NOTHING
