"""A transform in plain Python, which holds the GIL: batch 64, uint8, two CPUs, a warm cache."""

from functools import partial

import harness
from harness import alternate, isolated, rate, report_ratio
from images import BATCH, prepared, steps

import forebay as fb
from forebay import transforms as T


def stretch(x):
    """Spread the grey levels by a histogram of every fourth pixel, counted in Python."""
    counts = [0] * 256
    for value in x[:, ::2, ::2].flatten().tolist():
        counts[value] += 1
    return x - next(level for level, count in enumerate(counts) if count)


def ours(pack, processes):
    options = {"processes": processes} if processes else {"workers": 2}
    transform = [*steps(T, "train"), stretch]
    with fb.Loader(pack, BATCH, shuffle=True, transform=transform, **options) as loader:
        return rate(lambda: (len(y) for _, y in loader))


def theirs(folder):
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    transform = transforms.Compose([*steps(transforms, "train"), transforms.PILToTensor(), stretch])
    data = datasets.ImageFolder(folder, transform)
    loader = DataLoader(data, BATCH, shuffle=True, num_workers=2, persistent_workers=True)
    return rate(lambda: (len(y) for _, y in loader))


def processes():
    folder, pack = prepared("photos")
    rates = alternate(
        {
            "processes": partial(isolated, ours, pack, 2),
            "threads": partial(isolated, ours, pack, 0),
            "DataLoader": partial(isolated, theirs, folder),
        }
    )
    for other in ("threads", "DataLoader"):
        report_ratio(f"processes=2: over {other}", rates["processes"], rates[other], least=1)


if __name__ == "__main__":
    harness.main(processes)
