"""How long a loader of varying batches takes to start and to resume, over ten million samples.

Each figure is from a fresh process, whose kernels have been loaded by a loader of a few samples.
The data is a pack of 100,000 samples, concatenated with itself. A concatenation's lengths cost more
to look up than those of one pack.
"""

import io
import time

import harness
import numpy as np
import PIL.Image

import forebay as fb

DISTINCT, COPIES, MEMORY = 100_000, 100, "200MB"
BUCKETS = [(32 + 4 * n, 64 - 4 * n) for n in range(9)]
OPTIONS = {
    "max_tokens": {"max_tokens": 8192},
    "pack_to": {"batch_size": 4, "pack_to": 4096},
    "buckets": {"batch_size": 8, "buckets": BUCKETS},
}


def black_png(height: int, width: int) -> bytes:
    PIL.Image.new("RGB", (width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def dataset(kind: str) -> fb.Dataset:
    random = np.random.default_rng(0)
    path = harness.WORK / ("varying-images.fb" if kind == "buckets" else "varying-tokens.fb")
    if path.exists():
        return fb.open(path)
    if kind == "buckets":
        sides = random.integers(8, 24, (DISTINCT // 100, 2))
        return fb.pack([(fb.Image(black_png(*each)), 0) for each in sides] * 100, path)
    lengths = random.lognormal(np.log(180), 0.9, DISTINCT).astype(int).clip(1, 2048)
    return fb.pack([{"input_ids": np.ones(length, np.uint16)} for length in lengths], path)


def first_batch(kind: str, state: dict | None) -> tuple[float, dict]:
    """The seconds until the first batch, and a state from the middle of the epoch."""
    options = OPTIONS[kind] | {"shuffle": True, "output": "numpy", "memory": MEMORY}
    some = dataset(kind)
    with fb.Loader(fb.concat([some, some]), **options) as small:
        next(iter(small))
    data = fb.concat([some] * COPIES)
    started = time.perf_counter()
    with fb.Loader(data, **options, rank=1, world_size=3 if state else 8) as loader:
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
        seconds = time.perf_counter() - started
        return seconds, loader.state_dict() | {"epoch": 7, "position": len(data) // 2}


def start() -> None:
    for kind in OPTIONS:
        dataset(kind)
        starts = [harness.isolated(first_batch, kind, None) for _ in range(harness.PAIRS)]
        resumes = [harness.isolated(first_batch, kind, state) for _, state in starts]
        for name, runs in (("start", starts), ("resume on other ranks", resumes)):
            seconds = float(np.median([seconds for seconds, _ in runs]))
            harness.report(f"{kind}: seconds to {name}, in {MEMORY}", seconds, most=2)


if __name__ == "__main__":
    harness.main(start)
