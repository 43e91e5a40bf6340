"""Batches of tokens hold just the samples that were packed, as plain Python would lay them out."""

import operator

import numpy as np
import pytest
import torch
from making import damage_record

import forebay as fb
from forebay._system.reading import PAGE
from forebay.data.stores.storage import StoreReader
from forebay.errors import DataError, UsageError

MODES = [{"max_tokens": 96}, {"batch_size": 3, "pack_to": 48}]
modes = pytest.mark.parametrize("mode", MODES, ids=["max_tokens", "pack_to"])


def make_samples(count, seed=0, longest=40, **fields):
    """Each of `fields` is a function of a sample's number and its ids."""
    rng = np.random.default_rng(seed)
    ids = [rng.integers(1, 70_000, rng.integers(1, longest + 1)) for _ in range(count)]
    return [
        {"input_ids": row} | {name: make(n, row) for name, make in fields.items()}
        for n, row in enumerate(ids)
    ]


def odd_only(_, ids):
    return np.where(ids % 2, ids, -100)


@pytest.fixture(scope="module")
def samples():
    return make_samples(700, labels=odd_only)


@pytest.fixture(scope="module")
def data(samples, tmp_path_factory):
    return fb.pack(samples, tmp_path_factory.mktemp("tokens") / "tokens.fb")


def sequences(batch):
    """The sequences of a batch, as a model tells them apart. The padding is checked here."""
    found = []
    for row in range(len(batch["input_ids"])):
        fields = {name: values[row].tolist() for name, values in batch.items()}
        if marks := fields.pop("attention_mask", None):
            assert marks == sorted(marks, reverse=True)
            edges = [0, sum(marks), len(marks)]
        else:
            marks = fields.pop("position_ids")
            edges = [*(at for at, position in enumerate(marks) if not position), len(marks)]
            lengths = np.diff(edges).tolist()
            assert marks == [position for length in lengths for position in range(length)]
        for part in map(slice, edges, edges[1:]):
            sequence = {name: values[part] for name, values in fields.items()}
            if any(sequence["input_ids"]):
                found.append(sequence)
            else:
                assert set(sequence.pop("labels")) <= {-100}
                assert not any(map(any, sequence.values()))
    return found


def expected(sample, mode, part=slice(None)):
    fields = {name: values[part].tolist() for name, values in sample.items()}
    fields.setdefault("labels", list(fields["input_ids"]))
    if "pack_to" in mode:
        fields["labels"][0] = -100
    return fields


def check_epoch(data, samples, mode, **options):
    """Returns the indices that came."""
    seen = []
    with fb.Loader(data, shuffle=True, with_index=True, **mode, **options) as loader:
        for batch, indices in list(loader):  # No later batch may overwrite an earlier one.
            assert sequences(batch) == [expected(samples[n], mode) for n in indices.tolist()]
            seen += indices.tolist()
    return sorted(seen)


@modes
@pytest.mark.parametrize(
    "options",
    [{}, {"workers": 0, "output": "numpy"}, {"workers": 3, "memory": "3MB"}],
    ids=["default", "numpy", "tight"],
)
def test_batches_hold_each_sample_once(data, samples, mode, options):
    assert check_epoch(data, samples, mode, **options) == list(range(700))


@modes
def test_batches_are_contiguous_int64_on_the_device(data, mode):
    batch = next(iter(fb.Loader(data, device="meta", **mode)))
    marks = "position_ids" if "pack_to" in mode else "attention_mask"
    assert list(batch) == ["input_ids", "labels", marks]
    for values in batch.values():
        assert (values.dtype, values.device.type, values.ndim) == (torch.int64, "meta", 2)
        assert values.is_contiguous()


@modes
def test_subsets_concatenations_and_urls(data, samples, mode, tmp_path):
    alike = [{"input_ids": ids, "labels": ids} for ids in np.arange(1, 61).reshape(10, 6)]
    alike[0] = {name: ids[:5] for name, ids in alike[0].items()}
    fb.pack(alike, tmp_path / "more.fb")
    both = fb.concat([data.subset(range(0, 700, 7)), fb.open(f"file://{tmp_path}/more.fb")])
    assert check_epoch(both, samples[::7] + alike, mode) == list(range(110))


@modes
def test_further_fields_of_tokens_are_padded_and_ids_stand_in_for_labels(mode, tmp_path):
    fields = {"token_type_ids": lambda _, ids: ids % 3, "weights": lambda _, ids: ids / 4}
    samples = make_samples(60, **fields)
    assert check_epoch(fb.pack(samples, tmp_path / "p"), samples, mode) == list(range(60))


