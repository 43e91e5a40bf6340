"""Typical albumentations pipelines, with the same `Compose` given to both loaders.

Both give float32 with two workers, warm. `DataLoader` reads with OpenCV or with Pillow, whichever
a trial finds faster, and OpenCV starts no threads of its own, as albumentations advises.
"""

import os
from functools import partial

import annotated
import harness
import numpy as np
from harness import alternate, isolated, report_ratio
from images import prepared
from PIL import Image

import forebay as fb

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks the network for a newer one.

BATCHES = {"classification": 64, "segmentation": 16}


def pipeline(name):
    import albumentations as A

    if name == "classification":
        steps = [
            A.RandomResizedCrop((224, 224)),
            A.HorizontalFlip(),
            A.Affine(scale=(0.9, 1.1), translate_percent=(-0.06, 0.06), rotate=(-15, 15), p=0.5),
            A.RandomBrightnessContrast(),
            A.HueSaturationValue(),
            A.OneOf([A.GaussianBlur(), A.MotionBlur(), A.GaussNoise((0.02, 0.1))], p=0.3),
            A.CoarseDropout((1, 8), (8, 24), (8, 24)),
        ]
    else:
        steps = [
            A.SmallestMaxSize(512),
            A.RandomCrop(480, 480),
            A.HorizontalFlip(),
            A.Affine(scale=(0.8, 1.2), rotate=(-15, 15), fill_mask=255, p=0.5),
            A.OneOf([A.RandomBrightnessContrast(), A.RandomGamma()], p=0.8),
            A.HueSaturationValue(),
            A.OneOf([A.Blur(), A.MotionBlur()], p=0.2),
            A.GaussNoise((0.02, 0.1), p=0.2),
        ]
    return A.Compose([*steps, A.Normalize(), A.ToTensorV2()])


class Files:
    """The same samples from their files. Only Pillow reads the numbers of a palette's colours."""

    def __init__(self, name, reader):
        self.name, self.reader, self.transform = name, reader, pipeline(name)
        self.rows = annotated.annotations()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        import cv2

        photo, mask, _, labels = self.rows[index]
        if self.reader == "OpenCV":
            image = cv2.imread(photo, cv2.IMREAD_COLOR_RGB)
        else:
            image = np.asarray(Image.open(photo).convert("RGB"))
        if self.name == "classification":
            return self.transform(image=image)["image"], labels[0]
        return self.transform(image=image, mask=np.array(Image.open(mask)))


def samples_in(batch):
    return len(batch["image"] if isinstance(batch, dict) else batch[1])


def ours(name, pack):
    options = {"shuffle": True, "workers": 2, "transform": pipeline(name)}
    with fb.Loader(pack, BATCHES[name], **options) as loader:
        assert " slow, is not" not in repr(loader)
        return harness.steady_rate(loader, samples_in)


def theirs(name, reader):
    import cv2
    from torch.utils.data import DataLoader

    cv2.setNumThreads(0)
    options = {"shuffle": True, "num_workers": 2, "persistent_workers": True}
    loader = DataLoader(Files(name, reader), BATCHES[name], **options)
    return harness.steady_rate(loader, samples_in)


def measure(name, pack):
    reader = max(("OpenCV", "Pillow"), key=partial(theirs, name))
    runs = {"ours": partial(ours, name, pack), "theirs": partial(theirs, name, reader)}
    return reader, alternate(runs)


def compare(name, pack):
    reader, rates = isolated(measure, name, pack)
    report_ratio(f"albumentations, {name}: over {reader}", *rates.values(), least=4)


def classification():
    compare("classification", prepared("photos")[1])


def segmentation():
    compare("segmentation", annotated.packed("mask"))


if __name__ == "__main__":
    harness.main(classification, segmentation)
