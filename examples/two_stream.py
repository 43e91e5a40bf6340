"""A two-stream network: one stream sees a clip's pixels, and the other the flow of the same frames.

Each video has a square that is red or blue, and that slides left or right. It is painted at random
places, so its colour shows only in the pixels, and its motion only in the flow.

python examples/two_stream.py
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

import forebay as fb
from forebay import transforms as T

SIDE, SQUARE, FRAMES, CLIP = 32, 12, 9, 4
CLASSES = ["red, left", "red, right", "blue, left", "blue, right"]


def videos(count: int, seed: int) -> Iterator[dict]:
    """With files, the marks would be `fb.Video("a.mp4")` and `fb.Flow("flow/a")`."""
    random = np.random.default_rng(seed)
    for label in np.arange(count) % len(CLASSES):
        is_blue, goes_right = divmod(label, 2)
        frames = random.integers(0, 120, (FRAMES, SIDE, SIDE, 3), np.uint8)
        flow = random.normal(0, 0.2, (FRAMES, SIDE, SIDE, 2)).astype(np.float32)
        for frame, (top, left) in enumerate(random.integers(0, SIDE - SQUARE, (FRAMES, 2))):
            square = frame, slice(top, top + SQUARE), slice(left, left + SQUARE)
            frames[square] = (0, 0, 255) if is_blue else (255, 0, 0)
            flow[square] += (2 if goes_right else -2, 0)
        # Flow lies between frames, so it has one fewer.
        yield {"clip": fb.Video(frames), "flow": fb.Flow(flow[:-1]), "label": label}


def stream(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels * CLIP, 16, 5, stride=3),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, len(CLASSES)),
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    streams = nn.ModuleDict({"clip": stream(3), "flow": stream(2)})
    optimizer = torch.optim.Adam(streams.parameters(), 0.02)
    with tempfile.TemporaryDirectory() as folder:
        train, test = (
            fb.pack(videos(count, seed), Path(folder) / name, classes=CLASSES, max_error=1 / 16)
            for name, count, seed in (("train.fb", 96, 0), ("test.fb", 64, 1))
        )
        # ToTensor scales the pixels, and leaves the flow. A vertical flip negates v.
        steps = [T.RandomClip(CLIP), T.RandomCrop(28), T.RandomVerticalFlip(), T.ToTensor()]
        with fb.Loader(train, 16, shuffle=True, transform=[*steps, T.StackFrames()]) as loader:
            for _ in range(10):
                for batch in loader:
                    losses = (
                        nn.functional.cross_entropy(net(batch[name]), batch["label"])
                        for name, net in streams.items()
                    )
                    optimizer.zero_grad()
                    sum(losses).backward()
                    optimizer.step()

        steps = [T.CenterClip(CLIP), T.CenterCrop(28), T.ToTensor(), T.StackFrames()]
        with fb.Loader(test, len(test), transform=steps) as loader, torch.no_grad():
            (batch,) = loader
            scores = {name: net(batch[name]) for name, net in streams.items()}
            for name, own in (scores | {"fused": sum(scores.values())}).items():
                print(f"{name} accuracy: {(own.argmax(1) == batch['label']).float().mean():.1%}")
