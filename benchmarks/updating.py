"""What an update of 1% of a pack writes, and how long it takes beside packing anew."""

import os
import shutil
import statistics
import time
from pathlib import Path

from harness import WORK, main, photo_folder, report

import forebay as fb

COPIES, UPDATES = 8, 40


def files_of(pack: Path) -> dict[tuple[str, int], int]:
    return {(path.name, path.stat().st_mtime_ns): path.stat().st_size for path in pack.iterdir()}


def one_in_a_hundred() -> None:
    """Enough updates in a row that dead records have to be reclaimed."""
    source, pack = WORK / "updated-photos", WORK / "updated.fb"
    for folder in source, pack:
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(photo_folder("photos-to-update", COPIES), source, copy_function=os.link)
    photos = sorted(source.glob("*/*"))
    started = time.perf_counter()
    fresh_bytes = fb.pack(source, pack).nbytes
    fresh_seconds = time.perf_counter() - started

    shares, sizes, seconds = [], [], []
    for turn in range(UPDATES):
        for photo in photos[turn::100][: len(photos) // 100]:
            data = photo.read_bytes()
            photo.unlink()  # It is a link to a file that must not change.
            photo.write_bytes(data + b"\0")
        before, started = files_of(pack), time.perf_counter()
        fb.pack(source, pack, update=True)
        seconds.append(time.perf_counter() - started)
        after = files_of(pack)
        shares.append(sum(after[file] for file in after.keys() - before.keys()) / fresh_bytes)
        sizes.append(sum(after.values()) / fresh_bytes)
    report("Share of the pack that an update of 1% writes, the first", shares[0], most=0.05)
    report(f"The same, the most of {UPDATES} updates", max(shares), most=0.05)
    report("The pack's largest size, against a fresh pack", max(sizes), most=1.5)
    report("Speed of an update, against packing anew", fresh_seconds / statistics.median(seconds))
    for folder in source, pack:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(one_in_a_hundred)
