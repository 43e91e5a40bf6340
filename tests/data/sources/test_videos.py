import numpy as np
import pytest
from making import (
    encoded,
    flo,
    flow_field,
    flow_tree,
    npy,
    picture,
    pillow,
    read_files,
    write_files,
)

import forebay as fb
from forebay import transforms as T
from forebay.data.packing.unpacker import unpack
from forebay.data.stores.paths import open_pack
from forebay.errors import DataError, ForebayWarning, UsageError


def unpacked(tmp_path):
    unpack(open_pack(tmp_path / "pack"), tmp_path / "out")
    return read_files(tmp_path / "out")


def test_a_flow_tree_comes_back_bit_for_bit_in_natural_order(tmp_path):
    videos = flow_tree(tmp_path / "source", {"run/a": 12, "run/b": 1, "walk/a": 3})
    files = read_files(tmp_path / "source")
    write_files(
        tmp_path / "source", {"run/a/.DS_Store": b"", "run/a/._f1.flo": b"", "notes.txt": b""}
    )
    data = fb.pack(tmp_path / "source", tmp_path / "pack")
    assert (data.classes, data.labels.tolist()) == (["run", "walk"], [0, 0, 1])
    assert {data.key(n): data[n][0].tobytes() for n in range(3)} == {
        k: v.tobytes() for k, v in videos.items()
    }
    assert unpacked(tmp_path) == files


@pytest.mark.parametrize(
    "text",
    [
        "v1,run\nv 2,walk\n",
        "\ufeffMy labels\r\n\r\nVideo;Class\r\nV1.avi; run ;\r\n\r\n./v 2/;walk;\r\ngone;swim\r\n",
        'seconds\tlabel\tvideo\n2\t"run"\tv1\n3\twalk\tv 2',
    ],
)
def test_labels_come_from_a_csv_as_people_save_it(text, tmp_path):
    flow_tree(tmp_path / "source", {"v1": 1, "v 2": 1})
    (tmp_path / "labels.csv").write_bytes(text.encode())
    data = fb.pack(tmp_path / "source", tmp_path / "pack", labels=tmp_path / "labels.csv")
    assert {data.key(n): data.classes[y] for n, y in enumerate(data.labels)} == {
        "v1": "run",
        "v 2": "walk",
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,run\n", "no entry for 1 sample: b"),
        (b"a,run\nb,\n", "line 2: b has no label"),
        (b"a,run\nb,Run\n", "line 2: the label 'Run' was 'run'"),
        (b"a,run\nb,run\na,walk\n", "line 3: a had another label"),
        (b'a,run\nb,"run\nc,walk', "line 2: .* line break"),
        (b"a,b\nb,a\n", "columns 1, 2 could each be the keys"),
        (b"a,run,3\nb,run,4\n", "not clear which"),
        ("a,run\nb,run".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_ambiguous_csv_is_refused_with_its_line(content, message, tmp_path):
    flow_tree(tmp_path / "source", {"a": 1, "b": 1})
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        fb.pack(tmp_path / "source", tmp_path / "pack", labels=tmp_path / "labels.csv")


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        (",id,label\n0,1,0\n1,0,1\n", None),
        ("label,n\n1,0\n0,1\n", None),
        ("0,10\n1,20\n", ["20", "10"]),
    ],
)
def test_numbers_as_keys_or_as_class_names_are_not_confused(text, classes, tmp_path):
    flow_tree(tmp_path / "source", {"0": 1, "1": 1})
    (tmp_path / "labels.csv").write_text(text)
    data = fb.pack(
        tmp_path / "source", tmp_path / "pack", labels=tmp_path / "labels.csv", classes=classes
    )
    assert data.labels.tolist() == [1, 0]


def test_videos_with_no_class_folder_have_no_label_and_a_mixture_is_refused(tmp_path):
    flow_tree(tmp_path / "source", {"a": 1, "b": 1})
    assert fb.pack(tmp_path / "source", tmp_path / "pack").labels.tolist() == [-1, -1]
    flow_tree(tmp_path / "source", {"run/c": 1})
    with pytest.raises(DataError, match="in no class folder"):
        fb.pack(tmp_path / "source", tmp_path / "other")


def test_a_gap_is_named_and_can_be_skipped_or_allowed(tmp_path):
    flow_tree(source := tmp_path / "source", {"gap": 5, "whole": 2})
    (source / "gap/f3.flo").unlink()
    write_files(source, {f"every-fifth/{n}.flo": flo(flow_field(4, 4)) for n in (0, 5, 10)})
    with pytest.raises(DataError, match=r"gap has a gap .* f4.flo follows f2.flo"):
        fb.pack(source, tmp_path / "pack")
    with pytest.warns(ForebayWarning, match="Left out 1 bad sample: gap"):
        assert len(fb.pack(source, tmp_path / "pack", on_error="skip")) == 2
    assert [len(x) for x, _ in fb.pack(source, tmp_path / "all", allow_gaps=True)] == [3, 4, 2]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"v/f2.flo": b"PIEH"}, "v/f2.flo is cut short"),
        ({"v/f2.flo": flo(flow_field(4, 4))}, "frames of different sizes"),
        ({"v/backward1.flo": flo(flow_field(40, 50))}, "not one numbered series"),
    ],
)
def test_a_bad_frame_is_named(files, message, tmp_path):
    flow_tree(tmp_path / "source", {"v": 2})
    with pytest.raises(DataError, match=message):
        fb.pack(write_files(tmp_path / "source", files), tmp_path / "pack")


