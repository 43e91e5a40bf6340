"""Tell six kinds of motion apart from packed flow, stored exactly and with a bound on the error.

python examples/motion.py
"""

import struct
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import forebay as fb
from forebay import transforms as T

SIDE, FRAMES, CLIP = 40, 8, 4
MOTIONS = {
    "left": lambda x, y: (-np.ones_like(x), 0 * y),
    "right": lambda x, y: (np.ones_like(x), 0 * y),
    "zoom in": lambda x, y: (x, y),
    "zoom out": lambda x, y: (-x, -y),
    "clockwise": lambda x, y: (-y, x),
    "anticlockwise": lambda x, y: (y, -x),
}


def write_videos(root: Path, each: int, seed: int) -> None:
    """Slow motions under camera shake and noise, as `class/video/frame.flo`."""
    random = np.random.default_rng(seed)
    y, x = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    for name, motion in MOTIONS.items():
        for video in range(each):
            (folder := root / name / str(video)).mkdir(parents=True)
            steady = random.uniform(0.2, 1.5) * np.dstack(motion(x, y))
            for frame in range(FRAMES):
                flow = steady + random.normal(0, 0.3, 2) + random.normal(0, 0.1, steady.shape)
                header = struct.pack("<fii", 202021.25, SIDE, SIDE)
                (folder / f"{frame}.flo").write_bytes(header + flow.astype("<f4").tobytes())


def accuracy(root: Path, name: str, max_error: float | None) -> float:
    train, test = (
        fb.pack(root / split, root / f"{name}-{split}.fb", max_error=max_error)
        for split in ("train", "test")
    )
    print(f"{name}: {train.nbytes / 1e6:.1f} MB")
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2 * CLIP, 16, 5, stride=4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 7 * 7, len(MOTIONS)),
    )
    loaders = (
        fb.Loader(
            train,
            32,
            shuffle=True,
            transform=[T.RandomClip(CLIP), T.RandomCrop(32), T.StackFrames()],
        ),
        fb.Loader(test, 256, transform=[T.CenterClip(CLIP), T.CenterCrop(32), T.StackFrames()]),
    )
    return fb.fit(model, *loaders, output=root / f"{name}-run", epochs=12).metrics["accuracy"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_videos(Path(folder) / "train", 60, seed=0)
        write_videos(Path(folder) / "test", 60, seed=1)
        for name, max_error in (("lossless", None), ("bounded", 1 / 16)):
            print(f"{name} accuracy: {accuracy(Path(folder), name, max_error):.1%}")
