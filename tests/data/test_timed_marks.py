import io
import json
import pickle

import numpy as np
import pytest
from making import encoded, flip_byte, flo, index_table, picture, read_files, write_files, write_tar
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.data.packing.unpacker import unpack
from forebay.data.packing.verifier import verify
from forebay.errors import DataError, UsageError

av = pytest.importorskip("av")

HEIGHT, WIDTH = 32, 48
LENGTHS = 9, 12, 10


def frames_of(sample, count=None):
    numbers = range(count or LENGTHS[sample])
    return np.stack([picture(HEIGHT, WIDTH, 100 * sample + n, noise=3) for n in numbers])


def flow_of(sample, count=None):
    """v is the number of the frame."""
    flow = np.empty((count or LENGTHS[sample] - 1, HEIGHT, WIDTH, 2), np.float32)
    flow[..., 0] = np.random.default_rng(sample).normal(size=flow.shape[:3])
    flow[..., 1] = np.arange(len(flow))[:, None, None]
    return flow


def mp4(frames):
    with av.open(file := io.BytesIO(), "w", "mp4") as out:
        stream = out.add_stream("libx264", 24, {"g": "4"}, height=HEIGHT, width=WIDTH)
        for frame in frames:
            out.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        out.mux(stream.encode())
    return file.getvalue()


