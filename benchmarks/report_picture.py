"""Make docs/report.png: train with a loader that is too slow, and photograph the run's report.

A small network learns the color of large JPEGs, which torch's DataLoader decodes with Pillow and no
workers. Run this on a quiet machine, with Chromium installed.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageChops
from torch import nn
from torch.utils.data import DataLoader, Dataset

import forebay as fb

PICTURE = Path(__file__).parents[1] / "docs/report.png"
CLASSES, FILES = 3, 48
LAST_ROW = 293
"""The height in pixels of the last row of charts, which has only the learning rate."""


class Photos(Dataset):
    def __init__(self, folder):
        self.paths = [folder / f"{number}.jpg" for number in range(FILES)]
        random = np.random.default_rng(0)
        for number, path in enumerate(self.paths):
            pixels = random.integers(0, 200, (48, 64, 3), np.uint8)
            pixels[..., number % CLASSES] += 30
            Image.fromarray(pixels).resize((1024, 768)).save(path, quality=90)

    def __len__(self):
        return 10 * FILES

    def __getitem__(self, index):
        with Image.open(self.paths[index % FILES]) as image:
            pixels = np.array(image.resize((96, 96), Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, index % CLASSES


def network():
    layers = []
    for inputs, outputs, stride in (3, 32, 2), (32, 64, 2), (64, 64, 1):
        layers += nn.Conv2d(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))


def photograph(browser, page, folder):
    shot = folder / "shot.png"
    options = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--no-first-run",
        "--hide-scrollbars",
        "--window-size=1080,1600",
        f"--user-data-dir={folder / 'profile'}",
        f"--screenshot={shot}",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.append("--no-sandbox")  # Chromium does not start as root without this.
    subprocess.run([browser, *options, page.as_uri()], check=True, capture_output=True)
    image = Image.open(shot).convert("RGB")
    bottom = ImageChops.invert(image).getbbox()[3] - LAST_ROW
    image.crop((0, 0, image.width, bottom + 16)).save(PICTURE, optimize=True)


if __name__ == "__main__":
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        raise SystemExit("Install Chromium, which takes the picture.")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        loader = DataLoader(Photos(root), 8, shuffle=True)
        result = fb.fit(network(), loader, output=root / "large-jpegs", epochs=1)
        photograph(chromium, result.output / "report.html", root)
