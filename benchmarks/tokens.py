"""Shuffled token windows beside nanoGPT's memory map, and memory seen from outside."""

import os
from functools import partial

import harness
import numpy as np
from harness import WORK, alternate, isolated, report, report_ratio, steady_rate
from outside import disk_bytes, drop_cache, private_bytes, resident_bytes

import forebay as fb

LENGTH = 1024
BUDGET = int(os.environ.get("FOREBAY_BENCH_TOKEN_BUDGET", "100_000_000"))


def token_file(nbytes):
    path = WORK / f"tokens-{nbytes}" / "train.bin"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        rng = np.random.default_rng(0)
        with (aside := path.with_suffix(".partial")).open("wb") as file:
            for _ in range(100):
                rng.integers(0, 50257, nbytes // 200, np.uint16).tofile(file)
        aside.rename(path)
    return path


def forebay_rate(path, batch_size):
    data = fb.tokens(path, dtype="uint16", length=LENGTH)
    with fb.Loader(data, batch_size, shuffle=True) as loader:
        return steady_rate(loader, lambda batch: len(batch[0]))


def memory_map_rate(path, batch_size, maps_once):
    """nanoGPT's `get_batch` maps the file anew for each batch, so that its memory does not grow."""
    import torch

    mapped = np.memmap(path, np.uint16, "r")

    def batches():
        while True:
            data = mapped if maps_once else np.memmap(path, np.uint16, "r")
            starts = torch.randint(len(data) - LENGTH, (batch_size,)).tolist()
            yield [
                torch.stack(
                    [torch.from_numpy(data[at : at + LENGTH].astype(np.int64)) for at in firsts]
                )
                for firsts in (starts, [start + 1 for start in starts])
            ]

    return steady_rate(batches(), lambda batch: len(batch[0]))


def warm():
    """The smaller file is held by the loader, and the larger is read from the page cache."""
    for nbytes in (BUDGET, 10 * BUDGET):
        with (path := token_file(nbytes)).open("rb") as file:
            while file.read(1 << 24):
                pass
        for batch_size in (12, 64):
            runs = {
                "forebay": partial(isolated, forebay_rate, path, batch_size),
                "nanoGPT": partial(isolated, memory_map_rate, path, batch_size, False),
                "mapped once": partial(isolated, memory_map_rate, path, batch_size, True),
            }
            ours, anew, once = alternate(runs).values()
            name = f"{nbytes / 1e6:,.0f} MB, {batch_size}×{LENGTH}: windows a second over"
            report_ratio(f"{name} nanoGPT's", ours, anew, least=1)
            report_ratio(f"{name} one lasting map's", ours, once)


def use_of_memory(path, shuffle):
    """For each of two epochs: the most memory, with the page cache, and the bytes from disk."""
    make = partial(fb.Loader, batch_size=64, shuffle=shuffle, memory=BUDGET)
    list(make(fb.tokens(path, dtype="uint16", length=LENGTH), epoch_size=4096))
    drop_cache(folder := os.path.dirname(path))
    before, found = private_bytes(), []
    with make(fb.tokens(path, dtype="uint16", length=LENGTH)) as loader:
        for _ in range(2):
            read = disk_bytes()
            used = max(private_bytes() for _ in loader) - before + resident_bytes(folder)
            found.append((used, disk_bytes() - read))
    return found


def footprint():
    path = token_file(10 * BUDGET)
    for shuffle in (True, False):
        epochs = isolated(use_of_memory, path, shuffle)
        report(
            f"10 times the budget, shuffle={shuffle}: memory over the budget",
            max(used for used, _ in epochs) / BUDGET,
            most=1.1,
            detail=f"epoch 2 reads {epochs[1][1] / path.stat().st_size:.0%} of the file",
        )


if __name__ == "__main__":
    harness.main(warm, footprint)
