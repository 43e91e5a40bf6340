"""Data larger than memory: bytes read again, cold throughput, and memory seen from outside.

The caps are child cgroups of this process's own, which needs the right to make them.
"""

import io
import itertools
import shutil
import statistics
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import harness
import numpy as np
from harness import WORK, alternate, isolated, report, report_ratio
from outside import disk_bytes, drop_cache, memory_cap, peak_bytes, private_bytes, resident_bytes
from PIL import Image

import forebay as fb
from forebay import transforms as T

BUDGET = 200_000_000
BATCH_BUFFERS = 4 * 64 * 3 * 224 * 224
COPIES = {2.5: 35, 10: 140}


def prepared(times):
    folder = harness.photo_folder(f"photos-{COPIES[times]}", COPIES[times])
    return folder, fb.pack(folder, pack := folder.with_suffix(".fb")).nbytes, pack


def make_loader(pack, memory=BUDGET, **options):
    transform = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    return fb.Loader(
        pack, 64, transform=transform, memory=memory, workers=2, **{"shuffle": True} | options
    )


def measure_epochs(loader, epochs):
    """For each epoch, the bytes read from disk."""
    reads = []
    for _ in range(epochs):
        before = disk_bytes()
        sum(1 for _ in loader)
        reads.append(disk_bytes() - before)
    return reads


def forebay_epochs(pack, epochs, shuffle):
    list(make_loader(pack, epoch_size=1))
    with memory_cap(int(1.15 * BUDGET)), make_loader(pack, shuffle=shuffle) as loader:
        return measure_epochs(loader, epochs)


def dataloader_epochs(folder):
    """With no workers and no decoding, the whole cap is left for the page cache."""
    import torch
    from torchvision import datasets, transforms

    data = datasets.ImageFolder(
        folder, transforms.Lambda(len), loader=lambda path: Path(path).read_bytes()
    )
    with memory_cap(int(1.15 * BUDGET)):
        return measure_epochs(torch.utils.data.DataLoader(data, 64, shuffle=True), 2)


def rereading():
    for times in COPIES:
        folder, nbytes, pack = prepared(times)
        limit = 100 * (1 - (BUDGET - BATCH_BUFFERS) / nbytes)
        for shuffle in (True, "blocks"):
            drop_cache(pack)
            read = 100 * isolated(forebay_epochs, pack, 2, shuffle)[1] / nbytes
            detail = f"{read:.1f}% of the pack; the limit is {limit:.1f}%"
            report(
                f"{times} times the budget, shuffle={shuffle}: points over the limit",
                read - limit,
                most=5,
                detail=detail,
            )
        drop_cache(folder)
        source = sum(path.stat().st_size for path in folder.rglob("*.jpg"))
        report(
            "  DataLoader reads, in % of the folder",
            100 * isolated(dataloader_epochs, folder)[1] / source,
        )
    _, nbytes, pack = prepared(2.5)
    isolated(forebay_epochs, pack, 1, True)
    report(
        "a second process's first epoch reads, in % of the pack",
        100 * isolated(forebay_epochs, pack, 1, True)[0] / nbytes,
    )


def steady_rate(pack, memory):
    with make_loader(pack, memory) as loader:
        batches = iter(loader)
        next(batches)
        started = time.perf_counter()
        return sum(len(y) for _, y in itertools.islice(batches, 150)) / (
            time.perf_counter() - started
        )


def cold():
    _, _, pack = prepared(10)

    def from_disk():
        drop_cache(pack)
        return isolated(steady_rate, pack, BUDGET)

    def from_memory():
        with ThreadPoolExecutor(2) as pool:
            sum(pool.map(lambda path: len(path.read_bytes()), pack.iterdir()))
        return isolated(steady_rate, pack, "8GB")

    rates = alternate({"cold": from_disk, "warm": from_memory})
    report_ratio("10 times the budget: cold over warm", *rates.values(), least=0.85)


def use_of_memory(pack, budget, epochs, options):
    transform = T.RandomResizedCrop(options.pop("size"))
    make = partial(fb.Loader, transform=transform, memory=budget, **options)
    list(make(pack, epoch_size=1))
    drop_cache(pack)
    before, started = private_bytes(), time.perf_counter()
    data = fb.open(pack)
    seconds, loader = time.perf_counter() - started, make(data)
    used = [
        max(private_bytes() for _ in loader) - before + resident_bytes(pack) for _ in range(epochs)
    ]
    return seconds, [nbytes / budget for nbytes in used]


def footprint():
    _, _, pack = prepared(2.5)
    for order, epochs in (
        ({"shuffle": True}, 20),
        ({}, 2),
        ({"shuffle": "blocks"}, 2),
        ({"weights": "balanced"}, 4),
    ):
        _, used = isolated(
            use_of_memory, pack, BUDGET, epochs, {"batch_size": 64, "size": 224, **order}
        )
        detail = f"epoch 2 {used[1]:.3f}, epoch {epochs} {used[-1]:.3f}"
        report(f"memory over the budget, {order or 'in order'}", max(used), most=1.1, detail=detail)


def pack_peak(source, pack):
    import pyarrow  # noqa: F401

    packer, before = fb.pack, peak_bytes()
    packer(source, pack)
    return peak_bytes() - before


def two_million():
    pack, source = WORK / "two-million.fb", WORK / "two-million"
    if not (pack / "manifest.json").exists():
        source.mkdir(exist_ok=True)
        Image.fromarray(np.zeros((8, 8), np.uint8)).save(
            image := io.BytesIO(), "JPEG", optimize=True
        )
        for shard in range(100):
            with tarfile.open(source / f"{shard:03d}.tar", "w") as tar:
                for number in range(20_000):
                    member = tarfile.TarInfo(f"{shard:03d}/{number:05d}.jpg")
                    member.size = image.tell()
                    tar.addfile(member, io.BytesIO(image.getvalue()))
        report("2 million records: MB to pack", isolated(pack_peak, source, pack) / 1e6)
        shutil.rmtree(source)
    runs = [
        isolated(
            use_of_memory,
            pack,
            256_000_000,
            1,
            {"batch_size": 1024, "size": 8, "shuffle": "blocks", "workers": workers},
        )
        for workers in (1, 8)
    ]
    report(
        "2 million records: seconds to open, cold", statistics.mean(run[0] for run in runs), most=1
    )
    report(
        "2 million records: memory over a budget of 256 MB",
        max(run[1][0] for run in runs),
        most=1.1,
    )


if __name__ == "__main__":
    harness.main(rereading, cold, footprint, two_million)
