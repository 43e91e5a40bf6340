"""Segmentation: each image and its mask get the same crop and flip."""

import tempfile

import numpy as np
import torch
from PIL import Image, ImageDraw

import forebay as fb
from forebay import transforms as T


def sample(random):
    """A red disc on noise. With files, this is just `fb.Image(path)` and `fb.Mask(path)`."""
    image, mask = (
        Image.fromarray(random.integers(0, 160, (64, 64, 3), np.uint8)),
        Image.new("L", (64, 64)),
    )
    centre, radius = random.integers(16, 48, 2).tolist(), int(random.integers(8, 20))
    ImageDraw.Draw(image).circle(centre, radius, fill=(230, 40, 40))
    ImageDraw.Draw(mask).circle(centre, radius, fill=1)
    return {"image": fb.Image(image), "mask": fb.Mask(mask)}


if __name__ == "__main__":
    torch.manual_seed(0)
    random, model = np.random.default_rng(0), torch.nn.Conv2d(3, 2, 3, padding=1)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    transform = [T.RandomResizedCrop(48, (0.3, 1)), T.RandomHorizontalFlip(), T.Normalize(0.4, 0.2)]
    with tempfile.TemporaryDirectory() as folder:
        data = fb.pack([sample(random) for _ in range(64)], folder)
        for batch in fb.Loader(data, 16, shuffle=True, transform=transform, epoch_size=640):
            scores, mask = model(batch["image"]), batch["mask"].long()
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, mask).backward()
            optimizer.step()
    print(f"pixel accuracy: {(scores.argmax(1) == mask).float().mean():.1%}")
