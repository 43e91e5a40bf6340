"""Flow clips and small rows: size, packing speed, and loading beside DataLoader and numpy."""

import itertools
import shutil
import statistics
import time
from functools import partial

import harness
import numpy as np
from harness import DATA, WORK, alternate, isolated, rate, report, report_ratio
from outside import drop_cache

import forebay as fb
from forebay import transforms as T
from forebay.media.flow.flo import write_flo

HEIGHT, WIDTH, CROP, LENGTH, BATCH = 240, 320, 224, 10, 128
VIDEOS, FRAMES, BATCHES = 512, 16, 4


def dis_flow():
    """A folder of `.flo` files for each of the videos."""
    import cv2

    root = WORK / "dis"
    if not root.exists():
        estimator = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        for path in sorted((DATA / "video").glob("*.mp4")):
            capture, frames = cv2.VideoCapture(str(path)), []
            while (frame := capture.read()[1]) is not None:
                frames.append(
                    cv2.cvtColor(
                        cv2.resize(frame, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA),
                        cv2.COLOR_BGR2GRAY,
                    )
                )
            (folder := WORK / "dis.partial" / path.stem).mkdir(parents=True, exist_ok=True)
            for number, pair in enumerate(itertools.pairwise(frames)):
                (folder / f"{number:04d}.flo").write_bytes(write_flo(estimator.calc(*pair, None)))
        (WORK / "dis.partial").rename(root)
    return root


def corpus():
    """Short videos cut from that flow, each in files of its own, so that none is read twice."""
    root, videos = (
        WORK / "flow",
        [sorted(folder.iterdir()) for folder in sorted(dis_flow().iterdir())],
    )
    if not root.exists():
        random = np.random.default_rng(0)
        for number in range(VIDEOS):
            files = videos[number % len(videos)]
            (folder := WORK / f"flow.partial/{number % len(videos)}/{number}").mkdir(
                parents=True, exist_ok=True
            )
            for path in files[random.integers(len(files) - FRAMES) :][:FRAMES]:
                shutil.copy(path, folder)
        (WORK / "flow.partial").rename(root)
    fb.pack(root, pack := WORK / "flow.fb", max_error=1 / 16)
    return root, pack


def packed(source, max_error):
    shutil.rmtree(dest := WORK / "scratch.fb", ignore_errors=True)
    fb.pack(source, dest, max_error=max_error, workers=1)
    shutil.rmtree(dest)
    started = time.perf_counter()
    return fb.pack(
        source, dest, max_error=max_error, workers=1
    ).nbytes, time.perf_counter() - started


def packing():
    files = list(dis_flow().rglob("*.flo"))
    for name, max_error, least in (("max_error=1/16", 1 / 16, 30), ("lossless", None, None)):
        runs = [isolated(packed, dis_flow(), max_error) for _ in range(3)]
        report(
            f"{name}: times smaller",
            sum(path.stat().st_size for path in files) / runs[0][0],
            least=least,
        )
        report(
            f"{name}: frames packed a second, one worker",
            len(files) / statistics.median(run[1] for run in runs),
            least=500,
        )


class FloClips:
    """What one would write for DataLoader: each file is read once, and only the crop is copied."""

    def __init__(self, root):
        self.videos = [sorted(folder.iterdir()) for folder in sorted((WORK / root).glob("*/*"))]

    def __len__(self):
        return len(self.videos)

    def __getitem__(self, index):
        return self.fill(index, np.empty((2 * LENGTH, CROP, CROP), np.float32)), 0

    def fill(self, index, out):
        start, top, left = np.random.randint(
            [FRAMES - LENGTH + 1, HEIGHT - CROP + 1, WIDTH - CROP + 1]
        )
        for number, path in enumerate(self.videos[index][start : start + LENGTH]):
            flow = np.fromfile(path, np.float32, offset=12).reshape(HEIGHT, WIDTH, 2)
            out[2 * number : 2 * number + 2] = flow[top : top + CROP, left : left + CROP].transpose(
                2, 0, 1
            )
        return out


def seconds_a_batch(kind, cold):
    """Over one epoch, after a first that has started the workers and touched the buffers."""
    import torch

    if kind == "forebay":
        transform = [T.RandomClip(LENGTH), T.RandomCrop(CROP), T.StackFrames()]
        loader = fb.Loader(WORK / "flow.fb", BATCH, shuffle=True, workers=2, transform=transform)
    elif kind == "DataLoader":
        loader = torch.utils.data.DataLoader(
            FloClips("flow"), BATCH, shuffle=True, num_workers=2, persistent_workers=True
        )
    else:
        clips, batch = FloClips("flow"), np.ones((BATCH, 2 * LENGTH, CROP, CROP), np.float32)

        def plain():
            for indices in np.random.permutation(VIDEOS).reshape(-1, BATCH):
                yield [clips.fill(index, out) for index, out in zip(indices, batch, strict=True)]

    epoch = plain if kind == "plain" else loader.__iter__
    sum(1 for _ in epoch())
    if kind == "forebay":
        loader.load_state_dict(loader.state_dict())  # Drops the work that was done ahead.
    if cold:
        drop_cache(WORK / ("flow.fb" if kind == "forebay" else "flow"))
    started = time.perf_counter()
    assert sum(1 for _ in epoch()) == BATCHES
    return (time.perf_counter() - started) / BATCHES


def clips():
    corpus()
    for cold, peers in ((True, ["DataLoader"]), (False, ["DataLoader", "plain"])):
        times = alternate(
            {kind: partial(isolated, seconds_a_batch, kind, cold) for kind in ["forebay", *peers]}
        )
        for peer in peers:
            name = f"{'cold' if cold else 'warm'} clips: times faster than {peer}"
            report_ratio(name, times[peer], times["forebay"], least=8 if cold else None)


def row_rate(kind):
    if kind == "forebay":
        loader = fb.Loader(WORK / "rows.fb", 2048, shuffle=True, workers=2)
        return rate(lambda: (len(y) for _, y in loader), 1)
    x, y, random = (
        np.load(WORK / "x.npy", "r"),
        np.load(WORK / "y.npy", "r"),
        np.random.default_rng(0),
    )

    def epoch():
        order = random.permutation(len(x))
        return (len((x[part], y[part])[1]) for part in np.split(order, range(2048, len(x), 2048)))

    return rate(epoch, 1)


def row_pack(count):
    random = np.random.default_rng(0)
    np.save(WORK / "x.npy", random.integers(256, size=(count, 500), dtype=np.uint8))
    np.save(WORK / "y.npy", random.integers(10, size=count))
    shutil.rmtree(WORK / "rows.fb", ignore_errors=True)
    fb.pack((WORK / "x.npy", WORK / "y.npy"), WORK / "rows.fb")


def rows():
    for count in (50_000, 1_000_000):
        row_pack(count)
        rates = alternate(
            {kind: partial(isolated, row_rate, kind) for kind in ("forebay", "numpy")}
        )
        report_ratio(f"{count:,} rows of 500 bytes: over a memory map", *rates.values(), least=0.5)


if __name__ == "__main__":
    harness.main(packing, clips, rows)
