"""Small inputs that stand for something huge are refused before it is built."""

import numpy as np
import pytest
from braceexpand import braceexpand

import forebay as fb
from forebay.data.files.patterns import _count_names
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError
from forebay.media.npy import read_npy, write_npy
from forebay.svm import _data_file


@pytest.mark.parametrize(
    "text", ["a,b", "{007..1}", "{a..e}{1..10..3}", "{a,b{1..3},}x{-2..2}", "{x}", "{{1..2},c}"]
)
def test_names_are_counted_as_they_expand(text):
    assert _count_names(text) == len(list(braceexpand(text)))


@pytest.mark.parametrize("name", ["{1..10000000000}", "{a,{0..9999}{0..9999}}", "{a,b}" * 40])
def test_too_many_names_are_refused(name, tmp_path):
    with pytest.raises(UsageError, match="the limit is 1,000,000"):
        fb.tokens(tmp_path / name, dtype="uint16", length=4)


def test_endless_empty_rows_are_refused(tmp_path):
    (tmp_path / "x.npy").write_bytes(data := write_npy(np.empty((10**12, 0), np.uint8)))
    with pytest.raises(UsageError, match="rows hold no numbers"):
        fb.pack(tmp_path / "x.npy", tmp_path / "pack")
    with pytest.raises(BadMediaError, match="empty rows"):
        read_npy(data)
    assert read_npy(write_npy(np.empty((0, 4)))).shape == (0, 4)


def test_a_long_libsvm_line_is_refused_and_not_cut_into_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(_data_file, "_LONGEST_LINE", 8)
    (tmp_path / "data").write_text("1 1:0.5\n1 1:0.25 2:1\n")
    with pytest.raises(DataError, match="line 2: the line is over the limit of 8"):
        _data_file.read_data(tmp_path / "data")


def test_text_in_many_short_files_is_not_left_out(tmp_path):
    for number, tokens in enumerate([100, 8, 8]):
        np.save(tmp_path / f"{number}.npy", np.arange(tokens, dtype=np.uint16))
    with pytest.raises(DataError, match="16 of the 116 tokens would never be read"):
        fb.tokens(tmp_path / "*.npy", length=8)