def decoded(file):
    with av.open(io.BytesIO(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    files = {}
    for at in range(len(LENGTHS)):
        files[f"{at}.mp4"] = mp4(frames_of(at))
        files |= {f"rgb{at}/{n}.png": encoded(f, "PNG") for n, f in enumerate(frames_of(at))}
        files |= {f"flow{at}/{n}.flo": flo(f) for n, f in enumerate(flow_of(at))}
    return write_files(tmp_path_factory.mktemp("timed"), files)


def played(root, at):
    return decoded((root / f"{at}.mp4").read_bytes())


def samples(root, kind="file"):
    def marks(at):
        if kind == "file":
            return root / f"{at}.mp4", root / f"flow{at}"
        if kind == "folder":
            return root / f"rgb{at}", [flo(frame) for frame in flow_of(at)]
        if kind == "pillow":
            return list(map(Image.fromarray, frames_of(at))), list(flow_of(at))
        return frames_of(at), flow_of(at)

    return [
        {"clip": fb.Video(clip), "label": at, "flow": fb.Flow(flow), "caption": f"video {at}"}
        for at, (clip, flow) in enumerate(map(marks, range(len(LENGTHS))))
    ]


@pytest.fixture(scope="module")
def data(root):
    return fb.pack(samples(root), root / "copy.fb", video="copy")


def batch(data, *steps, **options):
    with fb.Loader(data, 8, transform=list(steps), output="numpy", seed=3, **options) as loader:
        (found,) = loader
        return pickle.loads(pickle.dumps(found))


@pytest.mark.parametrize("once", [list, iter])
@pytest.mark.parametrize(
    ("kind", "video"),
    [("file", "frames"), ("file", "copy"), *((k, "frames") for k in ("folder", "pillow", "array"))],
)
def test_a_clip_has_the_same_frames_and_geometry_in_every_field(root, tmp_path, kind, video, once):
    data = fb.pack(once(samples(root, kind)), tmp_path / "pack", video=video)
    found = batch(data, T.RandomClip(3, 2), T.CenterCrop(16), T.RandomHorizontalFlip(1))
    assert found["clip"].shape == (3, 3, 3, 16, 16)
    assert found["flow"].dtype == np.float32
    assert list(found["caption"]) == ["video 0", "video 1", "video 2"]
    assert found["label"].tolist() == [0, 1, 2]
    assert found["flow"][:, 0, 1].any()
    for at in range(3):
        frames = played(root, at) if kind == "file" else frames_of(at)
        np.testing.assert_array_equal(data[at]["clip"], frames)
        np.testing.assert_array_equal(data[at]["flow"], flow_of(at))
        taken = int(found["flow"][at, 0, 1, 0, 0]) + np.array([0, 2, 4])
        for name, whole in (("clip", frames), ("flow", flow_of(at) * (-1, 1))):
            expected = whole[taken, 8:24, 31:15:-1].transpose(0, 3, 1, 2)
            np.testing.assert_array_equal(found[name][at], expected)


STEPS = [
    [T.RandomClip(4), T.RandomResizedCrop(20), T.RandomHorizontalFlip()],
    [T.SegmentFrames(3, 2), T.RandomCrop(16), T.ToTensor(), T.StackFrames()],
    [T.UniformClips(2, 3), T.Resize(16)],
    [T.CenterClip(10, pad_if_needed=True)],
    [T.RandomClip(2), lambda sample: sample, T.RandomVerticalFlip(), T.StackFrames()],
]


@pytest.mark.parametrize("kind", ["file", "folder", "array"])
def test_a_data_set_that_is_not_packed_gives_the_same_batches(root, tmp_path, kind):
    given = samples(root, kind)
    for at, sample in enumerate(given):
        sample["still"] = fb.Image(encoded(frames_of(at)[0]))
        sample["mask"] = fb.Mask(frames_of(at)[0, ..., 0])
        sample["boxes"] = fb.Boxes([[10, 8, 30, 20 + at]])
    data = fb.pack(given, tmp_path / "pack")
    for steps in STEPS:
        np.testing.assert_equal(batch(given, *steps), batch(data, *steps))


def test_without_a_clip_each_field_comes_whole(root, data):
    for source in (data, samples(root)):
        found = batch(source, T.CenterCrop(8))
        assert [len(clip) for clip in found["clip"]] == [9, 12, 10]
        assert [len(flow) for flow in found["flow"]] == [8, 11, 9]


def test_the_options_of_videos_apply(root, tmp_path):
    options = {"resize": 16, "max_error": 1 / 16, "video": "h264"}
    good = fb.pack(samples(root, "array"), tmp_path / "good", quality=4, **options)
    poor = fb.pack(samples(root, "array"), tmp_path / "poor", quality=45, **options)
    small = [Image.fromarray(f).resize((24, 16), Image.Resampling.BILINEAR) for f in frames_of(1)]
    errors = [np.abs(each[1]["clip"] - np.array(small, float)).mean() for each in (good, poor)]
    assert 2 * errors[0] < errors[1]
    assert good[1]["flow"].shape == (11, 16, 24, 2)
    np.testing.assert_allclose(good[1]["flow"][:, 5, 5, 1], np.arange(11) / 2, atol=1 / 16)
    half = fb.pack([(fb.Video(root / "1.mp4"), 0)], tmp_path / "half", fps=12, video="copy")
    np.testing.assert_array_equal(half[0][0], played(root, 1)[::2])


@pytest.mark.parametrize(
    ("options", "codec"), [({}, "packets"), ({"resize": 16}, "h264"), ({"fps": 12}, "h264")]
)
def test_video_files_stay_compressed_by_default(options, codec, root, tmp_path):
    folder = write_files(tmp_path / "videos", {"a/1.mp4": (root / "1.mp4").read_bytes()})
    for name, source in {"folder": folder, "list": [(fb.Video(root / "1.mp4"), 0)]}.items():
        assert fb.pack(source, tmp_path / name, **options)._store.spec.fields[0].codec == codec


@pytest.mark.parametrize("video", ["frames", "copy", "h264"])
def test_without_video_a_finished_pack_is_kept_however_it_stores_them(video, root, tmp_path):
    folder = write_files(tmp_path / "videos", {"a/1.mp4": (root / "1.mp4").read_bytes()})
    for name, source in {"folder": folder, "list": [(fb.Video(root / "1.mp4"), 0)]}.items():
        fb.pack(source, tmp_path / name, video=video)
        before = read_files(tmp_path / name)
        fb.pack(source, tmp_path / name)
        with pytest.raises(UsageError, match="other options"):
            fb.pack(source, tmp_path / name, video="h264" if video == "copy" else "copy")
        assert read_files(tmp_path / name) == before


def test_subsets_joins_and_added_fields_keep_every_field(root, data, tmp_path):
    other = fb.pack(samples(root, "folder"), tmp_path / "pack")
    joined = fb.concat([data.subset([2]), other]).with_field("weight", np.arange(4.0))
    found = batch(joined.subset([2, 0]), T.CenterClip(2))
    assert list(found["caption"]) == ["video 1", "video 2"]
    assert found["weight"].tolist() == [2, 0]
    expected = [frames_of(1)[4:6], played(root, 2)[3:5]]
    np.testing.assert_array_equal(found["clip"].transpose(0, 1, 3, 4, 2), expected)
    assert joined[0]["caption"] == "video 2"


@pytest.mark.parametrize("kind", ["file", "folder", "array"])
def test_unpack_gives_each_field_its_files(root, data, tmp_path, kind):
    data = data if kind == "file" else fb.pack(samples(root, kind), tmp_path / "pack")
    unpack(data._store, tmp_path / "out")
    files = read_files(tmp_path / "out")
    assert (files["1.caption.txt"], files["1.cls"]) == (b"video 1", b"1")
    assert files["1.flow/000010.flo"] == flo(flow_of(1)[10])
    if kind == "file":
        np.testing.assert_array_equal(decoded(files["1.clip.mp4"]), played(root, 1))
    else:
        frame = Image.open(io.BytesIO(files["1.clip/000011.png"]))
        np.testing.assert_array_equal(frame, frames_of(1)[11])


def test_damage_to_a_field_with_no_time_axis_is_found(root, tmp_path):
    fb.pack(samples(root, "array"), pack := tmp_path / "pack")
    assert json.loads((pack / "manifest.json").read_bytes())["version"] == 3
    assert verify(pack) == (3, [])
    row = index_table(pack).to_pylist()[1]
    assert row["caption.start"] < row["head.length"] < row["clip.frame_start"][0]
    flip_byte(pack / "shard-00000.tar", row["offset"] + row["caption.start"])
    assert [fault.key for fault in verify(pack)[1]] == ["1"]
    with pytest.raises(DataError, match="checksum"):
        batch(pack, T.CenterClip(2))


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (fb.Flow(flow_of(0, 7)), "has 9 frames in clip and 7 in other"),
        (fb.Flow(flow_of(0, 10)), "has 9 frames in clip and 10 in other"),
        (fb.Video(frames_of(0, 8)), "has 9 frames in clip and 8 in other"),
        (fb.Video("missing.mp4"), r"has the video missing\.mp4, which cannot be read"),
        (fb.Video(b"no video"), "is not a video"),
        (fb.Video([]), "has no frames"),
        (fb.Video(frames_of(0)[0]), "give T×H×W×C"),
        (fb.Video([frames_of(0)[0], frames_of(0)[0, 1:]]), "not arrays of one size"),
        (fb.Video([encoded(frames_of(0)[0]), b"text"]), "other/frame 1.*, which is not an image"),
        (fb.Flow([flo(flow_of(0)[0]), flo(flow_of(0)[0, 1:])]), "frames of different sizes"),
        (fb.Flow(frames_of(0)), "give H×W×2"),
    ],
)
def test_a_bad_field_is_named(tmp_path, other, words):
    given = [{"clip": fb.Video(frames_of(0)), "other": other}]
    with pytest.raises(DataError, match=f"Sample 0.*{words}"):
        fb.pack(given, tmp_path / "pack")
    with pytest.raises(DataError, match=rf"list\[0\].*{words}"):
        batch(given, T.CenterClip(2))


