import io
import tempfile
from pathlib import Path

import numpy as np
import pytest
from making import write_files
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.errors import DataError, ForebayWarning

av = pytest.importorskip("av")

FRAMES = 30
CONTAINERS = {
    "web.mp4": ("mp4", "libx264", {"movflags": "faststart"}),
    "camera.mov": ("mov", "libx264", {}),
    "fragments.mp4": ("mp4", "mpeg4", {"movflags": "frag_keyframe+empty_moov"}),
    "a.mkv": ("matroska", "libx264", {}),
    "a.webm": ("webm", "libvpx", {}),
    "live.webm": ("webm", "libvpx", {"live": "1"}),
    "a.avi": ("avi", "mpeg4", {}),
    "a.flv": ("flv", "flv", {}),
    "h264.flv": ("flv", "libx264", {}),
    "a.wmv": ("asf", "wmv2", {}),
    "a.ogv": ("ogg", "libvpx", {"page_duration": "100000"}),
    "program.mpg": ("mpeg", "mpeg1video", {}),
    "dvd.mpg": ("vob", "mpeg2video", {}),
    "transport.mpg": ("mpegts", "mpeg2video", {}),
    "camcorder.ts": ("mpegts", "libx264", {}),
    "phone.3gp": ("3gp", "mpeg4", {}),
    "studio.mxf": ("mxf", "mpeg2video", {}),
}


def video(container, codec, options, pixel_format="yuv420p", sound=None, size=(48, 64)):
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video")
        with av.open(str(path), "w", container, options=options) as out:
            stream = out.add_stream(codec, 25, width=size[1], height=size[0], pix_fmt=pixel_format)
            audio = sound and out.add_stream(sound, 44_100, layout="mono")
            for _ in range(FRAMES):
                pixels = random.integers(0, 256, (*size, 3), np.uint8)
                out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            out.mux(stream.encode())
            if audio:
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 88_200), "i2"), "s16", "mono")
                silence.sample_rate, silence.pts = 44_100, 0
                out.mux([*audio.encode(silence), *audio.encode()])
        return path.read_bytes()


def pack(root, files, **options):
    return fb.pack(write_files(root / "source", files), root / "pack", **options)


