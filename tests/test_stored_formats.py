"""What earlier releases stored opens whole. The fixtures are never written anew."""

import json
import shutil
from fractions import Fraction

import numpy as np
import pytest
from making import ROOT, events, index_table, pillow

import forebay as fb
from forebay._keyed import derive, permute
from forebay.data.packing.verifier import verify

STORED = ROOT / "tests/fixtures"


def plain(sample):
    if isinstance(sample, dict):
        return {name: plain(value) for name, value in sample.items()}
    if isinstance(sample, tuple):
        return tuple(map(plain, sample))
    return sample.tolist() if isinstance(sample, np.ndarray) else sample


def filled(shape, *values):
    return [np.full(shape, value).tolist() for value in values]


PACKS = {
    "rows": [([0, 1], 1), ([2, 3], 0), ([4, 5], 1)],
    "sequence": [([1], b"a", "x"), ([2, 3], b"", "yz")],
    "dicts": [{"image": filled((2, 3, 3), 7)[0], "mask": [[300, 0, 0], [0, 300, 0]], "label": 1}],
    "frames": [(filled((2, 3, 1), 301, 302), 0)],
    "pictures": [(filled((2, 3, 3), 1, 2), 0)],
    "webdataset": [(filled((2, 3, 3), 9)[0], 1)],
}


@pytest.mark.parametrize("pack", sorted(STORED.rglob("*.fb")), ids=lambda pack: pack.name)
def test_every_pack_is_whole_and_loads(pack):
    if pack.name.startswith(("packets-", "h264-")):
        pytest.importorskip("av")
    root = pack.with_suffix("") if pack.name.startswith("in-place-") else None
    data = fb.open(pack, root=root)
    assert verify(pack, root) == (len(data), [])
    assert len(list(fb.Loader(data, output="numpy", shuffle="blocks"))) == len(data)


@pytest.mark.parametrize("kind", PACKS)
def test_packs_of_version_1_hold_their_samples(kind):
    assert list(map(plain, fb.open(STORED / f"{kind}-v1.fb"))) == PACKS[kind]


def test_images_of_version_1_load_by_their_crop_index():
    data = fb.open(pack := STORED / "images-v1.fb")
    assert [(data.key(i), data.classes[y], x.shape) for i, (x, y) in enumerate(data)] == [
        ("cat/1.jpg", "cat", (64, 80, 3)),
        ("cat/2.png", "cat", (4, 5, 3)),
        ("dog/3.jpg", "dog", (8, 8, 3)),
    ]
    assert index_table(pack)["x.crop_size"][0].as_py() > 0
    x, _ = next(iter(fb.Loader(data, transform=fb.transforms.CenterCrop(20), output="numpy")))
    assert np.array_equal(x[0].transpose(1, 2, 0), data[0][0][22:42, 30:50])


def test_a_pack_in_place_of_version_3_reads_its_source():
    data = fb.open(STORED / "in-place-v3.fb", root=(source := STORED / "in-place-v3"))
    assert [(data.key(i), y) for i, (_, y) in enumerate(data)] == [
        ("cat/1.jpg", 0),
        ("dog/2.png", 1),
    ]
    x, _ = next(iter(fb.Loader(data, transform=fb.transforms.CenterCrop(20), output="numpy")))
    assert np.array_equal(x[0].transpose(1, 2, 0), pillow(source / "cat/1.jpg")[22:42, 30:50])
    assert np.array_equal(data[1][0], np.full((4, 5, 3), 9))


def test_a_pack_of_row_groups_of_version_3_reads_its_parquet():
    data = fb.open(pack := STORED / "in-place-parquet-v3.fb", root=pack.with_suffix(""))
    assert list(map(plain, data)) == [(filled((4, 6, 3), 10 * n)[0], n % 2) for n in range(5)]
    assert all(index_table(pack)["row_group.bytes"].to_pylist())


