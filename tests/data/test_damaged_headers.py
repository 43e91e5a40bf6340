"""Headers that parse, and that hold what no writer would put there."""

import json
import struct

import pytest
import zstandard

from forebay.errors import DataError
from forebay.media.images import BadMediaError
from forebay.media.video.display import Display
from forebay.media.video.packets import Setup, StoredPacket
from forebay.media.video.remux import playable
from forebay.memory.weights.checkpoints import read_checkpoint


@pytest.mark.parametrize(
    "text",
    [r'{"weight_map": {"a": "\u0000"}}', r'{"weight_map": {"a": "\ud800"}}', "[" * 100_000],
    ids=["null", "surrogate", "nested"],
)
def test_an_index_of_shards_that_names_no_files_is_refused(text, tmp_path):
    (path := tmp_path / "model.safetensors.index.json").write_text(text)
    with pytest.raises(DataError, match=r"name of a file|no index of shards"):
        read_checkpoint(path)


@pytest.mark.parametrize("shape", [[0, 2**63], [0, 2**40, 2**40]])
def test_an_empty_tensor_whose_other_sides_overflow_is_refused(shape, tmp_path):
    header = json.dumps({"a": {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}}).encode()
    (path := tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    with pytest.raises(DataError, match="is damaged"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    "text", [b'["mp4",1,25,[0,1.5],[0,1]]', b"[" * 100_000], ids=["fraction", "nested"]
)
def test_a_video_with_damaged_times_is_not_unpacked(text):
    pytest.importorskip("av")
    setup = Setup("mpeg4", "", 16, 16, 0, 2, 0, Display(), b"")
    packets = [StoredPacket(memoryview(b"x"), range(1), True, False)] * 2000
    with pytest.raises(BadMediaError, match="its times are damaged"):
        playable(setup, packets, zstandard.compress(text))