def decoded(file):
    with av.open(io.BytesIO(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def refused(name):
    return pytest.raises(DataError, match=f"{name} is (cut short|damaged)")


@pytest.mark.parametrize("storage", [None, "frames"])
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_video_that_is_cut_short_is_refused_and_a_whole_one_is_not(name, storage, tmp_path):
    whole = video(*CONTAINERS[name])
    frames = pack(tmp_path, {name: whole}, video=storage)[0][0]
    assert len(frames) == FRAMES
    assert np.array_equal(frames, decoded(whole))
    for size in (len(whole) // 2, len(whole) * 9 // 10, 6 * 2048):
        with refused(name):
            pack(tmp_path / str(size), {name: whole[:size]}, video=storage)


@pytest.mark.parametrize(
    "name", ["a.mkv", "live.webm", "a.avi", "a.flv", "a.wmv", "a.ogv", "transport.mpg"]
)
def test_a_download_that_was_given_its_size_at_the_start_is_refused(name, tmp_path):
    whole = video(*CONTAINERS[name])
    with refused(name):
        pack(tmp_path, {name: whole[: len(whole) // 2].ljust(len(whole), b"\0")})


def test_longer_sound_padding_and_a_trailer_do_not_make_a_video_cut_short(tmp_path):
    files = {
        "sound.flv": video("flv", "flv", {}, sound="aac"),
        "padded.mkv": video("matroska", "mpeg4", {}, sound="aac") + bytes(999),
        "padded.avi": video("avi", "mpeg4", {}, sound="pcm_s16le") + bytes(999),
        "padded.ogv": video(*CONTAINERS["a.ogv"]) + bytes(999),
        "trailer.mp4": video("mp4", "mpeg4", {}) + b"what a phone appends",
    }
    assert [len(x) for x, _ in pack(tmp_path, files)] == [FRAMES] * len(files)


def test_a_video_that_is_cut_short_can_be_skipped(tmp_path):
    whole = video(*CONTAINERS["a.mkv"])
    with pytest.warns(ForebayWarning, match=r"Left out 1 bad sample: b\.mkv"):
        assert len(pack(tmp_path, {"a.mkv": whole, "b.mkv": whole[:9999]}, on_error="skip")) == 1


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "is_copied"),
    [
        ("a.flv", "flv", "yuv420p", True),
        ("1.wmv", "wmv1", "yuv420p", True),
        ("2.wmv", "wmv2", "yuv420p", True),
        ("2.avi", "msmpeg4v2", "yuv420p", True),
        ("3.avi", "msmpeg4", "yuv420p", True),
        ("a.3gp", "h263", "yuv420p", True),
        ("a.mkv", "ffv1", "yuv420p10le", True),
        ("a.mov", "prores", "yuv422p10le", False),
        ("raw.avi", "rawvideo", "bgr24", False),
    ],
)
def test_any_codec_packs_exactly_by_default(
    name, codec, pixel_format, is_copied, tmp_path, command
):
    container = {"wmv": "asf", "mkv": "matroska"}.get(name[-3:], name[-3:])
    size = (96, 128) if codec == "h263" else (16, 32)
    file = video(container, codec, {}, pixel_format, size=size)
    data, plain = pack(tmp_path, {name: file}), decoded(file)
    assert np.array_equal(data[0][0], plain)
    with fb.Loader(data, transform=[T.CenterClip(2)], output="numpy", workers=0) as loader:
        assert np.array_equal(next(iter(loader))[0][0].transpose(0, 2, 3, 1), plain[14:16])
    command("unpack", tmp_path / "pack", tmp_path / "out")
    (unpacked,) = (tmp_path / "out").iterdir()
    assert np.array_equal(decoded(unpacked.read_bytes()), plain)
    with av.open(unpacked) as ours, av.open(io.BytesIO(file)) as theirs:
        assert (ours.streams.video[0].name == theirs.streams.video[0].name) == is_copied


@pytest.mark.parametrize("pixel_format", ["gray16le", "gray12le", "gbrp16le"])
def test_measurements_are_not_cut_to_8_bits(pixel_format, tmp_path):
    with pytest.raises(DataError, match=r"depth\.mkv has 1[26]-bit .*\.npy"):
        pack(tmp_path, {"depth.mkv": video("matroska", "ffv1", {}, pixel_format)})


@pytest.mark.parametrize("storage", ["copy", "h264", "frames"])
def test_a_frame_that_ffmpeg_would_fill_in_is_damage(storage, tmp_path):
    file = bytearray(video("mp4", "mpeg4", {}))
    file[len(file) // 2 : len(file) // 2 + 64] = bytes(64)
    with pytest.raises(DataError, match=r"a\.mp4 is damaged"):
        pack(tmp_path, {"a.mp4": bytes(file)}, video=storage)


@pytest.mark.parametrize(
    ("codec", "pixel_format"), [("ffv1", "yuv420p10le"), ("mjpeg", "yuvj420p")]
)
def test_damage_that_a_decoder_only_logs_is_refused(codec, pixel_format, tmp_path):
    file = bytearray(video("avi", codec, {}, pixel_format))
    with av.open(io.BytesIO(file)) as container:
        packet = list(container.demux())[9]
    middle = packet.pos + packet.size // 2
    file[middle : middle + 64] = b"\xff\0" * 32
    with pytest.raises(DataError, match=r"a\.avi is damaged"):
        pack(tmp_path, {"a.avi": bytes(file)})


def test_a_cover_picture_is_not_the_video(tmp_path):
    Image.new("RGB", (80, 80)).save(picture := io.BytesIO(), "JPEG")
    cover = bytes([0, 0, 0, 13, 0, 0, 0, 0]) + picture.getvalue()
    for kind in b"data", b"covr", b"ilst":
        cover = mp4_box(kind, cover)
    handler = mp4_box(b"hdlr", bytes(8) + b"mdirappl" + bytes(9))
    tags = mp4_box(b"udta", mp4_box(b"meta", bytes(4) + handler + cover))
    start, _, tracks = (plain := video("mp4", "mpeg4", {})).rpartition(b"moov")
    file = start[:-4] + mp4_box(b"moov", tags + tracks)
    assert decoded(file).shape == (1, 80, 80, 3)
    assert np.array_equal(pack(tmp_path, {"a.mp4": file})[0][0], decoded(plain))


def mp4_box(kind, content):
    return (len(content) + 8).to_bytes(4) + kind + content


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    ("matrix", "red", "blue"), [("bt709", 0.2126, 0.0722), ("smpte170m", 0.299, 0.114)]
)
def test_colours_follow_the_tagged_matrix_and_range(matrix, red, blue, full, tmp_path):
    rgb = np.array([30.0, 190.0, 90.0])
    luma = rgb @ [red, 1 - red - blue, blue]
    yuv = np.array([luma, (rgb[2] - luma) / (2 - 2 * blue), (rgb[0] - luma) / (2 - 2 * red)])
    yuv = yuv + np.array([0, 128, 128]) if full else yuv * [219, 224, 224] / 255 + [16, 128, 128]
    planes = np.broadcast_to(yuv.round().astype(np.uint8)[:, None, None], (3, 16, 16)).copy()
    tags = f"colormatrix={matrix}:fullrange={'on' if full else 'off'}"
    with av.open(buffer := io.BytesIO(), "w", "mp4") as out:
        options = {"qp": "0", "x264-params": tags}
        stream = out.add_stream("libx264", 25, options, width=16, height=16, pix_fmt="yuv444p")
        out.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")), *stream.encode()])
    assert np.abs(pack(tmp_path, {"a.mp4": buffer.getvalue()})[0][0] - rgb).max() <= 3
