"""What joining and mixing cost beside one store, and mixed token sets beside a memory-map loop."""

import os
from functools import partial

import harness
import numpy as np
from harness import WORK, alternate, isolated, photo_folder, report_ratio, steady_rate
from tokens import BUDGET, LENGTH, token_file

import forebay as fb
import forebay.transforms as T

COPIES = int(os.environ.get("FOREBAY_BENCH_COPIES", "8"))
MIX = 0.7, 0.3


def image_rate(paths, has_field):
    parts = list(map(fb.open, paths))
    data, mix = (parts[0], None) if len(parts) == 1 else (fb.concat(parts), MIX)
    if has_field:
        data = data.with_field("logits", np.ones((len(data), 1000), np.float32))
    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    with fb.Loader(data, 64, shuffle=True, transform=steps, mix=mix) as loader:
        return steady_rate(loader, lambda batch: len(batch["x" if has_field else 0]))


def images():
    """Both packs hold the same photographs, so every run does the same work."""
    paths = [WORK / f"concat-{COPIES}-{number}.fb" for number in range(2)]
    for path in (path for path in paths if not path.exists()):
        fb.pack(photo_folder(f"concat-{COPIES}", COPIES), path)
    runs = {
        "one": partial(isolated, image_rate, paths[:1], False),
        "mixed": partial(isolated, image_rate, paths, False),
        "field": partial(isolated, image_rate, paths[:1], True),
    }
    one, mixed, field = alternate(runs).values()
    report_ratio("Two packs under mix=: images a second over one pack's", mixed, one, least=0.9)
    report_ratio("With 1,000 logits: images a second over the pack's", field, one, least=0.9)


def token_rate(paths):
    parts = [fb.tokens(path, dtype="uint16", length=LENGTH) for path in paths]
    data, mix = (parts[0], None) if len(parts) == 1 else (fb.concat(parts), MIX)
    with fb.Loader(data, 64, shuffle=True, mix=mix) as loader:
        return steady_rate(loader, lambda batch: len(batch[0]))


def memory_map_rate(paths):
    """nanoGPT's `get_batch` with lasting maps, and a file drawn for each window."""
    import torch

    maps, rng = [np.memmap(path, np.uint16, "r") for path in paths], np.random.default_rng(0)
    stops = np.array([len(each) - LENGTH for each in maps])

    def batches():
        while True:
            files = rng.choice(len(maps), 64, p=MIX)
            drawn = list(zip(files.tolist(), rng.integers(stops[files]).tolist(), strict=True))
            yield [
                torch.stack(
                    [
                        torch.from_numpy(maps[n][at + ahead : at + ahead + LENGTH].astype(np.int64))
                        for n, at in drawn
                    ]
                )
                for ahead in (0, 1)
            ]

    return steady_rate(batches(), lambda batch: len(batch[0]))


def token_sets():
    paths = [token_file(10 * BUDGET), token_file(BUDGET)]
    for path in paths:
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
    runs = {
        "mixed": partial(isolated, token_rate, paths),
        "one": partial(isolated, token_rate, paths[:1]),
        "mapped": partial(isolated, memory_map_rate, paths),
    }
    mixed, one, mapped = alternate(runs).values()
    report_ratio("Two token sets under mix=: windows a second over one set's", mixed, one)
    report_ratio("... over a loop on memory maps", mixed, mapped, least=1)


if __name__ == "__main__":
    harness.main(images, token_sets)
