"""Today's recipes, with the same objects given to both loaders: float32, two workers, warm."""

from functools import partial

import annotated
import harness
from harness import alternate, isolated, report, report_ratio
from images import gil_share, prepared

import forebay as fb

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TARGETS = {"plain": 3, "deit": 10, "reference": 10, "dino": 6, "simclr": 5}
TARGETS |= {"segmentation": 3, "ssd": 3, "scale_jitter": 3}
FIELDS = {"segmentation": "mask", "ssd": "boxes", "scale_jitter": "boxes"}
BATCHES = {"dino": 32, "segmentation": 16, "ssd": 16, "scale_jitter": 8}


def views_of(name):
    """A `Compose` for each view of a sample."""
    import timm.data
    import torch
    from torchvision import transforms as v1
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    bicubic, flip = v1.InterpolationMode.BICUBIC, v1.RandomHorizontalFlip()
    floats = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
    scaled = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]

    def distorted(crop, jitter, blur, *more):
        colours = v1.RandomApply([v1.ColorJitter(*jitter)], 0.8), v1.RandomGrayscale(0.2)
        return v1.Compose([crop, flip, *colours, v1.RandomApply(*blur), *more, *floats])

    def dino(size, scale, blurs, *more):
        crop = v1.RandomResizedCrop(size, scale, interpolation=bicubic)
        return distorted(crop, (0.4, 0.4, 0.2, 0.1), ([v1.GaussianBlur(9)], blurs), *more)

    match name:
        case "plain":
            return [v1.Compose([v1.RandomResizedCrop(224), flip, *floats])]
        case "deit":
            options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
            return [timm.data.create_transform(224, True, interpolation="bicubic", **options)]
        case "reference":
            trivial = v1.TrivialAugmentWide(interpolation=v1.InterpolationMode.BILINEAR)
            steps = [v1.RandomResizedCrop(224), flip, trivial, *floats, v1.RandomErasing(0.1)]
            return [v1.Compose(steps)]
        case "dino":
            large = dino(224, (0.4, 1), 1.0), dino(224, (0.4, 1), 0.1, v1.RandomSolarize(128, 0.2))
            return [*large, *[dino(96, (0.05, 0.4), 0.5)] * 8]
        case "simclr":
            blur = [v1.GaussianBlur(23)], 0.5
            return [distorted(v1.RandomResizedCrop(224), (0.8, 0.8, 0.8, 0.2), blur)] * 2
        case "segmentation":
            fill = {tv_tensors.Image: 0, tv_tensors.Mask: 255, "others": 0}
            moves = v2.RandomResize(260, 1040), v2.RandomCrop(480, pad_if_needed=True, fill=fill)
            steps = [*moves, v2.RandomHorizontalFlip(), v2.RandomPhotometricDistort()]
            return [v2.Compose([*steps, *scaled, v2.Normalize(MEAN, STD)])]
        case "ssd":
            zoom = v2.RandomZoomOut({tv_tensors.Image: (123, 117, 104), "others": 0})
            steps = [v2.RandomPhotometricDistort(), zoom, v2.RandomIoUCrop()]
        case "scale_jitter":
            steps = [v2.ScaleJitter((1024, 1024)), v2.RandomCrop(1024, pad_if_needed=True)]
    ending = v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes(), scaled[1]
    return [v2.Compose([scaled[0], *steps, *ending])]


def make_loader(name, pack):
    views = views_of(name)
    transform = fb.transforms.Views(*views) if len(views) > 1 else views[0]
    return fb.Loader(pack, BATCHES.get(name, 64), shuffle=True, workers=2, transform=transform)


def samples_in(batch):
    return len(batch["image"] if isinstance(batch, dict) else batch[1])


def ours(name, pack):
    with make_loader(name, pack) as loader:
        assert " slow, is not" not in repr(loader)
        return harness.steady_rate(loader, samples_in)


def theirs(name, folder):
    """Detection's samples stay a list, as in torchvision's reference."""
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    views = views_of(name)
    transform = views[0] if len(views) == 1 else lambda image: [view(image) for view in views]
    data = (
        annotated.Files(FIELDS[name], transform)
        if name in FIELDS
        else ImageFolder(folder, transform)
    )
    as_lists = lambda samples: {key: [each[key] for each in samples] for key in samples[0]}  # noqa: E731
    options = {"shuffle": True, "num_workers": 2, "persistent_workers": True}
    collate = as_lists if FIELDS.get(name) == "boxes" else None
    return harness.steady_rate(
        DataLoader(data, BATCHES.get(name, 64), collate_fn=collate, **options), samples_in
    )


def measure(name, folder, pack):
    """The rounds share a process, since importing timm takes longer than one of them."""
    rates = alternate({"ours": partial(ours, name, pack), "theirs": partial(theirs, name, folder)})
    loader = make_loader(name, pack)
    return rates, gil_share(partial(harness.steady_rate, loader, samples_in))[0]


def compare(name):
    folder, pack = prepared("photos")
    pack = annotated.packed(FIELDS[name]) if name in FIELDS else pack
    rates, held = isolated(measure, name, folder, pack)
    report_ratio(f"{name}: over DataLoader", *rates.values(), least=TARGETS[name])
    report(f"{name}: share of the time with the GIL held", held, most=0.04)


if __name__ == "__main__":
    harness.main(*(harness.part(compare, name) for name in TARGETS))
