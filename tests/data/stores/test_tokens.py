import gzip
import io
import os
import pickle
import shutil

import fsspec
import numpy as np
import pytest
import torch

import forebay as fb
from forebay.data.stores.storage import StoreReader
from forebay.data.tokens import tokens
from forebay.errors import DataError, ForebayWarning, UsageError
from forebay.loader.producers.rows import RowProducer

LENGTH = 32
TEXT = np.random.default_rng(0).integers(0, 50257, 9000).astype(np.uint16)
# In the order of `sorted`. The first ends with a window, and the second one token short of one.
PARTS = {"train-1.bin": TEXT[:3201], "train-10.bin": TEXT[3201:6401], "train-2.bin": TEXT[6401:]}


def windows(parts, length=LENGTH):
    return np.array(
        [
            part[start : start + length + 1].tolist()
            for part in parts
            for start in range(0, len(part) - length, length)
        ]
    )


WINDOWS = windows(PARTS.values())


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def as_llmc(array, magic=20240520, version=1):
    return np.array([magic, version, len(array)] + [0] * 253, "<i4").tobytes() + array.tobytes()


@pytest.fixture
def data(tmp_path):
    for name, part in PARTS.items():
        part.tofile(tmp_path / name)
    return tokens(tmp_path / "train-*.bin", dtype="uint16", length=LENGTH)