def test_bad_samples_can_be_skipped_even_if_they_come_first(root, tmp_path):
    given = samples(root) + samples(root)
    given[0]["flow"] = fb.Flow(root / "missing")
    given[2]["clip"] = fb.Video(root / "1.mp4")
    given[3]["clip"] = fb.Video(root / "rgb0")
    given[4]["flow"] = fb.Flow(write_files(tmp_path / "gap", {"1.flo": b"", "3.flo": b""}))
    with pytest.warns(fb.errors.ForebayWarning, match="Left out 4"):
        data = fb.pack(given, tmp_path / "pack", on_error="skip")
    assert [sample["caption"] for sample in data] == ["video 1", "video 2"]
    reasons = (tmp_path / "pack/skipped.jsonl").read_text()
    assert "holds (a video of image files" in reasons
    assert "12 frames in clip and 9 in flow" in reasons
    assert "3.flo follows 1.flo" in reasons


def test_options_and_steps_that_cannot_apply_are_refused(root, tmp_path):
    deep = [(fb.Video(frames_of(0).astype(np.float32)), 0)]
    still = [(fb.Image(frames_of(0)[0]), 0)]
    for given, options, words in (
        (samples(root, "folder"), {"video": "copy"}, "is for video files"),
        (samples(root, "array"), {"fps": 5}, "is for video files"),
        (deep, {"video": "h264"}, "is for uint8 RGB"),
        (still, {"video": "h264"}, "unless they have an fb.Video"),
    ):
        with pytest.raises(UsageError, match=words):
            fb.pack(given, tmp_path / "pack", **options)
    with pytest.raises(UsageError, match=r"or samples with an fb\.Video"):
        batch(still, T.RandomClip(2))
    with pytest.raises(DataError, match="has 8 frames, and a clip spans 9"):
        batch(samples(root), T.RandomClip(9))


