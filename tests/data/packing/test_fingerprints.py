"""`fb.pack` knows a finished pack by its fingerprint, so those of version 1 may never change."""

import json

import numpy as np
import pytest

import forebay as fb

SOURCES = {
    "747c29661058532e": (np.arange(6.0).reshape(3, 2), np.array([1, 0, 1])),
    "5a307deae51860c6": [(np.arange(n), b"a", "x") for n in (1, 2)],
    "526c1eb5f8eae0d9": [{"a": np.ones(2), "label": 1}],
}


@pytest.mark.parametrize("fingerprint", SOURCES)
def test_a_pack_with_nothing_new_is_as_the_first_release_wrote_it(fingerprint, tmp_path):
    fb.pack(SOURCES[fingerprint], tmp_path / "pack")
    manifest = json.loads((tmp_path / "pack/manifest.json").read_text())
    assert (manifest["version"], manifest["source"]["fingerprint"]) == (1, fingerprint)