@pytest.fixture(params=["held", "streamed"])
def either_way(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr("forebay.data.stores.tokens._MOST_HELD_BYTES", 0)


def checked(loader, expected=WINDOWS):
    """The indices of an epoch, whose every batch is as `expected` says."""
    seen = []
    for x, y, index in loader:
        assert (x.dtype, y.dtype) == (np.int64, np.int64)
        assert np.array_equal(x, expected[index, :-1])
        assert np.array_equal(y, expected[index, 1:])
        seen += index.tolist()
    return seen


def loader_of(data, **options):
    return fb.Loader(data, 12, **{"shuffle": True, "output": "numpy", "with_index": True} | options)


def test_windows_follow_each_other_and_stay_within_files(data):
    assert len(data) == 100 + 99 + 81
    assert [(x.tolist(), y.tolist()) for x, y in data] == [
        (row[:-1], row[1:]) for row in WINDOWS.tolist()
    ]
    assert (data[0][0].dtype, data.classes, data.nbytes) == (np.int64, [], 18_000)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffle_gives_each_window_once_from_all_over_the_files(data, either_way, workers):
    with loader_of(data, workers=workers) as loader:
        first, second = checked(loader), checked(loader)
        assert isinstance(loader._setup.producer, RowProducer)
        assert "12 samples of 32 int64" in str(loader)
    assert sorted(first) == sorted(second) == list(range(len(data)))
    assert first != second
    assert abs(np.corrcoef(first[:-1], first[1:])[0, 1]) < 0.2
    assert abs(np.corrcoef(first, np.arange(len(data)))[0, 1]) < 0.2
    assert checked(loader_of(data, shuffle=False, workers=workers)) == sorted(first)


def test_ranks_resume_subsets_pickles_and_functions(data, either_way):
    whole = checked(loader_of(data))
    next(batches := iter(loader := loader_of(data)))
    next(batches)
    rest = []
    for rank in range(2):
        resumed = loader_of(pickle.loads(pickle.dumps(data)), rank=rank, world_size=2)
        resumed.load_state_dict(loader.state_dict())
        rest += checked(resumed)
    assert sorted(rest) == sorted(whole[24:])
    assert len(checked(loader_of(data.subset(range(1, 280, 3))), WINDOWS[1::3])) == 93
    train, val = data.split(0.1)
    assert sorted(x.tolist() for x, _ in [*train, *val]) == sorted(WINDOWS[:, :-1].tolist())
    x, y = next(iter(fb.Loader(data, 3, transform=lambda x: x + 1)))
    assert (x.tolist(), y.tolist()) == ((WINDOWS[:3, :-1] + 1).tolist(), WINDOWS[:3, 1:].tolist())


def test_a_state_follows_the_tokens_and_not_their_folder(data, tmp_path):
    state = loader_of(data).state_dict()
    (moved := tmp_path / "moved").mkdir()
    for name in PARTS:
        shutil.copy(tmp_path / name, moved)
    loader_of(tokens(moved / "*", dtype=np.uint16, length=LENGTH)).load_state_dict(state)
    PARTS["train-2.bin"][::-1].tofile(moved / "train-2.bin")
    with pytest.raises(DataError, match="other data"):
        loader_of(tokens(moved / "*", dtype=torch.uint16, length=LENGTH)).load_state_dict(state)


def test_lists_braces_and_urls(data, tmp_path, either_way):
    for name, part in PARTS.items():
        fsspec.filesystem("memory").pipe(f"{tmp_path}/{name}", part.tobytes())
    by_number = windows(PARTS[f"train-{number}.bin"] for number in (1, 2, 10))
    for path, expected in [
        (f"{tmp_path}/train-{{1,2,10}}.bin", by_number),
        ([tmp_path / "train-?.bin", f"memory://{tmp_path}/train-10.bin"], by_number),
        (f"memory://{tmp_path}/train-*.bin", WINDOWS),
    ]:
        found = pickle.loads(pickle.dumps(tokens(path, dtype="uint16", length=LENGTH)))
        assert len(checked(loader_of(found), expected)) == len(expected)


WIDE = TEXT.astype(np.uint32) * 2


@pytest.mark.parametrize(
    ("content", "dtype", "text"),
    [
        (as_npy(TEXT), None, TEXT),
        (as_npy(TEXT.astype(">u2")), "uint16", TEXT),
        (as_npy(WIDE[:, None]), None, WIDE),
        (TEXT.astype(">u2").tobytes(), ">u2", TEXT),
        (WIDE.tobytes(), "uint32", WIDE),
        (as_llmc(TEXT), "uint16", TEXT),
        (as_llmc(WIDE), None, WIDE),
        (as_llmc(WIDE, 20240801, 7), None, WIDE),
    ],
    ids=range(8),
)
def test_files_as_people_save_them(tmp_path, either_way, content, dtype, text):
    (path := tmp_path / "tokens.npy").write_bytes(content)
    data, expected = tokens(path, dtype=dtype, length=LENGTH), windows([text])
    assert len(checked(loader_of(data, workers=0), expected)) == len(expected)
    assert data[-1][1].tolist() == expected[-1, 1:].tolist()


@pytest.mark.parametrize(
    ("content", "dtype", "message"),
    [
        (TEXT.tobytes(), None, "no header that tells the dtype"),
        (TEXT.tobytes()[:-1], "uint16", "17,999 bytes, which is no whole number of uint16"),
        (TEXT[:LENGTH].tobytes(), "uint16", "takes 33 tokens, and .* has 32"),
        (b"", "uint16", "takes 33 tokens, and .* has 0"),
        (as_llmc(TEXT), "uint32", "its tokens are uint16, and dtype is uint32"),
        (as_llmc(TEXT)[:-2], "uint16", "promises 9,000 tokens, and 17,998 bytes"),
        (as_llmc(TEXT)[:8], "uint16", "cut short within"),
        (as_llmc(TEXT, 20240522), "uint16", "questions and answers"),
        (as_npy(TEXT), "int16", "its tokens are uint16, and dtype is int16"),
        (as_npy(TEXT) * 2, None, "has been added to"),
        (as_npy(TEXT)[:40], None, "header of .* is damaged"),
        (as_npy(TEXT.reshape(90, 100)), None, r"shape \(90, 100\)"),
        (as_npy(TEXT / 2), None, "holds float64"),
        (gzip.compress(TEXT.tobytes()), "uint16", "compressed with gzip"),
        (pickle.dumps(TEXT), "uint16", "a pickle"),
        (" ".join(map(str, TEXT)).encode(), "uint16", "holds text"),
        (bytes(257) + b"ustar" + bytes(250), "uint16", "a tar archive"),
    ],
    ids=range(17),
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, content, dtype, message):
    (path := tmp_path / "tokens.bin").write_bytes(content)
    with pytest.raises((DataError, UsageError), match=message) as raised:
        tokens(path, dtype=dtype, length=LENGTH)
    assert str(path) in str(raised.value)


@pytest.mark.parametrize(
    ("written", "given"), [("u4", "u2"), ("i8", "u2"), ("i8", "i4"), ("u2", "u4"), ("u2", "i2")]
)
def test_a_wrong_dtype_is_refused(tmp_path, written, given):
    TEXT.astype(written).tofile(path := tmp_path / "tokens.bin")
    with pytest.raises(DataError, match=f"does not hold {np.dtype(given)} tokens(.|\n)*dtype="):
        tokens(path, dtype=given, length=LENGTH)


@pytest.mark.parametrize("vocabulary", [4, 65, 262_208, 1_000_000])
@pytest.mark.parametrize("padding", [0, 2048])
def test_wide_tokens_are_not_read_in_halves(tmp_path, vocabulary, padding):
    text = np.random.default_rng(0).integers(0, vocabulary, 5000)
    np.pad(text, (padding, 0)).astype("u4").tofile(path := tmp_path / "tokens.bin")
    with pytest.raises(DataError, match="every second token"):
        tokens(path, dtype="uint16", length=LENGTH)
    assert tokens(path, dtype="uint32", length=1)[padding][0].tolist() == [text[0]]


@pytest.mark.parametrize("text", [[0] * 999 + [7], [500, -100, -1, 900] * 250, [1, 2, 3] * 333])
def test_padding_and_small_vocabularies_are_no_sign_of_a_wrong_dtype(tmp_path, text):
    np.array(text, "i2").tofile(path := tmp_path / "tokens.bin")
    assert tokens(path, dtype="int16", length=LENGTH)[0][0].tolist() == text[:LENGTH]


@pytest.mark.parametrize(("total", "stretches"), [(100_000, 1), (32_000_000, 3)])
def test_a_split_holds_out_long_stretches(tmp_path, total, stretches):
    np.ones(total + 1, "u1").tofile(path := tmp_path / "tokens.bin")
    data = tokens(path, dtype="uint8", length=1000)
    shuffled = data.subset(np.random.default_rng(0).permutation(len(data)))
    starts = set()
    for seed, whole in enumerate([data, shuffled, fb.concat([shuffled, data])]):
        train, val = (
            {int(part.key(at)) for at in range(len(part))} for part in whole.split(0.1, seed=seed)
        )
        assert (len(train), len(val), train & val) == (0.9 * len(data), 0.1 * len(data), set())
        firsts = [window for window in val if window - 1 not in val]
        assert len(firsts) == stretches
        starts.add(min(firsts))
    assert len(starts) == 3


def test_arguments_and_files_that_do_not_go_together(data, tmp_path):
    pattern, usual = tmp_path / "train-*", {"dtype": "uint16", "length": LENGTH}
    for path, options, message in [
        (pattern, {"length": 0}, "length must be"),
        (pattern, {"dtype": "float32"}, "dtype must be an integer type"),
        (pattern, {"storage_options": {"anon": True}}, "go with a URL"),
        (TEXT, {}, "takes a path or a list of paths"),
        (tmp_path, {}, "is a folder"),
        (tmp_path / "train-{1..3}.bin", {}, "train-3.bin does not exist"),
    ]:
        with pytest.raises((DataError, UsageError), match=message):
            tokens(path, **usual | options)
    TEXT[:LENGTH].tofile(tmp_path / "train-0.bin")
    with pytest.warns(ForebayWarning, match=r"Leaving out 1 file .*train-0\.bin"):
        assert len(checked(loader_of(tokens(pattern, **usual)))) == len(data)
    np.save(tmp_path / "a.npy", TEXT)
    np.save(tmp_path / "b.npy", WIDE)
    with pytest.raises(DataError, match=r"holds uint16 tokens, and .*b\.npy holds uint32"):
        tokens(tmp_path / "*.npy", length=LENGTH)


def test_a_file_that_shrinks_or_goes_loses_just_its_missing_windows(data, tmp_path, either_way):
    os.truncate(tmp_path / "train-1.bin", 2 * 98 * LENGTH)
    with pytest.raises(DataError, match=r"Window 97, from token 3,104 of .*-1\.bin, is cut short"):
        checked(loader_of(data, shuffle=False))
    (tmp_path / "train-2.bin").unlink()
    loader = loader_of(data, on_error="skip", max_errors=100)
    with pytest.warns(ForebayWarning, match="Skipping"):
        assert sorted(checked(loader)) == [*range(97), *range(100, 199)]
    assert "cannot be read" in loader.skipped[199]


def test_only_the_hot_set_is_cached_and_it_is_read_many_windows_a_call(tmp_path, monkeypatch):
    text = np.resize(TEXT, 10_000_000)
    text.tofile(path := tmp_path / "large.bin")
    expected = np.lib.stride_tricks.sliding_window_view(text, 1025)[::1024]
    offsets, read = [], StoreReader.read
    monkeypatch.setattr(StoreReader, "read", lambda *a: (offsets.append(a[2]), read(*a))[1])
    data = tokens(path, dtype="uint16", length=1024)
    with loader_of(data, memory="8MB", workers=0, epoch_size=1200) as loader:
        assert len(set(checked(loader, expected))) == 1200
        found = loader._engine.measures()
    assert 4e6 < found["hot_bytes"] < 8e6
    share = found["cached_bytes"] / (found["cached_bytes"] + found["uncached_bytes"])
    assert share == pytest.approx(found["hot_bytes"] / text.nbytes, abs=0.05)
    assert sum(offset < found["hot_bytes"] - 4096 for offset in offsets) < 30


@pytest.mark.parametrize(
    ("written", "given", "vocabulary"),
    [("uint32", "uint8", 50_000), ("int64", "uint8", 150_000), ("int64", "uint16", 65)],
)
def test_tokens_that_are_read_in_four_or_eight_parts_are_refused(
    tmp_path, written, given, vocabulary
):
    np.random.default_rng(0).integers(0, vocabulary, 999).astype(written).tofile(tmp_path / "t.bin")
    with pytest.raises(fb.errors.DataError, match="th token would be 0"):
        fb.tokens(tmp_path / "t.bin", length=16, dtype=given)
    assert len(fb.tokens(tmp_path / "t.bin", length=16, dtype=written)) == 998 // 16
