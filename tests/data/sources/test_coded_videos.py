import functools
import io
import itertools
import os
import re
from fractions import Fraction

import numpy as np
import pytest
from making import npy, write_files
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.errors import BudgetError, DataError, ForebayWarning, UsageError
from forebay.media.video import packets

av = pytest.importorskip("av")

FRAMES = 26
X264 = "keyint=8:scenecut=0:bframes=3:b-adapt=0"
X265 = f"{X264}:log-level=none:pools=none:frame-threads=1"
FILES = {
    "closed.mp4": {"codec": "libx264", "options": {"x264-params": X264}},
    "open.mp4": {"codec": "libx264", "options": {"x264-params": f"{X264}:open-gop=1"}},
    "refresh.mkv": {"codec": "libx264", "options": {"x264-params": "keyint=8:intra-refresh=1"}},
    "all-flagged.mkv": {"codec": "libx264", "options": {"x264-params": X264}, "all_keys": True},
    "edit-list.mp4": {"codec": "libx264", "options": {"x264-params": X264}, "first": -11},
    "late.mpg": {"codec": "libx264", "options": {"x264-params": X264}, "first": 250},
    "untimed.mpeg": {"codec": "libx264", "options": {"x264-params": X264}},
    "odd.mkv": {"codec": "libx264", "format": "yuv444p", "size": (49, 65)},
    "deep.mp4": {"codec": "libx264", "format": "yuv420p10le"},
    "709.mp4": {"codec": "libx264", "colours": (1, 1)},
    "full.mp4": {"codec": "libx264", "colours": (5, 2)},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": X265}, "size": (64, 64)},
    "layers.mp4": {
        "codec": "libx265",
        "options": {"x265-params": f"{X265}:temporal-layers=3"},
        "size": (64, 64),
    },
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "8"}, "size": (47, 63), "colours": (1, 2)},
    "sited.webm": {
        "codec": "libvpx-vp9",
        "options": {"g": "8", "chroma_sample_location": "left"},
        "size": (47, 63),
    },
    "av1.mp4": {"codec": "libsvtav1", "options": {"g": "8", "preset": "12"}, "size": (64, 64)},
    "ucf.avi": {"codec": "mpeg4", "options": {"g": "9", "bf": "2", "b": "2M"}, "tag": "XVID"},
    "packed.avi": {"codec": "mpeg4", "options": {"g": "9", "bf": "2"}, "packed": True},
    "709.mkv": {"codec": "mpeg4", "options": {"g": "9", "b": "2M"}, "colours": (1, 1)},
    "dvd.mpg": {"codec": "mpeg2video", "options": {"g": "9", "bf": "2", "b": "2M"}},
}
CONTAINERS = {"mkv": "matroska", "mpg": "mpegts"}


def scene(number, size):
    rows, columns = np.indices(size)
    waves = [np.sin((columns + 2 * number) / 9), np.cos((rows - number) / 7), (rows > number) - 0.5]
    return (128 + 90 * np.stack(waves, axis=2)).astype(np.uint8)


def encode(ending, codec, options=(), format="yuv420p", size=(48, 64), times=None, **more):
    with av.open(file := io.BytesIO(), "w", CONTAINERS.get(ending, ending)) as out:
        stream = out.add_stream(codec, 25, dict(options), height=size[0], width=size[1])
        context, stream.pix_fmt = stream.codec_context, format
        context.thread_count = 1
        context.colorspace, context.color_range = colours = more.get("colours", (2, 0))
        if "tag" in more:
            context.codec_tag = more["tag"]
        coded = []
        for number, time in enumerate(times or range(FRAMES)):
            frame = av.VideoFrame.from_ndarray(scene(number, size), "rgb24")
            frame = frame.reformat(format=format, dst_color_range=colours[1] or None)
            frame.pts, frame.time_base = time + more.get("first", 0), Fraction(1, 25)
            coded += stream.encode(frame)
        coded += stream.encode()
        for packet in with_packed_b_frames(coded) if "packed" in more else coded:
            packet.is_keyframe |= more.get("all_keys", False)
            out.mux(packet)
    # Under root, SVT-AV1 gives its caller real-time priority, which starves every other process.
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return file.getvalue()


