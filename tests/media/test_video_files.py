import io
import tempfile
from pathlib import Path

import numpy as np
import pytest
from making import write_files

import forebay as fb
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
}


def video(container, codec, options, pixel_format="yuv420p", sound=None):
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video")
        with av.open(str(path), "w", container, options=options) as out:
            stream = out.add_stream(codec, 25, width=64, height=48, pix_fmt=pixel_format)
            audio = sound and out.add_stream(sound, 44_100, layout="mono")
            for _ in range(FRAMES):
                pixels = random.integers(0, 256, (48, 64, 3), np.uint8)
                out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            out.mux(stream.encode())
            if audio:
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 88_200), "i2"), "s16", "mono")
                silence.sample_rate, silence.pts = 44_100, 0
                out.mux([*audio.encode(silence), *audio.encode()])
        return path.read_bytes()


def pack(root, files, **options):
    """As decoded frames, which every codec can give."""
    return fb.pack(write_files(root / "source", files), root / "pack", video="frames", **options)


def refused(name):
    return pytest.raises(DataError, match=f"{name} is (cut short|damaged)")


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_video_that_is_cut_short_is_refused_and_a_whole_one_is_not(name, tmp_path):
    whole = video(*CONTAINERS[name])
    assert len(pack(tmp_path, {name: whole})[0][0]) == FRAMES
    for size in (len(whole) // 2, len(whole) * 9 // 10, 6 * 2048):
        with refused(name):
            pack(tmp_path / str(size), {name: whole[:size]})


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


def test_a_video_of_ten_bits_brings_a_warning(tmp_path):
    with pytest.warns(ForebayWarning, match=r"deep\.mkv has more than 8 bits"):
        pack(tmp_path, {"deep.mkv": video("matroska", "ffv1", {}, "yuv420p10le")})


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
