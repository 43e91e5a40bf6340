"""Random clips of 16 frames at stride 4, cropped to 224: batch 8, uint8, two workers, warm."""

import itertools
import random
import shutil
import statistics
import time
from functools import partial
from pathlib import Path

import av
import harness
import numpy as np
import outside
from harness import DATA, WORK, alternate, isolated, report, report_ratio, steady_rate

import forebay as fb
from forebay import transforms as T

LENGTH, STRIDE, SIDE, BATCH = 16, 4, 224, 8
SPAN = (LENGTH - 1) * STRIDE + 1
FRAMES, COPIES = 300, 16


def videos():
    """As Kinetics is usually kept: ten seconds, a short side of 256, and x264's defaults."""
    folder = WORK / "videos"
    if folder.exists():
        return folder
    aside = folder.with_suffix(".partial")
    for path in sorted((DATA / "video").glob("*.mp4")):
        (aside / path.stem).mkdir(parents=True, exist_ok=True)
        with av.open(path) as source, av.open(first := aside / path.stem / "0.mp4", "w") as out:
            frames = list(source.decode(video=0))
            width = round(128 * frames[0].width / frames[0].height) * 2
            stream = out.add_stream("libx264", 30, width=width, height=256)
            back_and_forth = itertools.cycle(frames + frames[-2:0:-1])
            for frame in itertools.islice(back_and_forth, FRAMES):
                pixels = frame.reformat(width, 256, interpolation="BICUBIC").to_ndarray()
                out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "yuv420p")))
            out.mux(stream.encode())
        for copy in range(1, COPIES):
            shutil.copy(first, first.with_stem(str(copy)))
    return aside.rename(folder)


def packed(video):
    return fb.pack(videos(), WORK / f"videos-{video}.fb", video=video)


def make_loader(data, **options):
    steps = [T.RandomClip(LENGTH, STRIDE), T.RandomCrop(SIDE)]
    return fb.Loader(data, BATCH, shuffle=True, workers=2, transform=steps, **options)


def ours(video):
    return steady_rate(make_loader(str(WORK / f"videos-{video}.fb")), lambda batch: len(batch[1]))


class Clips:
    """Each reader has one thread, as each worker has a core, and its frames keep its own layout."""

    def __init__(self, reader):
        self.reader, self.paths = reader, sorted(map(str, videos().rglob("*.mp4")))

    def __len__(self):
        return 100 * len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index % len(self.paths)]
        if self.reader == "decord":
            import decord

            decord.bridge.set_bridge("torch")
            video = decord.VideoReader(path, num_threads=1)
            start = random.randrange(len(video) - SPAN + 1)
            clip = video.get_batch(range(start, start + SPAN, STRIDE))
        else:
            from torchcodec.decoders import VideoDecoder

            options = {"num_ffmpeg_threads": 1, "dimension_order": "NHWC"}
            video = VideoDecoder(path, seek_mode="approximate", **options)
            start = random.randrange(len(video) - SPAN + 1)
            clip = video.get_frames_in_range(start, start + SPAN, STRIDE).data
        top, left = (random.randrange(side - SIDE + 1) for side in clip.shape[1:3])
        return clip[:, top : top + SIDE, left : left + SIDE], 0


def theirs(reader):
    from torch.utils.data import DataLoader

    loader = DataLoader(Clips(reader), BATCH, shuffle=True, num_workers=2)
    return steady_rate(loader, lambda batch: len(batch[1]))


def sizes():
    source = sum(path.stat().st_size for path in videos().rglob("*.mp4"))
    for video, most in ("h264", 1.5), ("copy", 1.05):
        shutil.rmtree(WORK / f"videos-{video}.fb", ignore_errors=True)
        started = time.perf_counter()
        data = packed(video)
        rate = FRAMES * len(data) / (time.perf_counter() - started)
        detail = f"{rate:,.0f} frames packed a second"
        report(f"{video}: size over the source's", data.nbytes / source, most=most, detail=detail)
    data, errors = packed("h264"), []
    for index in range(0, len(data), COPIES):
        with av.open(videos() / data.key(index)) as file:
            pairs = zip(file.decode(video=0), data[index][0], strict=True)
            squares = (np.square(a.to_ndarray(format="rgb24") - b.astype("f")) for a, b in pairs)
            errors.append(statistics.fmean(each.mean() for each in squares))
    decibels = [10 * np.log10(255**2 / error) for error in (statistics.fmean(errors), max(errors))]
    report(
        "h264: worst video's PSNR of RGB", decibels[1], least=33, detail=f"all {decibels[0]:.1f}"
    )


def clips():
    runs = {video: partial(isolated, ours, video) for video in ("h264", "copy") if packed(video)}
    runs |= {reader: partial(isolated, theirs, reader) for reader in ("decord", "torchcodec")}
    rates = alternate(runs)
    peer = max(("decord", "torchcodec"), key=lambda reader: statistics.median(rates[reader]))
    for video, least in ("h264", 11), ("copy", 2.5):
        report_ratio(f"{video}: over {peer}", rates[video], rates[peer], least=least)
    report_ratio("torchcodec over decord", rates["torchcodec"], rates["decord"])


def growth(budget):
    """Of the process and of the page cache, over an epoch of a pack of ten times the budget."""
    small = packed("h264")
    list(make_loader(small))
    folders = [Path(f"{small._store.path}-{n}") for n in range(-(-10 * budget // small.nbytes))]
    try:
        data = fb.concat([fb.open(shutil.copytree(small._store.path, to)) for to in folders])
        for folder in folders:
            outside.drop_cache(folder)
        with outside.growth() as grown, make_loader(data, memory=budget) as loader:
            assert sum(len(y) for _, y in loader) == len(data)
        return grown[0] + sum(map(outside.resident_bytes, folders))
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


def budget():
    nbytes = 120_000_000
    report("a pack of ten budgets: memory over budget", isolated(growth, nbytes) / nbytes, most=1.1)


if __name__ == "__main__":
    harness.main(sizes, clips, budget)