@pytest.mark.parametrize("mode", [{"max_tokens": 16}, {"batch_size": 2, "pack_to": 16}])
@pytest.mark.parametrize("overflow", ["truncate", "split", "skip"])
def test_long_samples_overflow_as_asked(mode, overflow, tmp_path):
    samples, pieces = make_samples(50, labels=odd_only, types=lambda _, ids: ids % 3), []
    for sample in samples:
        length = len(sample["input_ids"])
        firsts = {"truncate": [0], "split": range(0, length, 16), "skip": [0] * (length <= 16)}
        pieces += [expected(sample, mode, slice(at, at + 16)) for at in firsts[overflow]]
    loader = fb.Loader(fb.pack(samples, tmp_path / "p"), overflow=overflow, **mode)
    found = [sequence for batch in loader for sequence in sequences(batch)]
    by_ids = operator.itemgetter("input_ids")
    assert sorted(found, key=by_ids) == sorted(pieces, key=by_ids)


def test_padding_has_no_position_that_the_samples_lack(tmp_path):
    (batch,) = fb.Loader(fb.pack(make_samples(5, longest=8), tmp_path / "p"), 1, pack_to=512)
    assert len(sequences(batch)) == 5
    assert batch["position_ids"].max() < 8


@modes
def test_stored_padding_is_padding_and_on_the_left_it_raises(mode, tmp_path):
    def padded(side):
        for sample in samples:
            sides = (0, 41 - len(ids := sample["input_ids"]))[::side]
            mask = np.pad(np.ones_like(ids), sides)
            yield {"input_ids": np.pad(ids, sides, constant_values=2), "attention_mask": mask}

    samples = make_samples(20)
    assert check_epoch(fb.pack(list(padded(1)), tmp_path / "r"), samples, mode) == list(range(20))
    with pytest.raises(DataError, match="padded on the left"):
        list(fb.Loader(fb.pack(list(padded(-1)), tmp_path / "l"), **mode))


def test_fields_of_whole_samples_are_stacked_and_cannot_be_packed(tmp_path):
    samples = make_samples(30, label=lambda n, _: n % 3, source=lambda n, _: f"from {n}")
    data = fb.pack(samples, tmp_path / "p")
    for batch, indices in fb.Loader(data, max_tokens=96, with_index=True):
        assert set(batch) == {"input_ids", "attention_mask", "labels", "source"}
        assert batch["labels"].tolist() == (indices % 3).tolist()
        assert batch["source"] == [f"from {n}" for n in indices.tolist()]
    with pytest.raises(UsageError, match=r"field label.*several samples"):
        fb.Loader(data, 2, pack_to=48)


@modes
def test_a_damaged_record_raises_or_is_left_out(mode, tmp_path):
    samples = make_samples(40, types=lambda _, ids: ids % 3)
    fb.pack(samples, path := tmp_path / "p")
    for index in (3, 17):
        damage_record(path, index)
    with pytest.raises(DataError, match="checksum"):
        list(fb.Loader(path, **mode))
    with pytest.warns(match="Skipping"):
        seen = check_epoch(path, samples, mode, on_error="skip", max_errors=2)
    assert seen == [index for index in range(40) if index not in (3, 17)]


def test_labels_of_another_length_raise(tmp_path):
    samples = make_samples(5, labels=lambda _, ids: np.append(ids, 1))
    with pytest.raises((DataError, UsageError), match="labels"):
        list(fb.Loader(fb.pack(samples, tmp_path / "p"), max_tokens=96))


@modes
def test_a_rank_with_no_sample_gets_an_empty_batch(data, mode):
    (batch,) = fb.Loader(data.subset([0]), rank=1, world_size=2, **mode)
    assert [(len(values), values.ndim) for values in batch.values()] == [(0, 2)] * 3


@modes
@pytest.mark.parametrize("option", [{"transform": len}, {"collate": list}, {"processes": 1}])
def test_options_that_could_not_take_effect_raise(data, mode, option):
    with pytest.raises(UsageError, match=f"{next(iter(option))}="):
        fb.Loader(data, **mode, **option)


def test_a_plain_loader_pads_a_tokenized_pack_with_the_tokenizers_id(tmp_path):
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "pad": 1, "end": 2}, "a"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="pad", eos_token="end"
    )
    (source := tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "a a a"}\n')
    (batch,) = fb.Loader(fb.pack(source, tmp_path / "p", tokenizer=tokenizer), 8)
    assert {name: values.tolist() for name, values in batch.items()} == {
        "input_ids": [[0, 2, 1, 1], [0, 0, 0, 2]],
        "labels": [[0, 2, -100, -100], [0, 0, 0, 2]],
        "attention_mask": [[1, 1, 0, 0], [1, 1, 1, 1]],
    }


@modes
def test_reads_that_share_pages_survive_a_hot_set_that_shrinks(data, samples, mode, monkeypatch):
    planned, alignment = [], StoreReader.alignment

    def shrink_after_planning(storage):
        planned.append(alignment(storage))
        storage.hot_bytes = 0
        return planned[-1]

    monkeypatch.setattr(StoreReader, "alignment", shrink_after_planning)
    with fb.Loader(data, shuffle=True, **mode) as loader:
        for _ in range(2):
            found = [sequence for batch in loader for sequence in sequences(batch)]
            wanted = [expected(sample, mode) for sample in samples]
            by_ids = operator.itemgetter("input_ids")
            assert sorted(found, key=by_ids) == sorted(wanted, key=by_ids)
    assert planned[0] < PAGE == planned[-1]