def test_row_groups_are_shuffled_as_the_format_says():
    data = fb.open(pack := STORED / "in-place-parquet-v3.fb", root=pack.with_suffix(""))
    ids = index_table(pack)["row_group.id"].to_numpy()
    groups = [np.flatnonzero(ids == each) for each in np.unique(ids)]
    assert len(groups) > 1
    with fb.Loader(data, 5, shuffle="blocks", seed=3, with_index=True, output="numpy") as loader:
        for epoch in range(3):
            key = derive(0, 3, 0, epoch)
            turns = permute(derive(key, 0), np.arange(len(groups)), len(groups))
            window = np.concatenate([groups[turn] for turn in turns])
            expected = window[permute(derive(key, 1, 0), np.arange(5), 5)]
            assert [indices.tolist() for *_, indices in loader] == [expected.tolist()]


def test_tokens_are_split_as_the_format_says(tmp_path):
    length, windows, held, ranges = 1 << 18, 21, 9, 2
    np.ones(length * windows + 1, "u1").tofile(path := tmp_path / "tokens.bin")
    _, val = fb.tokens(path, dtype="uint8", length=length).split(held / windows, seed=7)
    taken = [k * held // ranges for k in range(ranges + 1)]
    left = [k * (windows - held) // ranges for k in range(ranges + 1)]
    expected = []
    for k in range(ranges):
        before = left[k] + derive(2, 7, k).item() % (left[k + 1] - left[k] + 1)
        expected += range(before + taken[k], before + taken[k + 1])
    assert [int(val.key(at)) for at in range(len(val))] == expected


def test_a_retired_generation_of_version_3_opens_and_is_deleted_by_an_update(tmp_path):
    pack = shutil.copytree(STORED / "retired-v3.fb", tmp_path / "pack")
    earlier = shutil.copytree(pack, tmp_path / "earlier")
    retired = json.loads((pack / "retired-00000.json").read_text())
    (earlier / "manifest.json").write_text(json.dumps(retired["manifest"]))
    assert list(fb.open(earlier)) == [(b"kept", 0), (b"old", 1)]
    assert list(fb.open(pack)) == (samples := [(b"kept", 0), (b"new", 1)])
    assert list(fb.pack(samples, pack, update=True)) == samples
    assert not {"retired-00000.json", "index.arrow"} & {path.name for path in pack.iterdir()}


def test_flow_of_version_1_keeps_its_bound():
    video, label = fb.open(STORED / "flow-v1.fb")[0]
    expected = np.arange(2 * 3 * 20 * 2).reshape(2, 3, 20, 2) / 7
    assert (label, video[1, 1, 1, 1]) == (0, np.inf)
    video[1, 1, 1, 1] = expected[1, 1, 1, 1]
    assert np.abs(video - expected).max() <= 1 / 16


@pytest.mark.parametrize("codec", ["packets", "h264"])
def test_coded_video_of_version_2_gives_its_frames_and_a_file(codec, command, tmp_path):
    av = pytest.importorskip("av")
    data = fb.open(pack := STORED / f"{codec}-v2.fb")
    greys = np.arange(20)[:, None, None, None] * 12 + np.zeros((16, 32, 3))
    assert np.abs(data[0][0] - greys).max() <= 4
    x, _ = next(iter(fb.Loader(data, transform=fb.transforms.CenterClip(3, 8), output="numpy")))
    assert np.array_equal(x[0].transpose(0, 2, 3, 1), data[0][0][1::8])
    command("unpack", pack, tmp_path / "out")
    with av.open(tmp_path / "out/grey/rising.mp4") as container:
        times = [frame.time for frame in container.decode(video=0)]
    assert times == pytest.approx(np.arange(20) / 25)


def test_coded_video_of_version_3_keeps_its_mirroring_hdr_and_aspect_ratio(command, tmp_path):
    av = pytest.importorskip("av")
    (hlg, _), (mirrored, _), _ = fb.open(pack := STORED / "packets-v3.fb")
    # Black, a grey card, diffuse white and the peak, as the tone mapping defines them.
    greys = 255 * np.array([0, 26 / 203, 0.8, 1]) ** (1 / 2.4)
    assert np.abs(hlg[0, 8, 8::16, 0] - greys).max() < 6
    assert np.abs(mirrored[0, 8::16, 4::8, 0] - np.array([[240, 80], [160, 0]])).max() < 4
    command("unpack", pack, tmp_path / "out")
    with av.open(next((tmp_path / "out").glob("wide-pixels*"))) as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


def test_a_tables_run_of_version_1_predicts_and_goes_on(command, tmp_path):
    run, table = shutil.copytree(STORED / "table-run-v1", tmp_path / "run"), STORED / "table.csv"
    assert fb.evaluate(run, table)["loss"] == pytest.approx(events(run, "eval")[-1]["loss"], 1e-4)
    flags = ["--data-train", table, "--data-eval", table, "--target", "rich", "--hidden-layers", 2]
    assert "after step 3" in command("train", *flags, "--output", run, "--max-steps", 5).err
    assert events(run, "train")[-1]["step"] == 5


def test_a_model_folder_stands_alone_and_comes_back_from_the_checkpoint(command, tmp_path):
    run, table = shutil.copytree(STORED / "table-run-v1", tmp_path / "run"), STORED / "table.csv"
    moved = (run / "model").rename(tmp_path / "moved")
    (moved / "features.yaml").write_text("edited")
    flags = ["--data-train", table, "--data-eval", table, "--target", "rich", "--hidden-layers", 2]
    assert "is complete" in command("train", *flags, "--output", run, "--max-steps", 3).err
    assert list(fb.predict(run, table)) == list(fb.predict(moved, table))


def test_an_image_run_of_version_1_predicts_and_goes_on(command, tmp_path):
    run = shutil.copytree(STORED / "image-run-v1", tmp_path / "run")
    pack = STORED / "image-run-v1.fb"
    found = fb.evaluate(run, pack, model="making:tiny_model")
    assert found["loss"] == pytest.approx(events(run, "eval")[-1]["loss"], 1e-4)
    flags = ["--data-train", pack, "--data-eval", pack, "--model", "making:tiny_model"]
    flags += ["--image-size", 4, "--batch-size", 3, "--output", run]
    assert "after step 3" in command("train", *flags, "--max-steps", 5).err
    assert events(run, "train")[-1]["samples"] == 11


def test_a_run_of_fit_of_version_1_goes_on(tmp_path):
    import torch

    run, model = shutil.copytree(STORED / "fit-run-v1", tmp_path / "run"), torch.nn.Linear(2, 2)
    loader = fb.Loader([(np.float32([n, 1]), n % 2) for n in range(5)], 2, shuffle=True)
    assert fb.fit(model, loader, output=run, max_steps=3).samples == 5
    assert [line["step"] for line in events(run, "train")] == [2, 3]


def test_a_run_of_fit_of_version_2_knows_its_data_and_its_model(tmp_path):
    import torch

    def fit(steps, first=0):
        model = torch.nn.Linear(2, 2)
        model.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
        loader = fb.Loader([(np.float32([first + n, 1]), n % 2) for n in range(5)], 2, shuffle=True)
        return fb.fit(model, loader, output=tmp_path / "run", max_steps=steps)

    shutil.copytree(STORED / "fit-run-v2", tmp_path / "run")
    with pytest.raises(fb.errors.UsageError, match="change in the training data"):
        fit(3, first=1)
    assert fit(2).samples == 4
    assert fit(3).samples == 5


def test_a_jpeg_with_restart_markers_loads_by_its_crop_index_of_version_2():
    data = fb.open(pack := STORED / "restarts-v2.fb")
    start = index_table(pack)["x.crop_start"][0].as_py()
    assert (pack / "shard-00000.tar").read_bytes()[start : start + 4] == bytes([0, 3, 0, 2])
    x, _ = next(iter(fb.Loader(data, transform=fb.transforms.CenterCrop(20), output="numpy")))
    assert np.array_equal(x[0].transpose(1, 2, 0), data[0][0][22:42, 30:50])


def test_a_table_of_version_2_and_its_tabular_model_give_what_they_gave():
    run = STORED / "tabular-run-v1"
    assert json.loads((run / "data/train.fb/manifest.json").read_text())["version"] == 2
    expected = pytest.approx(events(run, "eval")[-1]["loss"], 1e-4)
    for data in (run / "data/train.fb", STORED / "dated.csv"):
        assert fb.evaluate(run, data)["loss"] == expected
