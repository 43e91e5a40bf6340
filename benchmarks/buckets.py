"""What buckets cost beside fixed crops of the same area, and `pad=` beside padding by hand."""

import io
import itertools
import os
from functools import partial

import harness
from harness import WORK, alternate, isolated, photo_folder, report_ratio, steady_rate
from PIL import Image

import forebay as fb
import forebay.transforms as T

COPIES = int(os.environ.get("FOREBAY_BENCH_COPIES", "8"))
# Each set has a square, and other shapes whose areas are within 2% of the square's.
BUCKETS = {
    256: [(256, 256), (224, 296), (296, 224), (208, 312), (312, 208), (192, 344), (344, 192)],
    512: [(512, 512), (448, 592), (592, 448), (416, 624), (624, 416), (384, 688), (688, 384)],
}


# The public photographs are square, so they are cut to the shapes that cameras give.
SHAPES = [(3, 4), (2, 3), (4, 3), (3, 4), (1, 1), (2, 3), (3, 2), (9, 16)]


def cut_to(path, shape):
    with Image.open(path) as photo:
        unit = min(photo.height / shape[0], photo.width / shape[1])
        part = photo.crop((0, 0, round(unit * shape[1]), round(unit * shape[0])))
    part.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def photos():
    if not (path := WORK / f"buckets-{COPIES}.fb").exists():
        originals = sorted(photo_folder("concat-1", 1).glob("*/*.jpg"))
        files = list(map(cut_to, originals, itertools.cycle(SHAPES)))
        fb.pack([(fb.Image(file), copy) for copy in range(COPIES) for file in files], path)
    return path


def crop_rate(path, side, kind):
    """The fixed crop is that of diffusion scripts: the largest square, resized.

    It drops about a quarter of a photograph, which is then not decoded, and a bucket keeps that
    part. A resize of the whole photograph to the square decodes what a bucket does.
    """
    fixed = {"crops": [T.Resize(side), T.RandomCrop(side)], "whole": [T.Resize((side, side))]}
    steps = [*fixed.get(kind, []), T.RandomHorizontalFlip()]
    options = {} if kind in fixed else {"buckets": BUCKETS[side]}
    with fb.Loader(path, 16, shuffle=True, transform=steps, **options) as loader:
        return steady_rate(loader, lambda batch: len(batch[1]), seconds=3)


def buckets():
    for side in BUCKETS:
        kinds = "buckets", "crops", "whole"
        runs = {kind: partial(isolated, crop_rate, photos(), side, kind) for kind in kinds}
        ours, crops, whole = alternate(runs).values()
        name = f"Buckets of {side}²: images a second over fixed crops'"
        report_ratio(name, ours, crops, least=0.8)
        report_ratio("... over whole photographs resized to that square", ours, whole)


def padded_by_hand(samples):
    import torch

    images, labels = zip(*samples, strict=True)
    height, width = (-(-max(image.shape[axis] for image in images) // 32) * 32 for axis in (1, 2))
    batch = torch.zeros(len(images), 3, height, width)
    for row, image in zip(batch, images, strict=True):
        row[:, : image.shape[1], : image.shape[2]] = image
    return batch, torch.tensor(labels)


def padded_rate(path, is_by_hand):
    steps = [T.RandomShortestSize([480, 544, 608], max_size=1000), T.ToTensor()]
    options = {"collate": padded_by_hand} if is_by_hand else {"pad": 32}
    with fb.Loader(path, 8, shuffle=True, transform=steps, **options) as loader:
        return steady_rate(loader, lambda batch: len(batch[1]), seconds=3)


def padding():
    runs = {kind: partial(isolated, padded_rate, photos(), kind) for kind in (False, True)}
    report_ratio("pad=32: images a second over padding in collate=", *alternate(runs).values())


if __name__ == "__main__":
    harness.main(buckets, padding)
