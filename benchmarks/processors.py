"""transformers' image processors, given to both loaders: float32, two workers, warm."""

from functools import partial

import harness
from harness import alternate, isolated, report, report_ratio
from images import prepared

import forebay as fb

IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
# The settings of google/vit-base-patch16-224, microsoft/resnet-50, openai/clip-vit-base-patch32
# and facebook/dinov2-small.
PROCESSORS = {
    "vit": ("ViT", {}),
    "resnet": ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.875, **IMAGENET}),
    "clip": ("CLIP", {}),
    "dinov2": ("Bit", {"size": {"shortest_edge": 256}, **IMAGENET}),
}
BACKENDS = "", "Pil"
BATCH = 64


def make_processor(name, backend):
    import transformers

    kind, options = PROCESSORS[name]
    return getattr(transformers, f"{kind}ImageProcessor{backend}")(**options)


def pixel_values(processor, image):
    return processor(image, return_tensors="pt")["pixel_values"][0]


def collate(processor, samples):
    import torch

    images, labels = zip(*samples, strict=True)
    return processor(list(images), return_tensors="pt")["pixel_values"], torch.tensor(labels)


def samples_in(batch):
    return len(batch[1])


def ours(processor, pack):
    with fb.Loader(pack, BATCH, shuffle=True, workers=2, transform=processor) as loader:
        assert "translated to" in repr(loader)
        return harness.steady_rate(loader, samples_in)


def theirs(processor, folder, in_batches, seconds=4.0):
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    data = ImageFolder(folder, None if in_batches else partial(pixel_values, processor))
    options = {"shuffle": True, "num_workers": 2, "persistent_workers": True}
    join = partial(collate, processor) if in_batches else None
    loader = DataLoader(data, BATCH, collate_fn=join, **options)
    return harness.steady_rate(loader, samples_in, seconds)


def largest_difference(processor, folder, pack):
    """In grey levels, over one copy of the photographs."""
    import torch
    from torchvision.datasets import ImageFolder

    data = ImageFolder(folder, partial(pixel_values, processor))
    levels, largest = 255 * torch.tensor(processor.image_std).view(3, 1, 1), 0.0
    with fb.Loader(pack, 1, transform=processor) as loader:
        for at, (x, _) in zip(range(data.targets.count(0)), loader, strict=False):
            largest = max(largest, ((x[0] - data[at][0]) * levels).abs().max().item())
    return round(largest, 3)


def measure(name, folder, pack):
    """`DataLoader` gets the faster backend, and calls it for each image or for each batch."""
    processors = [make_processor(name, backend) for backend in BACKENDS]
    ways = [(processor, folder, batched) for processor in processors for batched in (False, True)]
    best = max(ways, key=lambda way: theirs(*way, seconds=1.5))
    rates = alternate({"ours": partial(ours, best[0], pack), "theirs": partial(theirs, *best)})
    return rates, max(largest_difference(processor, folder, pack) for processor in processors)


def compare(name):
    rates, difference = isolated(measure, name, *prepared("photos"))
    report_ratio(f"{name}: over DataLoader", rates["ours"], rates["theirs"], least=4)
    report(f"{name}: largest difference in grey levels", difference, most=1)


if __name__ == "__main__":
    harness.main(*(harness.part(compare, name) for name in PROCESSORS))
