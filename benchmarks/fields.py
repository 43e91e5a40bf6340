"""Samples with more than an image and a label: batch 64, uint8, two workers, a warm cache."""

from functools import partial

import annotated
import harness
from harness import alternate, isolated, rate, report_ratio
from images import BATCH, forebay_rate, make_loader, prepared, steps


def ours(pack):
    loader = make_loader(pack)
    return rate(lambda: (len(batch["image"]) for batch in loader))


def theirs():
    from torch.utils.data import DataLoader
    from torchvision.transforms import v2

    data = annotated.Files("mask", v2.Compose([*steps(v2, "train"), v2.PILToTensor()]))
    loader = DataLoader(data, BATCH, shuffle=True, num_workers=2, persistent_workers=True)
    return rate(lambda: (len(batch["image"]) for batch in loader))


def beside_plain():
    runs = {kind: partial(isolated, ours, annotated.packed(kind)) for kind in ("boxes", "caption")}
    rates = alternate(
        {"plain": partial(isolated, forebay_rate, prepared("photos")[1], "train", 2), **runs}
    )
    for kind in runs:
        report_ratio(f"with {kind}: over plain images", rates[kind], rates["plain"], least=0.85)


def masks():
    rates = alternate(
        {
            "ours": partial(isolated, ours, annotated.packed("mask")),
            "theirs": partial(isolated, theirs),
        }
    )
    report_ratio("with a PNG mask: over DataLoader", *rates.values(), least=2.5)


if __name__ == "__main__":
    harness.main(beside_plain, masks)
