"""`fb.pack` knows a finished pack by its fingerprint, whichever release wrote it."""

import json

import numpy as np
import pytest
from making import forge, read_files
from PIL import Image

import forebay as fb
from forebay.data.tables import inference
from forebay.errors import UsageError

SOURCES = {
    "747c29661058532e": (np.arange(6.0).reshape(3, 2), np.array([1, 0, 1])),
    "5a307deae51860c6": [(np.arange(n), b"a", "x") for n in (1, 2)],
    "526c1eb5f8eae0d9": [{"a": np.ones(2), "label": 1}],
}


@pytest.mark.parametrize("fingerprint", SOURCES)
def test_a_pack_of_version_1_that_would_be_stored_alike_is_kept(fingerprint, tmp_path):
    fb.pack(SOURCES[fingerprint], pack := tmp_path / "pack")
    assert json.loads((pack / "manifest.json").read_text())["version"] == 3

    def as_version_1(manifest, *_):
        manifest["version"], manifest["source"]["fingerprint"] = 1, fingerprint

    forge(pack, as_version_1)
    before = read_files(pack)
    assert len(fb.pack(SOURCES[fingerprint], pack)) == len(fb.open(pack))
    assert read_files(pack) == before


def test_a_pack_of_raw_pixels_is_refused_with_the_way_to_open_it(tmp_path):
    image = Image.new("RGB", (4, 4), (1, 2, 3))
    fb.pack([(np.asarray(image), 0)], tmp_path / "pack")
    with pytest.raises(UsageError, match=r"(?s)store the source differently.*fb\.open"):
        fb.pack([(image, 0)], tmp_path / "pack")


def test_a_table_that_was_packed_with_other_features_is_refused_likewise(tmp_path, monkeypatch):
    rows = "".join(f"{n},{n * 7 % 5},{'ab'[n % 2]}\n" for n in range(60))
    (table := tmp_path / "t.csv").write_text(f"id,size,kind\n{rows}")
    with monkeypatch.context() as earlier:
        earlier.setattr(inference, "_ROWS_A_PIECE", 10)
        fb.pack(table, tmp_path / "pack", target="kind")
    before = read_files(tmp_path / "pack")
    with pytest.raises(UsageError, match=r"(?s)store the source differently.*fb\.open"):
        fb.pack(table, tmp_path / "pack", target="kind")
    assert read_files(tmp_path / "pack") == before