def with_packed_b_frames(coded):
    """As DivX and XviD write AVI: a frame shares its packet with the first B-frame that needs it,
    the others move up, and a frame that is not coded takes the last one's place."""
    start, groups, latest = b"\0\0\1\xb6", [], -1
    for packet in coded:
        if packet.pts > latest:
            groups.append([])
        groups[-1].append(packet)
        latest = max(latest, packet.pts)
    for group in groups:
        contents = [bytes(packet) for packet in group]
        if group[0].is_keyframe:
            contents[0] = contents[0].replace(start, b"\0\0\1\xb2DivX503b1393p" + start, 1)
        if len(group) > 1:
            contents = [contents[0] + contents[1], *contents[2:], start + b"\x50\x4f"]
        for old, content in zip(group, contents, strict=True):
            new = av.Packet(content)
            new.stream, new.time_base, new.is_keyframe = old.stream, old.time_base, old.is_keyframe
            new.pts = new.dts = old.dts + 1
            yield new


@functools.cache
def made(name):
    return encode(name.rpartition(".")[2], **FILES[name])


def decoded(file):
    with av.open(io.BytesIO(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def mean_colour(file, size):
    """Convert by way of 4:4:4, because swscale makes even sizes of 4:2:0 over one level darker."""
    with av.open(io.BytesIO(file)) as container:
        frames = [frame.reformat(format="yuv444p") for frame in container.decode(video=0)]
    pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
    return pixels[:, : size[0], : size[1]].mean(axis=(0, 1, 2))


def pack(root, name, file, **options):
    return fb.pack(write_files(root / "source", {name: file}), root / "pack", **options)


def psnr(ours, theirs):
    return 10 * np.log10(255**2 / max(np.mean(np.square(ours.astype(float) - theirs)), 1e-9))


def every_clip(data, length, stride):
    """Start frames × length × H×W×3."""
    starts = len(data[0][0]) - (length - 1) * stride
    clips = [T.UniformClips(length, starts, stride)]
    with fb.Loader(data, transform=clips, output="numpy", workers=0) as loader:
        return next(iter(loader))[0][0].transpose(0, 1, 3, 4, 2)


@pytest.mark.parametrize("name", FILES)
def test_a_copy_gives_a_plain_decodes_frames_from_every_start(tmp_path, name, command):
    plain = decoded(made(name))
    assert len(plain) == FRAMES + min(FILES[name].get("first", 0), 0)
    data = pack(tmp_path, name, made(name), video="copy")
    assert np.array_equal(data[0][0], plain)
    with fb.Loader(data, output="numpy", workers=0) as loader:
        assert np.array_equal(next(iter(loader))[0][0].transpose(0, 2, 3, 1), plain)
    for length, stride in (1, 1), (4, 3):
        for start, clip in enumerate(every_clip(data, length, stride)):
            assert np.array_equal(clip, plain[start::stride][:length])
    command("unpack", tmp_path / "pack", tmp_path / "out")
    (file,) = (tmp_path / "out").iterdir()
    assert file.name.startswith(name)
    if name != "sited.webm":  # PyAV cannot write where the colour samples lie.
        assert np.array_equal(decoded(file.read_bytes()), plain)
    with av.open(file) as container:
        assert container.streams.video[0].guessed_rate == 25
        times = [frame.time for frame in container.decode(video=0)]
    if not name.endswith(".avi"):  # It has only the times of decoding.
        assert np.diff(times).min() == pytest.approx(1 / 25)


@pytest.mark.parametrize(
    "name",
    ["closed.mp4", "edit-list.mp4", "odd.mkv", "deep.mp4", "709.mp4", "full.mp4", "vp9.webm"],
)
def test_h264_keeps_the_colours_and_says_its_psnr(tmp_path, name, capsys, command):
    plain = decoded(made(name))
    data = pack(tmp_path, name, made(name), video="h264", quality=8)
    said = float(re.search(r"PSNR of RGB is ([\d.]+) dB", capsys.readouterr().err)[1])
    assert re.search(f"PSNR +{said} dB", command("info", tmp_path / "pack").out)
    frames = data[0][0]
    assert frames.shape == plain.shape
    assert psnr(frames, plain) > 30
    assert abs(said - psnr(frames, plain)) < 1
    for start, clip in enumerate(every_clip(data, 4, 3)):
        assert np.array_equal(clip, frames[start::3][:4])
    command("unpack", tmp_path / "pack", tmp_path / "out")
    (file,) = (tmp_path / "out").iterdir()
    assert np.array_equal(decoded(file.read_bytes())[:, : plain.shape[1], : plain.shape[2]], frames)
    size = plain.shape[1:3]
    assert np.abs(mean_colour(file.read_bytes(), size) - mean_colour(made(name), size)).max() < 1.5


def test_h264_codes_a_grainy_video_again_unless_its_quality_is_given(tmp_path, monkeypatch):
    random, smooth = np.random.default_rng(0), scene
    grain = lambda size: random.integers(40, size=(*size, 1), dtype=np.uint8)  # noqa: E731
    monkeypatch.setitem(globals(), "scene", lambda at, size: smooth(at, size) - 20 + grain(size))
    plain = decoded(file := encode("mp4", "libx264", {"crf": "4"}))
    assert psnr(pack(tmp_path / "given", "a.mp4", file, video="h264", quality=25)[0][0], plain) < 32
    assert 33 < psnr(pack(tmp_path, "a.mp4", file, video="h264")[0][0], plain) < 37


@pytest.mark.parametrize(
    ("name", "video", "most"),
    [
        ("closed.mp4", "copy", 6),
        ("open.mp4", "copy", 8),
        ("hevc.mp4", "copy", 8),
        ("ucf.avi", "copy", 6),
        ("vp9.webm", "copy", 8),
        ("av1.mp4", "copy", 8),
        ("closed.mp4", "h264", 4),
    ],
)
def test_a_frame_takes_only_the_packets_that_it_needs(tmp_path, monkeypatch, name, video, most):
    data, run, counts = pack(tmp_path, name, made(name), video=video), packets.Decoder.run, []
    every_frame = [T.UniformClips(1, FRAMES)]

    def counted(decoder, given):
        counts.append(len(given := list(given)))
        return run(decoder, given)

    monkeypatch.setattr(packets.Decoder, "run", counted)
    list(fb.Loader(data, transform=every_frame, output="numpy", workers=0))
    assert len(counts) == FRAMES
    assert max(counts) <= most


@pytest.mark.parametrize("video", ["frames", "copy", "h264"])
@pytest.mark.parametrize("ending", ["mp4", "mkv"])
def test_fps_takes_what_is_on_the_screen_at_even_times(tmp_path, video, ending):
    times = [50, 51, 52, 53, 60, 61, 65, 66, 67, 68]
    file = encode(ending, "libx264", times=times)
    assert len(pack(tmp_path / "all", f"a.{ending}", file, video=video)[0][0]) == len(times)
    frames = pack(tmp_path, f"a.{ending}", file, video=video, fps=12.5)[0][0]
    errors = np.abs(frames[:, None].astype(int) - decoded(file)).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == [0, 2, 3, 3, 3, 4, 5, 5, 7, 9]


@pytest.mark.parametrize("name", ["open.mp4", "packed.avi"])
@pytest.mark.parametrize(("fps", "shown"), [(5, np.s_[::10]), (50, np.s_[:])])
def test_a_copy_at_another_rate_drops_or_repeats_frames(tmp_path, name, fps, shown):
    expected = np.repeat(decoded(made(name)), 2, axis=0)[shown]
    data = pack(tmp_path, name, made(name), video="copy", fps=fps)
    assert np.array_equal(data[0][0], expected)
    for start, clip in enumerate(every_clip(data, 2, 3)):
        assert np.array_equal(clip, expected[start::3][:2])


def test_an_update_refuses_to_change_the_rate_of_the_videos(tmp_path):
    frames = pack(tmp_path, "a.mp4", file := made("open.mp4"), video="copy", fps=5)[0][0]
    with pytest.raises(UsageError, match=r"fps=5\.0, not None"):
        pack(tmp_path, "b.mp4", file, update=True)
    data = pack(tmp_path, "b.mp4", file, video="copy", fps=5, update=True)
    assert [np.array_equal(x, frames) for x, _ in data] == [True, True]


def test_h264_resizes_and_takes_folders_of_frames(tmp_path):
    small = pack(tmp_path, "a.mp4", made("closed.mp4"), video="h264", resize=25)[0][0]
    expected = [Image.fromarray(frame).resize((33, 25)) for frame in decoded(made("closed.mp4"))]
    assert psnr(small, np.stack(expected)) > 24
    (folder := tmp_path / "frames/walk").mkdir(parents=True)
    scenes = np.stack([scene(number, (48, 64)) for number in range(5)])
    for number, pixels in enumerate(scenes):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    data = fb.pack(folder.parent, tmp_path / "frames.fb", frames=True, video="h264")
    assert psnr(data[0][0], scenes) > 28


@pytest.mark.parametrize("video", ["copy", "h264"])
def test_damage_is_named_when_packing_and_when_loading(tmp_path, video):
    whole = made("open.mp4")
    files = {"a.mp4": whole, "b.mp4": whole[: len(whole) // 2], "c.mp4": made("closed.mp4")}
    source = write_files(tmp_path / "source", files)
    with pytest.raises(DataError, match=r"b\.mp4 is cut short"):
        fb.pack(source, tmp_path / "pack", video=video)
    with pytest.warns(ForebayWarning, match="1 bad sample"):
        data = fb.pack(source, tmp_path / "pack", video=video, on_error="skip")
    columns = data._store.columns
    with (tmp_path / "pack/shard-00000.tar").open("r+b") as file:
        file.seek(int(columns["offset"][0]) + int(columns["x.start"][0]) + 200)
        file.write(b"damage")
    with pytest.raises(DataError, match=r"a\.mp4 in .* does not match its checksum"):
        list(fb.Loader(data, transform=[T.RandomClip(FRAMES)]))
    with pytest.warns(ForebayWarning):
        assert len(list(fb.Loader(data, 2, transform=[T.RandomClip(FRAMES)], on_error="skip"))) == 1


def test_matroska_that_ffmpeg_would_skip_frames_of_is_damaged(tmp_path):
    file = bytearray(made("vp9.webm"))
    with av.open(io.BytesIO(file)) as container:
        at = list(container.demux())[3].pos
    file[at - 3 : at] = bytes(3)
    assert len(decoded(file)) < FRAMES
    with pytest.raises(DataError, match=r"a\.webm is damaged at byte"):
        pack(tmp_path, "a.webm", file, video="copy")


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    """By storage. "decoded" has the frames of "h264", as "frames" has those of "copy"."""
    root = tmp_path_factory.mktemp("coded")
    names = ["open.mp4", "ucf.avi", "hevc.mp4", "vp9.webm", "edit-list.mp4", "dvd.mpg"]
    source = write_files(root / "source", {f"{n % 2}/{a}": made(a) for n, a in enumerate(names)})
    found = {name: fb.pack(source, root / name, video=name) for name in ("frames", "copy", "h264")}
    files = {
        f"{label}/{index}/{number}.npy": npy(frame)
        for index, (video, label) in enumerate(found["h264"])
        for number, frame in enumerate(video)
    }
    return found | {"decoded": fb.pack(write_files(root / "npy", files), root / "decoded")}


def arrays(batches):
    if isinstance(batches, np.ndarray):
        return [(batches.shape, batches.tobytes())]
    return [each for part in batches for each in arrays(part)]


def shuffled(data, steps, **options):
    return fb.Loader(data, 2, shuffle=True, transform=steps, output="numpy", **options)


CLIP, CROP = T.RandomClip(4, 2), T.RandomResizedCrop(24)
STEPS = {
    "whole": [],
    "crop": [CLIP, T.RandomCrop(40), T.RandomHorizontalFlip()],
    "padded": [T.RandomClip(9, 4, pad_if_needed=True), T.RandomCrop(70, pad_if_needed=True)],
    "warp": [CLIP, T.RandomRotation(20), CROP],
    "pixels": [CLIP, CROP, T.ColorJitter(0.3), T.RandAugment(), T.StackFrames()],
    "views": [T.Views([CLIP, CROP], [T.SegmentFrames(3, 2), CROP])],
    "clip and whole": [T.Views([CLIP, CROP], [T.CenterCrop(8)])],
    "evaluation": [T.UniformClips(3, 4, 3), T.TenCrop(30)],
    "mixing": [CLIP, CROP, T.ToTensor(), T.MixUp()],
    "callable": [CLIP, lambda clip: clip[..., ::2, :], CROP],
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(("coded", "plain"), [("copy", "frames"), ("h264", "decoded")])
def test_steps_give_of_coded_clips_what_they_give_of_their_frames(packs, coded, plain, name):
    ours, expected = (arrays(shuffled(packs[each], STEPS[name])) for each in (coded, plain))
    assert ours == expected


@pytest.mark.parametrize("video", ["copy", "h264"])
@pytest.mark.parametrize("done", [1, 2])
def test_a_resume_is_exact(packs, video, done):
    expected = arrays(shuffled(packs[video], [CLIP, CROP]))
    with shuffled(packs[video], [CLIP, CROP]) as loader:
        before = arrays(itertools.islice(loader, done))
        state = loader.state_dict()
    (resumed := shuffled(packs[video], [CLIP, CROP], workers=1)).load_state_dict(state)
    assert before + arrays(resumed) == expected


@pytest.mark.parametrize("video", ["frames", "copy", "h264"])
@pytest.mark.parametrize("name", ["crop", "views", "evaluation"])
def test_clips_load_within_the_least_budget_that_is_named(packs, video, name):
    with pytest.raises(BudgetError) as caught:
        list(shuffled(packs[video], STEPS[name], memory=0))
    least = re.search(r"at least ([^:]+):", str(caught.value))[1]
    batches = shuffled(packs[video], STEPS[name], memory=least)
    assert [arrays(batch) for batch in batches] == list(
        map(arrays, shuffled(packs[video], STEPS[name]))
    )


@pytest.mark.parametrize("video", ["frames", "copy", "h264"])
def test_clips_load_from_a_url(packs, video, tmp_path):
    memory, url = pytest.importorskip("fsspec").filesystem("memory"), f"memory://coded/{video}"
    memory.put(str(packs[video]._store.path), url, recursive=True)
    try:
        far = fb.open(url, cache_dir=tmp_path, disk="64MB")
        for steps in STEPS["crop"], STEPS["views"]:
            assert arrays(shuffled(far, steps)) == arrays(shuffled(packs[video], steps))
    finally:
        memory.rm(url, recursive=True)


def test_train_predict_and_preview_take_coded_packs(packs, tmp_path, command):
    h264, copy, run = packs["h264"]._store.path, packs["copy"]._store.path, tmp_path / "run"
    flags = ["--model", "making:tiny_model", "--image-size", 4, "--clip-length", 1]
    command("train", "--data-train", h264, "--output", run, "--max-steps", 2, *flags)
    lines = command("predict", run, copy, *flags[:2]).out
    assert len(lines.splitlines()) == len(packs["copy"])
    assert lines == command("predict", run, packs["frames"]._store.path, *flags[:2]).out
    for name in "copy", "frames":
        command("preview", packs[name]._store.path, "-o", tmp_path / f"{name}.png")
    assert (tmp_path / "copy.png").read_bytes() == (tmp_path / "frames.png").read_bytes()


def test_a_dry_run_compares_the_ways_to_store_videos(tmp_path, command):
    source = write_files(tmp_path / "source", {"a.mp4": made("closed.mp4")})
    assert not command("pack", source, tmp_path / "copy").err
    table = command("pack", source, tmp_path / "none", "--dry-run").out
    assert re.findall(r"^(\w+) .*(?:yes|no)$", table, re.MULTILINE) == ["frames", "copy", "h264"]
    resized = command("pack", source, tmp_path / "none", "--dry-run", "--resize", 32).out
    assert re.search("^copy +cannot resize$", resized, re.MULTILINE)
    with pytest.raises(UsageError, match="other options"):
        fb.pack(source, tmp_path / "copy", video="copy", fps=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"video": "mp4"}, "video must be"),
        ({"video": "copy", "resize": 32}, "cannot resize"),
        ({"quality": 20}, "goes with"),
        ({"fps": 0}, "fps"),
    ],
)
def test_options_that_cannot_take_effect_are_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        pack(tmp_path, "a.mp4", b"", **options)
