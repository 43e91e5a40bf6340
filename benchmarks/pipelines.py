"""Pipelines that people already have, beside DataLoader: batch 64, two workers, a warm cache."""

from functools import partial

import harness
from harness import alternate, isolated, rate, report_ratio
from images import BATCH, prepared

import forebay as fb


def transform_for(name, views):
    from torchvision import transforms as tv

    if name == "pasted":
        floats = [tv.ToTensor(), tv.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
        return tv.Compose([tv.RandomResizedCrop(224), tv.RandomHorizontalFlip(), *floats])
    large, small = (
        tv.Compose([tv.RandomResizedCrop(*crop), tv.RandomHorizontalFlip(), tv.PILToTensor()])
        for crop in ((224, (0.4, 1)), (96, (0.05, 0.4)))
    )
    return views(*[large] * 2, *[small] * 8)


def ours(name, pack):
    transform = transform_for(name, fb.transforms.Views)
    loader = fb.Loader(pack, BATCH, shuffle=True, workers=2, transform=transform)
    return rate(lambda: (len(y) for _, y in loader))


def theirs(name, folder):
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    transform = transform_for(name, lambda *views: lambda image: [view(image) for view in views])
    options = {"shuffle": True, "num_workers": 2, "persistent_workers": True}
    loader = DataLoader(ImageFolder(folder, transform), BATCH, **options)
    return rate(lambda: (len(y) for _, y in loader))


def compare(name, least):
    folder, pack = prepared("photos")
    rates = alternate(
        {
            "ours": partial(isolated, ours, name, pack),
            "theirs": partial(isolated, theirs, name, folder),
        }
    )
    report_ratio(f"{name}: over DataLoader", *rates.values(), least=least)


def pasted():
    compare("pasted", 3)


def views():
    compare("views", 2)


if __name__ == "__main__":
    harness.main(pasted, views)