def test_resizing_scales_u_and_v_and_keeps_unknown_values_to_themselves(tmp_path):
    flow = np.full((40, 60, 2), (6, -4), np.float32)
    flow[:, :30] = 1.6e9
    source = write_files(tmp_path / "source", {"v/1.flo": flo(flow)})
    ((found,), _) = fb.pack(source, tmp_path / "pack", resize=(20, 20))[0]
    assert np.allclose(found[:, 10:], (2, -2))
    assert (found[:, :10] > 1e9).all()


@pytest.mark.parametrize(
    ("dtype", "shape"), [("f4", (9, 7, 5)), ("u2", (9, 7)), ("u1", (9, 7, 3)), (">f8", (9, 7, 1))]
)
def test_npy_frames_keep_their_channels_and_dtype(dtype, shape, tmp_path):
    video = (200 * np.random.default_rng(0).random((3, *shape))).astype(dtype)
    source = write_files(
        tmp_path / "source", {f"v/{n}.npy": npy(frame) for n, frame in enumerate(video)}
    )
    data, expected = fb.pack(source, tmp_path / "pack"), video.reshape(3, 9, 7, -1)
    assert data[0][0].dtype.name == video.dtype.name
    assert np.array_equal(data[0][0], expected)
    ((x, _),) = fb.Loader(data, transform=T.RandomHorizontalFlip(1), output="numpy")
    assert np.allclose(x[0], expected[:, :, ::-1].transpose(0, 3, 1, 2))
    assert list(unpacked(tmp_path)) == ["v/0.npy", "v/1.npy", "v/2.npy"]


def test_folders_of_images_are_videos_when_asked(tmp_path):
    files = {f"a/v/{n}.jpg": encoded(picture(90, 100, n), quality=30 + 6 * n) for n in range(8, 12)}
    files["a/v/12.png"] = encoded(picture(90, 100), "PNG")
    data = fb.pack(write_files(tmp_path / "source", files), tmp_path / "pack", frames=True)
    video = np.stack(list(map(pillow, files.values())))
    assert np.array_equal(data[0][0], video)
    ((x, _),) = fb.Loader(data, transform=[T.CenterClip(3, 2), T.CenterCrop(30)], output="numpy")
    assert np.array_equal(x[0], video[::2, 30:60, 35:65].transpose(0, 3, 1, 2))
    assert unpacked(tmp_path) == files


def write_video(path, frames):
    av = pytest.importorskip("av")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=64, height=48)
        for seed in range(frames):
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(picture(48, 64, seed, 0), format="rgb24"))
            )
        container.mux(stream.encode())
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def test_video_files_give_the_frames_that_decode(tmp_path):
    video = write_video(path := tmp_path / "source/a/v.AVI", 12)
    assert np.array_equal(fb.pack(path.parents[1], tmp_path / "pack", video="frames")[0][0], video)
    assert np.array_equal(pillow(unpacked(tmp_path)["a/v.AVI/000011.png"]), video[11])
    small = fb.pack(path.parents[1], tmp_path / "small", resize=24, video="frames")
    assert small[0][0].shape == (12, 24, 32, 3)
    # A header may count more frames than a sound file has.
    content = bytearray(path.read_bytes())
    content[content.index(b"avih") + 24] = content[content.index(b"strh") + 40] = 13
    path.write_bytes(content)
    assert np.array_equal(
        fb.pack(path.parents[1], tmp_path / "miscounted", video="frames")[0][0], video
    )


def test_a_playlist_named_as_a_video_is_not_followed(tmp_path):
    write_video(tmp_path / "source/.other.avi", 2)
    write_files(tmp_path / "source", {"v.avi": b"ffconcat version 1.0\nfile '.other.avi'\n"})
    with pytest.raises(DataError, match=r"v\.avi is not a video"):
        fb.pack(tmp_path / "source", tmp_path / "pack")


def test_an_option_that_the_source_has_no_use_for_is_refused(folder, tmp_path):
    with pytest.raises(UsageError, match="cannot take max_error"):
        fb.pack(folder, tmp_path / "pack", max_error=0.1)


def test_a_folder_with_no_frames_is_named_and_unknown_flow_outlasts_normalize(tmp_path):
    flow = np.float32([[[4, 2e9], [-2e9, 8]]])
    write_files(tmp_path / "flow", {"a/1/1.flo": flo(flow), "a/2/notes.txt": b""})
    with pytest.warns(ForebayWarning, match="no frames: a/2"):
        data = fb.pack(tmp_path / "flow", tmp_path / "pack")
    ((x, _),) = fb.Loader(data, transform=fb.transforms.Normalize(0, 4), output="numpy")
    assert x.ravel().tolist() == [1, -2e9, 2e9, 2]
