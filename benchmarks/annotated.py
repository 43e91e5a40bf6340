"""The photographs with made-up masks and boxes, packed and as a data set for `DataLoader`."""

import json

import harness
import numpy as np
from PIL import Image, ImageDraw

import forebay as fb

CLASSES = 21


def annotations():
    """For each photograph: its path, that of a palette PNG as VOC has, and its objects."""
    folder, masks = harness.photo_folder("photos", 10), harness.WORK / "masks"
    if not (listing := masks / "objects.json").exists():
        masks.mkdir(exist_ok=True)
        random, found = np.random.default_rng(0), []
        for number, photo in enumerate(sorted(folder.rglob("*.jpg"))):
            mask = Image.new("P", Image.open(photo).size)
            mask.putpalette(random.integers(256, size=768).tolist())
            labels, boxes = random.integers(1, CLASSES, random.integers(1, 14)).tolist(), []
            for label in labels:
                turns = np.linspace(0, 2 * np.pi, 40, endpoint=False)
                radii = random.uniform(20, 140) * random.uniform(0.8, 1.2, (40, 1))
                outline = random.uniform(0.1, 0.9, 2) * mask.size
                outline = (outline + radii * np.c_[np.cos(turns), np.sin(turns)]).clip(0, mask.size)
                ImageDraw.Draw(mask).polygon(outline.ravel().tolist(), label, 255)
                boxes.append([*outline.min(0), *outline.max(0)])
            mask.save(path := masks / f"{number}.png")
            found.append([str(photo), str(path), boxes, labels])
        listing.write_text(json.dumps(found))
    return json.loads(listing.read_text())


def packed(kind):
    """`kind` is "mask", "boxes", or "caption"."""

    def sample(photo, mask, boxes, labels):
        others = {
            "mask": {"mask": fb.Mask(mask)},
            "boxes": {"boxes": fb.Boxes(boxes), "labels": np.array(labels), "label": labels[0]},
            "caption": {"caption": f"a photograph of {len(labels)} things", "label": labels[0]},
        }
        return {"image": fb.Image(photo), **others[kind]}

    fb.pack([sample(*row) for row in annotations()], pack := harness.WORK / f"with-{kind}.fb")
    return pack


class Files:
    """The same samples from their files, as torchvision's own data sets give them."""

    def __init__(self, kind, transform):
        self.kind, self.transform, self.rows = kind, transform, annotations()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        import torch
        from torchvision import tv_tensors

        photo, mask, boxes, labels = self.rows[index]
        image = Image.open(photo).convert("RGB")
        if self.kind == "mask":
            return self.transform({"image": image, "mask": tv_tensors.Mask(Image.open(mask))})
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.size[::-1])
        return self.transform({"image": image, "boxes": boxes, "labels": torch.tensor(labels)})
