"""Videos load as a player shows them: upright, and with HDR converted for an ordinary display."""

import io
from fractions import Fraction

import numpy as np
import pytest
from making import write_files
from PIL import Image

import forebay as fb
from forebay.errors import DataError

av = pytest.importorskip("av")

STORAGES = ["copy", "h264", "frames"]
CORNERS = np.array([[0, 80], [160, 240]], np.uint8).repeat(16, 0).repeat(24, 1)
PICTURE = np.dstack([CORNERS] * 3)


def encode(degrees=0, mirrored=False, codec="libx264", aspect=None):
    with av.open(file := io.BytesIO(), "w", "mov") as out:
        pixel_format = "yuv422p10le" if codec == "prores" else "yuv420p"
        stream = out.add_stream(codec, 25, width=48, height=32, pix_fmt=pixel_format)
        stream.set_display_rotation(degrees, hflip=mirrored)
        frames = [av.VideoFrame.from_ndarray(PICTURE, "rgb24") for _ in range(3)]
        packets = [packet for frame in (*frames, None) for packet in stream.encode(frame)]
        if aspect:  # Set after encoding, so that only the container has it.
            stream.codec_context.sample_aspect_ratio = aspect
        out.mux(packets)
    return file.getvalue()


def pack(root, file, **options):
    return fb.pack(write_files(root / "source", {"a.mov": file}), root / "pack", **options)


def is_near(frames, picture, most=3):
    return frames.shape[1:] == picture.shape and np.abs(frames - picture.astype(int)).mean() < most


@pytest.mark.parametrize(
    ("storage", "codec"), [*((storage, "libx264") for storage in STORAGES), ("copy", "prores")]
)
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_video_loads_upright(tmp_path, degrees, mirrored, storage, codec):
    file, upright = encode(degrees, mirrored, codec), np.rot90(PICTURE, degrees // 90)
    upright = upright[:, ::-1] if mirrored else upright
    assert is_near(pack(tmp_path, file, video=storage)[0][0], upright)


@pytest.mark.parametrize("storage", ["copy", "h264"])
@pytest.mark.parametrize("exif_rotate", [None, False])
def test_an_unpacked_video_is_shown_as_its_source_is(tmp_path, storage, exif_rotate, command):
    upright = np.rot90(PICTURE)[:, ::-1]
    data = pack(tmp_path, encode(90, True), video=storage, exif_rotate=exif_rotate)
    assert is_near(data[0][0], PICTURE if exif_rotate is False else upright)
    command("unpack", tmp_path / "pack", tmp_path / "out")
    assert is_near(fb.pack(tmp_path / "out", tmp_path / "again")[0][0], upright)


@pytest.mark.parametrize(
    "other",
    [
        fb.Boxes([[1, 1, 9, 9]], format="xyxy"),
        fb.Mask(CORNERS),
        fb.Flow(np.zeros((2, 32, 48, 2), np.float32)),
    ],
    ids=["boxes", "mask", "flow"],
)
def test_annotations_of_a_turned_video_need_exif_rotate(tmp_path, other):
    samples = [{"clip": fb.Video(encode(180)), "other": other}]
    with pytest.raises(DataError, match=r"exif_rotate=True.*exif_rotate=False"):
        fb.pack(samples, tmp_path / "default")
    for rotate, picture in (True, PICTURE[::-1, ::-1]), (False, PICTURE):
        data = fb.pack(samples, tmp_path / str(rotate), exif_rotate=rotate)
        assert is_near(data[0]["clip"], picture)
    assert len(fb.pack([{"clip": fb.Video(encode()), "other": other}], tmp_path / "level")) == 1


def test_flow_beside_turned_image_files_needs_exif_rotate(tmp_path):
    (exif := Image.Exif())[0x0112] = 3
    Image.fromarray(PICTURE).save(file := io.BytesIO(), "JPEG", exif=exif)
    flow = fb.Flow(np.zeros((1, 32, 48, 2), np.float32))
    samples = [{"clip": fb.Video([file.getvalue()] * 2), "flow": flow}]
    with pytest.raises(DataError, match="exif_rotate=True"):
        fb.pack(samples, tmp_path / "default")
    data = fb.pack(samples, tmp_path / "upright", exif_rotate=True)
    assert is_near(data[0]["clip"], PICTURE[::-1, ::-1])


@pytest.mark.parametrize(
    ("storage", "degrees", "expected"),
    [("copy", 0, Fraction(4, 3)), ("h264", 0, Fraction(4, 3)), ("h264", 90, Fraction(3, 4))],
)
def test_the_pixel_aspect_ratio_is_kept(tmp_path, storage, degrees, expected, command):
    pack(tmp_path, encode(degrees, aspect=Fraction(4, 3)), video=storage)
    command("unpack", tmp_path / "pack", tmp_path / "out")
    with av.open(next((tmp_path / "out").iterdir())) as container:
        assert container.streams.video[0].sample_aspect_ratio == expected


# BT.2408 gives these signals for a grey card of 18% and for diffuse white.
@pytest.mark.parametrize(
    ("transfer", "grey", "white"), [("smpte2084", 0.38, 0.58), ("arib-std-b67", 0.38, 0.75)]
)
@pytest.mark.parametrize("storage", STORAGES)
def test_hdr_is_tone_mapped(tmp_path, storage, transfer, grey, white):
    signal = np.array([0, grey, white, 1]).repeat(16)
    planes = np.full((3, 16, 64), 512, "<u2")
    planes[0] = np.rint(64 + 876 * signal)
    frame = av.VideoFrame(64, 16, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        plane.update(values)
    tags = f"transfer={transfer}:colorprim=bt2020:colormatrix=bt2020nc"
    with av.open(file := io.BytesIO(), "w", "mov") as out:
        options = {"qp": "0", "x264-params": tags}
        stream = out.add_stream("libx264", 25, options, width=64, height=16, pix_fmt="yuv444p10le")
        out.mux([*stream.encode(frame), *stream.encode()])
    values = pack(tmp_path, file.getvalue(), video=storage)[0][0][0, 8, 8::16]
    # The card shows 26 nits of white's 203, and white is compressed to 0.8 to leave room above it.
    expected = 255 * np.array([0, 26 / 203, 0.8, 1]) ** (1 / 2.4)
    assert np.abs(values - expected[:, None]).max() < 6
