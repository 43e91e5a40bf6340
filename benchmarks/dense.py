"""Crops of lossless images and of rasters, beside `DataLoader` on the files themselves."""

import os

import harness
import numpy as np
from PIL import Image, ImageDraw

import forebay as fb
from forebay import transforms as T

WORKERS, BATCH = os.cpu_count(), 4
PICTURES, SCENES, BANDS = 32, 4, 13
TIFF_SETTINGS = {"plain": {}, "deflate": {"compression": "zlib", "predictor": True}}


def mosaics(count, rows, columns):
    """Photographs side by side. They are shrunk, which hides the blocks of their JPEG coding."""
    paths = sorted((harness.DATA / "photos").glob("*.jpg"))
    photos = [Image.open(path) for path in paths[:400]]
    large = [photo.convert("RGB") for photo in photos if min(photo.size) >= 360]
    squares = np.stack([photo.resize((256, 256), Image.Resampling.LANCZOS) for photo in large])
    random = np.random.default_rng(0)
    for _ in range(count):
        chosen = squares[random.integers(len(squares), size=(rows, columns))]
        yield chosen.transpose(0, 2, 1, 3, 4).reshape(256 * rows, 256 * columns, 3)


def png_files():
    """Pictures of Cityscapes' size, each with a mask of sixty outlines."""
    folder, random = harness.WORK / "dense-png", np.random.default_rng(0)
    pairs = [(folder / f"{n}.png", folder / f"{n}-mask.png") for n in range(PICTURES)]
    if not pairs[-1][1].exists():
        folder.mkdir(exist_ok=True)
        turns = np.linspace(0, 2 * np.pi, 40, endpoint=False)
        for pixels, (image_path, mask_path) in zip(mosaics(PICTURES, 4, 8), pairs, strict=True):
            mask = Image.new("L", (2048, 1024))
            for label in random.integers(1, 20, 60).tolist():
                radii = random.uniform(20, 250) * random.uniform(0.8, 1.2, (40, 1))
                outline = random.random(2) * mask.size + radii * np.c_[np.cos(turns), np.sin(turns)]
                ImageDraw.Draw(mask).polygon(outline.ravel().tolist(), label)
            Image.fromarray(pixels).save(image_path)
            mask.save(mask_path)
    return pairs


def tiff_files(kind):
    """Bands of 12 bits: mixtures of a mosaic's colours, with a sensor's noise."""
    import tifffile

    folder, random = harness.WORK / f"dense-{kind}", np.random.default_rng(0)
    paths = [folder / f"{n}.tif" for n in range(SCENES)]
    if not paths[-1].exists():
        folder.mkdir(exist_ok=True)
        weights = (15 * random.dirichlet(np.ones(3), BANDS).T).astype(np.float32)
        layout = {"photometric": "minisblack", "planarconfig": "contig"}
        for pixels, path in zip(mosaics(SCENES, 8, 8), paths, strict=True):
            bands = (pixels @ weights).astype(np.uint16)
            bands += random.integers(16, size=bands.shape, dtype=np.uint16)
            tifffile.imwrite(path, bands, **layout, **TIFF_SETTINGS[kind])
    return paths


class Crops:
    """Reads each file of a sample whole, and takes the same random crop and flip of each."""

    def __init__(self, samples, read, side):
        self.samples, self.read, self.side = samples, read, side

    def __len__(self):
        return 1 << 20

    def __getitem__(self, index):
        import torch

        random, side = np.random.default_rng(index), self.side
        arrays = self.read(*self.samples[index % len(self.samples)])
        top, left = random.integers(np.array(arrays[0].shape[:2]) - side + 1)
        step = random.choice([-1, 1])
        crops = (array[top : top + side, left : left + side][:, ::step] for array in arrays)
        planes = (crop.transpose(2, 0, 1) if crop.ndim == 3 else crop for crop in crops)
        return [torch.from_numpy(np.ascontiguousarray(each)) for each in planes]


def with_opencv(image, mask):
    import cv2

    cv2.setNumThreads(0)
    return cv2.imread(str(image), cv2.IMREAD_COLOR_RGB), cv2.imread(str(mask), cv2.IMREAD_UNCHANGED)


def with_pillow(image, mask):
    return np.asarray(Image.open(image)), np.asarray(Image.open(mask))


def with_tifffile(path):
    import tifffile

    return [tifffile.imread(path, maxworkers=1)]


def theirs(reader):
    from torch.utils.data import DataLoader

    if reader in TIFF_SETTINGS:
        data = Crops([[path] for path in tiff_files(reader)], with_tifffile, 256)
    else:
        data = Crops(png_files(), {"OpenCV": with_opencv, "Pillow": with_pillow}[reader], 768)
    loader = DataLoader(data, BATCH, num_workers=WORKERS)
    return harness.steady_rate(loader, lambda batch: len(batch[0]), 2)


def ours(pack, side):
    steps = [T.RandomCrop(side), T.RandomHorizontalFlip()]
    options = {"shuffle": True, "workers": WORKERS, "epoch_size": 1 << 14}
    with fb.Loader(fb.open(pack), BATCH, transform=steps, **options) as loader:
        return harness.steady_rate(loader, lambda batch: len(batch["image"]), 2)


def compare(name, pack, side, readers, pairs=harness.PAIRS):
    """Report the ratio to the fastest of the peer's `readers`, which one run of each finds."""
    best = readers[0]
    if len(readers) > 1:
        best = max(readers, key=lambda reader: harness.isolated(theirs, reader))
    figures = harness.alternate(
        {
            "ours": lambda: harness.isolated(ours, pack, side),
            "theirs": lambda: harness.isolated(theirs, best),
        },
        pairs,
    )
    harness.report_ratio(f"{name} ({best})", *figures.values(), least=10)


def nbytes(paths):
    return sum(path.stat().st_size for path in paths)


def lossless():
    pairs, pack = png_files(), harness.WORK / "dense-png.fb"
    fb.pack([{"image": fb.Image(a), "mask": fb.Mask(b)} for a, b in pairs], pack, tiles=True)
    share = nbytes(pack.iterdir()) / sum(map(nbytes, pairs))
    harness.report("Size of tiles over that of the PNGs", share, most=1.05)
    compare("2048×1024 PNG and mask, crop of 768", pack, 768, ["OpenCV", "Pillow"])


def rasters():
    files = {kind: tiff_files(kind) for kind in TIFF_SETTINGS}
    pack = harness.WORK / "dense-tiff.fb"
    fb.pack([{"image": fb.Raster(path)} for path in files["plain"]], pack)
    share = nbytes(pack.iterdir()) / nbytes(files["deflate"])
    harness.report("Size of tiles over that of deflated TIFFs", share)
    name = "13 bands of uint16, crop of 256, beside tifffile"
    compare(name, pack, 256, ["plain"])
    compare(name, pack, 256, ["deflate"], pairs=1)  # The peer is too slow here to wait for more.


if __name__ == "__main__":
    harness.main(lossless, rasters)
