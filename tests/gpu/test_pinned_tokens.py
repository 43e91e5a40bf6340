import numpy as np
import pytest

import forebay as fb


@pytest.mark.parametrize("mode", [{"max_tokens": 32_768}, {"batch_size": 8, "pack_to": 4096}])
def test_batches_of_tokens_reuse_pinned_blocks_and_equal_the_hosts(streams, mode, tmp_path):
    lengths = np.random.default_rng(0).integers(1000, 4000, 200)
    data = fb.pack([{"input_ids": np.arange(n, 2 * n)} for n in lengths], tmp_path / "p")
    options = {"shuffle": True, "memory": "30MB", **mode}
    with (
        fb.Loader(data, device="cpu", **options) as crossing,
        fb.Loader(data, output="numpy", **options) as staying,
    ):
        for _ in range(3):
            for ours, theirs in zip(crossing, staying, strict=True):
                assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)
        assert len(set(streams.pinned)) == 1
        assert streams.pins == len(streams.pinned)
    assert not streams.faults