def test_a_generator_may_write_the_same_files_again(root, tmp_path):
    def generate():
        for at in range(3):
            (tmp_path / "own.mp4").write_bytes((root / f"{at}.mp4").read_bytes())
            write_files(tmp_path / "own", {"0.flo": flo(flow_of(at)[0])})
            flow = fb.Flow([tmp_path / "own/0.flo"] * LENGTHS[at])
            yield {"clip": fb.Video(tmp_path / "own.mp4"), "flow": flow}

    data = fb.pack(generate(), tmp_path / "pack", video="copy")
    np.testing.assert_array_equal(data[0]["clip"], played(root, 0))
    np.testing.assert_array_equal(data[0]["flow"][3], flow_of(0)[0])


def test_a_changed_frame_makes_another_source(tmp_path):
    folder = write_files(tmp_path / "flow", {"0.flo": flo(flow_of(0)[0])})
    for _ in range(2):
        fb.pack([(fb.Flow(folder), 0)], tmp_path / "pack")
    write_files(folder, {"0.flo": flo(flow_of(0)[0, 1:])})
    with pytest.raises(UsageError, match="changed"):
        fb.pack([(fb.Flow(folder), 0)], tmp_path / "pack")


def test_torchvisions_video_counts_as_the_mark(tmp_path):
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    planes = frames_of(0).transpose(0, 3, 1, 2).copy()
    given = [(tv_tensors.Video(planes), 1)]
    for source in (given, fb.pack(given, tmp_path / "pack")):
        np.testing.assert_array_equal(batch(source, T.CenterClip(3))[0], planes[None, 3:6])


def test_videos_come_from_tars_and_from_tables_of_paths(root, tmp_path):
    members = {f"{at}.mp4": (root / f"{at}.mp4").read_bytes() for at in range(2)}
    members = dict(sorted((members | {"0.txt": b"first", "1.txt": b"second"}).items()))
    write_tar(tar := tmp_path / "clips.tar", members)
    (table := tmp_path / "clips.csv").write_text("path,text,kind\n0.mp4,first,a\n1.mp4,second,b\n")
    for number, (source, options) in enumerate(
        [
            (tar, {"fields": {"clip": "mp4", "caption": "txt"}, "video": "copy"}),
            (table, {"fields": {"caption": "text", "clip": "path"}, "root": root}),
        ]
    ):
        found = batch(fb.pack(source, tmp_path / str(number), **options), T.CenterClip(2))
        assert list(found["caption"]) == ["first", "second"]
        np.testing.assert_array_equal(found["clip"][1].transpose(0, 2, 3, 1), played(root, 1)[5:7])
    pairs = fb.pack(table, tmp_path / "pairs", root=root, target="kind", video="copy")
    np.testing.assert_equal(pairs[1], (played(root, 1), 1))
