"""Hold a loader against an image processor of transformers, with either backend."""

import numpy as np
import torch
import transformers
from PIL import Image

import forebay as fb

SETTINGS = [
    ("ViT", {"size": {"height": 40, "width": 56}}),
    ("ViT", {"size": {"height": 40, "width": 33}, "resample": 0, "do_normalize": False}),
    ("ConvNext", {"size": {"shortest_edge": 45}, "crop_pct": 0.875}),
    ("ConvNext", {"size": {"shortest_edge": 384}}),
    ("Beit", {"size": 40, "do_center_crop": True, "crop_size": 35, "do_reduce_labels": True}),
    ("MobileNetV2", {"size": {"shortest_edge": 40}, "crop_size": 35}),
    ("CLIP", {"size": {"shortest_edge": 48}, "crop_size": 48}),
    ("Bit", {"size": {"shortest_edge": 40}, "crop_size": 47, "rescale_factor": 1 / 127.5}),
    ("Bit", {"size": {"shortest_edge": 40, "longest_edge": 61}, "crop_size": 36}),
    ("Bit", {"size": {"max_height": 50, "max_width": 70}, "crop_size": 41, "do_rescale": False}),
    ("Bit", {"do_resize": False, "crop_size": 31, "do_rescale": False, "do_normalize": False}),
]


def make(kind, backend="Pil", **options):
    return getattr(transformers, f"{kind}ImageProcessor{backend}")(**options)


def images(count=24):
    """Blocks of extreme values, on which a bicubic filter overshoots most."""
    rng = np.random.default_rng(0)
    sizes = [(48, 48), (32, 64), (72, 96), (12, 200), (331, 17), *rng.integers(9, 260, (count, 2))]
    for at, (height, width) in enumerate(sizes[:count]):
        noise = rng.choice(np.array([0, 1, 90, 254, 255], np.uint8), (height, width, 3))
        side = 1 + at % 3
        yield Image.fromarray(noise.repeat(side, 0).repeat(side, 1)[:height, :width])


def own(processor, image):
    return processor(images=image, return_tensors="pt")["pixel_values"][0]


def load(data, transform):
    """Each sample's first item, and the loader's description."""
    with fb.Loader(data, 1, transform=transform) as loader:
        return [batch[0][0] for batch in loader], repr(loader)


def levels_apart(processor, ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    level = processor.rescale_factor if processor.do_rescale else 1
    deviation = torch.tensor(processor.image_std if processor.do_normalize else [1]).view(-1, 1, 1)
    return round(((ours.double() - theirs.double()) * deviation / level).abs().max().item(), 2)


def allowed_levels(processor):
    """The bilinear and bicubic filters leave out the rounding between their passes."""
    return int(processor.resample in (2, 3))


def check_translation(processor):
    given = list(images())
    results, text = load([(image, 0) for image in given], processor)
    assert f"{type(processor).__name__}: fast, translated to" in text
    for image, result in zip(given, results, strict=True):
        assert levels_apart(processor, result, own(processor, image)) <= allowed_levels(processor)
